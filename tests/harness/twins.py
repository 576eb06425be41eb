"""Running one job with and without the guard, and checking how each ended."""

import re
from contextlib import contextmanager

from harness.jobs import start
from harness.training import train

TIMEOUT = 4
"""The strategy's timeout, in seconds, for a job that is meant to reach it."""
ENDING = 15
"""Every process of a hung job must be gone this many seconds after its timeout."""
DEADLINE = TIMEOUT + ENDING + 8


@contextmanager
def twins(function=train, *, guarded=True, deadline=DEADLINE, **settings):
    """Start a guarded job and its unguarded twin together. Whatever is left of them is killed on the way out."""
    jobs = [start(function, guarded=how, deadline=deadline, **settings) for how in (guarded, False)]
    try:
        yield jobs
    finally:
        for job in jobs:
            job.kill()


def both_finish(function=train, **settings):
    """Assert that a job finishes unguarded, and then guarded with the same result. Return the guarded job."""
    with twins(function, **settings) as (guarded, unguarded):
        expected = unguarded.wait().finished().result()
        assert guarded.wait().finished().result() == expected
    return guarded


def assert_timed_out(job, rank):
    """Wait for ``rank`` of an unguarded job, and assert that torch's timeout ended it."""
    job.wait(ranks=[rank])
    assert job.codes[rank] and re.search("Timed out waiting|timeout caused", job.output), job.gist


def assert_ended_in_time(job, timeout=TIMEOUT):
    """Wait for a hung job, and assert that it failed no sooner than ``timeout``, and was gone soon after it."""
    job.wait()
    assert any(job.codes) and not job.leftovers, f"{job.codes} {job.leftovers}\n{job.gist}"
    assert timeout - 1 <= job.ended - job.marked() <= timeout + ENDING, job.gist
    return job
