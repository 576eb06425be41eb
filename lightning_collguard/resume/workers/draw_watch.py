"""Notices whether a ``DataLoader`` draws random numbers as it makes its batches."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from lightning_collguard._internals.compat import dataloader
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.rng import RngSources, changed_since

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from lightning_collguard.resume.loaders.torch_loader import Fetcher

WATCHED_FETCHES = 8


class WatchRng(Enum):
    """Says where a loader's random draws would differ from those of a run that was not resumed."""

    IN_COLLATE = auto()
    """The skipped samples were made, but not collated."""
    IN_FETCH = auto()
    """The skipped samples were not made at all, or the workers have changed or have missed earlier epochs."""
    GLOBAL_IN_FETCH = auto()
    """A state was loaded. It should hold the dataset's own generators, but rarely holds the global ones."""


class DrawWatch:
    """Looks for random draws in the first fetches of each process that makes batches. It is a ``WorkerHook``."""

    runs_in_threads = False

    def __init__(self, where: WatchRng) -> None:
        self._where = where
        # Shared with the workers, and with no lock, since a flag is only ever set.
        self._drew = multiprocessing.RawValue("b", 0)
        self._drew_in_collate = multiprocessing.RawValue("b", 0)
        self._fetches = 0
        """Each worker has its own copy of this."""

    @property
    def drew(self) -> bool:
        """Whether random numbers have been drawn where they are watched for."""
        return bool(self._drew.value)

    @property
    def drew_in_collate(self) -> bool:
        """Whether ``collate_fn`` was among what drew them."""
        return bool(self._drew_in_collate.value)

    def active(self, loader: DataLoader[Any]) -> AbstractContextManager[None]:
        """Watch the workers that ``loader`` starts in the block, or if it has none the batches that it makes there."""
        if loader.num_workers:
            return dataloader.hook_in_new_workers(loader, self)
        return torch_loader.around_local_fetch(loader.dataset, self._fetch)

    @contextmanager
    def starting(self, worker: int) -> Iterator[None]:
        torch_loader.around_worker_fetch(self._fetch)
        yield

    def _fetch(self, fetch: Callable[[Fetcher, Any], object], fetcher: Fetcher, indices: Any) -> object:
        self._fetches += 1
        if self._fetches > WATCHED_FETCHES:
            return fetch(fetcher, indices)
        collate = fetcher.collate_fn
        fetcher.collate_fn = lambda samples: self._watch_collate(collate, samples)
        try:
            if self._where is WatchRng.IN_COLLATE:
                return fetch(fetcher, indices)
            roots = (fetcher.dataset, collate) if self._where is WatchRng.IN_FETCH else ()
            batch, drew = _watch(RngSources(*roots, shared=False), lambda: fetch(fetcher, indices))
        finally:
            fetcher.collate_fn = collate
        if drew:
            self._drew.value = 1
        return batch

    def _watch_collate(self, collate: Callable[[Any], object], samples: object) -> object:
        batch, drew = _watch(RngSources(collate), lambda: collate(samples))
        if drew:
            self._drew.value = self._drew_in_collate.value = 1
        return batch


def _watch(sources: RngSources, work: Callable[[], object]) -> tuple[object, bool]:
    """Return ``work()``, and whether it drew from any of ``sources``."""
    before = sources.capture()
    result = work()
    return result, bool(changed_since(before, sources.capture()))
