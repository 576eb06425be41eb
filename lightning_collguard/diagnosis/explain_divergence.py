"""The wording for ranks that diverged: what happened, and the fix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lightning_collguard.diagnosis.divergence import Branch, Divergence
from lightning_collguard.diagnosis.findings import Finding, Kind
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.protocol.messages import SIGNAL, RankView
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


def describe(divergence: Divergence) -> Finding:
    """Describe where the ranks parted, and name the guilty branch if there is one."""
    innocent = [branch for branch in divergence.branches if not any(branch is guilty for guilty in divergence.guilty)]
    culprits = [view for branch in divergence.guilty for view in branch.ranks]
    signalled = [
        view for branch in divergence.branches if branch.site and branch.site.via == SIGNAL for view in branch.ranks
    ]
    if signalled:
        culprits, summary, advice = [], _SIGNALLED.format(name_ranks(view.rank for view in signalled)), _AFTER_SIGNAL
    elif not divergence.guilty:
        summary, advice = _describe_branches(divergence.branches)
    elif len(divergence.guilty) == 1 and _called_alone(divergence.guilty[0], innocent[0]):
        summary, advice = _describe_lone_call(divergence.guilty[0])
    elif all(
        branch.site and innocent[0].site and branch.site.key == innocent[0].site.key != ""
        for branch in divergence.guilty
    ):
        summary, advice = _describe_branches(divergence.branches)
    else:
        summary, advice = _describe_skip(divergence.guilty, innocent[0])
    if divergence.earlier:
        count = f"{divergence.earlier} collective{'s' if divergence.earlier > 1 else ''}"
        summary += f" That was {count} before the hang: it paired with another call, and the ranks ran on out of step."
    step = (
        min(view.heartbeat.step for branch in divergence.branches for view in branch.ranks)
        if divergence.branches
        else 0
    )
    return Finding(
        kind=Kind.DIVERGED,
        culprits=tuple(sorted(view.rank for view in culprits)),
        headline=f"ranks diverged at step {step}",
        summary=summary,
        advice=advice,
        sites={view.rank: branch.site for branch in divergence.branches if branch.site for view in branch.ranks},
    )


def describe_resumed_apart(starts: Mapping[str, Sequence[int]]) -> Finding:
    """Describe ranks that resumed from different steps. ``starts`` gives the ranks for each starting point."""
    places = "; ".join(f"{name_ranks(ranks)} from {start}" for start, ranks in list(starts.items())[:6])
    return Finding(
        kind=Kind.DIVERGED,
        culprits=(),
        headline="ranks resumed from different steps",
        summary=f"The ranks started from different places: {places}. They will not train in step.",
        advice="Choose the checkpoint on rank 0 and broadcast its path, and check that every host can read it.",
    )


def _called_alone(guilty: Branch, innocent: Branch) -> bool:
    """Whether the guilty ranks made a call of their own, and did not only reach too early one that all would make."""
    if guilty.site is None or not guilty.called_by_user:
        return False
    return (
        guilty.site.conditional
        or not any(view.heartbeat.data_exhausted for view in guilty.ranks)
        or innocent.site is None
    )


def _describe_lone_call(branch: Branch) -> tuple[str, str]:
    """Return the summary and advice for a collective that only some ranks called."""
    assert branch.site is not None
    via = branch.site.via
    fix = next((fix for word, fix in _FIXES if word in via.lower()), "Call it on all ranks, or on none.")
    if not branch.site.conditional:
        fix += " If all ranks were meant to get here, these left the loop early or skipped a step."
    return f"Only {_who(branch)} called {via}{_where(branch)}, which waits for every rank.", fix


def _describe_skip(guilty: Sequence[Branch], innocent: Branch) -> tuple[str, str]:
    """Return the summary and advice for ranks that left out what the others did."""
    ranks = [view for branch in guilty for view in branch.ranks]
    if all(view.heartbeat.data_exhausted for view in ranks):
        what = "ran out of batches or skipped a step"
    else:
        what = "left the loop early" if all(branch.site is None for branch in guilty) else "skipped a collective"
    summary = (
        f"{sentence(name_ranks(view.rank for view in ranks))} {what} ({_counts(ranks)}), while {_who(innocent)} "
        f"went on ({_counts(innocent.ranks)}) to {_doing(innocent)}."
    )
    return summary, f"{_SAME_STEPS} A module that syncs must run on all ranks."


def _describe_branches(branches: Sequence[Branch]) -> tuple[str, str]:
    """Return the summary and advice where the evidence does not say which branch is wrong."""
    ops = {branch.site and label(branch.site.op) for branch in branches}
    if len(ops) == 1 and len({branch.site and branch.site.shape for branch in branches}) > 1:
        sizes = "; ".join(f"{branch.site.shape} on {_who(branch)}" for branch in branches[:4] if branch.site)
        summary = f"The ranks passed different sizes to the same {ops.pop()}: {sizes}."
        return summary, "Pad the tensors to one shape, and run the same modules in the same order on every rank."
    parts = "; ".join(f"{_who(branch)}: {_doing(branch)}" for branch in branches[:4])
    return f"The ranks took different branches, and nothing shows which is the wrong one. {sentence(parts)}.", (
        _SAME_BRANCH
    )


def _who(branch: Branch) -> str:
    return name_ranks(view.rank for view in branch.ranks)


def _where(branch: Branch) -> str:
    return f" at {branch.site.frames[0]}" if branch.site and branch.site.frames else ""


def _doing(branch: Branch) -> str:
    return (
        "no more collectives" if branch.site is None else f"{branch.site.via or label(branch.site.op)}{_where(branch)}"
    )


def _counts(ranks: Sequence[RankView]) -> str:
    heartbeat = min((view.heartbeat for view in ranks), key=lambda heartbeat: heartbeat.step)
    return (
        f"{heartbeat.step} steps, {heartbeat.batches} batches fetched"
        if heartbeat.batches
        else f"{heartbeat.step} steps"
    )
