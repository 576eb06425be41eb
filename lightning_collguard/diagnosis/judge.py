"""Turn every rank's latest heartbeat into verdicts. The judge is a pure function.

The rules say what is wrong. This module adds the time limits, and decides whether to stay silent, warn or end the job.
"""

from __future__ import annotations

from dataclasses import replace

from lightning_collguard._internals.protocol.messages import RankState
from lightning_collguard.diagnosis import errors, rules
from lightning_collguard.diagnosis.case import Case, JobView
from lightning_collguard.diagnosis.explain_stall import reword_as_slow
from lightning_collguard.diagnosis.findings import Certainty, Finding, Verdict, VerdictKind
from lightning_collguard.diagnosis.limits import LEAD, Limit, Policy
from lightning_collguard.diagnosis.wait_graph import WaitGraph, overlap, wait_of

_MAX_WAIT = "max_wait"
_TORCH_FIRST = 0.5
"""An operation that is still in flight this long after its own timeout must have had that timeout extended."""


def judge(job: JobView) -> list[Verdict]:
    """Return every verdict that is due, fatal ones first."""
    if len(job.ranks) < 2:
        return []
    findings = [_explain(Case(graph, job)) for graph in job.graphs] + [rule(job) for rule in rules.JOB_RULES]
    verdicts = [verdict for finding in findings if finding and (verdict := decide(finding, job.policy))]
    return sorted(verdicts, key=lambda verdict: not verdict.fatal)


def decide(finding: Finding, policy: Policy) -> Verdict | None:
    """Turn a finding into an action: a fatal verdict, a warning, or nothing yet."""
    if finding.certainty is Certainty.PROVED and policy.may_end_early:
        return Verdict(replace(finding, limit=None), fatal=True)
    if finding.out_of_time:
        return Verdict(finding, fatal=True)
    if finding.certainty is not Certainty.SUSPECTED or finding.standstill >= policy.warn_after:
        return Verdict(finding, fatal=False)
    return None


def waits_to_time_out(job: JobView) -> list[int]:
    """Return the ranks whose wait should now fail with torch's own error, which the program may catch.

    With no guard that error would have come by now. The guard has extended the timeout, and that has not helped: the
    late ranks have stopped, or are themselves waiting for this rank.
    """
    due = []
    for graph in job.graphs:
        hopeless = all(view.finished or view.gone for view in graph.roots) and graph.standstill >= job.policy.proof
        for view in graph.waiters:
            wait = wait_of(view)
            if wait.error_after is None or wait.seq is None or wait.age < wait.error_after + _TORCH_FIRST:
                continue
            if hopeless or job.policy.standstill(wait.timeout).is_reached(graph.standstill):
                due.append(view.rank)
    return due


def needs_histories(job: JobView) -> bool:
    """Return whether ranks wait only for each other, in a way that their heartbeats alone may not explain."""
    return any(not graph.roots and overlap(graph.waiters) >= job.policy.proof / 2 for graph in job.graphs)


def _explain(case: Case) -> Finding | None:
    """Apply the first rule that fits a wait graph, and add the time limit that is in force."""
    graph = case.graph
    finding = next(finding for rule in rules.WAIT_RULES if (finding := rule(case)))
    if rules.is_cleaning_up(case.job.ranks):
        finding = replace(finding, certainty=Certainty.SUSPECTED)  # an emergency checkpoint comes first
    elif case.failed and finding.certainty is not Certainty.PROVED:
        return _after_error(case, finding)
    limit = _standstill_limit(case)
    finding = replace(finding, standstill=graph.standstill, limit=limit, out_of_time=limit.is_reached(graph.standstill))
    if not finding.out_of_time and (overrun := _overrun(case, limit)):
        finding = _if_advancing(finding, graph, max_wait_used=overrun.why == _MAX_WAIT)
        return replace(finding, limit=overrun, out_of_time=True)
    return finding


def _standstill_limit(case: Case) -> Limit:
    graph = case.graph
    limit = case.job.standstill_limit(graph.timeout, graph.roots or graph.waiters)
    # Without the store, progress cannot be seen. A shorter limit would let the guard's own failure end the job.
    blind = case.job.without_store and not any(view.process for view in graph.roots)
    if blind and (graph.timeout is None or (limit.seconds or 0) < graph.timeout):
        return Limit(graph.timeout, "this wait's own timeout, since progress cannot be seen")
    return limit


def _overrun(case: Case, limit: Limit) -> Limit | None:
    """Return the limit that a wait has reached whether or not there is progress, if it has."""
    policy = case.job.policy
    for wait in map(wait_of, case.graph.waiters):
        if wait.timeout is None:
            continue
        if wait.age >= policy.longest_wait(wait.timeout) and (limit.seconds or 0) <= wait.age:
            return Limit(policy.longest_wait(wait.timeout), _MAX_WAIT)
        if wait.torch_timeout and wait.error_after is None:
            earliest = min(wait.timeout, policy.standstill(wait.timeout).seconds or wait.timeout)
            if wait.age >= max(wait.torch_timeout - LEAD, earliest):
                return Limit(wait.torch_timeout, "torch's timeout for an operation that was already in flight")
    return None


def _after_error(case: Case, finding: Finding) -> Finding | None:
    """Judge a collective that has raised, when nothing proves why."""
    ranks, policy = case.job.ranks, case.job.policy
    if any(view.state is RankState.INTERRUPTED for view in ranks):
        return None  # the errors follow from Ctrl-C or SIGTERM
    failures = [view.heartbeat.failure for view in case.failed]
    timed_out = all(not failure or errors.is_timeout(failure.summary) for failure in failures)
    if max(view.idle_seconds for view in case.failed) < (policy.proof if timed_out else policy.grace):
        return None  # the cause may yet show itself
    # Where every rank has the error in hand, none is left hanging, and what happens next is up to the user's code.
    certainty = Certainty.PROVED if any(view.running for view in ranks) else Certainty.LIKELY
    return replace(_if_advancing(finding, case.graph, max_wait_used=False), certainty=certainty)


def _if_advancing(finding: Finding, graph: WaitGraph, *, max_wait_used: bool) -> Finding:
    """Reword a stall whose culprits are in fact making progress."""
    if (
        finding.kind is VerdictKind.STALLED
        and finding.culprits
        and min(view.idle_seconds for view in graph.roots) < LEAD
    ):
        return reword_as_slow(finding, graph, max_wait_used=max_wait_used)
    return finding
