"""Reads other threads' frames without crashing the interpreter.

Before Python 3.12, making a frame's object or its dict of variables can start a garbage collection. If a finalizer then
releases the GIL, the frame's own thread returns from it, and CPython goes on to read freed memory.
"""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_lock = threading.RLock()


def current_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each thread but the guard's. Following ``f_back`` is then safe at any time.

    A frame that holds the result must not be in it. That cycle would keep every thread's frames until the next garbage
    collection, and with them the tensors of functions that have long returned.
    """
    own = {thread.ident for thread in threading.enumerate() if thread.name.startswith("collguard-")}
    with _no_collection():
        innermost = sys._current_frames()
        for ident in innermost.keys() & {threading.get_ident(), *own}:
            del innermost[ident]
        for start in innermost.values():
            frame: FrameType | None = start
            while frame is not None:  # this makes each caller's object
                frame = frame.f_back
    return innermost


def variables(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's local variables."""
    with _no_collection():
        return dict(frame.f_locals)


@contextmanager
def _no_collection() -> Iterator[None]:
    with _lock:
        paused = sys.version_info < (3, 12) and gc.isenabled()
        if paused:
            gc.disable()
        try:
            yield
        finally:
            if paused:
                gc.enable()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # a child that was forked in between would never collect again
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_new_lock
    )
