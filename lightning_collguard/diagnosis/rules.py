"""Say what is wrong with a job. Each rule is a pure function that returns a finding, or ``None``.

``WAIT_RULES`` explain one wait graph, and the first that applies wins. ``JOB_RULES`` look at the whole job.
"""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from lightning_collguard._internals.protocol.messages import (
    FIRST_STEP,
    TRAINING,
    ErrorFate,
    Occupation,
    RankState,
    RankView,
    Site,
    Wait,
)
from lightning_collguard._internals.utils.text import duration, name_ranks, sentence
from lightning_collguard.diagnosis import errors, explain_divergence, explain_failure, explain_stall
from lightning_collguard.diagnosis.case import Case, JobView, is_probe
from lightning_collguard.diagnosis.divergence import find_divergence, first_clash
from lightning_collguard.diagnosis.findings import Certainty, Finding
from lightning_collguard.diagnosis.nonfinite import weights_are_ruined
from lightning_collguard.diagnosis.operations import can_pair, is_point_to_point
from lightning_collguard.diagnosis.wait_graph import PendingCollective, wait_of
from lightning_collguard.timing import ShutdownBudget

SILENCE = 2.0
"""How long after a broken connection the ranks that have said nothing since count as dead."""
CLEAN_UP = 1.25
"""How long after its error a rank may take to begin an emergency checkpoint."""


def raised(case: Case) -> Finding | None:
    """A rank raised, and the error is ending its process, or has taken it out of a step that the others are in."""
    guilty = [view for view in case.suspects if _has_raised(view)]
    ranks = {view.rank for view in guilty}
    victims = [view for view in case.graph.waiters if view.rank not in ranks]
    if not any(_fate(view) is ErrorFate.UNCAUGHT for view in guilty):
        victims = _stranded(victims, guilty)
    if not guilty or not victims:
        return None
    certainty = Certainty.PROVED if case.confirmed(victims) else Certainty.SUSPECTED
    if all(view.heartbeat.failure and errors.is_garbled(view.heartbeat.failure.traceback) for view in guilty):
        finding = _diverged(case, case.graph.collectives[0], certainty)
        cause = f" {sentence(name_ranks(ranks))} received invalid data from the mismatched call, and raised an error."
        return replace(finding, summary=finding.summary + cause)
    return replace(explain_failure.describe_raised(guilty, victims), certainty=certainty)


def dead(case: Case) -> Finding | None:
    """A rank's process is gone, or its connections closed and it fell silent."""
    graph = case.graph
    gone = [view for view in case.suspects if has_died(view)]
    if any(view.finished for view in graph.roots):  # then ranks that went unheard, with no error, may have finished too
        gone = [view for view in gone if view.heard or view.exit_code]
    if gone:
        # A rank that called os._exit(0) may have done its part. Its end proves something only if it is waited for.
        needed = {view.rank for view in graph.certain_roots}
        missed = all(view.gone for view in graph.roots) or any(
            view.heard and view.exit_code is None and view.rank in needed for view in gone
        )
        if any(not pending.wait.members and len(pending.waiters) > 1 for pending in graph.collectives):
            missed = False  # their peers cannot be seen, so they may be sending to each other
        finding = explain_failure.describe_death(case.job, gone, graph.waiters)
        hard = any(wait_of(view).error_after is None for view in graph.waiters)
        if any(view.exit_code for view in gone) or case.failed or (missed and hard):
            return replace(finding, certainty=Certainty.PROVED)
        return finding if any(view.rank in needed for view in gone) else None
    failures = [view.heartbeat.failure for view in case.failed]
    silent = [view for view in case.job.ranks if view.heard and view.running and view.age >= SILENCE]
    disconnected = any(failure and errors.is_disconnect(failure.summary) for failure in failures)
    first = case.job.ranks[0]
    is_elsewhere = all(view.heartbeat.host != first.heartbeat.host for view in case.failed)
    if disconnected and case.job.store_has_gone and first.running and is_elsewhere:
        return replace(explain_failure.describe_lost_store(case.job, graph.waiters), certainty=Certainty.PROVED)
    if disconnected and silent and not case.job.without_store and not any(v.process or v.fresh for v in silent):
        return replace(explain_failure.describe_death(case.job, silent, graph.waiters), certainty=Certainty.PROVED)
    return None


