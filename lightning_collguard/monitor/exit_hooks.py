"""The ways a process ends, and staying just long enough for a verdict to get out."""

from __future__ import annotations

import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_collguard.compat.patches import Undo, wrap
from lightning_collguard.diagnosis import errors
from lightning_collguard.monitor.watchdog import Watchdog

_FOR_WAITERS = 6.0
_FOR_THE_END = 20.0


def on_exit(callback: Callable[[], None]) -> Undo:
    atexit.register(callback)
    return lambda: atexit.unregister(callback)


def on_uncaught(watch: Watchdog, fail: Callable[..., None]) -> Undo:
    def around(original: Callable[..., None], kind: type, error: BaseException, traceback: Any) -> None:
        if watch.ending or watch.link.bulletin.closing:
            fail(error, printed=False)
        errors.annotate(error)
        original(kind, error, traceback)
        if not hasattr(sys, "ps1"):  # at a prompt the program goes on
            fail(error, printed=True)

    return wrap(sys, "excepthook", around)


def linger(watch: Watchdog, patience: float) -> None:
    """Keep beating until no rank is left running, or for ``patience`` if none turns out to wait for this one."""
    started, link = time.monotonic(), watch.link
    spoken = link.bulletin.spoken
    watch.nudge(1.5)
    while watch.is_alive():
        bulletin, waited = link.bulletin, time.monotonic() - started
        if watch.ending or bulletin.closing:
            await_end()
        alone = watch.cut_off
        pending = not alone and (bulletin.holding or bulletin.busy or (bulletin.probing and waited < _FOR_WAITERS))
        over = (watch.state != "failed" and not watch.doomed) if alone else bulletin.idle or bulletin.spoken != spoken
        if over or not patience or (waited > patience and not pending):
            return
        time.sleep(0.01)


def await_device(watch: Watchdog) -> None:
    """torch is about to wait for the collectives still on the device, under timeouts that only the guard keeps."""
    started = time.monotonic()
    watch.nudge(1.0)
    time.sleep(0.05 if watch.device_busy is not None else 0)
    while (
        watch.is_alive()
        and watch.device_busy
        and (watch.heartbeat.wait or time.monotonic() - started < 1.5 or watch.heartbeat.idle_seconds < 1.5)
    ):
        time.sleep(0.02)


def await_end() -> None:
    """The watch thread is ending the process. Going on would only bury the verdict under errors."""
    deadline = time.monotonic() + _FOR_THE_END
    while (left := deadline - time.monotonic()) > 0:
        with suppress(Exception):  # Trainer's SIGTERM handler broadcasts, which raises here once a peer has gone
            time.sleep(left)


def before_sigterm(callback: Callable[[], None]) -> Undo:
    """Run ``callback``, then die of the signal as usual. Does nothing where the program handles signals itself.

    A Python handler cannot run while the main thread sits in a collective, so a thread listens on the wake-up pipe.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return lambda: None
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    taken = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    if taken != -1:
        signal.set_wakeup_fd(taken)
        os.close(reader)
        os.close(writer)
        return lambda: None
    owner, once = os.getpid(), threading.Lock()

    def handle(*_: object) -> None:
        if signal.getsignal(signal.SIGTERM) is handle:  # otherwise a later handler is only passing the signal on
            with once:
                with suppress(Exception):
                    if owner == os.getpid():
                        callback()
                ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, ctypes.c_void_p(0))  # SIG_DFL, from any thread
                os.kill(os.getpid(), signal.SIGTERM)

    def listen() -> None:
        while received := os.read(reader, 64).rstrip(b"\0"):
            if signal.SIGTERM in received:
                handle()

    def undo() -> None:
        with suppress(ValueError):  # off the main thread, the handler stays and goes on working
            if signal.getsignal(signal.SIGTERM) is handle:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (other := signal.set_wakeup_fd(-1)) != writer:
                signal.set_wakeup_fd(other)
            if owner == os.getpid():
                os.write(writer, b"\0")
                listener.join(1.0)
            os.close(reader)
            os.close(writer)

    listener = threading.Thread(target=listen, name="collguard-sigterm", daemon=True)
    listener.start()
    signal.signal(signal.SIGTERM, handle)
    return undo
