"""What a loader's workers do for a resume: discard their share of a stream, and report random draws."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, Literal

from lightning_collguard.compat import loader_control
from lightning_collguard.resume.rng import RngSources

_WATCHED_FETCHES = 4
_FAILED, _DREW = 0, 1
_END = object()


def whole_rounds(batches: int, workers: int, ended: Sequence[int]) -> int:
    """The most rounds of one batch per worker that fit in ``batches``, when some have only ``ended`` to give."""
    for count in sorted(ended):
        if count > batches // workers:
            break
        batches, workers = batches - count, workers - 1
        if not workers:
            return count
    return batches // workers


class SkipInWorker:
    """A ``worker_init_fn``. The workers discard at most ``batches`` batches between them, in whole rounds.

    A worker that runs out leaves more rounds to the others, so each waits until all have stopped. The loader then
    takes batches from its workers in the order that it would have reached by itself.
    """

    def __init__(
        self, loader: Any, batches: int, watch: Literal["", "collate", "all"], spent: Collection[int] = ()
    ) -> None:
        """``spent``: workers that have nothing more to give in this pass."""
        self._spent = set(spent)
        self._init, self._workers, self._batches, self._watch = (
            loader.worker_init_fn,
            loader.num_workers,
            batches,
            watch,
        )
        # Each worker writes its own slots. A flag is only ever raised.
        self._done = multiprocessing.RawArray("q", self._workers)
        self._ended = multiprocessing.RawArray("b", self._workers)
        self._flags = multiprocessing.RawArray("b", 2)
        self._worker = self._fetches = 0

    @property
    def discarded(self) -> int:
        return sum(self._done)

    @property
    def failed(self) -> bool:
        """A worker raised, and the loader will pass that on."""
        return bool(self._flags[_FAILED])

    @property
    def drew(self) -> bool:
        """A worker drew random numbers, from a generator that is not where it would have been."""
        return bool(self._flags[_DREW])

    def __call__(self, worker: int) -> None:
        self._worker = worker
        self._failing(loader_control.around_worker_fetch, self._fetch, self._failing)
        if self._init is not None:
            self._failing(self._init, worker)

    def _failing(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return work(*args, **kwargs)
        except BaseException:
            self._flags[_FAILED] = 1
            raise

    def _fetch(self, fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        self._fetches += 1
        if self._fetches == 1 and self._worker in self._spent:
            loader_control.end_stream(fetcher)
        if self._fetches == 1 and self._batches:
            self._failing(self._discard, fetcher, len(indices) if fetcher.auto_collation else 1)
        if self._fetches > _WATCHED_FETCHES or not self._watch:
            return fetch(fetcher, indices)
        if self._watch == "all":
            return self._watched(RngSources(fetcher.dataset, fetcher.collate_fn), lambda: fetch(fetcher, indices))
        collate = fetcher.collate_fn
        fetcher.collate_fn = lambda samples: self._watched(RngSources(collate), lambda: collate(samples))
        try:
            return fetch(fetcher, indices)
        finally:
            fetcher.collate_fn = collate

    def _watched(self, sources: RngSources, work: Callable[[], Any]) -> Any:
        result, drew = sources.draws_in(work)
        self._flags[_DREW] |= drew
        return result

    def _discard(self, fetcher: Any, size: int) -> None:
        worker, done, parent = self._worker, self._done, os.getppid()
        counts = _count_batches(fetcher, size)
        while not self.failed and os.getppid() == parent:
            ended = [other for other in range(self._workers) if self._ended[other]]
            rounds = whole_rounds(self._batches, self._workers, [done[other] for other in ended])
            for count in islice(counts, rounds - done[worker]):
                done[worker] = count
            if done[worker] < rounds:
                self._ended[worker] = 1
                return
            if all(done[other] == rounds for other in range(self._workers) if other not in ended):
                return
            time.sleep(0.001)


def _count_batches(fetcher: Any, size: int) -> Iterator[int]:
    """Discard a batch's samples, and yield how many batches that makes. A short last one counts as in torch."""
    samples, count = loader_control.samples_of(fetcher), 0
    take = map(next, repeat(samples))
    while next(take, _END) is not _END:
        count += 1
        if size > 1 and next(islice(take, size - 2, None), _END) is _END:
            loader_control.end_stream(fetcher)
            if not fetcher.drop_last:
                yield count
            return
        yield count
    loader_control.end_stream(fetcher)
