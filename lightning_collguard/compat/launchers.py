"""Lightning's launchers, which end ranks without running Python's exit hooks."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from lightning_collguard.compat.patches import Undo, wrap
from lightning_collguard.utils.classes import is_a
from lightning_collguard.utils.log import warn_on_error


def starts_workers(launcher: object) -> bool:
    """Whether ranks are ``multiprocessing`` children, whose exceptions never reach ``sys.excepthook``."""
    return is_a(launcher, "_MultiProcessingLauncher")


def on_worker_error(callback: Callable[[BaseException], None]) -> Undo:
    """In a spawned or forked rank, the error that torch catches for the parent. Trainer's hook runs only there."""
    if multiprocessing.parent_process() is None:
        return lambda: None

    def around(original: Callable[..., Any], *args: Any) -> Any:
        error = sys.exc_info()[1]
        caller = error and error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
        if error is not None and caller == "torch.multiprocessing.spawn":
            with warn_on_error("cannot tell the other ranks of this error"):
                callback(error)
        return original(*args)

    return wrap(sys, "exit", around)


def before_observer_kills(callback: Callable[[dict[int, int]], None]) -> Undo:
    """Run ``callback(exit codes by pid)`` before rank 0's observer thread answers a failed child with SIGKILL."""
    observer: Any = next((t for t in threading.enumerate() if type(t).__name__ == "_ChildProcessObserver"), None)
    if observer is None:
        return lambda: None

    def around(original: Callable[[], None]) -> None:
        try:
            callback({child.pid: child.returncode for child in observer._child_processes if child.returncode})
        finally:
            original()

    return wrap(observer, "_terminate_all", around)


def restart_count() -> str:
    """For a store key: under torchrun the store keeps the keys of earlier attempts."""
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def strategy_timeout(strategy: object) -> float:
    """The ``timeout`` that the strategy was given, in seconds; 0 if it has none."""
    timeout = getattr(strategy, "_timeout", None)
    return float(timeout.total_seconds()) if hasattr(timeout, "total_seconds") else 0.0  # type: ignore[union-attr]
