"""``status.json``: what each rank of a running job is doing, how long its phases took, and the timeouts in force."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_collguard.diagnosis.evidence import Ledger, Seen, Timing
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.text import duration, name_ranks
from lightning_collguard.report import incidents
from lightning_collguard.report.files import FORMAT

_MOST_RANKS = 16


def build(
    job: Sequence[Seen], ledgers: Mapping[int, Ledger], policy: Policy, timeouts: Mapping[str, str]
) -> dict[str, Any]:
    timings: dict[str, dict[int, Timing]] = {}
    for rank, ledger in ledgers.items():
        for name, timing in ledger.phases.items():
            timings.setdefault(name, {})[rank] = timing
    return {
        "format": FORMAT,
        "updated": time.time(),
        "world_size": len(job),
        "stall_timeout": describe_limit(policy, job[0].beat.timeout, job[0].beat.phase),
        "torch_timeouts": dict(timeouts),
        "groups": [{**group, "stack": []} for group in incidents.fold(job)[-32:]],
        "phases": {name: _slowest(by_rank) for name, by_rank in timings.items()},
    }


def describe_limit(policy: Policy, unguarded: float, phase: str) -> str:
    return str(policy.standstill(unguarded, [phase])).replace("this wait's own timeout", "the job's own timeout")


def describe_note(name: str, timings: Mapping[int, Timing]) -> str:
    """One line for a piece of work that each rank has done: how, and how long it took."""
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
    return f"{name}: {what}{whose} ({took}). {hint}".rstrip()


def _slowest(by_rank: Mapping[int, Timing]) -> list[dict[str, Any]]:
    ranks = sorted(by_rank, key=lambda rank: -by_rank[rank].total)[:_MOST_RANKS]
    return [
        {"rank": rank, "count": timing.count, "last": round(timing.last, 3), "longest": round(timing.longest, 3)}
        for rank in ranks
        for timing in [by_rank[rank]]
    ]
