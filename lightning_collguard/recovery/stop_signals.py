"""Hearing of the signals that ask a job to stop, even while the main thread sits in a collective."""

from __future__ import annotations

import multiprocessing
import os
import select
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from lightning_collguard.compat import worker_signals
from lightning_collguard.monitor import signals
from lightning_collguard.recovery.agreement import Cause
from lightning_collguard.runner import slurm
from lightning_collguard.utils.log import warn_on_error

_installed: list[StopSignals] = []


class StopSignals:
    """Replaces the handlers of the stop signals, and shields loader workers from them.

    A handler that the program had set is still called. Off the main thread no handler can be set, and none is.

    Args:
        causes: What each signal means.
        on_signal: Called for each signal, perhaps twice, from a handler or from :meth:`wait`. It must not block.
    """

    def __init__(self, causes: Mapping[int, Cause], on_signal: Callable[[Cause], None]) -> None:
        self._causes = dict(causes)
        self._on_signal = on_signal
        self._previous: dict[int, Any] = {}
        self._previous_pipe = -1
        self._parent = os.getppid() if multiprocessing.parent_process() else None
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._unshield: Callable[[], None] = lambda: None
        if threading.current_thread() is not threading.main_thread():
            return
        # torch has SIGINT sent to a spawned rank when its parent dies, as that does of SIGTERM.
        for number in [*causes, *([signal.SIGINT] if self._parent else [])]:
            self._previous[number] = signal.signal(number, self._handle)
        self._previous_pipe = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        signals.listeners.add(self)
        _installed.append(self)
        self._unshield = worker_signals.shield_new_workers(tuple(causes))

    @property
    def are_handled(self) -> bool:
        return bool(self._previous)

    def wait(self, timeout: float) -> None:
        """Sleep until a signal or :meth:`wake` comes. Python writes to its wake-up pipe before any handler can run."""
        if select.select([self._reader], [], [], timeout)[0]:
            numbers = os.read(self._reader, 64).replace(b"\0", b"")
            if numbers and self._previous_pipe != -1 and not _is_guards_own(self._previous[signal.SIGTERM]):
                with suppress(OSError):
                    os.write(self._previous_pipe, numbers)
            for number in numbers:
                if (cause := self._cause(number)) and signal.getsignal(number) == self._handle:
                    self._on_signal(cause)

    def wake(self) -> None:
        with suppress(OSError):
            os.write(self._writer, b"\0")

    def restore(self, *, ignore: bool = False) -> None:
        """Give the signals back, on the main thread. With ``ignore``, they do nothing for the rest of the process."""
        if self not in _installed:
            return
        _installed.remove(self)
        signals.listeners.discard(self)
        self._unshield()
        guards = self._previous[signal.SIGTERM]
        if _is_guards_own(guards) and guards not in signals.listeners:  # the guard has ended, and closed its pipe
            self._previous[signal.SIGTERM], self._previous_pipe = signal.SIG_DFL, -1
        with suppress(ValueError):  # not the main thread
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_IGN if ignore else previous or signal.SIG_DFL)
            if (other := signal.set_wakeup_fd(self._previous_pipe)) != self._writer:
                signal.set_wakeup_fd(other)

    def close(self) -> None:
        """Close the pipe, once no thread is in :meth:`wait`."""
        reader, writer, self._writer = self._reader, self._writer, -1
        os.close(reader)
        os.close(writer)

    def _cause(self, number: int) -> Cause | None:
        orphaned = number == signal.SIGINT and self._parent not in (None, os.getppid())
        return Cause.SIGTERM if orphaned else self._causes.get(number)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if cause := self._cause(number):
            self._on_signal(cause)
        if (
            callable(previous)
            and not _is_guards_own(previous)
            and number != slurm.submitit_signal()  # its handler would exit at once, in the middle of a step
            and not (cause and previous is signal.default_int_handler)
        ):
            previous(number, frame)


def _is_guards_own(handler: object) -> bool:
    return getattr(handler, "__module__", None) == signals.__name__


def _forget_in_child() -> None:
    """Give a forked child its signals back. Its signals would otherwise stop the job, and not itself."""
    with warn_on_error("cannot give a child process its signals back"):
        for installed in _installed[::-1]:
            installed.restore()


signals.dropped_in_child.append(_forget_in_child)
