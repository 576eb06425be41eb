"""Notices that a loader carries something from one epoch to the next that a checkpoint does not hold.

A resume inside an epoch compares its last batch with the checkpoint's record. Between two epochs there is no batch to
compare, and opening the previous epoch again could disturb the loader. So the evidence here is indirect.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from lightning_collguard.resume import attributes
from lightning_collguard.resume.loaders import adapter_for, torch_loader

_SAMPLED_ITEMS = 8


class HiddenState:
    """Remembers the integers and lists that a loader, or a map-style loader's sampler, had at first."""

    def __init__(self, loader: Any) -> None:
        roots: tuple[object, ...] = (loader,)
        if adapter_for(loader).iterates_like_torch() and not isinstance(loader.dataset, IterableDataset):
            roots = tuple(
                each for each in torch_loader.samplers_of(loader) if not torch_loader.is_library_sampler(each)
            )
        self.is_possible = bool(roots)
        members = [
            member for member in attributes.walk(roots, lambda _: False, variables=False) if member.owner is not None
        ]
        self._integers = [(member, member.value) for member in members if type(member.value) is int]
        self._lists = [
            (member, member.value, _sample(member.value))
            for member in members
            if type(member.value) in (list, np.ndarray) and _sample(member.value) is not None
        ]

    def reordered(self) -> tuple[str, ...]:
        """Return the names of the lists that have been changed in place, and have kept their length."""
        return tuple(
            _name(member)
            for member, items, before in self._lists
            if member.container.get(member.key) is items
            and (now := _sample(items)) is not None
            and before is not None
            and now[0] == before[0]
            and now != before
        )

    def counting(self, passes: int, restored: Collection[str]) -> tuple[str, ...]:
        """Return the names of the integers that may have counted the ``passes``, and that no resume restores."""
        restored_names = {path.rpartition(".")[2] for path in restored}
        return tuple(
            _name(member)
            for member, before in self._integers
            if type(now := member.container.get(member.key)) is int
            and now - before == passes
            and member.key not in restored_names
        )


def _name(member: attributes.FoundAttribute) -> str:
    return f"{type(member.owner).__name__}.{member.key}"


def _sample(items: Any) -> tuple[int, list[object]] | None:
    """Return the length of a list or a flat array, and what tells a few of its items from the others."""
    with suppress(Exception):
        some = items[:: len(items) // _SAMPLED_ITEMS + 1]
        if type(items) is list:
            return len(items), [item if type(item) in (int, str) else id(item) for item in some]
        if items.ndim == 1 and items.dtype.kind in "iuUS":
            return len(items), some.tolist()
    return None
