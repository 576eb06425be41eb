"""Skipping a map-style loader's batches by their indices, so that no skipped sample is loaded."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from operator import length_hint
from types import GeneratorType
from typing import Any

from torch.utils.data import BatchSampler

from lightning_collguard.compat import loader_control
from lightning_collguard.probes.activity import Task

_SEEKABLE: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_CHUNK = 1 << 16


def discard(iterator: Iterator[Any], count: int, task: Task | None = None, per_batch: int = 1) -> int:
    """Take ``count`` items from ``iterator``, or all that it has, at the speed of C. Returns how many it had.

    Never calls ``iter()`` on it, which would rewind some iterators.
    """
    taken, base = 0, task.done if task else 0
    while taken < count:
        # The first item starts a generator, which may then turn out to delegate to a list.
        wanted = min(count - taken, _CHUNK if taken else 1)
        tally = repeat(None, wanted)
        if task is not None:
            task.poll = partial(_progress, base, taken + wanted, tally, per_batch)
        deque(zip(map(next, repeat(iterator, wanted)), tally, strict=False), maxlen=0)
        taken += wanted - length_hint(tally)
        if length_hint(tally):
            break
        taken += _seek(iterator, count - taken)
    if task is not None:
        task.done, task.poll = base + taken // per_batch, None
    return taken


def _progress(base: float, end: int, tally: Iterator[None], per_batch: int) -> float:
    return base + (end - length_hint(tally)) // per_batch


def _seek(iterator: Any, count: int) -> int:
    """Jump ahead where the items come straight from a list or a range, as those of torch's samplers do."""
    while type(iterator) is GeneratorType:
        iterator = iterator.gi_yieldfrom
    count = min(count, length_hint(iterator)) if type(iterator) in _SEEKABLE else 0
    if count:
        iterator.__setstate__((iterator.__reduce__()[2] or 0) + count)
    return count


class SkippingSampler:
    """Stands in for a loader's index sampler during one pass: skips ``batches``, and remembers the latest."""

    def __init__(self, loader: Any, batches: int = 0, task: Task | None = None) -> None:
        self._source, self._batches, self._task = loader_control.index_source(loader), batches, task
        self._recent: deque[Any] = deque(maxlen=(loader.prefetch_factor or 0) * loader.num_workers + 2)
        self._positioned = not batches
        self._samples: _Samples | None = None
        self.drawn = 0

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> SkippingSampler:
        source = self._source
        if self._batches > 1 and type(source).__iter__ is BatchSampler.__iter__:
            source = copy.copy(source)
            source.sampler = self._samples = _Samples(source, self._batches - 1, self._task)
        self._indices = iter(source)
        return self

    def __next__(self) -> Any:
        if not self._positioned:
            self.position()
        self._recent.append(next(self._indices))
        self.drawn += 1
        return self._recent[-1]

    def position(self) -> None:
        """Do the skip now, if the loader has not yet asked for indices."""
        if self._positioned:
            return
        self._positioned = True
        if self._samples is None:
            self.drawn = discard(self._indices, self._batches - 1, self._task)
        last = next(self._indices, self)
        if self._samples is not None:
            self.drawn = self._samples.batches
        if last is not self:
            self._recent.append(last)
            self.drawn += 1

    def indices_of(self, number: int) -> Any:
        """Those of the pass's batch ``number``, counted from 1, while it is recent."""
        back = self.drawn - number
        return self._recent[-1 - back] if 0 <= back < len(self._recent) else None


class _Samples:
    """A batch sampler's sampler, less its first ``batches`` batches."""

    def __init__(self, batcher: BatchSampler, batches: int, task: Task | None) -> None:
        self._sampler, self._size, self._drop_last = batcher.sampler, batcher.batch_size, batcher.drop_last
        self._task = task
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        indices = iter(self._sampler)
        whole, rest = divmod(discard(indices, self.batches * self._size, self._task, self._size), self._size)
        self.batches = whole + bool(rest and not self._drop_last)
        return indices
