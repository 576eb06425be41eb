"""One rule per kind of jam. The first that applies explains it; ``fatal`` on its verdict means that it is proved."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lightning_collguard.diagnosis import errors, explain_divergence
from lightning_collguard.diagnosis.divergence import find_divergence, first_clash
from lightning_collguard.diagnosis.explain_stall import describe_stall
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.operations import can_pair, label
from lightning_collguard.diagnosis.wait_graph import PendingCollective, WaitGraph, overlap, wait_of
from lightning_collguard.protocol.messages import TRAINING, RankView, Site, Verdict, Wait
from lightning_collguard.utils.text import duration, from_spans, name_ranks, sentence

SILENCE = 2.0
"""How long after a broken connection the ranks that have said nothing since count as dead."""


@dataclass(frozen=True)
class Case:
    graph: WaitGraph
    job: Sequence[RankView]
    policy: Policy
    alone: bool = False
    """The channel is lost, and only this rank's own beat is current."""

    @property
    def failed(self) -> list[RankView]:
        return [view for view in self.graph.waiters if view.gave_up]

    @property
    def suspects(self) -> Sequence[RankView]:
        """A broken connection can have been broken by any rank; a wait is held up only from within its jam."""
        members = {
            view.rank: view for pending in self.graph.collectives for view in pending.members if pending.wait.members
        }
        others = {view.rank: view for view in (*self.graph.roots, *self.graph.waiters)}
        return self.job if self.failed else [view for _, view in sorted({**members, **others}.items())]

    def certain(self, waiters: Sequence[RankView]) -> bool:
        return bool(self.failed) or overlap(waiters) >= self.policy.proof


def raised(case: Case) -> Verdict | None:
    guilty = [view for view in case.suspects if view.heartbeat.state == "raised"]
    run = max((view.heartbeat.run for view in guilty), default=-1)
    # A rank that has finished that Trainer call, or begun another, is waiting for something else.
    victims = [
        view
        for view in case.graph.waiters
        if view.heartbeat.state in ("running", "failed") and view.heartbeat.run <= run
    ]
    if not victims:
        return None
    if all(view.heartbeat.failure and errors.is_garbled(view.heartbeat.failure.traceback) for view in guilty):
        verdict = _diverged(case, case.graph.collectives[0], proved=case.certain(victims))
        cause = f" {sentence(name_ranks(view.rank for view in guilty))} received garbage from that, and raised."
        return replace(verdict, summary=verdict.summary + cause)
    return replace(_raised(guilty, victims), fatal=case.certain(victims))


def dead(case: Case) -> Verdict | None:
    gone = [view for view in case.suspects if has_died(view)]
    if any(
        view.finished for view in case.graph.roots
    ):  # ranks that went unheard, and with no error, may have finished too
        gone = [view for view in gone if view.heard or (view.process_status and view.process_status.exit_code)]
    if gone:
        # A rank that ended without a word may have done its part; then the wait is for the ranks that remain.
        killed = any(view.process_status and view.process_status.exit_code for view in gone)
        unexplained = any(view.heard and view.process_status and view.process_status.exit_code is None for view in gone)
        proved = killed or unexplained or bool(case.failed) or all(view.gone for view in case.graph.roots)
        return replace(describe_death(gone, case.graph.waiters), fatal=proved)
    cut_off = [
        view for view in case.failed if view.heartbeat.failure and errors.is_disconnect(view.heartbeat.failure.summary)
    ]
    silent = [view for view in case.job if view.heard and view.heartbeat.state == "running" and view.age >= SILENCE]
    if cut_off and silent and not case.alone and not any(view.process_status or view.fresh for view in silent):
        return replace(describe_death(silent, case.graph.waiters), fatal=True)
    return None


def left_early(case: Case) -> Verdict | None:
    for pending in case.graph.collectives:
        finished = [view for view in pending.absent if view.finished]
        if finished:
            known = any(
                view.heartbeat.state == "exited" and pending.wait.group in view.heartbeat.entered for view in finished
            )
            proved = (known and pending.wait.seq is not None) or len(finished) == len(pending.absent)
            if proved or case.failed:
                return _diverged(case, pending, proved=case.certain(pending.waiters))
    return None


def mismatch(case: Case) -> Verdict | None:
    for pending in case.graph.collectives:
        wait = pending.wait
        if wait.seq is None or pending.absent:
            continue
        calls: list[Wait | Site | None] = [*map(wait_of, pending.waiters)]
        calls += [view.evidence.history(wait.group).get(wait.seq) for view in pending.members if view.evidence]
        if not can_pair(call for call in calls if call) or first_clash(pending) is not None:
            return _diverged(case, pending, proved=case.certain(pending.waiters))
    return None


def deadlock(case: Case) -> Verdict | None:
    """Every rank waits for another that waits somewhere else."""
    graph = case.graph
    if graph.roots or not all(pending.absent for pending in graph.collectives):
        return None
    if all(pending.wait.op.startswith(("send", "recv", "coalesced", "wait")) for pending in graph.collectives):
        return None  # a send and its receive look like this while the data is on its way
    blocked = all(wait_of(view).blocked for view in graph.waiters)
    recorded = [pending for pending in graph.collectives if pending.wait.seq is not None]
    return _diverged(case, (recorded or graph.collectives)[0], proved=blocked and case.certain(graph.waiters))


def gone_ahead(case: Case) -> Verdict | None:
    """The late ranks have returned from their Trainer call while the others are still in a step."""
    roots = case.graph.roots
    if not roots or any(view.heartbeat.state != "left" for view in roots):
        return None
    pending = next(pending for pending in case.graph.collectives if pending.absent)
    training = all(view.heartbeat.phase == TRAINING and view.heartbeat.state != "left" for view in pending.waiters)
    # Unguarded ranks can call anything, but they cannot come back into a training step that they have left.
    return _diverged(case, pending, proved=case.certain(pending.waiters)) if training else None


