"""Defines the strategies that get a loader past its first batches, and chooses the cheapest exact one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeGuard

from torch.utils.data import IterableDataset

from lightning_collguard._internals.compat import dataloader
from lightning_collguard.guarding.probes.activity import Task
from lightning_collguard.resume.index_skip import SkippingSampler, discard, sampler_for
from lightning_collguard.resume.loaders import adapter_for, torch_loader
from lightning_collguard.resume.loaders.adapter import is_stateful
from lightning_collguard.resume.workers.skipping import SkipInWorker, WatchRng

if TYPE_CHECKING:
    from torch.utils.data import DataLoader


class SkipStrategy:
    """Opens one pass over a loader, and skips its first ``batches`` batches.

    Call :meth:`open` inside :meth:`starting_workers`, and then :meth:`run`. The rest of the pass is in ``iterator``.
    """

    verb: str
    """Completes "500 batches ..." in the message to the user."""

    def __init__(self, loader: Iterable[Any], batches: int, task: Task) -> None:
        self.loader = loader
        self.batches = batches
        self.iterator: Iterator[Any] = iter(())
        self.sampler: SkippingSampler | None = None
        """Knows the indices of the latest batches, if the loader is map-style."""
        self.in_workers: SkipInWorker | None = None
        """What the loader's workers are started with, if they have anything to do."""
        self.hint = ""
        """Tells the user what would be faster."""
        self._task = task

    def starting_workers(self) -> AbstractContextManager[None]:
        """Return a context in which any workers that the loader starts take part in the skip."""
        if self.in_workers is None:
            return nullcontext()
        return dataloader.hook_in_new_workers(self.loader, self.in_workers)

    def open(self) -> None:
        """Begin the pass. This draws the same random numbers as ``iter(loader)``."""
        self.iterator, self.sampler = open_pass(self.loader, self.sampler)

    def run(self) -> int:
        """Skip, and return how many batches that was: fewer than asked if the loader had no more."""
        raise NotImplementedError


class Replay(SkipStrategy):
    """Loads each batch and drops it. This works for any iterable."""

    verb = "replayed"

    def __init__(self, loader: Iterable[Any], batches: int, task: Task, *, missed_epochs: bool, hint: str) -> None:
        super().__init__(loader, batches, task)
        self.hint = hint
        if missed_epochs and torch_loader.keeps_workers(loader):
            self.in_workers = SkipInWorker(loader.num_workers, 0, WatchRng.IN_FETCH)

    def run(self) -> int:
        with torch_loader.discarding(self.iterator):
            return discard(self.iterator, self.batches, self._task)


class ByIndex(SkipStrategy):
    """Drops the indices of a map-style loader's batches, and loads nothing."""

    verb = "skipped by index"
    sampler: SkippingSampler

    def __init__(self, loader: DataLoader[Any], batches: int, task: Task, *, missed_epochs: bool) -> None:
        super().__init__(loader, batches, task)
        self.sampler = sampler_for(loader, batches, task)
        if missed_epochs or (batches > 0 and loader.num_workers > 0):
            self.in_workers = SkipInWorker(loader.num_workers, 0, WatchRng.IN_FETCH)

    def run(self) -> int:
        self.sampler.skip()
        skipped = min(self.sampler.drawn, self.batches)
        self._task.done = skipped
        return skipped


class InWorkers(SkipStrategy):
    """Has each worker of an iterable loader drop its own samples, which are then neither collated nor sent."""

    verb = "discarded inside the loader's workers"
    in_workers: SkipInWorker

    def __init__(self, loader: DataLoader[Any], batches: int, task: Task, *, missed_epochs: bool) -> None:
        super().__init__(loader, batches, task)
        # At least one batch comes through the loader, which is how this process knows that the workers are done.
        in_workers = SkipInWorker(
            loader.num_workers, batches - 1, WatchRng.IN_FETCH if missed_epochs else WatchRng.IN_COLLATE
        )
        self.in_workers = in_workers
        self.hint = "A loader with state_dict(), such as torchdata's StatefulDataLoader, would need no skip."
        task.poll = lambda: in_workers.discarded

    def run(self) -> int:
        with torch_loader.discarding(self.iterator):
            fetched = discard(self.iterator, 1)
            while self.in_workers.failed and discard(self.iterator, 1):
                pass  # until the worker's error arrives
            if fetched:  # the workers stop at a whole round, and the rest of the skip is done here
                fetched += discard(self.iterator, self.batches - self.in_workers.discarded - 1)
        skipped = self.in_workers.discarded + fetched
        self._task.done = skipped
        self._task.poll = None
        return skipped


def choose(
    loader: Iterable[Any], batches: int, task: Task, *, replay: bool, missed_epochs: bool, like_plain: bool
) -> SkipStrategy:
    """Return the cheapest strategy that is exact for ``loader``.

    Args:
        loader: Any iterable.
        batches: How many to skip.
        task: Where to report the progress.
        replay: The user wants every skipped sample to be loaded.
        missed_epochs: The loader's persistent workers are about to start, where they would have run earlier epochs.
        like_plain: The loader can be skipped into as a plain ``DataLoader`` can, though it may be torchdata's.
    """
    if replay:
        strategy = Replay(
            loader, batches, task, missed_epochs=missed_epochs, hint="Without replay=True it may be much faster."
        )
        if goes_by_index(loader, like_plain=like_plain):
            strategy.sampler = sampler_for(loader)
        return strategy
    if goes_by_index(loader, like_plain=like_plain):
        return ByIndex(loader, batches, task, missed_epochs=missed_epochs)
    if batches > 0 and (like_plain or torch_loader.is_plain(loader)) and torch_loader.will_start_workers(loader):
        return InWorkers(loader, batches, task, missed_epochs=missed_epochs)
    return Replay(loader, batches, task, missed_epochs=missed_epochs, hint=_faster_than_replay(loader))


def goes_by_index(loader: Any, *, like_plain: bool) -> TypeGuard[DataLoader[Any]]:
    """Whether ``loader`` is map-style, and plain or to be treated so."""
    return not isinstance(loader.dataset, IterableDataset) if like_plain else torch_loader.is_map_style(loader)


def open_pass(
    loader: Any, sampler: SkippingSampler | None = None, *, like_plain: bool = False
) -> tuple[Iterator[Any], SkippingSampler | None]:
    """Return ``iter(loader)`` and, for a map-style loader, the sampler that its indices go through."""
    if sampler is None and goes_by_index(loader, like_plain=like_plain):
        sampler = sampler_for(loader)
    if sampler is not None:
        return torch_loader.iterate_with(loader, sampler), sampler
    if exhausted := adapter_for(loader).exhausted_workers():  # in a state that was just loaded
        with dataloader.hook_in_new_workers(loader, SkipInWorker(loader.num_workers, 0, WatchRng.NOWHERE, exhausted)):
            return iter(loader), None
    return iter(loader), None


def _faster_than_replay(loader: object) -> str:
    if is_stateful(loader):
        return "Restoring the loader's state_dict() would need no replay."
    if torch_loader.has_live_workers(loader):
        return "It would be faster before the loader's first use, when its workers can skip by themselves."
    if torch_loader.is_plain(loader):
        return "With num_workers > 0 the workers would share this, and a loader with state_dict() would need no skip."
    return "A plain DataLoader, or one with state_dict(), would be faster."
