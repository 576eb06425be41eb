"""A verdict and its evidence as the dict that incident files hold and ``on_incident`` receives."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lightning_collguard.diagnosis.divergence import story
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.protocol.messages import Seen, Site, Verdict
from lightning_collguard.report.files import FORMAT

_MOST_GROUPS = 200


def new_name() -> str:
    return f"incident-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.json"


def encode(incident: dict[str, Any]) -> bytes:
    return json.dumps(incident).encode()


def build(verdict: Verdict, job: Sequence[Seen]) -> dict[str, Any]:
    groups = fold(job, verdict)
    return {
        "format": FORMAT,
        "kind": verdict.kind,
        "culprits": sorted(verdict.culprits),
        "fatal": verdict.fatal,
        "phase": groups[0]["phase"],
        "step": groups[0]["step"],
        "headline": verdict.headline,
        "summary": verdict.summary,
        "advice": verdict.advice,
        "timeout": verdict.limit,
        "traceback": verdict.traceback,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "world_size": len(job),
        "groups": groups,
    }


def fold(job: Sequence[Seen], verdict: Verdict | None = None) -> list[dict[str, Any]]:
    """One entry for each set of ranks with the same story; culprits first, then the rarer stories."""
    culprits, sites = (set(verdict.culprits), verdict.sites) if verdict else (set(), {})
    stories: dict[object, list[Seen]] = {}
    for seen in job:
        stories.setdefault((seen.rank in culprits, seen.heard, sites.get(seen.rank), story(seen)), []).append(seen)
    ordered = sorted(
        stories.values(), key=lambda ranks: (ranks[0].rank not in culprits, not ranks[0].heard, len(ranks))
    )
    if len(ordered) > _MOST_GROUPS:
        ordered[_MOST_GROUPS // 2 : -_MOST_GROUPS // 2] = []
    return [_group(ranks, sites.get(ranks[0].rank), ranks[0].rank in culprits) for ranks in ordered]


def _group(ranks: Sequence[Seen], site: Site | None, culprit: bool) -> dict[str, Any]:
    seen = next((seen for seen in ranks if seen.dossier), ranks[0])
    beat, dossier, wait = seen.beat, seen.dossier, seen.beat.wait
    # On NCCL the thread runs on past the operation that hangs; the recorder knows where that was called.
    recorded = dossier.history(wait.group).get(wait.seq) if dossier and wait and wait.seq else None
    called = next((found.frames for found in (site, recorded) if found and found.frames), ())
    inside = dossier.worker_frames if dossier else ()
    return {
        "ranks": [seen.rank for seen in ranks],
        "hosts": sorted({seen.beat.host for seen in ranks} - {""}),
        "culprit": culprit,
        "state": _state(seen),
        "phase": beat.phase if seen.heard else "",
        "operation": label(wait.op) if wait else None,
        "shape": wait.shape if wait else None,
        "group": wait.group if wait else None,
        "waited": round(wait.age, 1) if wait else None,
        "still": round(seen.still, 1) if seen.heard else None,
        "step": beat.step,
        "batches": beat.batches,
        "resumed": beat.resumed,
        "memory_mb": max(seen.beat.rss for seen in ranks) // 2**20,
        "progress": asdict(beat.progress) if beat.progress else None,
        "error": beat.failure.summary if beat.failure else None,
        "diverged_in": label(site.op) if site else None,
        "worker": dossier.worker if dossier and inside else None,
        "frames": list(dict.fromkeys([*inside, *(beat.failure.frames if beat.failure else called), *beat.frames])),
        "stack": list(dossier.stack) if dossier else [],
    }


def _state(seen: Seen) -> str:
    state = seen.beat.state
    if seen.finished:
        return "finished"
    if state != "running":
        return "waiting" if state == "left" and seen.wait else state
    if seen.sighting:
        return {"gone": "dead", "stopped": "frozen", "traced": "in a debugger"}[seen.sighting.status]
    if not seen.heard:
        return "unknown"
    return "silent" if not seen.fresh else "waiting" if seen.wait else "running"
