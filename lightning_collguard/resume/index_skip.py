"""Skips a map-style loader's batches by their indices, so that no skipped sample is loaded."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from operator import length_hint
from types import GeneratorType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from lightning_collguard.guarding.probes.activity import Task
from lightning_collguard.resume import fingerprint
from lightning_collguard.resume.loaders import torch_loader, torchdata

_SEEKABLE_TYPES: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_CHUNK = 1 << 16
"""How many items are taken between two returns to Python, where a signal can be handled."""
_END = object()


def discard(iterator: Iterator[object], count: int, task: Task | None = None, per_batch: int = 1) -> int:
    """Take ``count`` items from ``iterator``, or all that it has, with no loop in Python. Return how many it had.

    This never calls ``iter()`` on it, which would rewind some iterators.

    Args:
        iterator: What to take from.
        count: How many items.
        task: Where to report the progress, in batches.
        per_batch: How many items make one batch.
    """
    taken = 0
    done_before = task.done if task else 0
    while taken < count:
        # The first item starts a generator, which may then turn out to delegate to a list.
        wanted = min(count - taken, _CHUNK if taken else 1)
        # `zip` takes one from `remaining` for each item, so its length tells any thread how far the chunk has got.
        remaining = repeat(None, wanted)
        if task is not None:
            task.poll = partial(_batches_done, done_before, taken + wanted, remaining, per_batch)
        items = map(next, repeat(iterator, wanted))
        deque(zip(items, remaining, strict=False), maxlen=0)
        taken += wanted - length_hint(remaining)
        if length_hint(remaining):
            break
        taken += _seek(iterator, count - taken)
    if task is not None:
        task.done = done_before + taken // per_batch
        task.poll = None
    return taken


def _batches_done(done_before: float, chunk_end: int, remaining: Iterator[None], per_batch: int) -> float:
    return done_before + (chunk_end - length_hint(remaining)) // per_batch


def _seek(iterator: Any, count: int) -> int:
    """Jump up to ``count`` items ahead, and return how many.

    This works where the items come straight from a list, a tuple or a range, as those of torch's samplers do.
    """
    while type(iterator) is GeneratorType:
        iterator = iterator.gi_yieldfrom
    if type(iterator) not in _SEEKABLE_TYPES:
        return 0
    count = min(count, length_hint(iterator))
    if count:
        index = iterator.__reduce__()[2] or 0  # pickle's protocol is the only way to such an iterator's index
        iterator.__setstate__(index + count)
    return count


class SkippingSampler:
    """Stands in for a loader's index sampler during one pass: skips ``batches``, and keeps the latest indices."""

    def __init__(self, loader: DataLoader[Any], batches: int = 0, task: Task | None = None) -> None:
        self.drawn = 0
        """How many batches of indices the real sampler has given, the skipped ones included."""
        self._source = torch_loader.index_source(loader)
        self._indices: Any = iter(())
        self._batches = batches
        self._task = task
        self._skip_is_due = batches > 0
        self._sample_skipper: _SampleSkipper | None = None
        prefetched = (loader.prefetch_factor or 0) * loader.num_workers
        self._recent: deque[object] = deque(maxlen=prefetched + 2)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> SkippingSampler:
        source = self._source
        if self._batches > 1 and type(source).__iter__ is BatchSampler.__iter__:
            # Skipping single indices underneath torch's BatchSampler builds no lists, and can often seek.
            source = copy.copy(source)
            self._sample_skipper = _SampleSkipper(source, self._batches - 1, self._task)
            source.sampler = self._sample_skipper
        self._indices = iter(source)
        return self

    def __next__(self) -> object:
        if self._skip_is_due:
            self.skip()
        indices = next(self._indices)
        self._recent.append(indices)
        self.drawn += 1
        return indices

    def skip(self) -> None:
        """Do the skip now, unless the loader has already caused it by asking for indices."""
        if not self._skip_is_due:
            return
        self._skip_is_due = False
        if self._sample_skipper is None:
            self.drawn = discard(self._indices, self._batches - 1, self._task)
        # The last skipped batch is drawn whole, so that it can be compared with a checkpoint's fingerprint.
        last = next(self._indices, _END)
        if self._sample_skipper is not None:
            self.drawn = self._sample_skipper.batches
        if last is not _END:
            self._recent.append(last)
            self.drawn += 1

    def indices_of(self, number: int) -> object:
        """Return the indices of the pass's batch ``number``, counted from 1; ``None`` if it is not a recent one."""
        back = self.drawn - number
        return self._recent[-1 - back] if 0 <= back < len(self._recent) else None


class StatefulSkippingSampler(SkippingSampler):
    """Stands in for the sampler of a ``StatefulDataLoader``, whose state must still show the real sampler's place."""

    def state_dict(self) -> object:
        keepers = [part for part in (self._indices, self._source) if hasattr(part, "state_dict")]
        return keepers[0].state_dict() if keepers else None

    def load_state_dict(self, state: object) -> None:
        """Refuse. torchdata asks only objects with this method for their state, and loads it into the real sampler."""
        raise RuntimeError("A sampler that stands in for one pass cannot load a state.")


def sampler_for(loader: DataLoader[Any], batches: int = 0, task: Task | None = None) -> SkippingSampler:
    """Return the stand-in that suits ``loader``."""
    return (StatefulSkippingSampler if torchdata.is_unchanged(loader) else SkippingSampler)(loader, batches, task)


def identify(batch: object, number: int, sampler: SkippingSampler | None, *, objects: bool = True) -> object:
    """Return what identifies batch ``number``: some of its indices, or without a sampler some of its values."""
    try:
        return fingerprint.sample_values(batch if sampler is None else sampler.indices_of(number), objects=objects)
    except Exception:  # an exotic batch goes unrecognised, and training goes on
        return None


class _SampleSkipper:
    """Stands in for a ``BatchSampler``'s own sampler, and leaves out the indices of its first ``batches`` batches."""

    def __init__(self, batch_sampler: BatchSampler, batches: int, task: Task | None) -> None:
        self.batches = batches
        """After ``iter()``, this is how many batches there were to skip."""
        self._sampler = batch_sampler.sampler
        self._batch_size = batch_sampler.batch_size
        self._drop_last = batch_sampler.drop_last
        self._task = task

    def __iter__(self) -> Iterator[int]:
        indices = iter(self._sampler)
        skipped = discard(indices, self.batches * self._batch_size, self._task, self._batch_size)
        self.batches, left_over = divmod(skipped, self._batch_size)
        if left_over and not self._drop_last:
            self.batches += 1
        return indices
