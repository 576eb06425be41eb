"""Listens for signals, even while the main thread sits in a collective, where no Python handler can run.

Python writes each signal's number to a wake-up pipe before any handler runs, so a thread reads that pipe.
"""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from types import FrameType
from typing import Any

from lightning_collguard._internals.compat.patches import Undo
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.guarding.probes.processes import INIT_EXIT_SIGNAL, INIT_PID

_listeners: list[SignalListener] = []
_masks: dict[int, set[int | signal.Signals]] = {}
"""The signal mask of each thread that is in the middle of a fork."""


class SignalListener:
    """Takes over the handlers of some signals. Make it on the main thread. Of two for one signal, the later hears it.

    Args:
        numbers: The signals.
        on_signal: Called for each signal, perhaps twice, from a handler or a thread. It must not block. If it returns
            ``True``, the handler that the program had set is called too.
    """

    def __init__(self, numbers: Collection[int], on_signal: Callable[[int], bool]) -> None:
        self._on_signal = on_signal
        self._pid = os.getpid()
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._thread = threading.Thread(target=self._read_pipe, name="collguard-signals", daemon=True)
        self._previous_pipe = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._previous: dict[int, Any] = {number: signal.getsignal(number) for number in numbers}
        _listeners.append(self)
        for number in numbers:
            signal.signal(number, self._handle)
        self._thread.start()

    def is_in_charge(self, number: int) -> bool:
        """Whether the signal's handler is still this listener's."""
        return bool(signal.getsignal(number) == self._handle)

    def close(self, *, ignore: bool = False) -> None:
        """Give the signals back. With ``ignore``, they do nothing for the rest of the process.

        Off the main thread no handler can be set, so the listener stays at work.
        """
        if self not in _listeners or threading.current_thread() is not threading.main_thread():
            return
        _listeners.remove(self)
        for number, previous in self._previous.items():
            if self.is_in_charge(number):
                signal.signal(number, signal.SIG_IGN if ignore else previous or signal.SIG_DFL)
            for later in (each for each in _listeners if each._previous.get(number) == self._handle):
                later._previous[number] = previous
        for later in (each for each in _listeners if each._previous_pipe == self._writer):
            later._previous_pipe = self._previous_pipe
        if (other := signal.set_wakeup_fd(self._previous_pipe)) != self._writer:
            signal.set_wakeup_fd(other)
        if self._pid == os.getpid():
            os.write(self._writer, b"\0")
            self._thread.join()
        os.close(self._reader)
        os.close(self._writer)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if self._on_signal(number) and callable(previous) and not _is_ours(previous):
            previous(number, frame)

    def _read_pipe(self) -> None:
        received = b""
        while b"\0" not in received:
            received = os.read(self._reader, 64)
            numbers = received.replace(b"\0", b"")
            if numbers and self._previous_pipe != -1:  # such as asyncio's
                with suppress(OSError):
                    os.write(self._previous_pipe, numbers)
            for number in filter(self.is_in_charge, numbers):
                self._on_signal(number)


def before_sigterm(callback: Callable[[], None]) -> Undo:
    """On SIGTERM, run ``callback`` on a thread of its own, and then die of the signal as usual.

    This does nothing where the program handles SIGTERM itself, or in process 1, which ignores it.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or os.getpid() == INIT_PID:
        return lambda: None
    worker, pid = Worker("sigterm"), os.getpid()
    ending: list[Future[None]] = []

    def die() -> None:
        with suppress(Exception):
            callback()
        _set_native_handler(signal.SIGTERM, ctypes.c_void_p(0))  # SIG_DFL
        os.kill(os.getpid(), signal.SIGTERM)

    def on_signal(number: int) -> bool:
        if _is_ours(signal.getsignal(number)):  # if not, the program has taken SIGTERM over, and only passes it on
            ending.append(worker.submit(die))
        return False

    def undo() -> None:
        listener.close()
        if pid == os.getpid():
            wait(ending)  # if a signal has come, this ends with the process

    listener = SignalListener([signal.SIGTERM], on_signal)
    return undo


def close_all_in_child() -> None:
    """Give a forked child its signals back. They would otherwise reach the job, and not the child itself."""
    for listener in _listeners[::-1]:
        listener.close()


def hold_during_fork() -> None:
    """Block SIGTERM on the thread that is about to fork.

    The child inherits the handler and the pipe. A signal that came before it had dropped them would kill the parent.
    """
    if _listeners:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def release_after_fork() -> None:
    """Undo :func:`hold_during_fork`: in the parent, and in the child once it has dropped the handlers."""
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def let_init_be_killed() -> Undo:
    """In process 1, which ignores SIGKILL from inside its container, exit on a signal that the other ranks can send.

    The handler is libc's ``_exit``, so it works while a call holds the GIL. The exit code is the signal's number.
    """
    if os.getpid() != INIT_PID:
        return lambda: None
    _set_native_handler(INIT_EXIT_SIGNAL, ctypes.cast(ctypes.CDLL(None)._exit, ctypes.c_void_p))
    return lambda: _set_native_handler(INIT_EXIT_SIGNAL, ctypes.c_void_p(0))


def _is_ours(handler: object) -> bool:
    return isinstance(getattr(handler, "__self__", None), SignalListener)


def _set_native_handler(number: int, handler: ctypes.c_void_p) -> None:
    """Set a signal's handler from any thread, which ``signal.signal`` cannot do."""
    ctypes.pythonapi.PyOS_setsig(int(number), handler)
