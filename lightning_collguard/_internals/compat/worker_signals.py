"""Keeps loader workers alive when a signal is sent to the whole job, since torch raises in a rank whose worker dies."""

from __future__ import annotations

import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from typing import Any

from lightning_collguard._internals.compat.patches import Undo, wrap


def shield_new_workers(numbers: tuple[int, ...]) -> Undo:
    """Make the loader workers that start from now on survive these signals. Their own rank can still end them."""
    if not hasattr(signal, "SIGRTMAX"):
        return lambda: None

    def around(start: Callable[[Any], None], process: Any) -> None:
        if not _is_worker_loop(process._target):
            return start(process)
        process._target = functools.partial(_run_shielded, numbers, process._target)
        if (process._start_method or multiprocessing.get_start_method()) == "forkserver":
            forkserver.ensure_running()  # or else it, and every process that it ever forks, would inherit the mask
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*numbers, _end_signal()})  # the worker is born with this mask
        try:
            start(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        # torch calls this for a worker that does not stop, and Python for any that is left as it exits.
        process._popen.terminate = functools.partial(_end_worker, weakref.proxy(process._popen))
        return None

    return wrap(BaseProcess, "start", around)


def _end_signal() -> int:
    """Return the signal by which a rank ends its worker, in place of SIGTERM."""
    return signal.SIGRTMAX - 3


def _end_worker(popen: Any) -> None:
    popen._send_signal(_end_signal())


def _is_worker_loop(target: object) -> bool:
    """Whether a process is to run a loader's worker. torchdata has its own loop, and litdata may replace torch's."""
    from torch.utils.data._utils import worker

    return target is worker._worker_loop or getattr(target, "__name__", None) == "_worker_loop"


def _run_shielded(numbers: tuple[int, ...], target: Callable[..., None], *args: object) -> None:
    """Run a worker's loop with handlers that do nothing for the signals.

    A program that the worker starts would inherit a signal that is blocked or ignored, but not a handler.
    """
    from torch.utils.data._utils import signal_handling

    def end_on_request(reader: int) -> None:
        """Python writes each signal's number to the pipe, even while the main thread is stuck in a library's call."""
        while _end_signal() not in os.read(reader, 64):
            pass
        os._exit(0)  # as torch's own handler does

    def after_torchs_handlers(set_torchs: Callable[[], None]) -> None:
        set_torchs()
        for number in numbers:
            signal.signal(number, lambda *_: None)
        signal.signal(_end_signal(), lambda *_: os._exit(0))
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=end_on_request, args=(reader,), name="collguard-worker-signals", daemon=True).start()
        os.register_at_fork(after_in_child=give_back)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*numbers, _end_signal()})

    def give_back() -> None:
        signal.set_wakeup_fd(-1)
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    wrap(signal_handling, "_set_worker_signal_handlers", after_torchs_handlers)
    target(*args)
