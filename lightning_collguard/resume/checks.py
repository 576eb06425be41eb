"""Warns, once for the whole job, when a resume is not exact or could not be checked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from lightning_collguard._internals.store.gather import StoreGather
from lightning_collguard.resume import attributes
from lightning_collguard.resume.loaders import adapter_for, torch_loader
from lightning_collguard.resume.position import Position
from lightning_collguard.resume.restorer import Arrival
from lightning_collguard.resume.workers.draw_watch import DrawWatch

_SKIPPED_DRAWS = (
    "the loader's workers draw random numbers, and the skipped batches drew none. The samples are the right ones, but "
    "their augmentation differs, unless the dataset seeds each sample itself. Train with seed_batches=True, or resume "
    "with replay=True to repeat the draws"
)
_MISSED_EPOCHS = (
    "the loader's workers draw random numbers or count epochs, and as persistent workers they had done so in earlier "
    "epochs, of which the checkpoint has no record. Their order or augmentation differs. Train with seed_batches=True"
)
_REORDERED = (
    "batch {:,} is not the one that the checkpoint recorded, so the data or its order has changed, and the rest of "
    "this epoch may repeat or miss samples. Check the dataset's files and seeds; a shuffle needs a seeded generator of "
    "its own, and random augmentation in workers needs seed_batches=True"
)
_INCOMPLETE_STATE = (
    "after its state was loaded, the loader's batch {:,} is not the one that the checkpoint recorded. Either the data "
    "or its order has changed, or the state_dict() lacks something, such as a shuffle buffer or a generator. Then "
    "resume with replay=True, which does not use that state"
)
_UNREADABLE = (
    "the loader's batches hold nothing that can be compared with the checkpoint's record without waiting for a device. "
    "Put a CPU tensor, a number or a string among a batch's first parts, such as the samples' ids"
)
_FIX = "Derive each epoch's order from a seed and set_epoch(), or give the loader a state_dict()"


ORDER_CHANGED = "order"
ENDED_EARLY = "short"
"""Two topics that follow from most other causes."""

_SAMPLED_ITEMS = 8
_TOPIC_LENGTH = 40
"""Reasons that begin alike for this many characters are one topic, so that the ranks give one warning for them."""


class Notices:
    """Logs each topic on the first rank that raises it, and leaves out what an earlier warning has explained."""

    def __init__(self, gather: Callable[[], StoreGather]) -> None:
        self._gather = gather
        self._has_warned = False

    def inexact(self, topic: str, reason: str) -> None:
        """Warn that the resume is not exact. ``reason`` gives the cause, and the fix if there is one."""
        if self._has_warned and topic in (ORDER_CHANGED, ENDED_EARLY):
            return
        self._has_warned = True
        self._gather().log_once(topic, f"warning: this resume is not exact: {reason}.")

    def all_inexact(self, reasons: Iterable[str | None]) -> None:
        """Warn of each of ``reasons`` that is not ``None``."""
        for reason in filter(None, reasons):
            self.inexact(reason[:_TOPIC_LENGTH], reason)

    def unchecked(self, reason: str) -> None:
        """Warn that the resumed batches could not be compared with the checkpoint's record."""
        if not self._has_warned:
            self._gather().log_once("unchecked", f"warning: this resume could not be checked: {reason}.")


class ResumeCheck:
    """Judges one resume of one loader. Some signs show only in later fetches.

    Args:
        notices: Where to warn.
        position: Where the loader was taken.
        is_over: That pass will be asked for no more batches.
        workers: Watches the loader's workers for random draws, if theirs could differ.
        missed_epochs: Those are persistent workers that have missed earlier epochs.
    """

    def __init__(
        self, notices: Notices, position: Position, *, is_over: bool, workers: DrawWatch | None, missed_epochs: bool
    ) -> None:
        self.later_passes = 0
        """How many passes have begun after the resumed one."""
        self._notices = notices
        self._position = position
        self._is_over = is_over
        self._workers = workers
        self._reason_if_workers_draw = _MISSED_EPOCHS if missed_epochs else _SKIPPED_DRAWS
        self._draws_matter = missed_epochs or not is_over
        self._doubts_next_pass = is_over and position.state is None
        """No batch was compared, so only the start of the next pass can show that something was lost."""

    def on_arrival(self, arrival: Arrival) -> None:
        """Warn of what the restorer found at the position."""
        position = self._position
        was_recorded = position.has_details and not position.adapted  # for this very rank and loader
        if arrival is Arrival.ENDED_EARLY:
            reason = f"the loader ended before batch {position.fetched:,}, so training goes on with the next epoch"
            self._notices.inexact(ENDED_EARLY, reason)
        elif arrival is Arrival.OTHER_BATCH:
            workers_drew = self._check_workers()  # first, since it would explain the difference
            reason = (_REORDERED if position.state is None else _INCOMPLETE_STATE).format(position.fetched)
            if not self._is_over:
                self._notices.inexact(ORDER_CHANGED, reason)
            elif not workers_drew:  # the next epoch may well be right
                self._notices.unchecked(reason)
        elif position.fetched and position.fingerprint is None and was_recorded and not self._is_over:
            self._notices.unchecked(_UNREADABLE)

    def _check_workers(self) -> bool:
        """Warn if the workers have drawn other random numbers than before, and return whether they have drawn any."""
        drew = self._workers is not None and self._workers.drew
        if drew and self._draws_matter:
            self._draws_matter = False
            self._notices.inexact("augmented", self._reason_if_workers_draw)
        return drew

    def after_fetch(self, number: int, first_fingerprints: Sequence[str]) -> None:
        """Look at the current pass, which has just yielded its batch ``number``, counted from 1."""
        self._check_workers()
        if self.later_passes != 1 or not self._doubts_next_pass:
            return
        doubt = _doubt_about(self._position, tuple(first_fingerprints))
        if doubt:
            self._notices.unchecked(doubt)
        self._doubts_next_pass = not doubt and number <= len(first_fingerprints)


def _doubt_about(saved: Position, first_fingerprints: tuple[str, ...]) -> str | None:
    """Return why the pass after ``saved`` may not be the unbroken run's, given how it has begun so far."""
    if saved.reordered:
        return f"{saved.reordered[0]} is reordered in place, so an epoch's order depends on the earlier ones. {_FIX}"
    if not saved.run_fingerprints or first_fingerprints != saved.run_fingerprints:
        return None
    begins_again = "this epoch begins with the same batches as the run's first"
    if saved.first_fingerprints and saved.first_fingerprints[0] != saved.run_fingerprints[0]:
        return f"{begins_again}, though the previous one did not, so the loader seems to have started afresh. {_FIX}"
    if saved.counting:
        return f"{begins_again}, and {saved.counting[0]}, which seems to count epochs, was not restored. {_FIX}"
    return None


class HiddenState:
    """Notices that a loader carries something from one epoch to the next that a checkpoint does not hold.

    A resume inside an epoch compares its last batch with the checkpoint's record. Between two epochs there is no batch
    to compare, and opening the previous epoch again could disturb the loader. So the evidence here is indirect: the
    integers and lists that a loader, or a map-style loader's sampler, had at first.
    """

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
