"""Finds the nearest sensible place to resume from when the world size, batch size or dataset has changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lightning_collguard._internals.utils.text import name_ranks
from lightning_collguard.resume.position import LoaderShape, Position
from lightning_collguard.resume.state import Counters, NextAction, ResumeState
from lightning_collguard.resume.stored import StoredStates

_WITHOUT_GENERATORS = "Batches are skipped by their count, but dropout and an unseeded shuffle will differ"
_RESEEDED = (
    "There, the position is taken from another rank and the random generators are reseeded, so dropout and an unseeded "
    "shuffle will differ"
)
_SAME_SAMPLE = "Training goes on from the same number of samples into the epoch"


class ChosenState(NamedTuple):
    """Holds what one rank resumes from."""

    state: ResumeState | None
    """``None``: only Lightning's own counters are known."""
    saved_world_size: int
    world_size: int
    inexact_reason: str | None = None


def choose_state(content: object, rank: int, world_size: int) -> ChosenState:
    """Return this rank's state from a checkpoint's entry, or the best substitute. ``content`` may be ``None``."""
    cause = "the checkpoint was saved without ExactResume"
    if content is not None:
        try:
            return choose_from(StoredStates.read(content), rank, world_size)
        except ValueError as error:
            cause = f"the checkpoint's ExactResume state cannot be used: {error}"
    return ChosenState(None, world_size, world_size, f"{cause}. {_WITHOUT_GENERATORS}")


def choose_from(entry: StoredStates, rank: int, world_size: int, *, own_counters: bool = False) -> ChosenState:
    """Return this rank's state, or one made from the lowest rank's. Raises ``ValueError`` if that is damaged.

    Without ``own_counters``, all ranks get the same counters, as they do in a Trainer, which keeps rank 0's.
    """
    first = entry.state_of(min(entry.ranks))
    if entry.world_size != world_size:
        reason = f"the checkpoint was saved with a world size of {entry.world_size}, and this job's is {world_size}"
        return ChosenState(first.for_another_rank(rank), entry.world_size, world_size, f"{reason}. {_SAME_SAMPLE}")
    own = entry.state_of(rank) if rank in entry.ranks else first.for_another_rank(rank)
    own = own if own_counters else replace(own, counters=first.counters)
    missing = [other for other in range(world_size) if other not in entry.ranks]
    if not missing:
        return ChosenState(own, world_size, world_size)
    reason = f"{name_ranks(missing)} took no part in the save, or came too late for it"
    return ChosenState(own, world_size, world_size, f"{reason}. {_RESEEDED}")


def from_counters(state: ResumeState, lengths: Sequence[int | None], accumulate: int) -> ResumeState:
    """Return ``state`` with positions that are worked out from its counters alone.

    Args:
        state: Its own positions are missing, or are for other loaders.
        lengths: Each loader's, in batches. The shorter ones cycle.
        accumulate: The Trainer's ``accumulate_grad_batches``.
    """
    counters = _move_to_batch(state.counters, state.counters.batch, accumulate)
    batch = counters.batch if counters.in_epoch else 0
    longest = max((length or 0 for length in lengths), default=0)
    positions = [Position(fetched=batch % length if length and length < longest else batch) for length in lengths]
    return replace(state, counters=counters, positions=positions)


def fit_to_loaders(
    state: ResumeState, shapes: Sequence[LoaderShape], chosen: ChosenState, accumulate: int
) -> tuple[ResumeState, str | None]:
    """Return ``state`` scaled to the loaders as they are now, and a description of the first change in them."""
    counters = state.counters
    positions = []
    reason = None
    world_changed = chosen.saved_world_size != chosen.world_size
    for index, (position, shape) in enumerate(zip(state.positions, shapes, strict=True)):
        changes = _changes(position.shape, shape)
        if world_changed:
            changes.pop("length", None)  # a stream may count only its rank's share
        if changes and not reason and not counters.pass_ended:
            reason = _describe_first(changes)
        if changes or world_changed:
            old_batch_size, new_batch_size = changes.get("batch_size", (1, 1))
            old_samples = (old_batch_size or 1) * chosen.saved_world_size
            new_samples = (new_batch_size or 1) * chosen.world_size
            if index == 0:
                counters = _move_to_batch(counters, counters.batch * old_samples // new_samples, accumulate)
            fetched = position.trained * old_samples // new_samples
            if counters.in_epoch:
                fetched = min(fetched, counters.batch)
            position = position.for_other_batches()._replace(fetched=fetched, prefetched=False)
        positions.append(position)
    return replace(state, counters=counters, positions=positions), reason


def _changes(saved: LoaderShape, current: LoaderShape) -> dict[str, tuple[int, int]]:
    """Return the old and the new value of each field that is known on both sides, and differs."""
    return {
        name: (old, new)
        for name, old, new in zip(LoaderShape._fields, saved, current, strict=True)
        if old is not None and new is not None and old != new
    }


def _move_to_batch(counters: Counters, batch: int, accumulate: int) -> Counters:
    """Return the counters at the last whole optimizer step up to ``batch``. Outside a pass they stay as they are."""
    if counters.pass_ended or not counters.in_epoch:
        return counters
    batch -= batch % accumulate
    if batch == counters.batch:
        return counters
    total_batches = max(counters.total_batches + batch - counters.batch, batch)
    return replace(counters, stage=NextAction.BATCH, batch=batch, total_batches=total_batches)


def _describe_first(changes: dict[str, tuple[int, int]]) -> str:
    name, (old, new) = next(iter(changes.items()))
    if name == "batch_size":
        return f"the batch size was {old} and is now {new}. {_SAME_SAMPLE}"
    if name == "workers":
        change = f"the loader had num_workers={old} and now has {new}, which changes a stream's order"
    else:
        change = f"the dataset's length was {old:,} and is now {new:,}"
    return f"{change}. The same number of batches is skipped, but the rest of this epoch may repeat or miss samples"
