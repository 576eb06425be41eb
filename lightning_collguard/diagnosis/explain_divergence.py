"""Put a divergence of the ranks into words: what happened, and the fix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lightning_collguard._internals.utils.text import counted, name_ranks, sentence
from lightning_collguard.diagnosis import causes
from lightning_collguard.diagnosis.branches import MAX_NAMED, Divergence
from lightning_collguard.diagnosis.callers import SAME_LOSS
from lightning_collguard.diagnosis.causes import Cause
from lightning_collguard.diagnosis.findings import Finding, VerdictKind
from lightning_collguard.diagnosis.operations import label

_SAME_BRANCH = (
    "Make every rank take the same branch. Where it depends on a value, such as a loss or a monitored metric, "
    "reduce that value across the ranks first (sync_dist=True, or strategy.reduce_boolean_decision)."
)


def describe(divergence: Divergence) -> Finding:
    """Describe where the ranks parted, and name the guilty branch if there is one."""
    guilty, summary, advice, earlier_call = causes.find(divergence) or _describe_branches(divergence)
    if divergence.earlier:
        count = counted(divergence.earlier, "collective")
        summary += (
            f" That was {count} before the hang: it paired with another call, "
            "and from then on the ranks' collectives did not match."
        )
    if differences := [each for name, each in divergence.different_settings().items() if name not in summary]:
        summary += f" The ranks' set-up differs: {'; '.join(differences[:MAX_NAMED])}."
    if SAME_LOSS not in advice and (searching := _in_lbfgs_unseen(divergence)):
        summary += f" LBFGS is running on {name_ranks(searching)}, and may call its closure more often on some ranks."
        advice += f" If that is the cause: {SAME_LOSS}"
    sites = {view.rank: branch.site for branch in divergence.branches if branch.site for view in branch.ranks}
    if earlier_call is not None:
        sites.update({view.rank: earlier_call for branch in guilty for view in branch.ranks})
    views = [view for branch in divergence.branches for view in branch.ranks]
    # A rank that died or fell silent between heartbeats got further than its last one says.
    current = [view for view in views if view.fresh or view.wait or not view.running]
    step = min((view.heartbeat.step for view in current or views), default=0)
    return Finding(
        kind=VerdictKind.DIVERGED,
        culprits=() if divergence.incomplete else tuple(sorted(view.rank for each in guilty for view in each.ranks)),
        headline=f"ranks diverged at step {step}",
        summary=summary,
        advice=advice,
        sites=sites,
    )


def describe_resumed_apart(starts: Mapping[str, Sequence[int]]) -> Finding:
    """Describe ranks that resumed from different steps. ``starts`` gives the ranks for each starting point."""
    places = "; ".join(f"{name_ranks(ranks)} from {start}" for start, ranks in list(starts.items())[:6])
    return Finding(
        kind=VerdictKind.DIVERGED,
        culprits=(),
        headline="ranks resumed from different steps",
        summary=f"The ranks resumed training from different points: {places}. Their step counts will not match.",
        advice="Choose the checkpoint on rank 0 and broadcast its path, and check that every host can read it.",
    )


def _in_lbfgs_unseen(divergence: Divergence) -> list[int]:
    """Return the ranks that are now inside LBFGS, and whose call was recorded with no stack, as on a GPU."""
    return [
        view.rank
        for branch in divergence.branches
        if branch.site and not branch.site.key
        for view in branch.ranks
        if view.evidence and any("optim/lbfgs.py:" in frame.replace("\\", "/") for frame in view.evidence.stack)
    ]


def _describe_branches(divergence: Divergence) -> Cause:
    """Say what each branch did, where the evidence does not show why."""
    branches, innocent = divergence.branches[:MAX_NAMED], divergence.innocent
    same_op = len({branch.site and label(branch.site.op) for branch in branches}) == 1
    with_shapes = same_op and len({branch.site and branch.site.shape for branch in branches}) > 1
    shapes = [f", with {each.site.shape}" if with_shapes and each.site and not each.detail else "" for each in branches]
    parts = "; ".join(f"{each.who}: {each.doing_with_key}{shape}" for each, shape in zip(branches, shapes, strict=True))
    if innocent is None:
        summary = f"The ranks took different branches, and nothing shows which is the wrong one. {sentence(parts)}."
        return Cause((), summary, _SAME_BRANCH)
    who = name_ranks(view.rank for branch in divergence.guilty for view in branch.ranks)
    summary = f"{sentence(who)} took a different branch than {innocent.who}. {sentence(parts)}."
    return Cause(divergence.guilty, summary, _SAME_BRANCH)
