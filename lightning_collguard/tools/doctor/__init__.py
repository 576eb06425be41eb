"""Checks a cluster's links and collectives, for ``collguard doctor``."""
