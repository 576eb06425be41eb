"""Warns of epochs that go wrong with no error: they all have the same order, or are too short after a resume."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset

from lightning_collguard._internals.compat import dataloader
from lightning_collguard._internals.utils.log import log, warn_on_error

_COMPARED_INDICES = 8
# The search for a sampler inside its wrappers is bounded, because a sampler may hold millions of objects.
_MAX_DEPTH = 4
_MAX_ITEMS = 32
_REPEATED_ORDER = (
    "warning: each epoch has the same order, though the training loader's {sampler} shuffles: its epoch is still "
    "{epoch}, since nobody calls its set_epoch(). Lightning calls that only on loader.sampler and "
    "loader.batch_sampler.sampler, and Fabric only for a loader from setup_dataloaders().\n"
    "Fix: call sampler.set_epoch(epoch) before each epoch, or give the sampler's wrapper a set_epoch() that does."
)
_EPOCHS_CHECKED = 2
_CLEARLY_SHORTER = 0.9
"""Epochs differ a little by themselves where samples are packed or bucketed."""
_SLACK = 1
"""Lightning's counts of a resumed epoch may be out by the batch that was under way, or by a prefetched one."""
_SHORT_EPOCH = (
    "warning: epoch {epoch} had {batches:,} batches, where epochs before the resume had {before:,}. The loader seems "
    "to go on from its restored state again, and so to leave out the start of the epoch.\n"
    "Fix: add ExactResume() to the Trainer's callbacks, or have the loader use a loaded state for one epoch only."
)


@dataclass
class _PassStart:
    """Describes how one pass over a loader with a shuffling sampler began."""

    data: weakref.ref[Any]
    """The dataset, since a script may make its loader anew for each epoch. For a plain list, the sampler."""
    sampler_name: str
    sampler_epoch: int
    trainer_epoch: int | None
    step: int
    indices: list[str] = field(default_factory=list)


class RepeatedOrderProbe:
    """Compares the first indices of successive passes over a training loader. One rank of the job runs it.

    A loader counts as a training loader if a step is made between two fetches of one pass, with gradients enabled.
    Only the first few fetches of each pass are watched.

    Args:
        count_steps: Returns how many steps this process has completed.
    """

    def __init__(self, count_steps: Callable[[], int]) -> None:
        self.trainer_epoch: Callable[[], int | None] = lambda: None
        """Returns a Trainer's epoch. A short loader that cycles within one epoch is expected to repeat its order."""
        self._count_steps = count_steps
        self._watched: weakref.WeakKeyDictionary[Any, _PassStart] = weakref.WeakKeyDictionary()
        """By iterator, the passes that have yet to be compared."""
        self._earlier: list[_PassStart] = []
        """The latest training pass over each dataset."""
        self._has_warned = False

    def forget(self) -> None:
        """Forget the earlier passes. After a checkpoint is loaded, an epoch may rightly be repeated."""
        self._earlier = []

    def fetch(self, fetch: Callable[[object], object], iterator: object) -> object:
        """Return ``fetch(iterator)``, and note the indices that the loader draws meanwhile."""
        if dataloader.is_fresh(iterator) and not self._has_warned:
            with warn_on_error("cannot see a loader's sampler, so a missing set_epoch() will go unreported"):
                self._begin_pass(iterator)
        start = self._watched.get(iterator) if self._watched else None
        if start is None:
            return fetch(iterator)
        if not torch.is_grad_enabled():  # a validation, even if its iterator outlives some steps
            del self._watched[iterator]
        elif len(start.indices) < _COMPARED_INDICES:
            with dataloader.noting_indices(iterator, start.indices, _COMPARED_INDICES):
                return fetch(iterator)
        elif self._count_steps() > start.step:
            del self._watched[iterator]
            self._compare(start)
        return fetch(iterator)

    def _begin_pass(self, iterator: object) -> None:
        self._watched.pop(iterator, None)
        dataset, index_sampler = dataloader.dataset_and_sampler(iterator)
        if (sampler := next(_shuffling_samplers(index_sampler), None)) is not None:
            data = weakref.ref(dataset if isinstance(dataset, Dataset) else sampler)
            name = type(sampler).__name__
            self._watched[iterator] = _PassStart(data, name, sampler.epoch, self.trainer_epoch(), self._count_steps())

    def _compare(self, start: _PassStart) -> None:
        data = start.data()
        earlier = next((each for each in self._earlier if each.data() is data), None)
        self._earlier = [each for each in self._earlier if each is not earlier and each.data() is not None] + [start]
        if earlier is None or self._has_warned or earlier.step >= start.step:
            return
        is_new_epoch = start.trainer_epoch is None or start.trainer_epoch > (earlier.trainer_epoch or 0)
        if is_new_epoch and (earlier.sampler_epoch, earlier.indices) == (start.sampler_epoch, start.indices):
            self._has_warned = True
            log(_REPEATED_ORDER.format(sampler=start.sampler_name, epoch=start.sampler_epoch))


def _shuffling_samplers(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the samplers in ``value`` that shuffle by their ``epoch``, as ``DistributedSampler`` does."""
    if type(value) in (list, tuple, dict):
        parts = list(value.values() if type(value) is dict else value) if len(value) <= _MAX_ITEMS else []
    elif hasattr(type(value), "__iter__") and not isinstance(value, Dataset):
        attributes = getattr(value, "__dict__", {})
        if attributes.get("shuffle") is True and type(attributes.get("epoch")) is int and hasattr(value, "set_epoch"):
            yield value
        parts = list(attributes.values())
    else:
        return
    for part in parts if depth < _MAX_DEPTH else ():
        yield from _shuffling_samplers(part, depth + 1)


class ShortEpochProbe:
    """Compares the first whole epochs after a resume with the earlier ones, by the Trainer's own counts.

    Args:
        total_batches: How many batches all epochs had had as training resumed.
    """

    def __init__(self, total_batches: int) -> None:
        self._total_batches = total_batches
        self._before: float | None = None
        """How many batches an epoch had before the resume, as far as that is known."""
        self._tail = 0
        """How many batches of the interrupted epoch were run after the resume."""
        self._epochs_left = _EPOCHS_CHECKED

    def epoch_ended(self, epoch: int, batches: int, total_batches: int, length: float) -> None:
        """Check an epoch that has ended by itself, and was not cut short by ``max_steps`` or a stop.

        Args:
            epoch: Its number, counted from 0.
            batches: How many it has had, including any from before the resume.
            total_batches: How many all epochs have had, this one included.
            length: How many the Trainer now expects of an epoch; infinity for a loader without a length.
        """
        ran, self._total_batches = total_batches - self._total_batches, total_batches
        if self._before is None and epoch:
            self._before = (total_batches - batches) / epoch
        elif self._before is None:  # a stream may have started again, so only its batches before the resume count
            self._before = batches if math.isfinite(length) else batches - ran
        if batches > ran + _SLACK:
            self._tail = ran
        elif self._epochs_left:
            self._epochs_left -= 1
            if self._is_short(batches, self._before, length):
                self._epochs_left = 0
                log(_SHORT_EPOCH.format(epoch=epoch, batches=batches, before=round(self._before)))

    def _is_short(self, batches: int, before: float, length: float) -> bool:
        """Whether an epoch is short for no other reason in sight, such as a larger batch size or more ranks."""
        repeats_tail = abs(batches - self._tail) <= _SLACK
        is_clearly_shorter = batches < _CLEARLY_SHORTER * min(before, length)
        if not math.isfinite(length):
            return is_clearly_shorter and repeats_tail
        return is_clearly_shorter or (repeats_tail and before == length and batches < length - _SLACK)
