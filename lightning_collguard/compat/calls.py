"""Recognising, from a thread's Python stack, the call into torch.distributed that it waits in. This reads no file."""

from __future__ import annotations

import dis
import functools
import sys
from dataclasses import dataclass
from datetime import timedelta
from types import CodeType, FrameType

import torch.distributed as dist

from lightning_collguard.compat.frames import current_frames, variables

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
_OWN_WRAPPERS = ("lightning_collguard.compat.patches", "lightning_collguard.probes.step_hooks")
_WAITS_FROM_CPP = ("torch/nn/parallel/distributed.py", "torch/distributed/", "torch/_ops.py")

WORK_WAIT = "wait"
"""The ``op`` of a ``work.wait()``. Its group cannot be told from the stack."""
UNKNOWN_COLLECTIVE = "collective"
RANK_ZERO_FIRST = "rank_zero_first"
NEW_GROUP = "new_group"


@dataclass(frozen=True)
class Call:
    """A call into torch.distributed that has not returned."""

    op: str
    group: dist.ProcessGroup | None = None
    """``None`` is the default group."""
    peer: int | None = None
    timeout: float | None = None
    """A timeout given to this one call."""
    has_unknown_timeout: bool = False
    """It is a ``work.wait(timeout)``, whose argument cannot be read."""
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
        peer = scope.get("dst", scope.get("src")) if name in _POINT_TO_POINT else None
        group = scope.get("group")
        return Call(
            name,
            group if isinstance(group, dist.ProcessGroup) else None,
            peer if isinstance(peer, int) else None,
            _seconds(scope.get("timeout")),
        )
    has_arguments = _wait_calls(frame.f_code).get(frame.f_lineno or 0)
    if has_arguments is not None and any(map(_is_work, list(variables(frame).values()))):
        return Call(WORK_WAIT, has_unknown_timeout=has_arguments)
    return None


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


@functools.lru_cache(maxsize=256)
def _wait_calls(code: CodeType) -> dict[int, bool]:
    """Return the lines of ``code`` that call a method named ``wait``, each with whether it is given arguments."""
    if "wait" not in code.co_names:
        return {}
    lines = {offset: line for start, end, line in code.co_lines() if line for offset in range(start, end, 2)}
    instructions = list(dis.get_instructions(code))
    return {
        lines.get(load.offset, 0): not following.opname.startswith(("CALL", "PRECALL"))
        for load, following in zip(instructions, instructions[1:], strict=False)  # noqa: RUF007
        if load.argval == "wait" and load.opname in ("LOAD_METHOD", "LOAD_ATTR")
    }


def _seconds(timeout: object) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else None


def _is_work(value: object) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value  # type: ignore[index]
    return issubclass(type(first), dist.Work)
