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
from lightning_collguard.diagnosis.wait_graph import Jam, overlap, wait_of
from lightning_collguard.protocol.messages import Seen, Verdict
from lightning_collguard.utils.text import name_ranks

_CLEAN_UP = 1.25


def judge(job: Sequence[Seen], jams: Sequence[Jam], policy: Policy, *, alone: bool = False) -> list[Verdict]:
    """Every verdict that is due, fatal ones first. ``job`` holds each rank at its own index."""
    if len(job) < 2:
        return []
    found = [_judge_jam(Case(jam, job, policy, alone)) for jam in jams]
    found.append(_unawaited_death(job, policy, alone))
    if not alone:
        found += [None if jams else _lull(job, policy), *_resumed_apart(job)]
    return sorted((verdict for verdict in found if verdict), key=lambda verdict: not verdict.fatal)


def needs_histories(jams: Sequence[Jam], policy: Policy) -> bool:
    """Whether ranks wait only for each other, in a way that their beats alone may not explain."""
    return any(not jam.roots and overlap(jam.waiters) >= policy.proof / 2 for jam in jams)


def cleaning_up(job: Sequence[Seen]) -> bool:
    """Whether a rank is writing an emergency checkpoint, or has only just raised and may be about to."""
    for seen in job:
        beat = seen.beat
        if beat.failure and seen.fresh and seen.sighting is None:
            begun = beat.state == "failed" or (beat.state == "raised" and not beat.wait)
            if beat.activity == "saving" or (begun and beat.still < _CLEAN_UP):
                return True
    return False


def _judge_jam(case: Case) -> Verdict | None:
    jam, policy = case.jam, case.policy
    verdict = next(verdict for rule in rules.RULES if (verdict := rule(case)))
    held = cleaning_up(case.job)
    proved, limit = verdict.fatal and not held, _limit(case)
    if proved and policy.options.on_stall == "abort":
        return verdict
    verdict = replace(verdict, fatal=False, limit=str(limit))
    if case.failed and not proved and not held:
        return _after_error(case, verdict)
    if limit.seconds is not None and jam.standstill >= limit.seconds:
        return replace(verdict, fatal=True)
    if overrun := _overrun(case, limit):
        if verdict.kind == "stalled" and verdict.culprits and _advancing(jam):
            summary, advice = describe_overrun(jam, closed=overrun.why != "max_wait")
            verdict = replace(verdict, summary=summary, advice=advice)
        return replace(verdict, fatal=True, limit=str(overrun))
    return verdict if proved or jam.standstill >= policy.warn_after else None


def _advancing(jam: Jam) -> bool:
    return min(seen.still for seen in jam.roots) < LEAD


def _limit(case: Case) -> Limit:
    jam = case.jam
    limit = case.policy.standstill(jam.timeout, (seen.beat.phase for seen in jam.roots or jam.waiters))
    # Without the channel, progress cannot be seen; a shorter limit would let the guard's own failure end the job.
    blind = case.alone and not any(seen.sighting for seen in jam.roots)
    if blind and (jam.timeout is None or (limit.seconds or 0) < jam.timeout):
        return Limit(jam.timeout, "this wait's own timeout, since progress cannot be seen")
    return limit


def _overrun(case: Case, limit: Limit) -> Limit | None:
    """The limit that a wait has reached whether or not there is progress."""
    for wait in map(wait_of, case.jam.waiters):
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
    if any(seen.beat.state == "interrupted" for seen in case.job):
        return None  # Ctrl-C or SIGTERM: the errors follow from that
    timed_out = all(not seen.beat.failure or errors.is_timeout(seen.beat.failure.summary) for seen in case.failed)
    if max(seen.still for seen in case.failed) < (case.policy.proof if timed_out else case.policy.grace):
        return None
    if verdict.kind == "stalled" and verdict.culprits and _advancing(case.jam):
        summary, advice = describe_overrun(case.jam, closed=True)
        verdict = replace(verdict, summary=summary, advice=advice)
    # Where every rank has the error in hand, none is left hanging, and what happens next is up to the user's code.
    hanging = any(seen.beat.state == "running" for seen in case.job)
    return replace(verdict, fatal=hanging and case.policy.options.on_stall == "abort", limit="")


def _unawaited_death(job: Sequence[Seen], policy: Policy, alone: bool) -> Verdict | None:
    """Nobody waits for the dead rank yet. It may have finished its work and called ``os._exit(0)``."""
    gone = [seen for seen in job if rules.has_died(seen) and seen.heard]
    codes = [seen.sighting.exit_code for seen in gone if seen.sighting]
    if not gone or all(code == 0 for code in codes):
        return None
    saving = any(seen.fresh and not seen.gone and seen.beat.activity == "saving" for seen in job)
    doomed = any(seen.beat.doomed for seen in job)
    # gloo aborts on a size mismatch, and the survivors are about to show the other half of it.
    aborted = -signal.SIGABRT in codes and min(seen.age for seen in gone) < _CLEAN_UP and not any(s.wait for s in job)
    if cleaning_up(job) or aborted:
        return None
    if doomed or (any(codes) and not saving):
        waiters = [seen for seen in job if seen.wait]
        return replace(rules.describe_death(gone, waiters), fatal=doomed or policy.options.on_stall == "abort")
    # A rank that had lost the channel could not say that it had finished.
    running = [seen for seen in job if seen.beat.state == "running" and not seen.gone]
    if not running or max(seen.beat.step for seen in running) > max(seen.beat.step for seen in gone) + 1:
        return None
    awaited = any(seen.wait for seen in job)
    due = min(seen.age for seen in gone) >= policy.grace
    return rules.describe_death(gone) if due and not alone and not awaited else None


def _lull(job: Sequence[Seen], policy: Policy) -> Verdict | None:
    # Once a rank has finished, the others are free to take their time.
    if not all(seen.heard and seen.beat.state == "running" and not seen.gone for seen in job):
        return None
    still = min(seen.still for seen in job)
    limit = policy.standstill(None, (seen.beat.phase for seen in job))
    fatal = limit.seconds is not None and still >= limit.seconds
    return replace(describe_lull(job), fatal=fatal, limit=str(limit)) if fatal or still >= policy.warn_after else None


def _resumed_apart(job: Sequence[Seen]) -> Iterator[Verdict]:
    starts: dict[str, list[int]] = defaultdict(list)
    for seen in job:
        if seen.beat.resumed is None or seen.beat.run != job[0].beat.run:
            return
        starts[seen.beat.resumed].append(seen.rank)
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
