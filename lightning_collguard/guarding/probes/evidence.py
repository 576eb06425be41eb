"""Gathering the stacks and histories that the leader asks for. This reads source files, so it may block."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from lightning_collguard._internals.compat import calls, lightning_state
from lightning_collguard._internals.compat.flight_recorder import Frame, RecordedCall
from lightning_collguard._internals.protocol.control import EvidenceLevel
from lightning_collguard._internals.protocol.messages import Evidence, Site, Trace, TrainerState, Wait
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.diagnosis import callers
from lightning_collguard.guarding.probes import call_sites, collectives, source, stacks, workers
from lightning_collguard.guarding.probes.activity import Activity

_MAX_STACK = 40


def gather(
    activity: Activity, wait: Wait | None, level: EvidenceLevel, request: int = 0, failed_call: Sequence[Frame] = ()
) -> Evidence:
    """Return this rank's evidence, up to ``level``, as the answer to ``request``.

    ``failed_call`` is the stack of ``wait``, if that has ended in an error.
    """
    evidence = Evidence(request)
    with warn_on_error("cannot gather stacks and histories, so reports will lack lines"):
        stack = stacks.walk(calls.innermost_frame(activity.thread))
        worker, worker_frames = workers.awaited_stack(activity.fetching)
        evidence = replace(
            evidence,
            stack=tuple(map(stacks.show, stack[:_MAX_STACK])),
            current_call=call_sites.site(wait.op, failed_call or stack) if wait else None,
            worker=worker,
            worker_frames=worker_frames,
        )
        if level >= EvidenceLevel.HISTORIES:
            evidence = _with_histories(evidence, activity.thread, stack, all_sites=level >= EvidenceLevel.CALL_SITES)
            with warn_on_error("cannot read the Trainer's state, so verdicts will not name keys or settings"):
                evidence = _with_lightning_state(evidence, activity.thread, activity.strategy())
    return evidence


def _with_histories(evidence: Evidence, thread: int, stack: Sequence[Frame], *, all_sites: bool) -> Evidence:
    """Add each group's latest unbroken run of collectives. Slow dumps of stacks are made only with ``all_sites``."""
    live = collectives.live_backends()
    sites: dict[Site, int] = {}
    index_of_call: dict[object, int] = {}
    runs: dict[str, tuple[int, list[int]]] = {}
    for operation in collectives.read(live, lambda each: each.entries(stacks=all_sites or not each.slow_stacks)):
        entry = operation.entry
        last, run = runs.get(operation.key, (-1, []))
        if entry.p2p or entry.seq == last:  # a coalesced operation has several entries
            continue
        call = (entry.name, entry.shape, entry.frames, entry.thread)
        if call not in index_of_call:
            index_of_call[call] = sites.setdefault(_site_of(entry, thread, stack), len(sites))
        if entry.seq != last + 1:  # a gap: an older group had this name
            run = []
        run.append(index_of_call[call])
        runs[operation.key] = (entry.seq, run)
    traces = {key: Trace(last, tuple(run)) for key, (last, run) in runs.items()}
    partial = not all_sites and any(each.recorder and each.recorder.slow_stacks for each in live.values())
    return replace(evidence, sites=tuple(sites), traces=traces, partial=partial)


def _site_of(entry: RecordedCall, thread: int, stack: Sequence[Frame]) -> Site:
    """Describe a recorded collective, given the training ``thread`` and its present ``stack``."""
    site = call_sites.site(entry.name, entry.frames, entry.shape, entry.nbytes)
    if entry.in_backward:  # autograd's device threads have no stack that would show it
        return site if site.via else replace(site, routine=callers.BACKWARD.name)
    if site.via == callers.ASYNC_SAVE.name:
        # That thread's stack starts inside torch, and the call that started it has returned.
        own_files = [path for path, _, _ in stack if stacks.owner(path) is stacks.Owner.USER]
        start = source.only_call_of("async_save", own_files)
        return replace(site, second_thread=True, frames=(stacks.show(start),) if start else ())
    # Gloo's own threads, which run a DDP hook's continuation, are not Python's.
    is_pythons = any(name == "_bootstrap" for _, _, name in entry.frames[-1:])
    return replace(site, second_thread=is_pythons and entry.thread not in (thread, 0))


def _with_lightning_state(evidence: Evidence, thread: int, strategy: object) -> Evidence:
    """Add how this rank was set up, how far its Trainer has got, and what the training ``thread`` is reducing."""
    stack = list(stacks.outwards(calls.innermost_frame(thread)))
    setup, state = lightning_state.setup(strategy), None
    if (trainer := lightning_state.trainer_of(strategy)) is not None:
        setup.update(lightning_state.loader_lengths(trainer))
        state = TrainerState(
            epoch=trainer.current_epoch,
            should_stop=bool(trainer.should_stop),
            synced_keys=lightning_state.synced_keys(trainer),
            last_batch=bool(trainer.is_last_batch),
            missing_monitors=lightning_state.missing_monitors(trainer),
        )
    return replace(
        evidence,
        setup=setup,
        trainer=state,
        logged_key=lightning_state.logged_key(stack),
        list_states=lightning_state.list_states(stack),
    )
