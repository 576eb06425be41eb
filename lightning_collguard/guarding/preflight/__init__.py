"""Finds faults in a cluster's set-up, as a guarded job starts and with ``collguard doctor``."""
