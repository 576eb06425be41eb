"""This module decides which error in a job's logs was the cause, on which ranks, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from lightning_collguard._internals.utils.text import name_ranks, sentence
from lightning_collguard.diagnosis.known_errors import PATTERNS, ErrorRole
from lightning_collguard.tools.explain.attempts import LoggedAttempt, find_attempts, find_clash
from lightning_collguard.tools.explain.events import Collective, Event, ScanResult

_SAME_FAILURE_LINES = 200
"""A rank's timeout within this many lines of its error is part of the same failure. A later one shows it went on."""
_MAX_OTHER_ERRORS = 5
_MAX_COLLECTIVES = 4
_SAME_SIZE = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
"""Every rank must pass the same number of elements to these collectives."""


class QuotedError(TypedDict):
    """A quoted error is one error in the output of ``collguard explain --json``."""

    kind: str
    rank: int | None
    path: str
    line: int
    text: str
    frame: str | None


class FailedAttempt(TypedDict):
    """A failure explains one attempt of the job."""

    attempt: int
    known: bool
    only_symptoms: bool
    kind: str
    cause: str
    advice: str
    first_error: QuotedError | None
    culprits: list[int]
    waited: list[int]
    never_reported: list[int]
    world_size: int | None
    other_errors: list[QuotedError]


class Explanation(FailedAttempt):
    """An explanation is the output of ``collguard explain --json``. Its own fields describe the first failure."""

    format: int
    lines: int
    problems: list[str]
    attempts: int
    last_failure: FailedAttempt | None
    """This explains the last attempt that failed, if more than one did."""
    logs_with_fewer_attempts: list[str]


class _Conclusion(NamedTuple):
    kind: str
    cause: str
    advice: str


_NOTHING_FOUND = _Conclusion(
    "unknown",
    "These logs hold no error that collguard knows, and no Python traceback.",
    "Pass the logs of all ranks, with standard error. "
    "If the job hung with no error message, add CollGuard or guard() and run it again.",
)


def explain(result: ScanResult, problems: Sequence[str] = ()) -> Explanation:
    """Explain a finished scan. ``problems`` are the files that could not be read in full, each with the reason."""
    attempts, shorter_logs = find_attempts(result.logs)
    attempts = attempts or {1: LoggedAttempt()}
    failed = [number for number, attempt in attempts.items() if attempt.has_failed or find_clash(attempt)]
    with_hints = [number for number, attempt in attempts.items() if attempt.events]
    first = failed[0] if failed else max(with_hints or attempts)

    def explain_attempt(number: int) -> FailedAttempt:
        # An elastic job may come back smaller, and its former ranks are then not missing.
        size = max((start.world_size for _, start in attempts[number].starts), default=0)
        if size and len(attempts) > 1:
            return _explain_attempt(number, attempts[number], size, set())
        return _explain_attempt(number, attempts[number], result.world_size, result.ranks)

    overflows = [f"{path}: it has too many errors, and the later ones were dropped" for path in result.overflowed]
    return {
        "format": 1,
        **explain_attempt(first),
        "lines": result.lines,
        "problems": [*problems, *sorted(overflows)],
        "attempts": max(attempts),
        "last_failure": explain_attempt(failed[-1]) if len(failed) > 1 else None,
        "logs_with_fewer_attempts": shorter_logs,
    }


