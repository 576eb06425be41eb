"""The judge: from every rank's latest beat to verdicts. The rules say what is wrong; this says when to speak."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lightning_collguard.diagnosis import errors, rules
from lightning_collguard.diagnosis.explain_stall import describe_lull, describe_overrun
from lightning_collguard.diagnosis.limits import LEAD, Limit, Policy
from lightning_collguard.diagnosis.rules import Case
from lightning_collguard.diagnosis.wait_graph import WaitGraph, overlap, wait_of
from lightning_collguard.protocol.messages import RankView, Verdict
from lightning_collguard.utils.text import name_ranks

_CLEAN_UP = 1.25


def judge(
    job: Sequence[RankView], graphs: Sequence[WaitGraph], policy: Policy, *, alone: bool = False
) -> list[Verdict]:
    """Every verdict that is due, fatal ones first. ``job`` holds each rank at its own index."""
    if len(job) < 2:
        return []
    found = [_judge_jam(Case(graph, job, policy, alone)) for graph in graphs]
    found.append(_unawaited_death(job, policy, alone))
    if not alone:
        found += [None if graphs else _lull(job, policy), *_resumed_apart(job)]
    return sorted((verdict for verdict in found if verdict), key=lambda verdict: not verdict.fatal)


def needs_histories(graphs: Sequence[WaitGraph], policy: Policy) -> bool:
    """Whether ranks wait only for each other, in a way that their beats alone may not explain."""
    return any(not graph.roots and overlap(graph.waiters) >= policy.proof / 2 for graph in graphs)


def cleaning_up(job: Sequence[RankView]) -> bool:
    """Whether a rank is writing an emergency checkpoint, or has only just raised and may be about to."""
    for view in job:
        heartbeat = view.heartbeat
        if heartbeat.failure and view.fresh and view.process_status is None:
            begun = heartbeat.state == "failed" or (heartbeat.state == "raised" and not heartbeat.wait)
            if heartbeat.activity == "saving" or (begun and heartbeat.idle_seconds < _CLEAN_UP):
                return True
    return False


def _judge_jam(case: Case) -> Verdict | None:
    graph, policy = case.graph, case.policy
    verdict = next(verdict for rule in rules.RULES if (verdict := rule(case)))
    held = cleaning_up(case.job)
    proved, limit = verdict.fatal and not held, _limit(case)
    if proved and policy.options.on_stall == "abort":
        return verdict
    verdict = replace(verdict, fatal=False, limit=str(limit))
    if case.failed and not proved and not held:
        return _after_error(case, verdict)
    if limit.seconds is not None and graph.standstill >= limit.seconds:
        return replace(verdict, fatal=True)
    if overrun := _overrun(case, limit):
        if verdict.kind == "stalled" and verdict.culprits and _advancing(graph):
            summary, advice = describe_overrun(graph, closed=overrun.why != "max_wait")
            verdict = replace(verdict, summary=summary, advice=advice)
        return replace(verdict, fatal=True, limit=str(overrun))
    return verdict if proved or graph.standstill >= policy.warn_after else None


def _advancing(graph: WaitGraph) -> bool:
    return min(view.idle_seconds for view in graph.roots) < LEAD


def _limit(case: Case) -> Limit:
    graph = case.graph
    limit = case.policy.standstill(graph.timeout, (view.heartbeat.phase for view in graph.roots or graph.waiters))
    # Without the channel, progress cannot be seen; a shorter limit would let the guard's own failure end the job.
    blind = case.alone and not any(view.process_status for view in graph.roots)
    if blind and (graph.timeout is None or (limit.seconds or 0) < graph.timeout):
        return Limit(graph.timeout, "this wait's own timeout, since progress cannot be seen")
    return limit


def _overrun(case: Case, limit: Limit) -> Limit | None:
    """The limit that a wait has reached whether or not there is progress."""
    for wait in map(wait_of, case.graph.waiters):
        if wait.timeout is None:
            continue
        if wait.age >= case.policy.longest_wait(wait.timeout) and (limit.seconds or 0) <= wait.age:
            return Limit(case.policy.longest_wait(wait.timeout), "max_wait")
        stall = case.policy.standstill(wait.timeout).seconds or wait.timeout
        if wait.cap and wait.age >= max(wait.cap - LEAD, min(wait.timeout, stall)):
            return Limit(wait.cap, "torch's timeout for an operation that was already in flight")
    return None


def _after_error(case: Case, verdict: Verdict) -> Verdict | None:
    """A collective has raised, and nothing proves why yet."""
    if any(view.heartbeat.state == "interrupted" for view in case.job):
        return None  # Ctrl-C or SIGTERM: the errors follow from that
    timed_out = all(
        not view.heartbeat.failure or errors.is_timeout(view.heartbeat.failure.summary) for view in case.failed
    )
    if max(view.idle_seconds for view in case.failed) < (case.policy.proof if timed_out else case.policy.grace):
        return None
    if verdict.kind == "stalled" and verdict.culprits and _advancing(case.graph):
        summary, advice = describe_overrun(case.graph, closed=True)
        verdict = replace(verdict, summary=summary, advice=advice)
    # Where every rank has the error in hand, none is left hanging, and what happens next is up to the user's code.
    hanging = any(view.heartbeat.state == "running" for view in case.job)
    return replace(verdict, fatal=hanging and case.policy.options.on_stall == "abort", limit="")


def _unawaited_death(job: Sequence[RankView], policy: Policy, alone: bool) -> Verdict | None:
    """Nobody waits for the dead rank yet. It may have finished its work and called ``os._exit(0)``."""
    gone = [view for view in job if rules.has_died(view) and view.heard]
    codes = [view.process_status.exit_code for view in gone if view.process_status]
    if not gone or all(code == 0 for code in codes):
        return None
    saving = any(view.fresh and not view.gone and view.heartbeat.activity == "saving" for view in job)
    doomed = any(view.heartbeat.doomed for view in job)
    # gloo aborts on a size mismatch, and the survivors are about to show the other half of it.
    aborted = -signal.SIGABRT in codes and min(view.age for view in gone) < _CLEAN_UP and not any(s.wait for s in job)
    if cleaning_up(job) or aborted:
        return None
    if doomed or (any(codes) and not saving):
        waiters = [view for view in job if view.wait]
        return replace(rules.describe_death(gone, waiters), fatal=doomed or policy.options.on_stall == "abort")
    # A rank that had lost the channel could not say that it had finished.
    running = [view for view in job if view.heartbeat.state == "running" and not view.gone]
    if not running or max(view.heartbeat.step for view in running) > max(view.heartbeat.step for view in gone) + 1:
        return None
    awaited = any(view.wait for view in job)
    due = min(view.age for view in gone) >= policy.grace
    return rules.describe_death(gone) if due and not alone and not awaited else None


def _lull(job: Sequence[RankView], policy: Policy) -> Verdict | None:
    # Once a rank has finished, the others are free to take their time.
    if not all(view.heard and view.heartbeat.state == "running" and not view.gone for view in job):
        return None
    idle_seconds = min(view.idle_seconds for view in job)
    limit = policy.standstill(None, (view.heartbeat.phase for view in job))
    fatal = limit.seconds is not None and idle_seconds >= limit.seconds
    return (
        replace(describe_lull(job), fatal=fatal, limit=str(limit))
        if fatal or idle_seconds >= policy.warn_after
        else None
    )


def _resumed_apart(job: Sequence[RankView]) -> Iterator[Verdict]:
    starts: dict[str, list[int]] = defaultdict(list)
    for view in job:
        if view.heartbeat.resumed is None or view.heartbeat.run != job[0].heartbeat.run:
            return
        starts[view.heartbeat.resumed].append(view.rank)
    if len(starts) > 1:
        summary = "; ".join(f"{name_ranks(ranks)} from {start}" for start, ranks in list(starts.items())[:6])
        yield Verdict(
            kind="diverged",
            culprits=(),
            fatal=False,
            headline="ranks resumed from different steps",
            summary=f"The ranks started from different places: {summary}. They will not train in step.",
            advice="Choose the checkpoint on rank 0 and broadcast its path, and check that every host can read it.",
        )
