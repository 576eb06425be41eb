"""Put a standstill into words: who is late, where, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lightning_collguard._internals.protocol.messages import ErrorFate, Heartbeat, Occupation, RankView, Wait
from lightning_collguard._internals.utils.text import duration, name_ranks, sentence
from lightning_collguard.diagnosis.findings import Finding, VerdictKind
from lightning_collguard.diagnosis.limits import Limit
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.diagnosis.wait_graph import WaitGraph, wait_of

_REPORT_PROGRESS = "If the work is only slow, wrap it in phase() on all ranks and call advance() as it goes."
_SILENT_TOGETHER = 2.0
"""Ranks whose last heartbeats came within this time of each other fell silent for one reason."""


def describe_stall(graph: WaitGraph, *, without_store: bool) -> Finding:
    """Describe the ranks that the waiters of ``graph`` are waiting for."""
    roots = graph.certain_roots
    # A silent rank may only have lost the store, so it is named only when no other is seen to be late.
    named = [view for view in roots if view.fresh or view.process]
    if not named and not without_store:
        named = [view for view in roots if view.heard]
    who = name_ranks(view.rank for view in named)
    waiting = f"{name_ranks(view.rank for view in graph.waiters)} waited in {label(wait_of(graph.waiters[0]).op)}"
    waited = f"{sentence(waiting)} for {duration(graph.standstill)}."
    step = max(view.heartbeat.step for view in graph.waiters)
    if not named:
        cause = (
            "the guard has lost its connection to the job's store"
            if without_store
            else "the guard cannot tell which ranks are late"
        )
        advice = "Check that every host is up and can reach the one that holds the job's store (MASTER_ADDR)."
        return _nobody_named(step, f"{waited} No rank is named, because {cause}.", advice)
    ages = [view.age for view in named]
    if len(named) > 1 and not any(v.fresh or v.process for v in named) and max(ages) - min(ages) < _SILENT_TOGETHER:
        hosts = ", ".join(sorted({view.heartbeat.host for view in named})[:4])
        silence = f"{sentence(who)} on {hosts} fell silent together, so their host is down or the network to it is cut."
        return _nobody_named(step, f"{waited} {silence}", f"Check {hosts}, and the links to it.")
    doing, advice = _describe_rank(named[0])
    summary = f"{sentence(who)} made no progress for {duration(graph.standstill)} while {waiting}. {doing}"
    return Finding(
        VerdictKind.STALLED, tuple(view.rank for view in named), f"{who} stalled at step {step}", summary, advice
    )


def reword_as_slow(finding: Finding, graph: WaitGraph, *, max_wait_used: bool) -> Finding:
    """Reword a stall for a wait that has to end although the late ranks are making progress."""
    late = graph.roots[0].heartbeat
    who, waiters = (name_ranks(view.rank for view in views) for views in (graph.roots, graph.waiters))
    waited = duration(max(wait_of(view).age for view in graph.waiters))
    summary = (
        f"{sentence(who)} kept {waiters} waiting for {waited}, in {late.phase}{_at(late)}. The work is advancing, but"
    )
    if max_wait_used:
        advice = "Raise max_wait, or make that work shorter."
        return replace(finding, summary=f"{summary} the wait has reached max_wait.", advice=advice)
    summary += (
        " the others began to wait in an ordinary training step, "
        "and torch cannot extend the timeout of a collective that has begun."
    )
    advice = "Wrap that work in phase(), and enter it on all ranks."
    if late.progress and late.progress.between_steps:
        advice = (
            f"Enter phase({late.progress.name!r}) on all ranks, even if only some of them do the work inside it. "
            "The guard has recorded this phase's length, so a restarted job will wait long enough."
        )
    return replace(finding, summary=summary, advice=advice)


def describe_all_stalled(ranks: Sequence[RankView], standstill: float) -> Finding:
    """Describe a job in which no rank is seen to wait for another, and none makes progress.

    It gives the place of the rank that is furthest behind: on a backend whose waits cannot be seen, that is the cause.
    """
    last = min(ranks, key=lambda view: view.heartbeat.step)
    doing, advice = _describe_rank(last)
    summary = f"No rank has made progress for {duration(standstill)}, and none is seen to wait for another. {doing}"
    return Finding(VerdictKind.STALLED, (), f"all ranks stalled at step {last.heartbeat.step}", summary, advice)


def describe_unsampled(rank: int, step: int, wait: Wait) -> Finding:
    """Describe a wait that reached its timeout on a rank whose sampling thread has stopped."""
    summary = (
        f"Rank {rank} waited in {label(wait.op)} for {duration(wait.age)}. No rank is named, because the guard's "
        "sampling thread on that rank is blocked or has failed."
    )
    finding = _nobody_named(step, summary, "Check for a file system that has stopped answering, such as a dead mount.")
    return replace(finding, limit=Limit(wait.timeout, "this wait's own timeout, since progress cannot be seen"))


def _nobody_named(step: int, summary: str, advice: str) -> Finding:
    return Finding(VerdictKind.STALLED, (), f"the job stalled at step {step}", summary, advice)


def _describe_rank(view: RankView) -> tuple[str, str]:
    """Return what a late rank is doing, and the advice for that."""
    heartbeat, name = view.heartbeat, f"Rank {view.rank}"
    if view.frozen:
        return (
            f"{name}'s process is stopped.",
            f"Find what stopped the process; `kill -CONT {heartbeat.pid}` resumes it.",
        )
    if not view.fresh and view.running:
        return (
            f"{name} has sent no heartbeat for {duration(view.age)}, and was last in {heartbeat.phase}"
            f"{_at(heartbeat)}.",
            f"The rank is frozen, cut off from the network, or in a long call that holds the GIL. On {heartbeat.host}, "
            f"`py-spy dump --pid {heartbeat.pid}` shows which.",
        )
    if view.evidence and view.evidence.worker_frames:
        return (
            f"{name} waits for loader worker {view.evidence.worker}, which is at {view.evidence.worker_frames[0]}.",
            "Give that call a timeout, or skip the sample. "
            "A lock or a network client that was made before the workers were forked often hangs in them.",
        )
    doing = f"{name} is in {heartbeat.phase}{_at(heartbeat)}"
    if progress := heartbeat.progress:
        total = f" of {progress.total:,.0f}" if progress.total else ""
        doing += f", stopped at {progress.done:,.0f}{total} {progress.unit}".rstrip()
    if failure := heartbeat.failure:
        doing += f", {'having caught' if failure.fate is ErrorFate.CAUGHT else 'handling'} {failure.summary}"
    if heartbeat.occupation in (Occupation.LOADING, Occupation.SAVING):
        storage = f"the storage that {heartbeat.host} is {heartbeat.occupation.value} the checkpoint on"
        return f"{doing}.", f"No new data is moving. Check {storage}."
    return (
        f"{doing}.",
        f"Find out what that line waits for. If it waits for other ranks, every rank must reach it. {_REPORT_PROGRESS}",
    )


def _at(heartbeat: Heartbeat) -> str:
    return f" at {heartbeat.frames[0]}" if heartbeat.frames else ""
