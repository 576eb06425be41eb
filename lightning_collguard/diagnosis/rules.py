"""One rule per kind of jam. The first that applies explains it; ``fatal`` on its verdict means that it is proved."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lightning_collguard.diagnosis import errors, explain_divergence
from lightning_collguard.diagnosis.divergence import find_fork, first_clash
from lightning_collguard.diagnosis.explain_stall import describe_stall
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.operations import can_pair, label
from lightning_collguard.diagnosis.wait_graph import Jam, Meeting, overlap, wait_of
from lightning_collguard.protocol.messages import TRAINING, Seen, Site, Verdict, Wait
from lightning_collguard.utils.text import duration, from_spans, name_ranks, sentence

SILENCE = 2.0
"""How long after a broken connection the ranks that have said nothing since count as dead."""


@dataclass(frozen=True)
class Case:
    jam: Jam
    job: Sequence[Seen]
    policy: Policy
    alone: bool = False
    """The channel is lost, and only this rank's own beat is current."""

    @property
    def failed(self) -> list[Seen]:
        return [seen for seen in self.jam.waiters if seen.gave_up]

    @property
    def suspects(self) -> Sequence[Seen]:
        """A broken connection can have been broken by any rank; a wait is held up only from within its jam."""
        members = {seen.rank: seen for meeting in self.jam.meetings for seen in meeting.members if meeting.wait.members}
        others = {seen.rank: seen for seen in (*self.jam.roots, *self.jam.waiters)}
        return self.job if self.failed else [seen for _, seen in sorted({**members, **others}.items())]

    def certain(self, waiters: Sequence[Seen]) -> bool:
        return bool(self.failed) or overlap(waiters) >= self.policy.proof


def raised(case: Case) -> Verdict | None:
    guilty = [seen for seen in case.suspects if seen.beat.state == "raised"]
    run = max((seen.beat.run for seen in guilty), default=-1)
    # A rank that has finished that Trainer call, or begun another, is waiting for something else.
    victims = [seen for seen in case.jam.waiters if seen.beat.state in ("running", "failed") and seen.beat.run <= run]
    if not victims:
        return None
    if all(seen.beat.failure and errors.is_garbled(seen.beat.failure.traceback) for seen in guilty):
        verdict = _diverged(case, case.jam.meetings[0], proved=case.certain(victims))
        cause = f" {sentence(name_ranks(seen.rank for seen in guilty))} received garbage from that, and raised."
        return replace(verdict, summary=verdict.summary + cause)
    return replace(_raised(guilty, victims), fatal=case.certain(victims))


def dead(case: Case) -> Verdict | None:
    gone = [seen for seen in case.suspects if has_died(seen)]
    if any(
        seen.finished for seen in case.jam.roots
    ):  # ranks that went unheard, and with no error, may have finished too
        gone = [seen for seen in gone if seen.heard or (seen.sighting and seen.sighting.exit_code)]
    if gone:
        # A rank that ended without a word may have done its part; then the wait is for the ranks that remain.
        killed = any(seen.sighting and seen.sighting.exit_code for seen in gone)
        unexplained = any(seen.heard and seen.sighting and seen.sighting.exit_code is None for seen in gone)
        proved = killed or unexplained or bool(case.failed) or all(seen.gone for seen in case.jam.roots)
        return replace(describe_death(gone, case.jam.waiters), fatal=proved)
    cut_off = [seen for seen in case.failed if seen.beat.failure and errors.is_disconnect(seen.beat.failure.summary)]
    silent = [seen for seen in case.job if seen.heard and seen.beat.state == "running" and seen.age >= SILENCE]
    if cut_off and silent and not case.alone and not any(seen.sighting or seen.fresh for seen in silent):
        return replace(describe_death(silent, case.jam.waiters), fatal=True)
    return None


