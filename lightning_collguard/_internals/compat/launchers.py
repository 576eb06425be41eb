"""Recognises and hooks launchers, which can end ranks without running Python's exit hooks."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from lightning_collguard._internals.compat.patches import Undo, wrap
from lightning_collguard._internals.utils.classes import is_a


def starts_workers(launcher: object) -> bool:
    """Whether ``launcher``'s ranks are ``multiprocessing`` children, whose errors never reach ``sys.excepthook``."""
    return is_a(launcher, "_MultiProcessingLauncher")


def worker_exit_code(error: BaseException) -> int | None:
    """Return the exit code of the spawned rank that ``error`` reports to its parent; ``None`` for any other error."""
    return getattr(error, "exit_code", None) if is_a(error, "ProcessExitedException") else None


def error_of_spawned_rank() -> BaseException | None:
    """Return the error that torch is handling for the parent of a spawned or forked rank, if it is.

    Trainer runs ``on_exception`` only in the parent, and a callback comes too late to wrap the rank's function. What
    is left is torch's ``sys.exit(1)``, which it calls while it still handles the error.
    """
    error = sys.exc_info()[1]
    caller = error and error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__")
    return error if caller == "torch.multiprocessing.spawn" else None


def around_observer_kill(before: Callable[[dict[int, int]], None], survived: Callable[[], None]) -> Undo:
    """Hook the thread with which Lightning's launcher, on rank 0, answers a failed child by killing every rank.

    Args:
        before: Called first, with the failed children's exit codes by pid.
        survived: Called if this process is still alive afterwards. Process 1 ignores its own SIGKILL.
    """
    if (observer := _child_observer()) is None:
        return lambda: None

    def around(original: Callable[[], None]) -> None:
        try:
            before({child.pid: child.returncode for child in observer._child_processes if child.returncode})
        finally:
            original()
            survived()

    return wrap(observer, "_terminate_all", around)


def dismiss_observer() -> None:
    """Keep Lightning's launcher from killing every rank when the first exits with a code other than 0."""
    if (observer := _child_observer()) is not None:
        observer._finished = True
        observer._run = lambda: True


def _child_observer() -> Any:
    return next((thread for thread in threading.enumerate() if type(thread).__name__ == "_ChildProcessObserver"), None)


def agent_holds_store() -> bool:
    """Whether the store lives in torchrun's agent, and so outlives rank 0 and a restart."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def may_restart_on_same_store() -> bool:
    """Whether torchrun starts failed ranks again, with the store that they had."""
    return agent_holds_store() and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def strategy_timeout(strategy: object) -> float:
    """Return the ``timeout`` that the strategy was given, in seconds; 0 if it has none."""
    timeout = getattr(strategy, "_timeout", None)
    return timeout.total_seconds() if isinstance(timeout, timedelta) else 0.0
