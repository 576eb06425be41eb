"""Describe a rank that raised or died, and an operation that fails with no rank at fault."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from lightning_collguard._internals.protocol.messages import ErrorFate, RankView
from lightning_collguard._internals.utils.text import describe_exit, from_spans, name_ranks, sentence
from lightning_collguard.diagnosis import callers, errors
from lightning_collguard.diagnosis.case import Case, JobView
from lightning_collguard.diagnosis.findings import Finding, VerdictKind
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.diagnosis.wait_graph import wait_of


def describe_raised(guilty: Sequence[RankView], victims: Sequence[RankView]) -> Finding:
    """Describe an error on the ``guilty`` ranks that has left ``victims`` waiting."""
    failure, who = guilty[0].heartbeat.failure, _who(guilty)
    assert failure is not None
    where = f" at {failure.frames[0]}" if failure.frames else ""
    summary = f"{sentence(who)} raised {failure.summary.rstrip('. ')}{where}, and left {_who(victims)} waiting."
    if failure.fate is ErrorFate.CAUGHT:
        summary += " The program caught that error."
    advice = errors.advice_for(failure.traceback) or "Fix that error; the other ranks' errors only follow from it."
    if any(view.wait for view in guilty):
        advice += " The code that handles the error then called a collective, which the other ranks never reach."
    headline = f"{who} raised at step {_step(guilty)}"
    return Finding(VerdictKind.RAISED, _ranks(guilty), headline, summary, advice, traceback=failure.traceback)


def describe_death(job: JobView, gone: Sequence[RankView], waiters: Sequence[RankView] = ()) -> Finding:
    """Describe the end of the processes of ``gone``. Lack of memory is suggested only with evidence."""
    first, who = gone[0], _who(gone)
    heartbeat, code = first.heartbeat, first.exit_code
    how = "closed its connections and fell silent" if first.process is None else describe_exit(code)
    summary = f"The process of rank {first.rank}{f' on {heartbeat.host}' if heartbeat.host else ''} {how}."
    if first.heard:
        summary += f" It was last seen in {heartbeat.phase}, using {heartbeat.rss / 2**20:,.0f} MB of memory."
    advice = "Look at that rank's own output, and at its host's system log (dmesg) and your scheduler's records."
    wait = next((wait for view in waiters if (wait := wait_of(view)).shape and not wait.on_device), None)
    if first.process and first.process.oom_kills:
        summary += " The kernel has killed a process there for lack of memory since the job began."
        advice = "Give the job more host memory, or save memory with fewer loader workers or sharded checkpoints."
    elif wait and code == -signal.SIGABRT:
        same_shape = [view for view in waiters if wait_of(view).shape == wait.shape]
        summary += f" {sentence(_who(same_shape))} had passed {wait.shape} to {label(wait.op)}."
        advice = (
            f"If {who} printed an EnforceNotMet about lengths, gloo aborted it for a size mismatch: it passed another "
            f"shape to that {label(wait.op)}, or was in another call of that kind."
        )
    # The last heartbeat of a dead rank can be many quick steps old, so the survivors give the step.
    return Finding(VerdictKind.DEAD, _ranks(gone), f"{who} died at step {_step(waiters or job.ranks)}", summary, advice)


def describe_lost_store(job: JobView, waiters: Sequence[RankView]) -> Finding:
    """Describe the end of the job's processes on rank 0's host, as another host sees it.

    Rank 0 is named only if no other rank can have died first and taken it along.
    """
    first, step = job.ranks[0].heartbeat, _step(waiters)
    host = first.host or "rank 0's host"
    summary = f"The connections to {host} have closed, and the process that held the job's store there has gone."
    if job.ranks[0].heard:
        summary += f" Rank 0 was last seen in {first.phase}, using {first.rss / 2**20:,.0f} MB of memory."
    advice = f"Look at the output of the ranks on {host}, at its system log (dmesg) and at your scheduler's records."
    if first.ranks_on_host == 1:
        return Finding(VerdictKind.DEAD, (0,), f"rank 0 died at step {step}", summary, advice)
    return Finding(VerdictKind.DEAD, (), f"a rank on {host} died at step {step}", summary, advice)


def describe_transport(case: Case) -> Finding:
    """Describe an operation that has failed, or does not complete, although no rank is late or down."""
    collectives = case.graph.collectives
    pending = next((pending for pending in collectives if not pending.absent), collectives[0])
    if case.failed:
        pending = next(pending for pending in collectives if any(view.gave_up for view in pending.waiters))
    wait = pending.wait
    operation = label(wait.op)
    group = f"group {wait.group!r} ({name_ranks(from_spans(wait.members))})" if wait.members else "its group"
    summary = f"The {operation} on {group} has not completed, although every rank that it needs has entered it."
    advice = "If the call takes a source or destination rank, check that all ranks pass the same one."
    if wait.op == "new_group":
        summary = (
            "Every rank is making a process group, and they have not connected. They may be making different ones."
        )
        advice = callers.NEW_GROUP.fix
    if wait.on_device:
        advice = f"Test these ranks' links, and their GPUs (dmesg, nvidia-smi); rerun with NCCL_DEBUG=INFO. {advice}"
    elif len({view.heartbeat.host for view in pending.members}) > 1 or case.job.without_store or case.failed:
        advice = f"Test the links between these ranks' hosts with `collguard doctor`. {advice}"
    failure = next((view.heartbeat.failure for view in case.failed if view.heartbeat.failure), None)
    if failure and not errors.is_timeout(failure.summary):
        who = _who(pending.waiters)
        summary = f"{operation} on {group} failed on {who}, and no rank is known to be down: {failure.summary}"
        advice = errors.advice_for(failure.traceback) or advice
    if case.job.without_store:
        summary += " The job's store has stopped answering too, so nothing is known of the ranks on other hosts."
        advice = f"Check the host of rank 0 (MASTER_ADDR), which holds the store, and the links to it. {advice}"
    headline = f"{operation} {'failed' if case.failed else 'does not complete'} at step {_step(pending.waiters)}"
    return Finding(VerdictKind.TRANSPORT, (), headline, summary, advice)


def _who(views: Sequence[RankView]) -> str:
    return name_ranks(view.rank for view in views)


def _ranks(views: Sequence[RankView]) -> tuple[int, ...]:
    return tuple(sorted(view.rank for view in views))


def _step(views: Sequence[RankView]) -> int:
    return max(view.heartbeat.step for view in views)
