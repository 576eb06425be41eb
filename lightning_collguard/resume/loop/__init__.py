"""Resumes a hand-written training loop, through ``ResumableLoader`` or ``fast_forward``."""
