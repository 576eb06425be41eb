"""Keeps loader workers alive when a signal is sent to the whole job, since torch raises in a rank whose worker dies."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from lightning_collguard.compat.patches import Undo, wrap
from lightning_collguard.utils.classes import is_a

_CALLERS_SEARCHED = 4
"""The iterator calls ``start`` through this module's wrapper, and perhaps through others'."""


def shield_new_workers(numbers: tuple[int, ...]) -> Undo:
    """Make the loader workers that start from now on ignore these signals, except for their own rank's SIGTERM."""
    if not hasattr(signal, "sigwaitinfo"):
        return lambda: None

    def around(start: Callable[[Any], None], process: Any) -> None:
        if process._target is None or not _called_by_a_loader():
            return start(process)
        process._target = functools.partial(_run_shielded, numbers, os.getpid(), process._target)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # the worker is born with this thread's mask
        try:
            return start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return wrap(BaseProcess, "start", around)


def _called_by_a_loader() -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(_CALLERS_SEARCHED):
        if frame is None:
            break
        if frame.f_code.co_name == "__init__" and is_a(frame.f_locals.get("self"), "_BaseDataLoaderIter"):
            return True
        frame = frame.f_back
    return False


def _run_shielded(numbers: tuple[int, ...], rank_pid: int, target: Callable[..., None], *args: object) -> None:
    """Run a worker's loop with the signals blocked. A thread takes them, since only that can tell their sender."""

    def take_signals() -> None:
        while True:
            received = signal.sigwaitinfo(numbers)
            if received.si_signo == signal.SIGTERM and received.si_pid == rank_pid:
                os._exit(0)  # as torch's own handler does

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=take_signals, name="collguard-worker-signals", daemon=True).start()
    target(*args)
