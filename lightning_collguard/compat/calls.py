"""Recognising waits from a thread's Python stack, for the ones that the flight recorder cannot see."""

from __future__ import annotations

import linecache
import sys
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any

import torch.distributed as dist

_C10D = "torch/distributed/distributed_c10d.py"
_BLOCKING = frozenset(
    [
        "send",
        "recv",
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
_WRAPPERS = ("torch/nn/parallel/distributed.py", "torch/distributed/", "torch/_ops.py")


@dataclass(frozen=True)
class Call:
    """A call into torch.distributed that has not returned."""

    op: str
    group: Any = None
    """``None`` is the default group."""
    peer: int | None = None
    timeout: float | None = None
    """A timeout given to this one call."""
    endless: bool = False
    """No timeout that the guard could have changed applies."""


def blocking_call(frame: FrameType) -> Call | None:
    """The call that the thread whose innermost frame is ``frame`` is blocked in."""
    path, name = frame.f_code.co_filename.replace("\\", "/"), frame.f_code.co_name
    if path.endswith("fabric/utilities/distributed.py") and name in ("__call__", "__exit__"):
        # Lightning's _InfiniteBarrier: prepare_data and rank_zero_first.
        return Call("rank_zero_first", endless=True)
    if path.endswith(_C10D) and name in _CONNECTING:
        return Call("new_group", endless=True)
    if path.endswith(_C10D) and name in _BLOCKING:
        scope = frame.f_locals
        peer = scope.get("dst", scope.get("src")) if name in ("send", "recv") else None
        timeout = scope.get("timeout")
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else None
        return Call(name, scope.get("group"), peer if isinstance(peer, int) else None, seconds)
    if ".wait(" in linecache.getline(path, frame.f_lineno or 0) and any(map(_is_work, list(frame.f_locals.values()))):
        return Call("wait")
    return None


def may_wait(frame: FrameType) -> bool:
    """Whether the innermost frame is one where DDP, FSDP or DTensor wait from C++."""
    path = frame.f_code.co_filename.replace("\\", "/")
    return frame.f_code.co_name == "_engine_run_backward" or any(part in path for part in _WRAPPERS)


def innermost_frame(thread: int) -> FrameType | None:
    """Less the guard's own wrappers around a wait."""
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_globals.get("__name__") in _OWN_WRAPPERS:
        frame = frame.f_back
    return frame


def handled_exception(thread: int) -> BaseException | None:
    """The exception whose ``except``, ``finally`` or ``__exit__`` the thread is running."""
    found: Any = sys._current_exceptions().get(thread)
    return found[1] if isinstance(found, tuple) else found


def _is_work(value: object) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value  # type: ignore[index]
    return issubclass(type(first), dist.Work)
