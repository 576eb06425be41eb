"""Notices that a loader carries something from one epoch to the next that a checkpoint does not hold.

A resume inside an epoch compares its last batch with the checkpoint's record. Between two epochs there is no batch to
compare, and opening the previous epoch again could disturb the loader. So the evidence here is indirect.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from lightning_collguard.resume import attributes, state_reader
from lightning_collguard.resume.loaders import torchdata
from lightning_collguard.resume.position import PassDetails

_SAMPLED_ITEMS = 8
_FIX = "Derive each epoch's order from a seed and set_epoch(), or give the loader a state_dict()"


class HiddenState:
    """Remembers the integers and lists that a loader, or a map-style loader's sampler, had at first."""

    def __init__(self, loader: Any) -> None:
        roots: tuple[object, ...] = (loader,)
        if state_reader.acts_plain(loader) and not isinstance(loader.dataset, IterableDataset):
            roots = tuple(each for each in torchdata.samplers_of(loader) if not torchdata.is_library_sampler(each))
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

    def reordered(self) -> list[str]:
        """Return the names of the lists that have been changed in place, and have kept their length."""
        return [
            _name(member)
            for member, items, before in self._lists
            if member.container.get(member.key) is items
            and (now := _sample(items)) is not None
            and before is not None
            and now[0] == before[0]
            and now != before
        ]

    def counting(self, passes: int, restored: Collection[str]) -> list[str]:
        """Return the names of the integers that may have counted the ``passes``, and that no resume restores."""
        restored_names = {path.rpartition(".")[2] for path in restored}
        return [
            _name(member)
            for member, before in self._integers
            if type(now := member.container.get(member.key)) is int
            and now - before == passes
            and member.key not in restored_names
        ]


def doubt_about(saved: PassDetails, first_fingerprints: Sequence[str]) -> str | None:
    """Return why the pass after ``saved`` may not be the unbroken run's, given how it has begun so far."""
    if saved.reordered:
        return f"{saved.reordered[0]} is reordered in place, so an epoch's order depends on the earlier ones. {_FIX}"
    if not saved.run_fingerprints or list(first_fingerprints) != saved.run_fingerprints:
        return None
    begins_again = "this epoch begins with the same batches as the run's first"
    if saved.first_fingerprints and saved.first_fingerprints[0] != saved.run_fingerprints[0]:
        return f"{begins_again}, though the previous one did not, so the loader seems to have started afresh. {_FIX}"
    if saved.counting:
        return f"{begins_again}, and {saved.counting[0]}, which seems to count epochs, was not restored. {_FIX}"
    return None


def _name(member: attributes.Member) -> str:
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
