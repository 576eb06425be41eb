"""Render reports, and write them to files, the terminal, the loggers and the webhook."""