def left_early(case: Case) -> Verdict | None:
    for meeting in case.jam.meetings:
        finished = [seen for seen in meeting.absent if seen.finished]
        if finished:
            known = any(seen.beat.state == "exited" and meeting.wait.group in seen.beat.entered for seen in finished)
            proved = (known and meeting.wait.seq is not None) or len(finished) == len(meeting.absent)
            if proved or case.failed:
                return _diverged(case, meeting, proved=case.certain(meeting.waiters))
    return None


def mismatch(case: Case) -> Verdict | None:
    for meeting in case.jam.meetings:
        wait = meeting.wait
        if wait.seq is None or meeting.absent:
            continue
        calls: list[Wait | Site | None] = [*map(wait_of, meeting.waiters)]
        calls += [seen.dossier.history(wait.group).get(wait.seq) for seen in meeting.members if seen.dossier]
        if not can_pair(call for call in calls if call) or first_clash(meeting) is not None:
            return _diverged(case, meeting, proved=case.certain(meeting.waiters))
    return None


def deadlock(case: Case) -> Verdict | None:
    """Every rank waits for another that waits somewhere else."""
    jam = case.jam
    if jam.roots or not all(meeting.absent for meeting in jam.meetings):
        return None
    if all(meeting.wait.op.startswith(("send", "recv", "coalesced", "wait")) for meeting in jam.meetings):
        return None  # a send and its receive look like this while the data is on its way
    blocked = all(wait_of(seen).blocked for seen in jam.waiters)
    recorded = [meeting for meeting in jam.meetings if meeting.wait.seq is not None]
    return _diverged(case, (recorded or jam.meetings)[0], proved=blocked and case.certain(jam.waiters))


def gone_ahead(case: Case) -> Verdict | None:
    """The late ranks have returned from their Trainer call while the others are still in a step."""
    roots = case.jam.roots
    if not roots or any(seen.beat.state != "left" for seen in roots):
        return None
    meeting = next(meeting for meeting in case.jam.meetings if meeting.absent)
    training = all(seen.beat.phase == TRAINING and seen.beat.state != "left" for seen in meeting.waiters)
    # Unguarded ranks can call anything, but they cannot come back into a training step that they have left.
    return _diverged(case, meeting, proved=case.certain(meeting.waiters)) if training else None


def stalled(case: Case) -> Verdict | None:
    broken = any(seen.beat.failure and not errors.is_timeout(seen.beat.failure.summary) for seen in case.failed)
    if not case.jam.roots or broken:
        return None
    return describe_stall(case.jam.certain_roots, case.jam, alone=case.alone)


def transport(case: Case) -> Verdict:
    meeting = next((meeting for meeting in case.jam.meetings if not meeting.absent), case.jam.meetings[0])
    if case.failed:
        meeting = next(meeting for meeting in case.jam.meetings if any(seen.gave_up for seen in meeting.waiters))
    wait, who = meeting.wait, name_ranks(seen.rank for seen in meeting.waiters)
    group = f"group {wait.group!r} ({name_ranks(from_spans(wait.members))})" if wait.members else "its group"
    summary = f"Every rank that {label(wait.op)} on {group} needs is in it, and it has not completed."
    advice = (
        "Test the links between these ranks' hosts, and their GPUs (dmesg, nvidia-smi); rerun with NCCL_DEBUG=INFO. "
        "If the call takes a source or destination rank, check that all ranks pass the same one."
    )
    failure = next((seen.beat.failure for seen in case.failed if seen.beat.failure), None)
    if failure and not errors.is_timeout(failure.summary):
        summary = f"{label(wait.op)} on {group} failed on {who}, and no rank is known to be down: {failure.summary}"
        advice = errors.advice_for(failure.traceback) or advice
    if case.alone:
        summary += " The job's store has stopped answering too, and with it all word of the ranks on other hosts."
        advice = f"Check the host of rank 0 (MASTER_ADDR), which holds the store, and the links to it. {advice}"
    headline = f"{label(wait.op)} {'failed' if case.failed else 'does not complete'} at step {_step(meeting.waiters)}"
    return Verdict("transport", (), False, headline, summary, advice)


