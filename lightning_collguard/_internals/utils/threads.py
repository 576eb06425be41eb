"""Runs work that may block or fail, such as a write to a dead disk, without holding up the caller."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import TypeVar

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.worker import Worker

T = TypeVar("T")


def run_in_background(warning: str, work: Callable[[], T], worker: Worker | None = None) -> Future[T]:
    """Start ``work`` on a daemon thread, and return its future.

    Args:
        warning: What the user loses if ``work`` raises or cannot be started. It is logged once.
        work: The function to call.
        worker: Queue the work behind this worker's other jobs. By default it gets a thread of its own.
    """

    def guarded() -> T:
        try:
            return work()
        except Exception:
            with warn_on_error(warning):  # before the future completes, so that whoever waits sees the warning first
                raise
            raise

    future = (worker or Worker("background")).submit(guarded)
    if future.done() and not future.cancelled():
        with warn_on_error(warning):  # no thread could be started
            future.result()
    return future


def run_with_timeout(warning: str, work: Callable[[], T], timeout: float, worker: Worker | None = None) -> T | None:
    """Run ``work`` like :func:`run_in_background`, and return its result; ``None`` if it fails or takes too long."""
    return result_within(run_in_background(warning, work, worker), timeout)


def all_of(futures: Sequence[Future[T]]) -> Future[None]:
    """Return a future that is done once each of ``futures`` is, however they end."""
    joined: Future[None] = Future()

    def check(_: object = None) -> None:
        if all(future.done() for future in futures):
            with suppress(InvalidStateError):  # two of them ended at once
                joined.set_result(None)

    check()
    for future in futures:
        future.add_done_callback(check)
    return joined


def result_within(future: Future[T], timeout: float) -> T | None:
    """Wait up to ``timeout`` seconds for ``future``. Return its result, or ``None`` if there is none by then."""
    wait([future], max(timeout, 0.0))
    return future.result() if future.done() and not future.cancelled() and future.exception() is None else None