def stalled(case: Case) -> Verdict | None:
    broken = any(
        view.heartbeat.failure and not errors.is_timeout(view.heartbeat.failure.summary) for view in case.failed
    )
    if not case.graph.roots or broken:
        return None
    return describe_stall(case.graph.certain_roots, case.graph, alone=case.alone)


def transport(case: Case) -> Verdict:
    pending = next((pending for pending in case.graph.collectives if not pending.absent), case.graph.collectives[0])
    if case.failed:
        pending = next(pending for pending in case.graph.collectives if any(view.gave_up for view in pending.waiters))
    wait, who = pending.wait, name_ranks(view.rank for view in pending.waiters)
    group = f"group {wait.group!r} ({name_ranks(from_spans(wait.members))})" if wait.members else "its group"
    summary = f"Every rank that {label(wait.op)} on {group} needs is in it, and it has not completed."
    advice = (
        "Test the links between these ranks' hosts, and their GPUs (dmesg, nvidia-smi); rerun with NCCL_DEBUG=INFO. "
        "If the call takes a source or destination rank, check that all ranks pass the same one."
    )
    failure = next((view.heartbeat.failure for view in case.failed if view.heartbeat.failure), None)
    if failure and not errors.is_timeout(failure.summary):
        summary = f"{label(wait.op)} on {group} failed on {who}, and no rank is known to be down: {failure.summary}"
        advice = errors.advice_for(failure.traceback) or advice
    if case.alone:
        summary += " The job's store has stopped answering too, and with it all word of the ranks on other hosts."
        advice = f"Check the host of rank 0 (MASTER_ADDR), which holds the store, and the links to it. {advice}"
    headline = f"{label(wait.op)} {'failed' if case.failed else 'does not complete'} at step {_step(pending.waiters)}"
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


def has_died(view: RankView) -> bool:
    return view.gone and view.heartbeat.state == "running" and not view.gave_up and not view.finished


def describe_death(gone: Sequence[RankView], waiters: Sequence[RankView] = ()) -> Verdict:
    first, who = gone[0], name_ranks(view.rank for view in gone)
    code = first.process_status.exit_code if first.process_status else None
    how = "closed its connections and fell silent" if first.process_status is None else _exit(code)
    summary = f"The process of rank {first.rank}{f' on {first.heartbeat.host}' if first.heartbeat.host else ''} {how}."
    if first.heard:
        summary += (
            f" It was last seen in {first.heartbeat.phase}, using {first.heartbeat.rss / 2**20:,.0f} MB of memory."
        )
    advice = "Look at that rank's own output, and at its host's system log (dmesg) and your scheduler's records."
    wait = next((wait for view in waiters if (wait := wait_of(view)).shape), None)
    if first.process_status and first.process_status.oom_kills:
        summary += " The kernel has killed a process there for lack of memory since the job began."
        advice = "Give the job more host memory, or use less: fewer loader workers, sharded checkpoints."
    elif wait and (code == -signal.SIGABRT or (code is None and any(view.gave_up for view in waiters))):
        who_waits = name_ranks(view.rank for view in waiters if wait_of(view).shape == wait.shape)
        summary += f" {sentence(who_waits)} had passed {wait.shape} to {label(wait.op)}."
        advice = (
            f"{advice if code is None else ''} If {who} printed an EnforceNotMet about lengths, gloo aborted it for a "
            f"size mismatch: it passed another shape to that {label(wait.op)}, or was in another call of that kind."
        ).strip()
    culprits = tuple(sorted(view.rank for view in gone))
    return Verdict("dead", culprits, False, f"{who} died at step {_step(waiters or gone)}", summary, advice)


def _exit(code: int | None) -> str:
    if code is None:
        return "is gone"
    if code >= 0:
        return f"exited with code {code}"
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    return f"was killed by {name}"


def _raised(guilty: Sequence[RankView], victims: Sequence[RankView]) -> Verdict:
    failure, who = guilty[0].heartbeat.failure, name_ranks(view.rank for view in guilty)
    assert failure is not None
    where = f" at {failure.frames[0]}" if failure.frames else ""
    summary = (
        f"{sentence(who)} raised {failure.summary}{where}, and left {name_ranks(s.rank for s in victims)} waiting."
    )
    advice = errors.advice_for(failure.traceback) or "Fix that error; the other ranks' errors only follow from it."
    if any(view.wait for view in guilty):
        advice += " Its clean-up then called a collective, which the other ranks never reach."
    culprits = tuple(sorted(view.rank for view in guilty))
    headline = f"{who} raised at step {_step(guilty)}"
    return Verdict("raised", culprits, False, headline, summary, advice, traceback=failure.traceback)


def _diverged(case: Case, pending: PendingCollective, *, proved: bool) -> Verdict:
    """Ranks that diverged while handling an exception did so because of it."""
    handling = [
        view for view in case.graph.waiters if view.heartbeat.failure and view.heartbeat.state in ("running", "raised")
    ]
    ranks = {view.rank for view in handling}
    others = [view for view in case.graph.waiters if view.rank not in ranks]
    verdict = (
        _raised(handling, others)
        if handling and others
        else explain_divergence.describe(find_divergence(case.graph, pending))
    )
    if not proved:
        waited = duration(case.graph.standstill)
        verdict = replace(verdict, summary=f"{verdict.summary} Nothing has moved for {waited}.")
    return replace(verdict, fatal=proved)


def _step(ranks: Sequence[RankView]) -> int:
    return max(view.heartbeat.step for view in ranks)
