"""The nearest sensible place to resume from, when the job is no longer the one that was saved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_collguard.compat.fit_loop import Counters
from lightning_collguard.resume.state import Position, ResumeState, Stored
from lightning_collguard.utils.text import name_ranks

_NO_DRAWS = "Batches are skipped by their count, but dropout and an unseeded shuffle will differ"


def pick(content: Any, rank: int, world: int) -> tuple[ResumeState | None, int, str | None]:
    """This rank's bookmark from a checkpoint's entry, the world size that it was made for, and what is amiss."""
    if content is None:
        return None, world, f"the checkpoint was saved without ExactResume. {_NO_DRAWS}"
    try:
        stored = Stored.read(content)
        leading = stored.bookmark(min(stored.ranks))
        if stored.world != world:
            cause = (
                f"the checkpoint was saved with a world size of {stored.world}, and this job's is {world}. "
                "Training goes on from the same number of samples into the epoch"
            )
            return leading.borrowed(), stored.world, cause
        # The ranks must agree on the counters, as they do in Lightning, which keeps rank 0's.
        own = replace(stored.bookmark(rank), counters=leading.counters) if rank in stored.ranks else leading.borrowed()
    except ValueError as error:
        return None, world, f"the checkpoint's ExactResume state cannot be used: {error}. {_NO_DRAWS}"
    if missing := [each for each in range(world) if each not in stored.ranks]:
        return (
            own,
            world,
            f"{name_ranks(missing)} took no part in the save, or came too late for it. There: {_NO_DRAWS.lower()}",
        )
    return own, world, None


def by_count(counters: Counters, lengths: Sequence[int | None], accumulate: int) -> ResumeState:
    """Where only Lightning's counters are known. ``lengths``: each loader's, in batches; shorter ones cycle."""
    counters = _at_batch(counters, counters.batch, accumulate)
    batch, longest = counters.batch if counters.in_epoch else 0, max((length or 0 for length in lengths), default=0)
    return ResumeState(
        counters, [Position(batch % length if length and length < longest else batch) for length in lengths]
    )


def to_loaders(
    bookmark: ResumeState, described: Sequence[dict[str, Any]], worlds: tuple[int, int], accumulate: int
) -> tuple[ResumeState, str | None]:
    """Fit the positions to the loaders as they are now. ``worlds``: the size of the job then, and now."""
    positions, counters, cause = [], bookmark.counters, None
    for index, (position, now) in enumerate(zip(bookmark.positions, described, strict=True)):
        changed = [
            name
            for name, value in now.items()
            if None not in (value, getattr(position, name)) and value != getattr(position, name)
        ]
        if worlds[0] != worlds[1]:
            changed = [name for name in changed if name != "length"]  # a stream may count only its rank's share
        if changed and not cause and not counters.over:
            cause = _describe_change(changed[0], getattr(position, changed[0]), now[changed[0]])
        if changed or worlds[0] != worlds[1]:
            sizes = (position.batch_size or 1, now["batch_size"] or 1) if "batch_size" in changed else (1, 1)
            old, new = sizes[0] * worlds[0], sizes[1] * worlds[1]
            count = (position.count - position.pending) * old // new
            if index == 0 and counters.in_epoch and not counters.over:
                counters = _at_batch(counters, counters.batch * old // new, accumulate)
            count = min(count, counters.batch) if counters.in_epoch else count
            position = replace(
                position, count=count, pending=False, before=None, fingerprint=None, state=None, state_at=0
            )
        positions.append(position)
    return replace(bookmark, counters=counters, positions=positions), cause


def _at_batch(counters: Counters, batch: int, accumulate: int) -> Counters:
    """Back to the last whole optimizer step."""
    if counters.over or not counters.in_epoch:
        return counters
    batch -= batch % accumulate
    if batch == counters.batch:
        return counters
    return replace(counters, stage="batch", batch=batch, total=max(counters.total + batch - counters.batch, batch))


def _describe_change(name: str, old: int, new: int) -> str:
    if name == "batch_size":
        return (
            f"the batch size was {old} and is now {new}. Training goes on from "
            "the same number of samples into the epoch"
        )
    what = f"the dataset's length was {old:,} and is now {new:,}"
    if name == "workers":
        what = f"the loader had num_workers={old} and now has {new}, which changes a stream's order"
    return f"{what}. As many batches are skipped, but the rest of this epoch may repeat or miss samples"
