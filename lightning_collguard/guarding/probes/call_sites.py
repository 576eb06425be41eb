"""Describing a collective by the stack that called it. This reads the user's source files, so it may block."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from lightning_collguard._internals.compat.flight_recorder import Frame
from lightning_collguard._internals.protocol.messages import Site
from lightning_collguard.diagnosis import callers
from lightning_collguard.guarding.probes import source, stacks
from lightning_collguard.guarding.probes.stacks import Owner

_STEP_ROUTINE = re.compile(r"trainer/trainer\.py:_run$|:_engine_run_backward$|nn/modules/module\.py:_call_impl$")
_DECORATORS = frozenset({"wrapper", "wrapped_fn", "wrapped_func", "inner", "decorate_context", "__call__", "__exit__"})
_OWN_WRAPPERS = ("/_internals/compat/patches.py", "/stragglers/step_hooks.py")
"""The guard's frames that only some steps have, and that so must not tell calls apart."""
_MAX_BLOCKS = 4
_OPTIMIZER = "torch/optim/optimizer.py"
_LOGGED_VALUES = "logger_connector/result.py"


def site(op: str, frames: Sequence[Frame], shape: str = "", nbytes: int | None = None) -> Site:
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
