"""Warns when training sees the same order in each epoch, because nobody calls a shuffling sampler's ``set_epoch``."""

from __future__ import annotations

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
_WARNING = (
    "warning: each epoch has the same order, though the training loader's {sampler} shuffles: its epoch is still "
    "{epoch}, since nobody calls its set_epoch(). Lightning calls that only on loader.sampler and "
    "loader.batch_sampler.sampler, and Fabric only for a loader from setup_dataloaders().\n"
    "Fix: call sampler.set_epoch(epoch) before each epoch, or give the sampler's wrapper a set_epoch() that does."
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
            log(_WARNING.format(sampler=start.sampler_name, epoch=start.sampler_epoch))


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
