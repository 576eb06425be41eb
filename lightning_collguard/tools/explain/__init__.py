"""This package explains the logs of a failed job, for ``collguard explain``.

``reading`` turns files into text, ``scanning`` finds its errors, ``attempts`` divides them among the job's restarts,
and ``explanation`` decides which was the cause.
"""
