"""Build and show ``status.json``: what each rank is doing, how long its phases took, and the timeouts in force."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from typing import Any

from lightning_collguard._internals.protocol.messages import RankTimings, Timing
from lightning_collguard._internals.utils.text import duration, name_ranks
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.report import console, incidents
from lightning_collguard.report.document import Document, Heading, Paragraph
from lightning_collguard.report.files import FORMAT
from lightning_collguard.stragglers import report_file

_MAX_GROUPS = 32
_OUTDATED = 120.0


def build(
    job: JobView, timings: Mapping[int, RankTimings], timeouts: Mapping[str, str], *, ending: bool, attempt_id: str = ""
) -> dict[str, Any]:
    """Return the file's content. ``timeouts`` are torch's, by group; ``ending`` means that a fatal verdict is out."""
    groups = incidents.fold(job.ranks)
    del groups[_MAX_GROUPS // 2 : -_MAX_GROUPS // 2]
    first = job.ranks[0].heartbeat
    return {
        "format": FORMAT,
        "updated": time.time(),
        "attempt": attempt_id,
        "running": any(view.running and not view.gone for view in job.ranks) and not ending,
        "world_size": len(job.ranks),
        "stall_timeout": describe_limit(job.policy, first.strategy_timeout, first.phase),
        "torch_timeouts": dict(timeouts),
        "groups": [{**group, "stack": []} for group in groups],
        "phases": report_file.phases(timings),
    }


def is_running(status: Mapping[str, Any], now: float) -> bool:
    """Return whether the job is still running. The leader of a large job writes the file only every few minutes."""
    return bool(status.get("running")) and now - status["updated"] < max(_OUTDATED, status["world_size"] / 10)


def describe(status: Mapping[str, Any], now: float) -> Document:
    """Lay out the status for ``collguard show``."""
    age = duration(max(now - status["updated"], 1))
    state = "running" if is_running(status, now) else "silent" if status.get("running") else "ended"
    torch_limits = dict.fromkeys(status["torch_timeouts"].values()) if state == "running" else {}
    return [
        Heading(f"{status['world_size']} ranks, {state}; last update {age} ago"),
        *console.describe_groups(status["groups"], details=True),
        Paragraph(f"Stall timeout: {status['stall_timeout']}", "dim", wraps=False),
        *(Paragraph(f"torch's timeout: {limit}", "dim", wraps=False) for limit in torch_limits),
    ]


def describe_limit(policy: Policy, unguarded: float, phase: str) -> str:
    """Return the limit on a standstill in ``phase``, and its reason, for a job with the timeout ``unguarded``."""
    return str(policy.standstill(unguarded, [phase])).replace("this wait's own timeout", "the job's own timeout")


def describe_note(name: str, timings: Mapping[int, Timing]) -> str:
    """Return one line for a piece of work that each rank has done: how, and how long it took."""
    ranks = sorted(timings, key=lambda rank: -timings[rank].last)
    if len(ranks) <= 4:
        took = ", ".join(f"rank {rank} {duration(timings[rank].last)}" for rank in sorted(ranks))
    else:
        median = statistics.median(timing.last for timing in timings.values())
        took = f"median {duration(median)}, slowest {duration(timings[ranks[0]].last)} on rank {ranks[0]}"
    notes: dict[str, list[int]] = {}
    for rank in ranks:
        notes.setdefault(timings[rank].note, []).append(rank)
    note, sharing = next(iter(notes.items()))
    what, _, hint = note.partition("\n")
    whose = f" on {name_ranks(sharing)}" if len(notes) > 1 else ""
    return f"{name}: {what}{whose} ({took}). {hint if timings[ranks[0]].last >= 1 else ''}".rstrip()
