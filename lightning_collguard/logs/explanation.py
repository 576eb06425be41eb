"""From a log's events to what happened. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lightning_collguard.diagnosis import known_errors
from lightning_collguard.logs.scanning import Event, Findings
from lightning_collguard.utils.text import name_ranks, sentence

_DIVERGED = (
    "Make every rank call the same collectives in the same order: "
    "look for a save, a synced log or an early exit on only some."
)
_ALL_WAITED = "Test the links between the hosts with `collguard doctor`, and their GPUs with dmesg and nvidia-smi."
_SAME_ERROR = 200
"""Lines, within which a rank's timeout belongs to the error before it."""


def explain(findings: Findings) -> dict[str, Any]:
    events = list(findings.events.values())
    waits = [event for event in events if event.sign and event.sign.role == "wait"]
    causes = _causes(events, waits)
    lead = next(iter(causes or waits or [event for event in events if event.sign]), None)
    guilty = _ranks(
        [event for event in causes if lead and event.sign is lead.sign and (lead.sign or _type(event) == _type(lead))]
    )
    if lead and lead.sign and lead.sign.name in ("killed", "crashed", "guard"):
        guilty = _ranks([lead]) if lead.sign.name != "guard" else set()  # a launcher goes on to kill the rest
    waited = (
        _ranks(
            [event for event in events if event.sign and event.sign.role != "cause" and event.sign.name != "terminated"]
        )
        - guilty
    )
    world = max(findings.world, max(findings.ranks | guilty, default=-1) + 1)
    anonymous = any(event.rank is None and event.sign and event.sign.role == "wait" for event in events) and not _ranks(
        waits
    )
    silent = (
        sorted(set(range(world)) - waited - guilty - _ranks(causes))
        if lead and not anonymous and (waited or guilty)
        else []
    )
    kind, cause, advice = _reading(lead, waits, silent, guilty)
    return {
        "format": 1,
        "known": lead is not None,
        "only_symptoms": not causes,
        "kind": kind,
        "cause": cause,
        "advice": advice,
        "first_error": lead and _describe(lead),
        "culprits": sorted(guilty),
        "waited": sorted(waited),
        "never_reported": silent,
        "world_size": findings.world or None,
        "other_errors": [
            _describe(event)
            for event in _distinct(causes)
            if lead and (event.sign is not lead.sign or (not event.sign and _type(event) != _type(lead)))
        ][:5],
        "lines": findings.lines,
    }


def _causes(events: Sequence[Event], waits: Sequence[Event]) -> list[Event]:
    """Real errors, the likeliest first."""
    waited_at = {event.rank: event for event in waits if event.rank is not None}

    def survived(event: Event) -> bool:
        """A rank that went on to wait in a collective had caught this."""
        later = waited_at.get(event.rank) if event.rank is not None else None
        return later is not None and later.path == event.path and later.line > event.line + _SAME_ERROR

    def follows_timeout(event: Event) -> bool:
        """A launcher kills the ranks that are left, and a rank's timeout may be raised again under another name."""
        if event.sign and event.sign.name not in ("killed", "nccl-system"):
            return False
        own = [wait for wait in waits if wait.path == event.path and wait.line < event.line]
        return any(wait.rank == event.rank for wait in own) if event.sign is None or event.rank in waited_at else False

    real = [
        e for e in events if (e.sign is None or e.sign.role == "cause") and not survived(e) and not follows_timeout(e)
    ]
    named = {event.sign.name for event in real if event.sign}

    def priority(event: Event) -> int:
        name = event.sign.name if event.sign else ""
        return (
            -1
            if name == "guard"
            else 1
            if name in known_errors.VAGUE or (name == "killed" and "host-memory" in named)
            else 0
        )

    if named - known_errors.VAGUE:
        real = [event for event in real if not event.sign or event.sign.name not in known_errors.VAGUE]
    ordered = sorted(real, key=priority)
    killed = next((event for event in real if event.sign and event.sign.name == "killed"), None)
    if ordered and killed and ordered[0].rank is None and ordered[0].sign and ordered[0].sign.name == "host-memory":
        ordered[0] = Event(**{**vars(ordered[0]), "rank": killed.rank})
    return ordered


def _reading(lead: Event | None, waits: Sequence[Event], silent: list[int], guilty: set[int]) -> tuple[str, str, str]:
    if lead is None:
        return (
            "unknown",
            "These logs hold no error that collguard knows, and no Python traceback.",
            (
                "Pass the logs of all ranks, with standard error. "
                "If the job hung without a word, add CollGuard or guard() and run it again."
            ),
        )
    if lead.sign is None:
        who = sentence(name_ranks(guilty)) if guilty else "A process"
        where = f" at {lead.frame}" if lead.frame else ""
        return (
            "exception",
            f"{who} raised {_type(lead)}{where}. collguard does not know why.",
            "Fix that error. Other ranks' errors follow from it.",
        )
    cause, advice = lead.sign.cause, lead.sign.advice
    if lead.sign.role == "cause" or lead.sign.name == "rendezvous":
        return lead.sign.name, cause, advice
    stuck_in: dict[tuple[int, str, str], set[int]] = defaultdict(set)
    for event in waits:
        if event.work and event.rank is not None:
            stuck_in[event.work].add(event.rank)
    if len({work[:2] for work in stuck_in}) > 1:
        parts = "; ".join(
            f"{name_ranks(ranks)} in {op} number {seq}" for (seq, op, _), ranks in list(stuck_in.items())[:4]
        )
        return (
            "diverged",
            f"{cause} They were not in the same collective: {parts}. "
            "Unless those are of different groups, they had diverged.",
            _DIVERGED,
        )
    if silent:
        cause += (
            f" {sentence(name_ranks(silent))} never reported, and so "
            f"{'is the suspect' if len(silent) == 1 else 'are the suspects'}."
        )
    elif stuck_in:
        cause += " No rank is known to be missing from it: if these logs are complete, the network or a GPU stopped it."
        advice = f"{_ALL_WAITED} If some ranks' logs are missing, look at those first."
    return lead.sign.name, cause, advice


def _ranks(events: Sequence[Event]) -> set[int]:
    return {event.rank for event in events if event.rank is not None}


def _type(event: Event) -> str:
    return next(
        (
            word.rstrip(":")
            for word in event.text.split()
            if word.rstrip(":").endswith(("Error", "Exception", "Interrupt"))
        ),
        "an error",
    )


def _distinct(events: Sequence[Event]) -> list[Event]:
    return list({event.sign or _type(event): event for event in reversed(events)}.values())[::-1]


def _describe(event: Event) -> dict[str, Any]:
    kind = event.sign.name if event.sign else "exception"
    return {
        "kind": kind,
        "rank": event.rank,
        "path": event.path,
        "line": event.line,
        "text": event.text,
        "frame": event.frame,
    }
