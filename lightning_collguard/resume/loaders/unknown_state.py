"""Tells whether the user has loaded a state into a loader of no known library, for ``fast_forward``.

Such a loader does not say so, and skipping it a second time would silently lose batches. So this fetches one batch,
and sees how far the counters in the loader's ``state_dict()`` had already got.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain, islice, repeat
from typing import Any

from lightning_collguard.resume.loaders import torch_loader

_MAX_SEARCHED_LIST = 64
"""A longer list in a loader's state is data, such as a shuffled order, and holds no counter."""
_NOT_A_POSITION = re.compile(r"epoch|seed|rng|random|generator", re.IGNORECASE)


class OpenedLoader:
    """Stands in for a stateful loader whose pass it has begun. It still yields all of that pass."""

    def __init__(self, loader: Any) -> None:
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict
        before = dict(_counters(deepcopy(loader.state_dict())))
        rest = map(next, repeat(iter(loader)))  # this never calls iter() again, which could rewind the loader
        first = list(islice(rest, 1))
        self._batches = chain(first, rest) if first else iter(())
        if first:
            behind = _batches_behind(before, dict(_counters(loader.state_dict())))
            length = torch_loader.length(loader)
            self.was_restored = behind > 0 and (length is None or behind < length)
        else:  # it was restored to the epoch's end, or is empty
            self.was_restored = any(before.values())

    def __iter__(self) -> Iterator[Any]:
        return self._batches


def _batches_behind(before: dict[str, int], after: dict[str, int]) -> int:
    """Estimate how many batches a loader had behind it, from its counters before and after one fetch.

    A counter that went from 12 to 16 had 3 behind it. One that fell was reset by a new epoch.
    """
    moved = [(before[path], after[path]) for path in before.keys() & after.keys() if before[path] != after[path]]
    return min((old // (new - old) if new > old else 0 for old, new in moved), default=0)


def _counters(state: Any, path: str = "") -> Iterator[tuple[str, int]]:
    """Yield the path and value of each integer in a loader's state that could count samples or batches."""
    items: Iterable[tuple[object, object]] = ()
    if isinstance(state, Mapping):
        items = state.items()
    elif isinstance(state, list | tuple):
        items = enumerate(state) if len(state) <= _MAX_SEARCHED_LIST else ()
    else:
        with suppress(TypeError):
            yield path, operator.index(state)
    for key, value in items:
        if not _NOT_A_POSITION.search(str(key)):
            yield from _counters(value, f"{path}/{key}")