RULES: tuple[Callable[[Case], Verdict | None], ...] = (
    raised,
    dead,
    left_early,
    mismatch,
    deadlock,
    gone_ahead,
    stalled,
    transport,
)


def has_died(seen: Seen) -> bool:
    return seen.gone and seen.beat.state == "running" and not seen.gave_up and not seen.finished


def describe_death(gone: Sequence[Seen], waiters: Sequence[Seen] = ()) -> Verdict:
    first, who = gone[0], name_ranks(seen.rank for seen in gone)
    code = first.sighting.exit_code if first.sighting else None
    how = "closed its connections and fell silent" if first.sighting is None else _exit(code)
    summary = f"The process of rank {first.rank}{f' on {first.beat.host}' if first.beat.host else ''} {how}."
    if first.heard:
        summary += f" It was last seen in {first.beat.phase}, using {first.beat.rss / 2**20:,.0f} MB of memory."
    advice = "Look at that rank's own output, and at its host's system log (dmesg) and your scheduler's records."
    wait = next((wait for seen in waiters if (wait := wait_of(seen)).shape), None)
    if first.sighting and first.sighting.oom_kills:
        summary += " The kernel has killed a process there for lack of memory since the job began."
        advice = "Give the job more host memory, or use less: fewer loader workers, sharded checkpoints."
    elif wait and (code == -signal.SIGABRT or (code is None and any(seen.gave_up for seen in waiters))):
        who_waits = name_ranks(seen.rank for seen in waiters if wait_of(seen).shape == wait.shape)
        summary += f" {sentence(who_waits)} had passed {wait.shape} to {label(wait.op)}."
        advice = (
            f"{advice if code is None else ''} If {who} printed an EnforceNotMet about lengths, gloo aborted it for a "
            f"size mismatch: it passed another shape to that {label(wait.op)}, or was in another call of that kind."
        ).strip()
    culprits = tuple(sorted(seen.rank for seen in gone))
    return Verdict("dead", culprits, False, f"{who} died at step {_step(waiters or gone)}", summary, advice)


def _exit(code: int | None) -> str:
    if code is None:
        return "is gone"
    if code >= 0:
        return f"exited with code {code}"
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    return f"was killed by {name}"


def _raised(guilty: Sequence[Seen], victims: Sequence[Seen]) -> Verdict:
    failure, who = guilty[0].beat.failure, name_ranks(seen.rank for seen in guilty)
    assert failure is not None
    where = f" at {failure.frames[0]}" if failure.frames else ""
    summary = (
        f"{sentence(who)} raised {failure.summary}{where}, and left {name_ranks(s.rank for s in victims)} waiting."
    )
    advice = errors.advice_for(failure.traceback) or "Fix that error; the other ranks' errors only follow from it."
    if any(seen.wait for seen in guilty):
        advice += " Its clean-up then called a collective, which the other ranks never reach."
    culprits = tuple(sorted(seen.rank for seen in guilty))
    headline = f"{who} raised at step {_step(guilty)}"
    return Verdict("raised", culprits, False, headline, summary, advice, traceback=failure.traceback)


def _diverged(case: Case, meeting: Meeting, *, proved: bool) -> Verdict:
    """Ranks that diverged while handling an exception did so because of it."""
    handling = [seen for seen in case.jam.waiters if seen.beat.failure and seen.beat.state in ("running", "raised")]
    ranks = {seen.rank for seen in handling}
    others = [seen for seen in case.jam.waiters if seen.rank not in ranks]
    verdict = (
        _raised(handling, others) if handling and others else explain_divergence.describe(find_fork(case.jam, meeting))
    )
    if not proved:
        waited = duration(case.jam.standstill)
        verdict = replace(verdict, summary=f"{verdict.summary} Nothing has moved for {waited}.")
    return replace(verdict, fatal=proved)


def _step(ranks: Sequence[Seen]) -> int:
    return max(seen.beat.step for seen in ranks)