def _explain_attempt(number: int, attempt: LoggedAttempt, stated_size: int, seen_ranks: set[int]) -> FailedAttempt:
    """Explain one attempt, given the world size that the logs state (or 0) and the ranks that they mention."""
    events = [event for event in attempt.events.values() if event.role is not ErrorRole.HINT]
    # The table lists the hints from the most telling to the least.
    hints = [event for event in attempt.events.values() if event.role is ErrorRole.HINT]
    hints.sort(key=lambda hint: PATTERNS.index(hint.pattern))
    waits = [event for event in events if event.role is ErrorRole.WAIT]
    clash = find_clash(attempt)
    causes = [*(clash.events if clash else []), *_causes(events, waits)]
    first = next(iter(causes or waits or [event for event in events if event.pattern] or hints), None)

    culprits = _culprits(first, causes) if first else set()
    # A vague error that has given way to another shows that its rank was only a victim.
    victims = _ranks(event for event in events if event.vague or event.may_be_remote) - _ranks(causes)
    waited = _ranks(event for event in events if event.role is not ErrorRole.CAUSE and event.kind != "terminated")
    waited = (waited | victims) - culprits
    silent: list[int] = []
    if clash:
        silent = clash.missing
    # A timeout without a rank could be any rank's, so then none can be said to have stayed silent.
    elif (waited or culprits) and (not waits or _ranks(waits)):
        world_size = max(stated_size, max(seen_ranks | culprits, default=-1) + 1)
        silent = sorted(set(range(world_size)) - waited - culprits - _ranks(causes))

    conclusion = _conclude(first, waits, silent, culprits) if first else _NOTHING_FOUND
    return {
        "attempt": number,
        "known": first is not None and not (first.role is ErrorRole.HINT and first.vague),
        "only_symptoms": not causes,
        "kind": conclusion.kind,
        "cause": conclusion.cause,
        "advice": conclusion.advice,
        "first_error": _quote(first) if first else None,
        "culprits": sorted(culprits),
        "waited": sorted(waited),
        "never_reported": silent,
        "world_size": stated_size or None,
        "other_errors": [_quote(event) for event in _other_errors(causes)],
    }


def _causes(events: Sequence[Event], waits: Sequence[Event]) -> list[Event]:
    """Return the errors that may have ended the job, the likeliest first."""
    last_waits = {wait.rank: wait for wait in waits if wait.rank is not None}
    causes = [
        event
        for event in events
        if event.role is ErrorRole.CAUSE and not _was_survived(event, last_waits) and not _follows_timeout(event, waits)
    ]
    if any(event.pattern and not event.vague for event in causes):
        causes = [event for event in causes if not event.vague]
    local = [event for event in causes if not event.vague and not event.may_be_remote]
    causes = [event for event in causes if not (event.may_be_remote and _explains_lost_peer(local, event))]
    out_of_memory = any(event.kind == "host-memory" for event in causes)

    def priority(event: Event) -> int:
        if event.kind == "guard":
            return -1
        if event.vague:
            return 1 if event.detail else 2
        return 1 if event.kind == "killed" and out_of_memory else 0

    causes.sort(key=priority)
    killed = next((event for event in causes if event.kind == "killed"), None)
    if killed and causes[0].kind == "host-memory" and causes[0].rank is None:
        causes[0] = replace(causes[0], rank=killed.rank)  # the kernel says why, and the launcher says who
    return causes


def _explains_lost_peer(causes: Sequence[Event], event: Event) -> bool:
    """Return whether one of ``causes`` ended another rank, and is not only the launcher's answer to ``event``."""
    return any(
        cause.rank is not None
        and cause.rank != event.rank
        and not (cause.kind == "killed" and cause.path == event.path and cause.line > event.line)
        and (cause.pattern is not None or event.rank is not None or cause.path != event.path or cause.line < event.line)
        for cause in causes
    )


def _was_survived(event: Event, last_waits: dict[int, Event]) -> bool:
    """Return whether the rank caught this error, which shows in its waiting in a collective much later."""
    wait = last_waits.get(event.rank) if event.rank is not None else None
    return wait is not None and wait.path == event.path and wait.line > event.line + _SAME_FAILURE_LINES


def _follows_timeout(event: Event, waits: Sequence[Event]) -> bool:
    """Return whether this error only results from its rank's earlier timeout, which may come again by another name."""
    if event.pattern and (event.rank is None or not event.pattern.may_follow_timeout):
        return False
    return any(wait.rank == event.rank and wait.path == event.path and wait.line < event.line for wait in waits)


