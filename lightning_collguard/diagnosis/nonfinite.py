"""Find weights that have turned NaN, and put that into words."""

from __future__ import annotations

from lightning_collguard._internals.protocol.messages import NonFinite
from lightning_collguard._internals.utils.text import counted, name_ranks
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.findings import Certainty, Finding, VerdictKind

_IN_THE_UPDATE = (
    "Look for a learning rate that is too high, and for gradients that are not finite: "
    "torch.autograd.detect_anomaly() names the operation."
)


def weights_are_ruined(job: JobView) -> Finding | None:
    """Some rank's weights have been NaN for a minute, or are NaN as training ends."""
    reports = {view.rank: report for view in job.ranks if (report := view.heartbeat.nonfinite)}
    if job.without_store or not any(report.count for report in reports.values()):
        return None
    has_ended = all(not view.running or (view.rank in reports and reports[view.rank].has_ended) for view in job.ranks)
    has_ended &= all(report.has_ended for report in reports.values())
    if not has_ended and not any(report.has_lasted for report in reports.values()):
        return None
    return describe(reports, len(job.ranks))


def describe(reports: dict[int, NonFinite], world_size: int) -> Finding:
    """Describe the ranks' reports, of which at least one names a tensor."""
    first = min((report for report in reports.values() if report.count), key=lambda report: report.found_at)
    others = f" and {counted(first.count - 1, 'other parameter')} were" if first.count > 1 else " was"
    summary = f"{first.tensor}{others} finite at step {first.finite_at:,}, and no longer at step {first.found_at:,}."
    losses = {rank: report.bad_loss for rank, report in reports.items() if report.bad_loss}
    step = min((step for step, _ in losses.values()), default=first.found_at)
    ranks = sorted(rank for rank, (own_step, _) in losses.items() if own_step == step)
    batch = losses[ranks[0]][1] if ranks else None
    # Where every rank's loss goes bad in one step, the weights may have gone bad first.
    culprits = tuple(ranks) if len(ranks) < world_size else ()
    if not ranks:
        summary, advice = f"{summary} Every loss until then was finite.", _IN_THE_UPDATE
    elif culprits:
        summary += f" The loss first went bad at step {step:,} on {name_ranks(ranks)}, in {batch}."
        advice = "Look at that batch for NaN or empty inputs, and at the loss for a division by zero or a log of zero."
    else:
        where = " on all ranks at once" if world_size > 1 else ""
        summary += f" The loss first went bad at step {step:,}{where}, in {batch}."
        advice = (
            f"Look at that batch. If its data is valid, the optimizer step before it is the cause. {_IN_THE_UPDATE}"
        )
    certainty = Certainty.PROVED if any(report.is_fatal for report in reports.values()) else Certainty.LIKELY
    details = {"tensor": first.tensor, "step": step, "ranks": ranks, "batch": batch}
    headline = f"the weights are not finite since step {step}"
    return Finding(VerdictKind.NONFINITE, culprits, headline, summary, advice, certainty, nonfinite=details)
