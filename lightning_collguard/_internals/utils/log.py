"""Logs the guard's messages through the ``lightning_collguard`` logger, and never blocks or raises in the caller.

Standard error can be a full pipe, and a user's log handler can hang. So one background thread does all the writing.
"""

from __future__ import annotations

import atexit
import logging
import os
import shutil
import sys
import textwrap
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress

from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.worker import Worker

WRITE_TIMEOUT = 0.5
"""How long a caller waits for its message to be written, which keeps it in order with the caller's own output."""
_HANDLER_AT_EXIT = 2.0
"""How long an exiting process waits for a user's handler that is still writing one of the guard's messages."""

logger = logging.getLogger("lightning_collguard")

_console = Worker("console")
_logged: set[str] = set()
_impatient_threads: set[int] = set()
_screen: int | None = None
"""A copy of the original standard error, once the process's own output has been diverted."""


def log(message: str, level: int = logging.INFO) -> None:
    """Log one message, as ``collguard: message``. One that starts with ``warning:`` gets that level.

    This is not a ``warnings.warn``, because under ``-W error`` that would let the guard's own trouble end the job.
    """
    log_text(f"collguard: {message}", logging.WARNING if message.startswith("warning:") else level)


def log_text(text: str, level: int, styled: str | None = None) -> None:
    """Log ``text`` as it is. ``styled`` is the same with terminal codes, which only the default handler uses."""

    text, styled = redact(text), styled and redact(styled)

    def emit() -> None:
        # Not logger.log(): `logging.disable`, and the `dictConfig` of libraries such as Hydra, would hide verdicts.
        if level >= logger.getEffectiveLevel():
            logger.callHandlers(logger.makeRecord(logger.name, level, "", 0, text, (), None, extra={"styled": styled}))

    on_console(emit)


def log_once(key: str, message: str) -> None:
    """Log ``message`` the first time that this process sees ``key``."""
    if key not in _logged:
        _logged.add(key)
        log(message)


@contextmanager
def warn_on_error(warning: str) -> Iterator[None]:
    """Turn an error in the guard's own work into one logged ``warning``, which says what the user loses.

    ``COLLGUARD_DEBUG=1`` adds the traceback.
    """
    try:
        yield
    except Exception as error:
        if warning not in _logged and os.environ.get("COLLGUARD_DEBUG"):
            details = error  # formatting reads source files, which may block
            on_console(lambda: log("".join(traceback.format_exception(details))))
        cause = redact(str(error)).partition("\n")[0][:200]
        log_once(warning, f"warning: {warning} ({type(error).__name__}: {cause}). The job goes on.")


def on_console(write: Callable[[], object]) -> None:
    """Run ``write`` on the console thread, and wait briefly for it unless that thread is already stuck."""
    if _console.is_current_thread:
        write()
        return
    future = _console.submit(write)
    if threading.get_ident() in _impatient_threads:
        return
    if _console.current_job_seconds < WRITE_TIMEOUT:
        wait([future], WRITE_TIMEOUT)
    if future.done() and not future.cancelled() and isinstance(future.exception(), RuntimeError):
        with suppress(Exception):  # no thread could be started
            write()


@contextmanager
def never_waiting() -> Iterator[None]:
    """Let the calling thread queue its messages without waiting for them."""
    _impatient_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _impatient_threads.discard(threading.get_ident())


def write_to_screen(text: str) -> None:
    """Write to standard error in one piece. This may block, so call it through :func:`on_console`."""
    if _screen is None and sys.stderr is not sys.__stderr__:
        sys.stderr.write(text)
        sys.stderr.flush()
        return
    # Not through sys.stderr: Python aborts at exit if a stuck daemon thread holds that stream's lock.
    data = text.encode(sys.stderr.encoding or "utf-8", "backslashreplace")
    while data:
        data = data[os.write(2 if _screen is None else _screen, data) :]


def screen_is_terminal() -> bool:
    """Whether the guard's messages go to a terminal."""
    return sys.stderr.isatty() if _screen is None else os.isatty(_screen)


def writes_past_sys_stderr() -> bool:
    """Whether messages reach the screen even once descriptor 2 is diverted: no handler or wrapper is in between."""
    only_ours = not logger.propagate and all(isinstance(handler, _ScreenHandler) for handler in logger.handlers)
    return only_ours and sys.stderr is sys.__stderr__


def keep_screen() -> None:
    """Keep writing to today's standard error, even after file descriptor 2 is pointed elsewhere."""
    global _screen
    if _screen is None:
        _screen = os.dup(2)


def remove_progress_bar() -> None:
    """On a terminal, erase the line that a progress bar has left unfinished, and show the cursor that it has hidden."""
    if screen_is_terminal():
        _console.submit(lambda: write_to_screen("\r\x1b[2K\x1b[?25h"))


class _ScreenHandler(logging.Handler):
    """Writes to standard error. It is the default handler."""

    def createLock(self) -> None:
        """Use no lock: only the console thread emits, and ``logging.shutdown`` would wait for it at exit."""
        self.lock = None

    def handle(self, record: logging.LogRecord) -> bool:
        text = getattr(record, "styled", None) or record.getMessage()
        with suppress(OSError, ValueError, AttributeError):  # standard error is closed, or None
            if screen_is_terminal() and "\n" not in text and "\x1b" not in text:
                width = shutil.get_terminal_size().columns
                text = textwrap.fill(
                    text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
                )
            write_to_screen(f"{text}\n")
        return True


def _abandon_stuck_handlers() -> None:
    """Keep ``logging.shutdown`` from waiting for ever for a handler in which the console thread is stuck."""
    for handler in [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]:
        if handler.lock is None or not _console.busy:
            continue
        if handler.lock.acquire(timeout=_HANDLER_AT_EXIT):
            handler.lock.release()
        else:
            handler.createLock()
            vars(handler).update(flush=lambda: None, close=lambda: None)  # they would block as well


def _new_console_after_fork() -> None:
    global _console
    _console = Worker("console")
    _impatient_threads.clear()


if not logger.handlers:  # a program that has given the logger handlers keeps its own set-up
    logger.addHandler(_ScreenHandler())
    logger.propagate = False
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
atexit.register(_abandon_stuck_handlers)  # it runs after the guard's own exit hooks, and before that of logging
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_console_after_fork)
