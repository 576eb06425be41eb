"""Lightning's launchers, which end ranks without running Python's exit hooks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from lightning_collguard.compat.patches import Undo, wrap


def starts_workers(launcher: object) -> bool:
    """Whether ranks are ``multiprocessing`` children, whose exceptions never reach ``sys.excepthook``."""
    return any(cls.__name__ == "_MultiProcessingLauncher" for cls in type(launcher).__mro__)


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


def strategy_timeout(strategy: object) -> float:
    """The ``timeout`` that the strategy was given, in seconds; 0 if it has none."""
    timeout = getattr(strategy, "_timeout", None)
    return float(timeout.total_seconds()) if hasattr(timeout, "total_seconds") else 0.0  # type: ignore[union-attr]
