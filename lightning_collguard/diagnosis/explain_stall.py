"""A standstill in words: who is late, where, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_collguard.diagnosis.operations import label
from lightning_collguard.diagnosis.wait_graph import WaitGraph, wait_of
from lightning_collguard.protocol.messages import RankView, Verdict
from lightning_collguard.utils.text import duration, name_ranks, sentence

_REPORT_PROGRESS = "If the work is only slow, wrap it in phase() on all ranks and call advance() as it goes."


def describe_stall(roots: Sequence[RankView], graph: WaitGraph, *, alone: bool) -> Verdict:
    """Ranks in ``graph`` wait for ``roots``."""
    # A silent rank may only have lost the channel, so it is named only when no other is seen to be late.
    named = [view for view in roots if view.fresh or view.process_status] or (
        [] if alone else [s for s in roots if s.heard]
    )
    waiting = f"{name_ranks(view.rank for view in graph.waiters)} waited in {label(wait_of(graph.waiters[0]).op)}"
    step = max(view.heartbeat.step for view in graph.waiters)
    silent_together = len(named) > 1 and not any(view.fresh or view.process_status for view in named)
    if silent_together and max(view.age for view in named) - min(view.age for view in named) < 2:
        hosts = ", ".join(sorted({view.heartbeat.host for view in named})[:4])
        summary = (
            f"{sentence(waiting)} for {duration(graph.standstill)}. {sentence(name_ranks(view.rank for view in named))} "
            f"on {hosts} fell silent together, so their host is down or the network to it is cut."
        )
        return Verdict(
            "stalled", (), False, f"the job stalled at step {step}", summary, f"Check {hosts}, and the links to it."
        )
    if not named:
        lost = "the guard's channel is lost" if alone else "the late ranks cannot be told apart"
        summary = f"{sentence(waiting)} for {duration(graph.standstill)}. No rank is named, because {lost}."
        advice = "Check that every host is up and can reach the one that holds the job's store (MASTER_ADDR)."
        return Verdict("stalled", (), False, f"the job stalled at step {step}", summary, advice)
    first, who = named[0], name_ranks(view.rank for view in named)
    doing, advice = _doing(first)
    summary = f"{sentence(who)} made no progress for {duration(graph.standstill)} while {waiting}. {doing}"
    culprits = tuple(view.rank for view in named)
    return Verdict("stalled", culprits, False, f"{who} stalled at step {step}", summary, advice)


def describe_overrun(graph: WaitGraph, *, closed: bool) -> tuple[str, str]:
    """Summary and advice for a wait that has to end although the late ranks are making progress."""
    first, who = graph.roots[0], name_ranks(view.rank for view in graph.roots)
    waited = duration(max(wait_of(view).age for view in graph.waiters))
    where = f"{first.heartbeat.phase}{_at(first.heartbeat.frames)}"
    summary = (
        f"{sentence(who)} kept {name_ranks(view.rank for view in graph.waiters)} waiting for {waited}, in {where}."
    )
    if not closed:
        return f"{summary} There is progress, but max_wait is used up.", "Raise max_wait, or make that work shorter."
    summary += " There is progress, but the others began to wait in a steady step, where torch cannot extend a timeout."
    if first.heartbeat.progress and first.heartbeat.progress.between_steps:
        return summary, (
            f"Enter phase({first.heartbeat.progress.name!r}) on all ranks, and do the work inside it on whichever you like. "
            "The phase is now in the history, so a restart will allow for it."
        )
    return summary, "Wrap that work in phase(), and enter it on all ranks."


def describe_lull(job: Sequence[RankView]) -> Verdict:
    """No rank waits for another, and none makes progress."""
    first = job[0]
    doing, advice = _doing(first)
    summary = (
        f"No rank has made progress for {duration(min(view.idle_seconds for view in job))}, and none waits for another."
    )
    return Verdict(
        "stalled", (), False, f"all ranks stalled at step {first.heartbeat.step}", f"{summary} {doing}", advice
    )


def _doing(view: RankView) -> tuple[str, str]:
    heartbeat, name = view.heartbeat, f"Rank {view.rank}"
    if view.frozen:
        return f"{name}'s process is stopped.", f"Find what stopped it; `kill -CONT {heartbeat.pid}` lets it go on."
    if not view.fresh and heartbeat.state == "running":
        return (
            f"{name} has sent no heartbeat for {duration(view.age)}, and was last in {heartbeat.phase}{_at(heartbeat.frames)}.",
            f"It is frozen, cut off, or in a long call that holds the GIL. On {heartbeat.host}, "
            f"`py-spy dump --pid {heartbeat.pid}` shows which.",
        )
    if view.evidence and view.evidence.worker_frames:
        return (
            f"{name} waits for loader worker {view.evidence.worker}, which is at {view.evidence.worker_frames[0]}.",
            "Give that call a timeout, or skip the sample. Locks and clients made before a fork often hang in workers.",
        )
    doing = f"{name} is in {heartbeat.phase}{_at(heartbeat.frames)}"
    if progress := heartbeat.progress:
        total = f" of {progress.total:,.0f}" if progress.total else ""
        doing += f", stopped at {progress.done:,.0f}{total} {progress.unit}".rstrip()
    doing += f", handling {heartbeat.failure.summary}." if heartbeat.failure else "."
    if heartbeat.activity in ("loading", "saving"):
        return (
            doing,
            f"No data is moving. Check the storage that {heartbeat.host} is {heartbeat.activity} the checkpoint on.",
        )
    return doing, f"See what that line waits for; if for other ranks, all must reach it. {_REPORT_PROGRESS}"


def _at(frames: Sequence[str]) -> str:
    return f" at {frames[0]}" if frames else ""
