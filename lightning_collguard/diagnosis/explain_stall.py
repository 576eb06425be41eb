"""A standstill in words: who is late, where, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_collguard.diagnosis.operations import label
from lightning_collguard.diagnosis.wait_graph import Jam, wait_of
from lightning_collguard.protocol.messages import Seen, Verdict
from lightning_collguard.utils.text import duration, name_ranks, sentence

_REPORT_PROGRESS = "If the work is only slow, wrap it in phase() on all ranks and call advance() as it goes."


def describe_stall(roots: Sequence[Seen], jam: Jam, *, alone: bool) -> Verdict:
    """Ranks in ``jam`` wait for ``roots``."""
    # A silent rank may only have lost the channel, so it is named only when no other is seen to be late.
    named = [seen for seen in roots if seen.fresh or seen.sighting] or ([] if alone else [s for s in roots if s.heard])
    waiting = f"{name_ranks(seen.rank for seen in jam.waiters)} waited in {label(wait_of(jam.waiters[0]).op)}"
    step = max(seen.beat.step for seen in jam.waiters)
    silent_together = len(named) > 1 and not any(seen.fresh or seen.sighting for seen in named)
    if silent_together and max(seen.age for seen in named) - min(seen.age for seen in named) < 2:
        hosts = ", ".join(sorted({seen.beat.host for seen in named})[:4])
        summary = (
            f"{sentence(waiting)} for {duration(jam.standstill)}. {sentence(name_ranks(seen.rank for seen in named))} "
            f"on {hosts} fell silent together, so their host is down or the network to it is cut."
        )
        return Verdict(
            "stalled", (), False, f"the job stalled at step {step}", summary, f"Check {hosts}, and the links to it."
        )
    if not named:
        lost = "the guard's channel is lost" if alone else "the late ranks cannot be told apart"
        summary = f"{sentence(waiting)} for {duration(jam.standstill)}. No rank is named, because {lost}."
        advice = "Check that every host is up and can reach the one that holds the job's store (MASTER_ADDR)."
        return Verdict("stalled", (), False, f"the job stalled at step {step}", summary, advice)
    first, who = named[0], name_ranks(seen.rank for seen in named)
    doing, advice = _doing(first)
    summary = f"{sentence(who)} made no progress for {duration(jam.standstill)} while {waiting}. {doing}"
    culprits = tuple(seen.rank for seen in named)
    return Verdict("stalled", culprits, False, f"{who} stalled at step {step}", summary, advice)


def describe_overrun(jam: Jam, *, closed: bool) -> tuple[str, str]:
    """Summary and advice for a wait that has to end although the late ranks are making progress."""
    first, who = jam.roots[0], name_ranks(seen.rank for seen in jam.roots)
    waited = duration(max(wait_of(seen).age for seen in jam.waiters))
    where = f"{first.beat.phase}{_at(first.beat.frames)}"
    summary = f"{sentence(who)} kept {name_ranks(seen.rank for seen in jam.waiters)} waiting for {waited}, in {where}."
    if not closed:
        return f"{summary} There is progress, but max_wait is used up.", "Raise max_wait, or make that work shorter."
    summary += " There is progress, but the others began to wait in a steady step, where torch cannot extend a timeout."
    if first.beat.progress and first.beat.progress.between_steps:
        return summary, (
            f"Enter phase({first.beat.progress.name!r}) on all ranks, and do the work inside it on whichever you like. "
            "The phase is now in the history, so a restart will allow for it."
        )
    return summary, "Wrap that work in phase(), and enter it on all ranks."


def describe_lull(job: Sequence[Seen]) -> Verdict:
    """No rank waits for another, and none makes progress."""
    first = job[0]
    doing, advice = _doing(first)
    summary = f"No rank has made progress for {duration(min(seen.still for seen in job))}, and none waits for another."
    return Verdict("stalled", (), False, f"all ranks stalled at step {first.beat.step}", f"{summary} {doing}", advice)


def _doing(seen: Seen) -> tuple[str, str]:
    beat, name = seen.beat, f"Rank {seen.rank}"
    if seen.frozen:
        return f"{name}'s process is stopped.", f"Find what stopped it; `kill -CONT {beat.pid}` lets it go on."
    if not seen.fresh and beat.state == "running":
        return (
            f"{name} has sent no heartbeat for {duration(seen.age)}, and was last in {beat.phase}{_at(beat.frames)}.",
            f"It is frozen, cut off, or in a long call that holds the GIL. On {beat.host}, "
            f"`py-spy dump --pid {beat.pid}` shows which.",
        )
    if seen.dossier and seen.dossier.worker_frames:
        return (
            f"{name} waits for loader worker {seen.dossier.worker}, which is at {seen.dossier.worker_frames[0]}.",
            "Give that call a timeout, or skip the sample. Locks and clients made before a fork often hang in workers.",
        )
    doing = f"{name} is in {beat.phase}{_at(beat.frames)}"
    if progress := beat.progress:
        total = f" of {progress.total:,.0f}" if progress.total else ""
        doing += f", stopped at {progress.done:,.0f}{total} {progress.unit}".rstrip()
    doing += f", handling {beat.failure.summary}." if beat.failure else "."
    if beat.activity in ("loading", "saving"):
        return doing, f"No data is moving. Check the storage that {beat.host} is {beat.activity} the checkpoint on."
    return doing, f"See what that line waits for; if for other ranks, all must reach it. {_REPORT_PROGRESS}"


def _at(frames: Sequence[str]) -> str:
    return f" at {frames[0]}" if frames else ""
