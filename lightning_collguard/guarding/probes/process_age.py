"""Tell how long a process ran before the guard began, which is the first part of a job's start-up."""

from __future__ import annotations

import os
import time

import psutil

_MAX_DISAGREEMENT = 2.0

_claimed_by: int | None = None


def claim() -> float:
    """Return the age of this process. A later call returns 0, since that time belongs to the first attempt."""
    global _claimed_by
    if _claimed_by == os.getpid():
        return 0.0
    _claimed_by = os.getpid()
    try:
        created = psutil.Process().create_time()
        age = time.time() - created
        if hasattr(time, "CLOCK_BOOTTIME"):
            # Linux gives the time of its boot in whole seconds, and psutil adds the process's start to that.
            exact = time.clock_gettime(time.CLOCK_BOOTTIME) - (created - psutil.boot_time())
            age = exact if abs(exact - age) < _MAX_DISAGREEMENT else age  # a container may shift one of the clocks
    except (psutil.Error, OSError, RuntimeError):
        return 0.0
    return max(age, 0.0)
