"""Gathering the stacks and histories that the leader asks for. This reads source files, so it may block."""

from __future__ import annotations

from msgspec.structs import replace

from lightning_collguard.compat import calls
from lightning_collguard.probes import collectives, stacks, workers
from lightning_collguard.probes.activity import Activity
from lightning_collguard.protocol.control import EvidenceLevel
from lightning_collguard.protocol.messages import Evidence, Site, Trace, Wait
from lightning_collguard.utils.log import warn_on_error

_MAX_STACK = 40


def gather(activity: Activity, wait: Wait | None, level: EvidenceLevel, request: int = 0) -> Evidence:
    """Return this rank's evidence, up to ``level``, as the answer to ``request``."""
    evidence = Evidence(request)
    with warn_on_error("cannot gather stacks and histories, so reports will lack lines"):
        stack = stacks.walk(calls.innermost_frame(activity.thread))
        worker, worker_frames = workers.awaited_stack(activity.fetching)
        evidence = replace(
            evidence,
            stack=tuple(map(stacks.show, stack[:_MAX_STACK])),
            current_call=stacks.site(wait.op, stack) if wait else None,
            worker=worker,
            worker_frames=worker_frames,
        )
        if level >= EvidenceLevel.HISTORIES:
            evidence = _with_histories(evidence, call_sites=level >= EvidenceLevel.CALL_SITES)
    return evidence


def _with_histories(evidence: Evidence, *, call_sites: bool) -> Evidence:
    """Add each group's latest unbroken run of collectives. Slow dumps of stacks are made only with ``call_sites``."""
    live = collectives.live_backends()
    sites: dict[Site, int] = {}
    index_of_call: dict[object, int] = {}
    runs: dict[str, tuple[int, list[int]]] = {}
    for operation in collectives.read(live, lambda each: each.entries(stacks=call_sites or not each.slow_stacks)):
        entry = operation.entry
        last, run = runs.get(operation.key, (-1, []))
        if entry.p2p or entry.seq == last:  # a coalesced operation has several entries
            continue
        call = (entry.name, entry.shape, entry.frames)
        if call not in index_of_call:
            site = stacks.site(entry.name, entry.frames, entry.shape, entry.nbytes)
            index_of_call[call] = sites.setdefault(site, len(sites))
        if entry.seq != last + 1:  # a gap: an older group had this name
            run = []
        run.append(index_of_call[call])
        runs[operation.key] = (entry.seq, run)
    traces = {key: Trace(last, tuple(run)) for key, (last, run) in runs.items()}
    partial = not call_sites and any(each.recorder and each.recorder.slow_stacks for each in live.values())
    return replace(evidence, sites=tuple(sites), traces=traces, partial=partial)