def left_early(case: Case) -> Finding | None:
    """A collective needs a rank that has finished in good order."""
    for pending in case.graph.collectives:
        finished = [view for view in pending.absent if view.finished]
        wait = pending.wait
        if not wait.members and len(pending.waiters) > 1 and not case.failed:
            continue  # their peers cannot be seen, so they may be sending to each other
        counted = any(view.state is RankState.EXITED and wait.group in view.heartbeat.entered for view in finished)
        if finished and ((counted and wait.seq is not None) or len(finished) == len(pending.absent) or case.failed):
            # The other threads of a rank run on until its process has gone.
            final = case.failed or any(view.gone or not view.heartbeat.other_threads for view in finished)
            final = final and not all(view.gave_up and _fate(view) is ErrorFate.CAUGHT for view in pending.waiters)
            return _diverged(case, pending, case.certainty_of_hang(pending.waiters) if final else Certainty.SUSPECTED)
    return None


def mismatch(case: Case) -> Finding | None:
    """All members have entered a collective, but their calls, or some earlier ones, cannot pair."""
    for pending in case.graph.collectives:
        wait = pending.wait
        if wait.seq is None or pending.absent:
            continue
        calls: list[Wait | Site | None] = [*map(wait_of, pending.waiters)]
        calls += [view.evidence.history(wait.group).get(wait.seq) for view in pending.members if view.evidence]
        if not can_pair(filter(None, calls), even_gathers=not wait.on_device) or first_clash(pending) is not None:
            return _diverged(case, pending, case.certainty_of_hang(pending.waiters))
    return None


def cycle(case: Case) -> Finding | None:
    """Every rank waits for another that waits somewhere else."""
    graph = case.graph
    if graph.roots or not all(pending.absent for pending in graph.collectives):
        return None
    if all(is_point_to_point(pending.wait.op) for pending in graph.collectives):
        return None  # a send and its receive look like this while the data is on its way
    first = max(graph.collectives, key=lambda pending: (pending.is_mismatched, pending.wait.seq is not None))
    waits = [wait_of(view) for view in graph.waiters]
    if not all(map(_is_held_up, graph.waiters)) or not case.confirmed(graph.waiters):
        return _diverged(case, first, Certainty.SUSPECTED)
    if is_probe(graph.waiters) and not case.failed:
        return _diverged(case, first, Certainty.SUSPECTED)
    if threaded := [view.rank for view in graph.waiters if view.heartbeat.other_threads and not case.failed]:
        finding = _diverged(case, first, Certainty.LIKELY)
        doubt = f" Another thread of {name_ranks(threaded)} could still join a collective and end the wait."
        return replace(finding, summary=finding.summary + doubt)
    catchable = any(wait.error_after is not None for wait in waits) and not case.failed
    return _diverged(case, first, Certainty.LIKELY if catchable else Certainty.PROVED)


def left_trainer(case: Case) -> Finding | None:
    """The late ranks have left a Trainer call, by returning or by an error that may have been caught."""
    roots = case.graph.roots
    if not roots or not all(view.state is RankState.LEFT or _has_raised(view) for view in roots):
        return None
    pending = next(pending for pending in case.graph.collectives if pending.absent)
    if guilty := [view for view in roots if _has_raised(view)]:
        same_call = any(_in_same_call(view, guilty) for view in pending.waiters)
        return explain_failure.describe_raised(guilty, pending.waiters) if same_call else None
    if len(_stranded(pending.waiters, roots)) < len(pending.waiters):
        # The others could still make a call that pairs with one under `if is_global_zero`, so that proves nothing.
        calls = [view.evidence and view.evidence.current_call for view in pending.waiters]
        is_lone = all(call and call.conditional for call in calls) and all(view.fresh for view in roots)
        return _diverged(case, pending, Certainty.SUSPECTED) if is_lone else None
    return _diverged(case, pending, case.certainty_of_hang(pending.waiters))


