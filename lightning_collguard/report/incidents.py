"""A verdict and its evidence as the dict that incident files hold and ``on_incident`` receives."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lightning_collguard.diagnosis.divergence import group_key
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.protocol.messages import RankView, Site, Verdict
from lightning_collguard.report.files import FORMAT

_MOST_GROUPS = 200


def new_name() -> str:
    return f"incident-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.json"


def encode(incident: dict[str, Any]) -> bytes:
    return json.dumps(incident).encode()


def build(verdict: Verdict, job: Sequence[RankView]) -> dict[str, Any]:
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


def fold(job: Sequence[RankView], verdict: Verdict | None = None) -> list[dict[str, Any]]:
    """One entry for each set of ranks with the same story; culprits first, then the rarer stories."""
    culprits, sites = (set(verdict.culprits), verdict.sites) if verdict else (set(), {})
    stories: dict[object, list[RankView]] = {}
    for view in job:
        stories.setdefault((view.rank in culprits, view.heard, sites.get(view.rank), group_key(view)), []).append(view)
    ordered = sorted(
        stories.values(), key=lambda ranks: (ranks[0].rank not in culprits, not ranks[0].heard, len(ranks))
    )
    if len(ordered) > _MOST_GROUPS:
        ordered[_MOST_GROUPS // 2 : -_MOST_GROUPS // 2] = []
    return [_group(ranks, sites.get(ranks[0].rank), ranks[0].rank in culprits) for ranks in ordered]


def _group(ranks: Sequence[RankView], site: Site | None, culprit: bool) -> dict[str, Any]:
    view = next((view for view in ranks if view.evidence), ranks[0])
    heartbeat, evidence, wait = view.heartbeat, view.evidence, view.heartbeat.wait
    # On NCCL the thread runs on past the operation that hangs; the recorder knows where that was called.
    recorded = evidence.history(wait.group).get(wait.seq) if evidence and wait and wait.seq else None
    called = next((found.frames for found in (site, recorded) if found and found.frames), ())
    inside = evidence.worker_frames if evidence else ()
    return {
        "ranks": [view.rank for view in ranks],
        "hosts": sorted({view.heartbeat.host for view in ranks} - {""}),
        "culprit": culprit,
        "state": _state(view),
        "phase": heartbeat.phase if view.heard else "",
        "operation": label(wait.op) if wait else None,
        "shape": wait.shape if wait else None,
        "group": wait.group if wait else None,
        "waited": round(wait.age, 1) if wait else None,
        "still": round(view.idle_seconds, 1) if view.heard else None,
        "step": heartbeat.step,
        "batches": heartbeat.batches,
        "resumed": heartbeat.resumed,
        "memory_mb": max(view.heartbeat.rss for view in ranks) // 2**20,
        "progress": asdict(heartbeat.progress) if heartbeat.progress else None,
        "error": heartbeat.failure.summary if heartbeat.failure else None,
        "diverged_in": label(site.op) if site else None,
        "worker": evidence.worker if evidence and inside else None,
        "frames": list(
            dict.fromkeys([*inside, *(heartbeat.failure.frames if heartbeat.failure else called), *heartbeat.frames])
        ),
        "stack": list(evidence.stack) if evidence else [],
    }


def _state(view: RankView) -> str:
    state = view.heartbeat.state
    if view.finished:
        return "finished"
    if state != "running":
        return "waiting" if state == "left" and view.wait else state
    if view.process_status:
        return {"gone": "dead", "stopped": "frozen", "traced": "in a debugger"}[view.process_status.status]
    if not view.heard:
        return "unknown"
    return "silent" if not view.fresh else "waiting" if view.wait else "running"
