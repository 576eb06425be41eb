"""A fork in words: what happened, and the fix."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_collguard.diagnosis.divergence import Fork, Side
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.protocol.messages import SIGNAL, Seen, Verdict
from lightning_collguard.utils.text import name_ranks, sentence

_FIXES = (
    ("save_checkpoint", "Call it on all ranks; Lightning writes the file from rank 0 by itself."),
    ("fabric.save", "Call it on all ranks; Fabric writes the file from rank 0 by itself."),
    ("log_dir", "It broadcasts. Read it on all ranks, or use trainer.logger.log_dir."),
    ("sync_dist", "Log it on all ranks, or pass rank_zero_only=True in place of sync_dist=True."),
    ("metric", "Compute it on all ranks, or build the metric with sync_on_compute=False."),
    ("full_", "Gather on all ranks, and use the result only where you need it."),
    ("state_dict", "A sharded state_dict() gathers. Call it on all ranks, and use the result only where you need it."),
)
_SAME_BRANCH = (
    "Make every rank take the same branch. Where it depends on a value, such as a loss or a monitored metric, "
    "reduce that first (sync_dist=True, or strategy.reduce_boolean_decision)."
)
_SIGNALLED = (
    "Lightning's handler of SIGTERM or SLURM's requeue signal calls a collective. On {} it ran while the others were "
    "at another point of the step, or had no signal."
)
_AFTER_SIGNAL = "No rank's code is at fault. Start the job again from its latest checkpoint."
_SAME_STEPS = (
    "Give every rank the same number of batches and backward passes: pad or trim the data (DistributedSampler, "
    "limit_train_batches), multiply an unwanted loss by 0 instead of skipping it, and agree on any early exit."
)


def describe(fork: Fork) -> Verdict:
    """A verdict that is not yet fatal."""
    innocent = [side for side in fork.sides if not any(side is guilty for guilty in fork.guilty)]
    culprits = [seen for side in fork.guilty for seen in side.ranks]
    signalled = [seen for side in fork.sides if side.site and side.site.via == SIGNAL for seen in side.ranks]
    if signalled:
        culprits, summary, advice = [], _SIGNALLED.format(name_ranks(seen.rank for seen in signalled)), _AFTER_SIGNAL
    elif not fork.guilty:
        summary, advice = _undecided(fork.sides)
    elif len(fork.guilty) == 1 and _called_alone(fork.guilty[0], innocent[0]):
        summary, advice = _alone(fork.guilty[0])
    elif all(side.site and innocent[0].site and side.site.key == innocent[0].site.key != "" for side in fork.guilty):
        summary, advice = _undecided(fork.sides)
    else:
        summary, advice = _left_path(fork.guilty, innocent[0])
    if fork.earlier:
        count = f"{fork.earlier} collective{'s' if fork.earlier > 1 else ''}"
        summary += f" That was {count} before the hang: it paired with another call, and the ranks ran on out of step."
    step = min(seen.beat.step for side in fork.sides for seen in side.ranks) if fork.sides else 0
    return Verdict(
        kind="diverged",
        culprits=tuple(sorted(seen.rank for seen in culprits)),
        fatal=False,
        headline=f"ranks diverged at step {step}",
        summary=summary,
        advice=advice,
        sites={seen.rank: side.site for side in fork.sides if side.site for seen in side.ranks},
    )


def _called_alone(guilty: Side, innocent: Side) -> bool:
    """As opposed to having reached, too early, a call that all ranks would make."""
    if guilty.site is None or not guilty.asked:
        return False
    return guilty.site.conditional or not any(seen.beat.spent for seen in guilty.ranks) or innocent.site is None


def _alone(side: Side) -> tuple[str, str]:
    assert side.site is not None
    via = side.site.via
    fix = next((fix for word, fix in _FIXES if word in via.lower()), "Call it on all ranks, or on none.")
    if not side.site.conditional:
        fix += " If all ranks were meant to get here, these left the loop early or skipped a step."
    return f"Only {_who(side)} called {via}{_where(side)}, which waits for every rank.", fix


def _left_path(guilty: Sequence[Side], innocent: Side) -> tuple[str, str]:
    ranks = [seen for side in guilty for seen in side.ranks]
    if all(seen.beat.spent for seen in ranks):
        what = "ran out of batches or skipped a step"
    else:
        what = "left the loop early" if all(side.site is None for side in guilty) else "skipped a collective"
    summary = (
        f"{sentence(name_ranks(seen.rank for seen in ranks))} {what} ({_counts(ranks)}), while {_who(innocent)} "
        f"went on ({_counts(innocent.ranks)}) to {_doing(innocent)}."
    )
    return summary, f"{_SAME_STEPS} A module that syncs must run on all ranks."


def _undecided(sides: Sequence[Side]) -> tuple[str, str]:
    ops = {side.site and label(side.site.op) for side in sides}
    if len(ops) == 1 and len({side.site and side.site.shape for side in sides}) > 1:
        sizes = "; ".join(f"{side.site.shape} on {_who(side)}" for side in sides[:4] if side.site)
        summary = f"The ranks passed different sizes to the same {ops.pop()}: {sizes}."
        return summary, "Pad the tensors to one shape, and run the same modules in the same order on every rank."
    parts = "; ".join(f"{_who(side)}: {_doing(side)}" for side in sides[:4])
    return f"The ranks took different branches, and nothing shows which is the wrong one. {sentence(parts)}.", (
        _SAME_BRANCH
    )


def _who(side: Side) -> str:
    return name_ranks(seen.rank for seen in side.ranks)


def _where(side: Side) -> str:
    return f" at {side.site.frames[0]}" if side.site and side.site.frames else ""


def _doing(side: Side) -> str:
    return "no more collectives" if side.site is None else f"{side.site.via or label(side.site.op)}{_where(side)}"


def _counts(ranks: Sequence[Seen]) -> str:
    beat = min((seen.beat for seen in ranks), key=lambda beat: beat.step)
    return f"{beat.step} steps, {beat.batches} batches fetched" if beat.batches else f"{beat.step} steps"
