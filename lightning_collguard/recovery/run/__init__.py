"""Keeps the attempts of one run together, and other runs out: the record in ``dirpath``, the claim, and the loggers."""
