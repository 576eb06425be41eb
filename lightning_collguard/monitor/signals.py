"""Hearing of SIGTERM while the main thread sits in a collective, and letting process 1 of a container be ended."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from lightning_collguard.compat.patches import Undo
from lightning_collguard.probes.processes import INIT_EXIT_SIGNAL, INIT_PID

listeners: set[object] = set()
"""One entry for each reader of Python's wake-up pipe."""
dropped_in_child: list[Callable[[], None]] = []
"""Functions that give other handlers back in a forked child. They run before the guard gives back its own."""
_masks: dict[int, set[int | signal.Signals]] = {}
"""The signal mask of each thread that is in the middle of a fork."""


def before_sigterm(callback: Callable[[], None]) -> Undo:
    """On SIGTERM, run ``callback`` on a thread of its own, and then die of the signal as usual.

    This does nothing where the program handles SIGTERM itself, or in process 1, which ignores it. A Python handler
    cannot run while the main thread is in a collective, so a thread reads the signal from Python's wake-up pipe.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or os.getpid() == INIT_PID:
        return lambda: None
    if (in_use := signal.set_wakeup_fd(-1)) != -1:  # by asyncio, for one
        signal.set_wakeup_fd(in_use)
        return lambda: None
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    owner = os.getpid()

    def record(*_: object) -> None:
        """Pass the signal to the listener, in case the program has since taken over the wake-up pipe."""
        with suppress(OSError):
            os.write(writer, bytes([signal.SIGTERM]))

    def listen() -> None:
        received = b""
        while b"\0" not in received:  # which undo() writes
            received = os.read(reader, 64)
            # If the handler is another one, the program has taken SIGTERM over, and may only be passing it on.
            if signal.SIGTERM in received and signal.getsignal(signal.SIGTERM) is record:
                with suppress(Exception):
                    callback()
                _set_native_handler(signal.SIGTERM, ctypes.c_void_p(0))  # SIG_DFL
                os.kill(os.getpid(), signal.SIGTERM)

    def undo() -> None:
        with suppress(ValueError):  # off the main thread the handler stays, and goes on working
            if signal.getsignal(signal.SIGTERM) is record:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (other := signal.set_wakeup_fd(-1)) != writer:
                signal.set_wakeup_fd(other)
            listeners.discard(record)
            if owner == os.getpid():
                os.write(writer, b"\0")
                listener.join()  # if a signal has come, this ends with the process
            os.close(reader)
            os.close(writer)

    listener = threading.Thread(target=listen, name="collguard-sigterm", daemon=True)
    listener.start()
    listeners.add(record)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, record)
    return undo


def hold_during_fork() -> None:
    """Block SIGTERM on the thread that is about to fork.

    The child inherits the handler and the pipe. A signal that came before it had dropped them would kill the parent.
    """
    if listeners:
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


def _set_native_handler(number: int, handler: ctypes.c_void_p) -> None:
    """Set a signal's handler from any thread, which ``signal.signal`` cannot do."""
    ctypes.pythonapi.PyOS_setsig(int(number), handler)
