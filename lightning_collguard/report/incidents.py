"""Turn a verdict and its evidence into the dict that an incident file holds and ``on_incident`` receives."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from lightning_collguard._internals.protocol.messages import ErrorFate, ProcessState, RankState, RankView, Site
from lightning_collguard.diagnosis.divergence import group_key
from lightning_collguard.diagnosis.findings import Finding, Verdict
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.report.files import FORMAT

_MAX_GROUPS = 200
_PROCESS_WORDS = {ProcessState.GONE: "dead", ProcessState.STOPPED: "frozen", ProcessState.TRACED: "in a debugger"}


def new_name() -> str:
    """Return a file name for a new incident."""
    return f"incident-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.json"


def encode(incident: dict[str, Any]) -> bytes:
    """Return an incident as JSON, for the other hosts."""
    return json.dumps(incident).encode()


def build(verdict: Verdict, ranks: Sequence[RankView]) -> dict[str, Any]:
    """Return the incident. ``docs/files.md`` describes its fields, which are a released format."""
    finding = verdict.finding
    groups = fold(ranks, finding)
    return {
        "format": FORMAT,
        "kind": finding.kind.value,
        "culprits": sorted(finding.culprits),
        "fatal": verdict.fatal,
        "phase": groups[0]["phase"],
        "step": finding.nonfinite["step"] if finding.nonfinite else groups[0]["step"],
        "headline": finding.headline,
        "summary": finding.summary,
        "advice": finding.advice,
        "timeout": str(finding.limit or ""),
        "traceback": finding.traceback,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "world_size": len(ranks),
        "groups": groups,
        **({"nonfinite": finding.nonfinite} if finding.nonfinite else {}),
    }


def fold(ranks: Sequence[RankView], finding: Finding | None = None) -> list[dict[str, Any]]:
    """Return one entry for each set of ranks that are doing the same: culprits first, then the smaller sets."""
    culprits = set(finding.culprits) if finding else set()
    sites = finding.sites if finding else {}
    alike: dict[object, list[RankView]] = {}
    for view in ranks:
        alike.setdefault((view.rank in culprits, view.heard, sites.get(view.rank), group_key(view)), []).append(view)
    ordered = sorted(alike.values(), key=lambda views: (views[0].rank not in culprits, not views[0].heard, len(views)))
    if len(ordered) > _MAX_GROUPS:
        del ordered[_MAX_GROUPS // 2 : -_MAX_GROUPS // 2]
    return [_group(views, sites.get(views[0].rank), culprit=views[0].rank in culprits) for views in ordered]


def _group(views: Sequence[RankView], site: Site | None, *, culprit: bool) -> dict[str, Any]:
    view = next((view for view in views if view.evidence), views[0])
    heartbeat, evidence = view.heartbeat, view.evidence
    wait, failure = heartbeat.wait, heartbeat.failure
    # On NCCL the thread runs on past the operation that hangs; the recorder knows where that was called.
    recorded = evidence.history(wait.group).get(wait.seq) if evidence and wait and wait.seq else None
    origin = next((found.frames for found in (site, recorded) if found and found.frames), ())
    if failure and (culprit or failure.fate is not ErrorFate.CAUGHT):
        # A collective's error only follows from the call at which the ranks parted.
        origin = (*site.frames, *failure.frames) if site and failure.from_collective else failure.frames
    in_worker = evidence.worker_frames if evidence else ()
    return {
        "ranks": [each.rank for each in views],
        "hosts": sorted({each.heartbeat.host for each in views} - {""}),
        "culprit": culprit,
        "state": _state_word(view),
        "phase": heartbeat.phase if view.heard else "",
        "operation": label(wait.op) if wait else None,
        "shape": wait.shape if wait else None,
        "group": wait.group if wait else None,
        "waited": round(wait.age, 1) if wait else None,
        "still": round(view.idle_seconds, 1) if view.heard else None,
        "step": heartbeat.step,
        "batches": heartbeat.batches,
        "resumed": heartbeat.resumed,
        "memory_mb": max(each.heartbeat.rss for each in views) // 2**20,
        "progress": asdict(heartbeat.progress) if heartbeat.progress else None,
        "error": failure.summary if failure else None,
        "diverged_in": label(site.op) if site else None,
        "worker": evidence.worker if evidence and in_worker else None,
        "frames": list(dict.fromkeys([*in_worker, *origin, *heartbeat.frames])),
        "stack": list(evidence.stack) if evidence else [],
    }


def _state_word(view: RankView) -> str:
    if view.finished:
        return "finished"
    if not view.running:
        return "waiting" if view.state is RankState.LEFT and view.wait else view.state.value
    if view.process:
        return _PROCESS_WORDS[view.process.state]
    if not view.heard:
        return "unknown"
    if not view.fresh:
        return "silent"
    return "waiting" if view.wait else "running"