def stalled(case: Case) -> Finding | None:
    """Some ranks are waited for, and wait for nobody."""
    failures = [view.heartbeat.failure for view in case.failed]
    if not case.graph.roots or any(failure and not errors.is_timeout(failure.summary) for failure in failures):
        return None
    return explain_stall.describe_stall(case.graph, without_store=case.job.without_store)


def transport(case: Case) -> Finding:
    """No rank is late, and the operation still does not complete. This rule always applies, so it comes last."""
    return explain_failure.describe_transport(case)


WAIT_RULES: tuple[Callable[[Case], Finding | None], ...] = (
    raised,
    dead,
    left_early,
    mismatch,
    cycle,
    left_trainer,
    stalled,
    transport,
)


def unawaited_death(job: JobView) -> Finding | None:
    """A rank has died, and nobody waits for it yet. It may have finished its work and called ``os._exit(0)``."""
    ranks = job.ranks
    gone = [view for view in ranks if has_died(view) and view.heard and view.running]
    codes = [view.exit_code for view in gone]
    if not gone or all(code == 0 for code in codes):
        return None
    waiters = [view for view in ranks if view.wait]
    # gloo aborts a rank on a size mismatch, and the survivors are about to show the other half of it.
    aborted = -signal.SIGABRT in codes and min(view.age for view in gone) < CLEAN_UP and not waiters
    if aborted or is_cleaning_up(ranks):
        return None
    saving = any(view.fresh and not view.gone and view.heartbeat.occupation is Occupation.SAVING for view in ranks)
    kill_pending = any(view.heartbeat.kill_pending for view in ranks)
    if kill_pending or (any(codes) and not saving):
        finding = explain_failure.describe_death(job, gone, waiters)
        return replace(finding, certainty=Certainty.PROVED, out_of_time=kill_pending)
    # A rank that had lost the store could not say that it had finished, so only a death beside the others' step counts.
    running = [view for view in ranks if view.running and not view.gone]
    if not running or max(view.heartbeat.step for view in running) > max(view.heartbeat.step for view in gone) + 1:
        return None
    if job.without_store or waiters or min(view.age for view in gone) < job.policy.grace:
        return None
    return replace(explain_failure.describe_death(job, gone), certainty=Certainty.LIKELY)


def all_stalled(job: JobView) -> Finding | None:
    """No rank waits for another, and none makes progress. Once one has finished, the others may take their time."""
    if job.graphs or job.without_store or not all(view.heard and view.running and not view.gone for view in job.ranks):
        return None
    standstill = min(view.idle_seconds for view in job.ranks)
    limit = job.standstill_limit(None, job.ranks)
    finding = explain_stall.describe_all_stalled(job.ranks, standstill)
    return replace(finding, standstill=standstill, limit=limit, out_of_time=limit.is_reached(standstill))


def resumed_apart(job: JobView) -> Finding | None:
    """The ranks began this run at different steps. The job can still run."""
    starts: dict[str, list[int]] = defaultdict(list)
    for view in job.ranks:
        if job.without_store or view.heartbeat.resumed is None or view.heartbeat.run != job.ranks[0].heartbeat.run:
            return None
        starts[view.heartbeat.resumed].append(view.rank)
    if len(starts) < 2:
        return None
    return replace(explain_divergence.describe_resumed_apart(starts), certainty=Certainty.LIKELY)


JOB_RULES: tuple[Callable[[JobView], Finding | None], ...] = (
    unawaited_death,
    all_stalled,
    resumed_apart,
    weights_are_ruined,
)


