"""Explain the logs of a failed job, for ``collguard explain``: ``reading``, then ``scanning``, then ``explanation``."""
