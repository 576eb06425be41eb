"""Runs inside a loader's workers, and discards their share of a stream."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any

from lightning_collguard.guarding.probes.activity import Task
from lightning_collguard.resume.index_skip import discard
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.workers import agent

if TYPE_CHECKING:
    from lightning_collguard.resume.loaders.torch_loader import Fetcher

_POLL_INTERVAL = 0.001
_END = object()


def whole_rounds(batches: int, workers: int, ended: Sequence[int]) -> int:
    """Return the most rounds, of one batch from each worker, that fit in ``batches``.

    Args:
        batches: How many may be taken in all.
        workers: How many there are, those that have run out included.
        ended: For each worker that has run out, how many batches it had.
    """
    for count in sorted(ended):
        if count > batches // workers:
            break
        batches -= count
        workers -= 1
        if not workers:
            return count
    return batches // workers


def shares(batches: int, limits: Sequence[int]) -> list[int]:
    """Return how many of a pass's first ``batches`` came from each worker, given how many each has made by now."""
    rounds = whole_rounds(batches, len(limits), limits)
    counts = [min(limit, rounds) for limit in limits]
    for worker in [worker for worker, limit in enumerate(limits) if limit > rounds][: batches - sum(counts)]:
        counts[worker] += 1
    return counts


class SkipInWorker:
    """Makes a loader's workers discard up to ``batches`` batches between them, in whole rounds. It is a ``WorkerHook``.

    A worker that runs out leaves more rounds to the others, so each waits until all have stopped. The loader then
    takes batches from its workers in the order that it would have reached by itself.

    Args:
        workers: How many the loader has.
        batches: May be 0, to only end the exhausted workers.
        exhausted_workers: Those that have nothing more to give in this pass.
    """

    runs_in_threads = False

    def __init__(self, workers: int, batches: int, exhausted_workers: Collection[int] = ()) -> None:
        self._workers = workers
        self._batches = batches
        self._exhausted_workers = set(exhausted_workers)
        # Shared, with no lock: each worker writes only its own element, and a flag is only ever set.
        self._discarded = multiprocessing.RawArray("q", self._workers)
        self._ended = multiprocessing.RawArray("b", self._workers)
        self._failed = multiprocessing.RawValue("b", 0)
        # Each worker has its own copy of these.
        self._worker = 0
        self._fetches = 0

    def skip(self, iterator: Iterator[object], task: Task) -> int:
        """In the main process, skip the workers' batches and one more. Return how many the loader had of those."""
        task.poll = lambda: sum(self._discarded)
        fetched = discard(iterator, 1)
        while self._failed.value and discard(iterator, 1):
            pass  # until the worker's error arrives
        if fetched:  # the workers stop at a whole round, and the rest of the skip is done here
            fetched += discard(iterator, self._batches - sum(self._discarded))
        task.done = skipped = sum(self._discarded) + fetched
        task.poll = None
        return skipped

    @contextmanager
    def starting(self, worker: int) -> Iterator[None]:
        self._worker = worker
        with self._flagging_errors():
            torch_loader.around_worker_fetch(self._fetch)
            torch_loader.around_worker_open(self._open)
            yield

    @contextmanager
    def _flagging_errors(self) -> Iterator[None]:
        """If the block raises, tell the other workers, which would otherwise wait for this one."""
        try:
            yield
        except BaseException:
            self._failed.value = 1
            raise

    def _open(self, make_fetcher: Callable[..., None], *args: object) -> None:
        with self._flagging_errors():
            make_fetcher(*args)

    def _fetch(self, fetch: Callable[[Fetcher, Any], object], fetcher: Fetcher, indices: Any) -> object:
        self._fetches += 1
        if self._fetches == 1 and self._worker in self._exhausted_workers:
            fetcher.ended = True
        if self._fetches == 1 and self._batches:
            with self._flagging_errors():
                self._discard(fetcher, len(indices) if fetcher.auto_collation else 1)
        return fetch(fetcher, indices)

    def _discard(self, fetcher: Fetcher, batch_size: int) -> None:
        """Discard this worker's share, which grows whenever another worker runs out."""
        worker = self._worker
        discarded = self._discarded
        parent = os.getppid()
        batches = _discard_batches(fetcher, batch_size)
        while not self._failed.value and os.getppid() == parent:
            ended = [other for other in range(self._workers) if self._ended[other]]
            rounds = whole_rounds(self._batches, self._workers, [discarded[other] for other in ended])
            with suppress(StopIteration):
                while discarded[worker] < rounds:
                    agent.as_next_batch(batches.__next__)
                    discarded[worker] += 1
            if discarded[worker] < rounds:
                self._ended[worker] = 1
                return
            if all(discarded[other] == rounds for other in range(self._workers) if other not in ended):
                return
            time.sleep(_POLL_INTERVAL)


def _discard_batches(fetcher: Fetcher, batch_size: int) -> Iterator[None]:
    """Discard one batch's samples at a time, and yield after each. A short last batch counts as in torch."""
    samples = map(next, repeat(fetcher.dataset_iter))  # never calls iter(), which could rewind it
    while next(samples, _END) is not _END:
        rest_of_batch_is_there = batch_size == 1 or next(islice(samples, batch_size - 2, None), _END) is not _END
        if not rest_of_batch_is_there:
            fetcher.ended = True
            if not fetcher.drop_last:
                yield None
            return
        yield None
    fetcher.ended = True