def has_died(view: RankView) -> bool:
    """Return whether the rank's process went without an error or an orderly end."""
    return view.gone and (view.running or view.state is RankState.LEFT) and not view.gave_up and not view.finished


def is_cleaning_up(ranks: Sequence[RankView]) -> bool:
    """Return whether a rank is writing an emergency checkpoint, or has only just raised and may be about to."""
    for view in ranks:
        heartbeat = view.heartbeat
        if heartbeat.failure and heartbeat.failure.fate is not ErrorFate.CAUGHT and view.fresh and view.process is None:
            unwinding = view.state is RankState.FAILED or (view.state is RankState.RAISED and not heartbeat.wait)
            saving = heartbeat.occupation is Occupation.SAVING and heartbeat.idle_seconds < ShutdownBudget().silent_save
            if saving or (unwinding and heartbeat.idle_seconds < CLEAN_UP):
                return True
    return False


def _is_held_up(view: RankView) -> bool:
    """Return whether the rank surely cannot go on before its operation completes.

    A thread that is asleep inside torch does not wait for an operation that an earlier line has left running.
    """
    wait, evidence = wait_of(view), view.evidence
    if wait.is_in_call or wait.on_device or wait.seq is None:
        return wait.blocked
    started, now = (evidence.history(wait.group).get(wait.seq), evidence.current_call) if evidence else (None, None)
    if started is None or now is None:
        return False
    return wait.blocked and (not started.via or (started.via, started.frames) == (now.via, now.frames))


def _fate(view: RankView) -> ErrorFate | None:
    return view.heartbeat.failure.fate if view.heartbeat.failure else None


def _has_raised(view: RankView) -> bool:
    """Whether an error of the rank's own ended its Trainer call or its script, and it has made no progress since."""
    failure = view.heartbeat.failure
    caught = failure is not None and failure.fate is ErrorFate.CAUGHT and not failure.from_collective
    return view.state is RankState.RAISED or caught


def _handles_own_error(view: RankView) -> bool:
    """Whether the rank is handling an error, other than a collective's timeout, which shows only that it has waited."""
    failure = view.heartbeat.failure
    if failure is None or view.state is RankState.FAILED:
        return False
    return not (failure.from_collective and errors.is_timeout(failure.summary))


def _in_same_call(waiter: RankView, departed: Sequence[RankView]) -> bool:
    """Return whether ``waiter`` is still inside the Trainer call that one of ``departed`` has left."""
    return waiter.heartbeat.in_trainer and any(view.heartbeat.run == waiter.heartbeat.run for view in departed)


def _stranded(waiters: Sequence[RankView], departed: Sequence[RankView]) -> list[RankView]:
    """Return the waiters that are in a step's own collective, in a Trainer call that ``departed`` have left.

    A script can call any collective after ``fit``, but it cannot come back into that ``fit``'s training step.
    """
    return [
        view
        for view in waiters
        if view.heartbeat.phase in (TRAINING, FIRST_STEP) and _in_same_call(view, departed)
        if wait_of(view).error_after is None
        if not (view.evidence and view.evidence.current_call and view.evidence.current_call.via)
    ]


def _diverged(case: Case, pending: PendingCollective, certainty: Certainty) -> Finding:
    """Describe how the ranks parted. If some were handling an error, that error is given as the cause."""
    graph = case.graph
    handling = [view for view in graph.waiters if _handles_own_error(view)]
    handling += [view for view in pending.absent if view.finished and _has_raised(view)]
    ranks = {view.rank for view in handling}
    others = [view for view in graph.waiters if view.rank not in ranks]
    if handling and others:
        finding = explain_failure.describe_raised(handling, others)
    else:
        finding = explain_divergence.describe(find_divergence(graph, pending))
    if certainty is not Certainty.PROVED:
        finding = replace(finding, summary=f"{finding.summary} Nothing has moved for {duration(graph.standstill)}.")
    return replace(finding, certainty=certainty)