def _culprits(first: Event, causes: Sequence[Event]) -> set[int]:
    """Return the ranks that had the same error as ``first``."""
    if first.kind == "guard":
        return set()  # the rank that prints a verdict is not the one at fault
    if first.kind in ("killed", "crashed"):
        return _ranks([first])  # a launcher goes on to kill the rest
    return _ranks(event for event in causes if event.name == first.name)


def _other_errors(causes: Sequence[Event]) -> list[Event]:
    """Return the first of each kind of cause, but for the kind that leads."""
    earliest = {event.name: event for event in reversed(causes)}
    others = [event for event in reversed(earliest.values()) if event is not causes[0]]
    return others[:_MAX_OTHER_ERRORS]


def _conclude(first: Event, waits: Sequence[Event], silent: list[int], culprits: set[int]) -> _Conclusion:
    """Put into words what the first error means, given what the other ranks reported."""
    if first.pattern is None:
        who = sentence(name_ranks(culprits)) if culprits else "A process"
        where = f" at {first.frame}" if first.frame else ""
        return _Conclusion(
            first.kind,
            f"{who} raised {first.name}{where}. collguard does not know why.",
            "Fix that error. Other ranks' errors follow from it.",
        )
    cause, advice = f"{first.pattern.cause} {first.detail}".strip(), first.pattern.advice
    if first.pattern.explains_itself or first.role is ErrorRole.HINT:
        return _Conclusion(first.kind, cause, advice)

    stuck_in: dict[tuple[Collective, str], set[int]] = defaultdict(set)
    for wait in waits:
        if wait.collective and wait.rank is not None:
            stuck_in[wait.collective, wait.input_size].add(wait.rank)
    if len({collective for collective, _ in stuck_in}) > 1:
        parts = "; ".join(
            f"{name_ranks(ranks)} in {collective.op} number {collective.sequence_number}"
            for (collective, _), ranks in list(stuck_in.items())[:_MAX_COLLECTIVES]
        )
        return _Conclusion(
            "diverged",
            f"{cause} The ranks were not in the same collective: {parts}. "
            "Unless those calls were on different process groups, the ranks had diverged.",
            "Make every rank call the same collectives in the same order: "
            "look for a save, a synced log or an early exit on only some ranks.",
        )
    sizes = {size: ranks for (collective, size), ranks in stuck_in.items() if size and collective.op in _SAME_SIZE}
    if len(sizes) > 1:
        parts = "; ".join(f"{size} on {name_ranks(ranks)}" for size, ranks in list(sizes.items())[:_MAX_COLLECTIVES])
        return _Conclusion(
            "size-mismatch",
            f"{cause} The ranks had passed different numbers of elements to the collective: {parts}. "
            "Unless those calls were on different process groups, the ranks had diverged.",
            "Make every rank call the same collectives in the same order, with the same shapes.",
        )
    if silent:
        suspects = "is the suspect" if len(silent) == 1 else "are the suspects"
        cause += f" {sentence(name_ranks(silent))} never reported, and so {suspects}."
    elif stuck_in:
        cause += (
            " No rank is known to be missing from the collective. "
            "If these logs are complete, the network or a GPU stopped it."
        )
        advice = (
            "Test the links between the hosts with `collguard doctor`, and their GPUs with dmesg and nvidia-smi. "
            "If some ranks' logs are missing, look at those first."
        )
    return _Conclusion(first.kind, cause, advice)


def _ranks(events: Iterable[Event]) -> set[int]:
    return {event.rank for event in events if event.rank is not None}


def _quote(event: Event) -> QuotedError:
    return {
        "kind": event.kind,
        "rank": event.rank,
        "path": event.path,
        "line": event.line,
        "text": event.text,
        "frame": event.frame,
    }
