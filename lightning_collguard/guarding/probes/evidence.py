"""Gathers the stacks and histories that the leader asks for. This reads source files, so it may block."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from msgspec.structs import replace

from lightning_collguard._internals.compat import calls, lightning_state
from lightning_collguard._internals.compat.flight_recorder import Frame, RecordedCall
from lightning_collguard._internals.protocol.control import EvidenceLevel
from lightning_collguard._internals.protocol.messages import Evidence, Site, Trace, TrainerState, Wait
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.diagnosis import callers
from lightning_collguard.guarding.probes import collectives, source, stacks, workers
from lightning_collguard.guarding.probes.activity import Activity
from lightning_collguard.guarding.probes.stacks import Owner

_MAX_STACK = 40
_STEP_ROUTINE = re.compile(r"trainer/trainer\.py:_run$|:_engine_run_backward$|nn/modules/module\.py:_call_impl$")
_DECORATORS = frozenset({"wrapper", "wrapped_fn", "wrapped_func", "inner", "decorate_context", "__call__", "__exit__"})
_OWN_WRAPPERS = ("/_internals/compat/patches.py", "/stragglers/step_hooks.py")
"""The guard's frames that only some steps have, and that so must not tell calls apart."""
_MAX_BLOCKS = 4
_OPTIMIZER = "torch/optim/optimizer.py"
_LOGGED_VALUES = "logger_connector/result.py"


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
            current_call=describe_call(wait.op, failed_call or stack) if wait else None,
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
    site = describe_call(entry.name, entry.frames, entry.shape, entry.nbytes)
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


def describe_call(op: str, frames: Sequence[Frame], shape: str = "", nbytes: int | None = None) -> Site:
    """Describe the collective ``op``, which was called from ``frames``, innermost first."""
    if not frames:
        return Site(op, shape, nbytes)
    users = [frame for frame in frames if stacks.owner(frame[0]) is not Owner.FRAMEWORK]
    called = [f"{_slashed(path)}:{name}" for path, _, name in (frames[: frames.index(users[0])] if users else frames)]
    caller = callers.identify(called)
    in_loop = any(map(_STEP_ROUTINE.search, called))
    if caller is None:
        names = [name for frame in called if (name := frame.rpartition(":")[2]) not in _DECORATORS]
        via, routine = "" if in_loop or not names else f"{names[-1]}()", ""
    elif caller.routine or (in_loop and not caller.deferred):
        via, routine = "", caller.name
    else:
        via, routine = caller.name, ""
    by_trainer = any(frame.endswith("trainer/trainer.py:_run") for frame in called)
    return Site(
        op=op,
        shape=shape,
        nbytes=nbytes,
        key=_digest(_up_to_logged_values(frames) if by_trainer else frames),
        frames=stacks.user_frames(frames),
        via=via,
        conditional=any(source.surroundings(path, line).under_rank_test for path, line, _ in users)
        or any(path.endswith("rank_zero.py") for path, _, _ in frames),
        routine=routine,
        by_trainer=by_trainer,
        blocks=tuple(islice(_blocks(users), _MAX_BLOCKS)),
        passed_loops=tuple(islice(_passed_loops(users), _MAX_BLOCKS)),
        in_optimizer=tuple(map(stacks.show, _optimizer_frames(frames)[:_MAX_BLOCKS])),
    )


def _optimizer_frames(frames: Sequence[Frame]) -> list[Frame]:
    """Return the frame of the outermost optimizer's ``step()``, and then those of its helpers, if it is a library's."""
    inwards = list(reversed(frames))
    # torch puts this wrapper around the step() of every optimizer.
    starts = [
        at for at, (path, _, name) in enumerate(inwards) if name == "wrapper" and _slashed(path).endswith(_OPTIMIZER)
    ]
    step = next((at for start in starts[:1] for at in range(start, len(inwards)) if inwards[at][2] == "step"), None)
    if step is None:
        return []
    path = inwards[step][0]
    if stacks.owner(path) is Owner.USER:  # its helpers cannot be told from the closure
        return [inwards[step]]
    return list(takewhile(lambda frame: frame[0] == path, inwards[step:]))


def _blocks(frames: Sequence[Frame]) -> Iterator[str]:
    for path, line, function in frames:
        yield from (stacks.show((path, start, function)) for start in source.surroundings(path, line).blocks)


def _passed_loops(frames: Sequence[Frame]) -> Iterator[str]:
    for path, line, function in frames:
        around = source.surroundings(path, line)
        yield from (stacks.show((path, start, function)) for start in around.passed_loops)
        if around.under_test:  # so a rank that comes out of a caller's loop need not get to this call
            return


def _up_to_logged_values(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Leave out who asked for the logged values. The first to ask reduces them, and on rank 0 that may be the bar."""
    inside = [index for index, frame in enumerate(frames) if _slashed(frame[0]).endswith(_LOGGED_VALUES)]
    return frames[: inside[-1] + 1] if inside else frames


def _digest(frames: Sequence[Frame]) -> str:
    kept = [(path, line) for path, line, _ in frames if not _slashed(path).endswith(_OWN_WRAPPERS)]
    places = ";".join(f"{os.path.basename(path)}:{line}" for path, line in kept)
    return hashlib.blake2s(places.encode(errors="replace"), digest_size=5).hexdigest()


def _slashed(path: str) -> str:
    return path.replace("\\", "/")
