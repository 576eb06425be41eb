"""Explaining the logs of jobs that ran unguarded."""
