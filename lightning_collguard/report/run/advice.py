"""Work out from a run's attempts which hosts to exclude, and how often to save."""

from __future__ import annotations

import ipaddress
import math
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard._internals.utils.text import counted, duration
from lightning_collguard.diagnosis.findings import VerdictKind
from lightning_collguard.report.console import plain
from lightning_collguard.report.run.summary import AttemptSummary, RunSummary

_HOST_FAULTS = (
    VerdictKind.STALLED.value,
    VerdictKind.DEAD.value,
    VerdictKind.RAISED.value,
    VerdictKind.TRANSPORT.value,
)
"""Ranks diverge because of the program, on whichever host they run."""
_MIN_BLAMES = 2
_MOST_BLAMES = 2 / 3
_CHANCE = 0.05
_MAX_HOSTS_DESCRIBED = 4


@dataclass(frozen=True)
class Suspect:
    """A host that is blamed again and again."""

    host: str
    failures: int
    """The attempts that one of its ranks ended."""
    slow: int
    """The attempts in which one of its ranks was a straggler."""
    attempts: int
    """The attempts in which it took part."""
    is_only_host: bool
    doubt: str
    """Why the host may be innocent, if there is a reason."""


@dataclass(frozen=True)
class BestInterval:
    """The time between checkpoints that loses the least."""

    seconds: float
    steps: int | None
    save_seconds: float
    seconds_between_failures: float
    failures: int


def find_suspects(run: RunSummary) -> list[Suspect]:
    """Return the hosts that get more blame than the others, worst first."""
    failures = Counter(host for attempt in run.attempts for host in _failed_hosts(attempt))
    slow = Counter(host for attempt in run.attempts for host in _slow_hosts(attempt))
    suspects = []
    for host, blames in (failures + slow).most_common():
        if blames < _MIN_BLAMES:
            break
        joined = [attempt for attempt in run.attempts if host in attempt.record.hosts] or run.attempts
        hosts = max(len(attempt.record.hosts) for attempt in joined)
        failing = sum(bool(_failed_hosts(attempt)) for attempt in joined)
        lagging = sum(bool(_slow_hosts(attempt)) for attempt in joined)
        tallies = ((failures[host], failing), (slow[host], lagging), (blames, failing + lagging))
        if any(_stands_out(own, total, hosts) for own, total in tallies):
            suspects.append(
                Suspect(host, failures[host], slow[host], len(joined), hosts < 2, _doubt(host, joined, hosts))
            )
    return suspects


def exclude_flag(suspects: Sequence[Suspect]) -> str | None:
    """Return the flag for ``sbatch`` or ``srun``, quoted for a shell."""
    names = dict.fromkeys(_node_name(suspect.host) for suspect in suspects if not suspect.is_only_host)
    return f"--exclude={shlex.quote(','.join(names))}" if names else None


def best_interval(run: RunSummary) -> BestInterval | None:
    """Return Young's interval, the root of twice the save time by the time between failures. It needs one of each."""
    seconds = run.seconds
    saves = sum(attempt.record.saves for attempt in run.attempts)
    failures = sum(attempt.failed and attempt.steps is not None for attempt in run.attempts)
    in_steps = seconds[TimeUse.TRAINING] + seconds[TimeUse.REDONE] + seconds[TimeUse.STRAGGLERS]
    if not (saves and failures and seconds[TimeUse.SAVES] and in_steps):
        return None
    save_seconds = seconds[TimeUse.SAVES] / saves
    between_failures = (run.wall - seconds[TimeUse.DOWNTIME] - seconds[TimeUse.HANGS]) / failures
    best = math.sqrt(2 * save_seconds * between_failures)
    steps = sum(attempt.steps[1] - attempt.steps[0] for attempt in run.attempts if attempt.steps)
    every = max(round(float(f"{best * steps / in_steps:.2g}")), 1) if steps else None
    return BestInterval(best, every, save_seconds, between_failures, failures)


def sentences(run: RunSummary) -> list[str]:
    """Return the advice, in a sentence or two for each point."""
    suspects = find_suspects(run)
    found = [_describe(suspect) for suspect in suspects[:_MAX_HOSTS_DESCRIBED]]
    if flag := exclude_flag(suspects):
        found.append(f"To run without {'it' if len(suspects) == 1 else f'those {len(suspects)} hosts'}: {flag}")
    if interval := best_interval(run):
        steps = f" ({interval.steps:,} step{'s' * (interval.steps > 1)})" if interval.steps else ""
        found.append(
            f"Save about every {duration(interval.seconds)}{steps}, unless Recovery takes snapshots. "
            f"A save takes {duration(interval.save_seconds)}, "
            f"and the job ran for {duration(interval.seconds_between_failures)} per failure, "
            f"judging by {counted(interval.failures, 'failure')}."
        )
    elif any(attempt.redone_steps for attempt in run.attempts) and not run.seconds[TimeUse.SAVES]:
        found.append(
            "The guard saw no save, so each restart counts as redoing its steps. It sees only Lightning's saves and "
            "loads. Recovery makes those by itself."
        )
    return found


def _failed_hosts(attempt: AttemptSummary) -> set[str]:
    return set(attempt.ending.hosts) if attempt.ending.how in _HOST_FAULTS else set()


def _slow_hosts(attempt: AttemptSummary) -> set[str]:
    """Rank 0's hooks and logging would follow it to any other host."""
    return {each.host for each in attempt.record.stragglers if each.host and (each.rank, each.cause) != (0, "host")}


def _stands_out(own: int, total: int, hosts: int) -> bool:
    """Whether ``own`` blames out of ``total`` are most of them, or more than chance gives any of so many hosts."""
    if own < _MIN_BLAMES:
        return False
    if own >= _MOST_BLAMES * total or hosts < 2:
        return True
    # In logarithms, since the binomial coefficients of a long run overflow a float.
    tail = sum(
        math.exp(math.log(math.comb(total, count)) - total * math.log(hosts) + (total - count) * math.log(hosts - 1))
        for count in range(own, total + 1)
    )
    return tail * hosts < _CHANCE


def _doubt(host: str, attempts: Sequence[AttemptSummary], hosts: int) -> str:
    steps = [attempt.steps[1] for attempt in attempts if attempt.steps and host in _failed_hosts(attempt)]
    if len(steps) >= _MIN_BLAMES and len(set(steps)) == 1:
        return f"It failed at step {steps[0]:,} each time, so check the data and the code at that step first."
    return "It is the job's only host, so the cause may as well be in the program." if hosts < 2 else ""


def _describe(suspect: Suspect) -> str:
    roles = (("the culprit", suspect.failures), ("a straggler", suspect.slow))
    blames = " and ".join(f"{role} in {count}" for role, count in roles if count)
    host = " ".join(plain(suspect.host).split())
    return f"Host {host} was {blames} of its {counted(suspect.attempts, 'attempt')}. {suspect.doubt}".rstrip()


def _node_name(host: str) -> str:
    """Return the name by which SLURM usually knows a host, which has no domain."""
    name = " ".join(plain(host).split())
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        return name.partition(".")[0] or name
