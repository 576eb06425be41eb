"""Implements ``seed_batches``: gives each batch random numbers that depend only on its place in the run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import IterableDataset

from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.rng import RngSources, derive_seed, seed_global

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

    from lightning_collguard.resume.loaders.torch_loader import Fetcher

T = TypeVar("T")


def batch_seed(pass_seed: int, restarts: int, number: int) -> int:
    """Return the seed of batch ``number``. ``restarts`` counts how often a wrapper has restarted its ``DataLoader``."""
    return derive_seed(pass_seed, restarts, number)


class BatchSeeder:
    """Seeds the generators from which one dataset's batches are made, in the process that makes them.

    A stream's own generators are left alone: they may shuffle it alike on all ranks, before each takes its share.
    """

    def __init__(self, dataset: object, collate: object) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        self.sources = RngSources(None if self._is_stream else dataset, collate, counters=False)
        self._is_first = True

    def make(self, seed: int, make_batch: Callable[[], T]) -> T:
        """Return ``make_batch()`` under ``seed``."""
        self._seed(seed)
        batch = make_batch()
        if self._is_first:
            self._is_first = False
            if self.sources.search() and not self._is_stream:  # it made a generator, which was thus not seeded
                self._seed(seed)
                batch = make_batch()
        return batch

    def _seed(self, seed: int) -> None:
        seed_global(seed)
        self.sources.seed_own(seed)


class LocalSeeding:
    """Seeds the batches of one pass over a ``DataLoader`` without workers.

    The sampler is not seeded, and the generators are put back after each batch, so training draws as if the dataset
    had drawn nothing.

    Args:
        loader: Its dataset and ``collate_fn`` are searched for generators.
        seed: The pass's seed.
        first: The number of the first batch that will be made, counted from 0.
    """

    def __init__(self, loader: DataLoader[Any], seed: int, first: int) -> None:
        self._dataset = loader.dataset
        self._seed = seed
        self._number = first
        self._seeder = BatchSeeder(loader.dataset, loader.collate_fn)

    def active(self) -> AbstractContextManager[None]:
        """Seed the batches that this thread makes in the block."""
        return torch_loader.around_local_fetch(self._dataset, self._fetch)

    def _fetch(self, fetch: Callable[..., object], fetcher: Fetcher, indices: object) -> object:
        seed = batch_seed(self._seed, 0, self._number)
        self._number += 1
        before = self._seeder.sources.capture()
        try:
            return self._seeder.make(seed, lambda: fetch(fetcher, indices))
        finally:
            self._seeder.sources.put_back(before)
