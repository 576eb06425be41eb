"""Holds everything that uses the job's c10d store."""
