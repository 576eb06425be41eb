"""Runs inside a loader's workers: discards their share of a stream, and notices when they draw random numbers."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any

from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.rng import RngSources
from lightning_collguard.resume.workers import agent

if TYPE_CHECKING:
    from lightning_collguard.resume.loaders.torch_loader import Fetcher

_WATCHED_FETCHES = 4
_POLL_INTERVAL = 0.001
_END = object()


class WatchRng(Enum):
    """Says where a worker's random draws would differ from those of a run that was not resumed."""

    NOWHERE = auto()
    IN_COLLATE = auto()
    """The skipped samples were made, but not collated."""
    IN_FETCH = auto()
    """The skipped samples were not made at all, or the workers have missed earlier epochs."""
    GLOBAL_IN_FETCH = auto()
    """A state was loaded. It should hold the dataset's own generators, but rarely holds the global ones."""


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
    takes batches from its workers in the order that it would have reached by itself. The main process reads the
    properties, which lie in shared memory.

    Args:
        workers: How many the loader has.
        batches: May be 0, to only watch.
        watch: Where to look for random draws during each worker's first fetches.
        exhausted_workers: Those that have nothing more to give in this pass.
    """

    runs_in_threads = False

    def __init__(self, workers: int, batches: int, watch: WatchRng, exhausted_workers: Collection[int] = ()) -> None:
        self._workers = workers
        self._batches = batches
        self._watch = watch
        self._exhausted_workers = set(exhausted_workers)
        # Shared, with no lock: each worker writes only its own element, and a flag is only ever set.
        self._discarded = multiprocessing.RawArray("q", self._workers)
        self._ended = multiprocessing.RawArray("b", self._workers)
        self._failed = multiprocessing.RawValue("b", 0)
        self._drew = multiprocessing.RawValue("b", 0)
        self._drew_in_collate = multiprocessing.RawValue("b", 0)
        # Each worker has its own copy of these.
        self._worker = 0
        self._fetches = 0

    @property
    def discarded(self) -> int:
        """How many batches the workers have discarded so far."""
        return sum(self._discarded)

    @property
    def failed(self) -> bool:
        """Whether a worker has raised. The loader will pass its error on."""
        return bool(self._failed.value)

    @property
    def drew(self) -> bool:
        """Whether a worker has drawn random numbers where they are watched for."""
        return bool(self._drew.value)

    @property
    def drew_in_collate(self) -> bool:
        """Whether ``collate_fn`` was among what drew them."""
        return bool(self._drew_in_collate.value)

    @contextmanager
    def starting(self, worker: int) -> Iterator[None]:
        self._worker = worker
        with self._flagging_errors():
            torch_loader.around_worker_fetch(self._fetch, self._open)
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
        if self._fetches > _WATCHED_FETCHES or self._watch is WatchRng.NOWHERE:
            return fetch(fetcher, indices)
        collate = fetcher.collate_fn
        fetcher.collate_fn = lambda samples: self._watch_collate(collate, samples)
        try:
            if self._watch is WatchRng.IN_COLLATE:
                return fetch(fetcher, indices)
            roots = (fetcher.dataset, collate) if self._watch is WatchRng.IN_FETCH else ()
            batch, drew = RngSources(*roots, shared=False).watch(lambda: fetch(fetcher, indices))
        finally:
            fetcher.collate_fn = collate
        if drew:
            self._drew.value = 1
        return batch

    def _watch_collate(self, collate: Callable[[Any], object], samples: object) -> object:
        batch, drew = RngSources(collate).watch(lambda: collate(samples))
        if drew:
            self._drew.value = self._drew_in_collate.value = 1
        return batch

    def _discard(self, fetcher: Fetcher, batch_size: int) -> None:
        """Discard this worker's share, which grows whenever another worker runs out."""
        worker = self._worker
        discarded = self._discarded
        parent = os.getppid()
        batches = _discard_batches(fetcher, batch_size)
        while not self.failed and os.getppid() == parent:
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
