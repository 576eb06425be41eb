"""Holds ``collguard run``, which starts a command again until its job has finished, and the job's side of that."""
