"""Recognises, from a thread's Python stack, the call into torch.distributed that it waits in. This reads no file."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType

import torch.distributed as dist
from torch.compiler import is_compiling

from lightning_collguard._internals.compat.frames import current_frames, variables
from lightning_collguard._internals.compat.patches import Undo, wrap

_C10D = "torch/distributed/distributed_c10d.py"
_POINT_TO_POINT = ("send", "recv")
_BLOCKING = frozenset(
    [
        *_POINT_TO_POINT,
        "barrier",
        "monitored_barrier",
        "broadcast",
        "all_reduce",
        "reduce",
        "all_gather",
        "all_gather_into_tensor",
        "gather",
        "scatter",
        "all_gather_single",
        "reduce_scatter",
        "reduce_scatter_tensor",
        "reduce_scatter_single",
        "all_to_all",
        "all_to_all_single",
    ]
)
_CONNECTING = frozenset({"_new_process_group_helper", "_store_based_barrier", "split_group"})
_OWN_WRAPPERS = ("lightning_collguard._internals.compat.patches", "lightning_collguard.stragglers.step_hooks", __name__)
_WAITS_FROM_CPP = ("torch/nn/parallel/distributed.py", "torch/distributed/", "torch/_ops.py")

WORK_WAIT = "wait"
"""The ``op`` of a ``work.wait()``. Its group cannot be told from the stack."""
UNKNOWN_COLLECTIVE = "collective"
RANK_ZERO_FIRST = "rank_zero_first"
NEW_GROUP = "new_group"


@dataclass(frozen=True)
class Call:
    """Describes a call into torch.distributed that has not returned."""

    op: str
    group: dist.ProcessGroup | None = None
    """``None`` is the default group."""
    peer: int | None = None
    timeout: float | None = None
    """A timeout given to this one call."""
    may_be_repeated: bool = False
    """The call is a ``work.wait(timeout)``. The operation outlives that timeout, so the program may wait again."""
    endless: bool = False
    """No group's timeout applies, since the call makes a group or uses one of Lightning's that never times out."""

    @property
    def is_recorded(self) -> bool:
        """Whether gloo's flight recorder has a collective's entry for it."""
        return not self.endless and self.op not in (*_POINT_TO_POINT, "monitored_barrier")

    @property
    def group_is_known(self) -> bool:
        return self.op not in (WORK_WAIT, UNKNOWN_COLLECTIVE) and not self.endless

    @property
    def needs_whole_group(self) -> bool:
        return self.op not in (*_POINT_TO_POINT, WORK_WAIT, UNKNOWN_COLLECTIVE, NEW_GROUP)


_PLAIN_WAIT, _BOUNDED_WAIT = Call(WORK_WAIT), Call(WORK_WAIT, may_be_repeated=True)
_work_waits: dict[FrameType | None, Call] = {}
"""The calls of ``work.wait()`` that have not returned, by the frame that made them."""


def blocking_call(frame: FrameType) -> Call | None:
    """Return the call that a thread is blocked in, given its innermost frame."""
    path, name = frame.f_code.co_filename.replace("\\", "/"), frame.f_code.co_name
    if path.endswith("fabric/utilities/distributed.py") and name in ("__call__", "__exit__"):
        return Call(RANK_ZERO_FIRST, endless=True)  # Lightning's _InfiniteBarrier, which prepare_data uses too
    if path.endswith(_C10D) and name in _CONNECTING:
        # gloo connects under the group's timeout, but a store whose host is frozen never lets that fire.
        scope = variables(frame)
        timeout = _seconds(scope.get("timeout")) if scope.get("backend") == "gloo" else None
        return Call(NEW_GROUP, timeout=timeout, endless=True)
    if path.endswith(_C10D) and name == "_create_gloo_process_group":  # the same, in later torch releases
        return Call(NEW_GROUP, timeout=_seconds(getattr(variables(frame).get("opts"), "timeout", None)), endless=True)
    if path.endswith(_C10D) and name in _BLOCKING:
        scope = variables(frame)
        if scope.get("async_op"):  # it only starts the operation
            return None
        peer = scope.get("dst", scope.get("src")) if name in _POINT_TO_POINT else None
        group = scope.get("group")
        return Call(
            name,
            group if isinstance(group, dist.ProcessGroup) else None,
            peer if isinstance(peer, int) else None,
            _seconds(scope.get("timeout")),
        )
    return _work_waits.get(frame)


def listen_to_work_wait() -> Undo:
    """Note each ``work.wait()`` for as long as it lasts. It has no frame, and its caller's line proves nothing."""
    return wrap(dist.Work, "wait", _around_work_wait)


def _around_work_wait(wait: Callable[..., bool], work: dist.Work, /, *args: object, **kwargs: object) -> bool:
    if is_compiling():
        return wait(work, *args, **kwargs)
    caller = skip_wrappers(sys._getframe(1))
    _work_waits[caller] = _BOUNDED_WAIT if args or kwargs else _PLAIN_WAIT
    try:
        return wait(work, *args, **kwargs)
    finally:
        _work_waits.pop(caller, None)


def listen_to_sys_exit(callback: Callable[[int | None], None]) -> Undo:
    """Call ``callback`` with the exit code, if one is given, at each ``sys.exit``. No exit hook can see that code."""

    def around(original: Callable[..., object], *args: object) -> object:
        given = args[0] if args else None
        code = int(given) if isinstance(given, int) else 1  # Python prints anything else, and exits with 1
        callback(None if given is None else code)
        return original(*args)

    return wrap(sys, "exit", around)


def may_wait(frame: FrameType) -> bool:
    """Whether an innermost frame is one in which DDP, FSDP or DTensor wait from C++."""
    path = frame.f_code.co_filename.replace("\\", "/")
    return frame.f_code.co_name == "_engine_run_backward" or any(part in path for part in _WAITS_FROM_CPP)


def innermost_frame(thread: int) -> FrameType | None:
    """Return a thread's innermost frame, less the guard's own wrappers around a wait."""
    return skip_wrappers(current_frames().get(thread))


def skip_wrappers(frame: FrameType | None) -> FrameType | None:
    """Return the first frame from ``frame`` outwards that is not one of the guard's wrappers."""
    while frame is not None and frame.f_globals.get("__name__") in _OWN_WRAPPERS:
        frame = frame.f_back
    return frame


def handled_exception(thread: int) -> BaseException | None:
    """Return the exception whose ``except``, ``finally`` or ``__exit__`` the thread is running."""
    found: object = sys._current_exceptions().get(thread)
    error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None


def _seconds(timeout: object) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else None
