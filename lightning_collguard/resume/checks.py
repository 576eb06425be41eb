"""Warns, once for the whole job, when a resume is not exact or could not be checked."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from lightning_collguard._internals.store.gather import StoreGather
from lightning_collguard.resume import attributes
from lightning_collguard.resume.loaders import adapter_for, torch_loader
from lightning_collguard.resume.position import Position
from lightning_collguard.resume.restorer import Arrival
from lightning_collguard.resume.rng import RngSources
from lightning_collguard.resume.workers.draw_watch import DrawWatch
from lightning_collguard.resume.workers.pass_hooks import ROOT

_SKIPPED_DRAWS = (
    "the loader's workers draw random numbers, and the skipped batches drew none. The samples are the right ones, but "
    "their augmentation differs, unless the dataset seeds each sample itself. Train with seed_batches=True, or resume "
    "with replay=True to repeat the draws"
)
_MISSED_EPOCHS = (
    "the loader's workers draw random numbers or count epochs, and as persistent workers they had done so in earlier "
    "epochs, of which the checkpoint has no record. Their order or augmentation differs. Train with seed_batches=True"
)
_NEW_WORKERS_DRAW = (
    "the loader had {}, and it draws random numbers as it makes a batch. Its augmentation differs, unless the dataset "
    "seeds each sample itself. Resume with the same workers, or train with seed_batches=True"
)
_NEW_WORKERS_ORDER = (
    "the loader had {}, and batch {:,} is not the one that the checkpoint recorded, so the rest of this epoch may "
    "repeat or miss samples. Resume with the same workers, and check that the data has not changed"
)
_SHIFTED_DRAWS = (
    "the loader had {}. It draws from torch's generator at each epoch's start, but with persistent workers only at the "
    "first. So a shuffle and dropout may differ, and this epoch may repeat or miss samples. Resume with the same "
    "persistent_workers"
)
_OUT_OF_REACH = (
    "the loader's generator {} lies too deep in its attributes, or among too many others, to be saved, so what is "
    "drawn from it may differ. Make it an attribute of the dataset too, or draw from a global generator"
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
NEW_WORKERS = "workers"
"""Three topics that follow from most other causes."""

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
        if self._has_warned and topic in (ORDER_CHANGED, ENDED_EARLY, NEW_WORKERS):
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
        watch: Looks for random draws in the making of batches, if those could differ.
        missed_epochs: The loader's persistent workers have missed earlier epochs.
        new_workers: The result of :func:`check_loader`.
    """

    def __init__(
        self,
        notices: Notices,
        position: Position,
        *,
        is_over: bool,
        watch: DrawWatch | None,
        missed_epochs: bool,
        new_workers: str | None,
    ) -> None:
        self.later_passes = 0
        """How many passes have begun after the resumed one."""
        self._notices = notices
        self._position = position
        self._is_over = is_over
        self._watch = watch
        self._new_workers = new_workers
        self._warning_if_drawn: tuple[str, str] | None = None
        if new_workers:
            self._warning_if_drawn = (NEW_WORKERS, _NEW_WORKERS_DRAW.format(new_workers))
        elif missed_epochs or not is_over:
            self._warning_if_drawn = ("augmented", _MISSED_EPOCHS if missed_epochs else _SKIPPED_DRAWS)
        self._doubts_next_pass = is_over and position.state is None
        """No batch was compared, so only the start of the next pass can show that something was lost."""

    def on_arrival(self, arrival: Arrival) -> None:
        """Warn of what the restorer found at the position."""
        position = self._position
        was_recorded = position.has_details and not position.adapted  # for this very rank and loader
        if arrival is Arrival.ENDED_EARLY:
            reason = f"the loader ended before batch {position.fetched:,}, so training goes on with the next epoch"
            self._notices.inexact(ENDED_EARLY, reason)
        elif arrival is Arrival.OTHER_BATCH and self._new_workers and not self._is_over:
            self._notices.inexact(NEW_WORKERS, _NEW_WORKERS_ORDER.format(self._new_workers, position.fetched))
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
        drew = self._watch is not None and self._watch.drew
        if drew and self._warning_if_drawn:
            self._notices.inexact(*self._warning_if_drawn)
            self._warning_if_drawn = None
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


def check_loader(notices: Notices, loader: Any, saved: Position, sources: RngSources) -> str | None:
    """Warn of what in the loader itself, as it is now, keeps a resume at ``saved`` from being exact.

    Returns:
        How a ``DataLoader``'s workers have changed, if they have. It completes "the loader had ...".
    """
    if getattr(loader, "in_order", True) is False:
        notices.inexact("in_order", "with in_order=False a loader's order depends on its workers' timing")
    # Not isinstance(), which is also true of a wrapper that poses as the loader inside it, as Accelerate's does.
    if not issubclass(type(loader), DataLoader) or not saved.has_details or saved.rng_at_iter is None:
        return None
    is_stream, change = isinstance(loader.dataset, IterableDataset), None
    if (was_persistent := ROOT in saved.workers_rng_at_start) != torch_loader.keeps_workers(loader):
        change = f"persistent_workers={was_persistent} and now has {not was_persistent}"
        if _uses_torchs_generator(loader, saved):
            notices.inexact(NEW_WORKERS, _SHIFTED_DRAWS.format(change))
    if (workers := saved.shape.workers) is not None and workers != loader.num_workers:
        change = f"num_workers={workers} and now has {loader.num_workers}"
        if is_stream and max(workers, loader.num_workers) > 1:
            notices.inexact(NEW_WORKERS, f"the loader had {change}, which changes a stream's order")
    # A stream's last batch is compared by its values, and a loader's own state should hold its generators.
    if not is_stream and saved.state is None and (path := sources.first_out_of_reach()):
        notices.unchecked(_OUT_OF_REACH.format(path.partition(".")[2]))
    return change


def _uses_torchs_generator(loader: DataLoader[Any], saved: Position) -> bool:
    """Whether the loader shuffles, or the steps may draw from torch's generator. Two fetches show if they do not."""
    if any(isinstance(each, torch_loader.RANDOM_SAMPLERS) for each in torch_loader.samplers_of(loader)):
        return True
    first, last = ((states or {}).get("torch") for states in (saved.rng_at_first_fetch, saved.rng_at_last_fetch))
    return saved.trained < 2 or first != last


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
