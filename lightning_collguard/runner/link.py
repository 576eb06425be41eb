"""Tells ``collguard run`` how this rank is doing, and takes the signal that it leaves for the rank.

Without ``collguard run``, every function here does nothing. Any thread may call them, and none raises.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from msgspec.structs import replace

from lightning_collguard._internals.utils.exits import at_exit
from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.threads import run_with_timeout
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.exit_codes import EXIT_CODE
from lightning_collguard.runner import notes
from lightning_collguard.runner.notes import EndReason, Note
from lightning_collguard.timing import WRITE

_WARNING = "cannot tell `collguard run` how this job is doing"
_MAX_REASON_CHARS = 300
_LOOK_EVERY = 0.25
"""How often rank 0, and the ranks on the host of ``collguard run``, look for a signal."""
_SECONDS_PER_RANK = 0.5
"""A rank writes its steps this often, times the number of ranks, which spares a shared filesystem."""


def restart_is_certain() -> bool:
    """Whether ``collguard run`` or torchrun will start the job again if it fails now."""
    variables = os.environ
    if _link() is not None and variables.get(notes.WILL_RESTART) == "1":
        return True
    return int(variables.get("TORCHELASTIC_RESTART_COUNT") or 0) < int(variables.get("TORCHELASTIC_MAX_RESTARTS") or 0)


def is_under_runner() -> bool:
    return _link() is not None


def was_finished_by_another_program(name: str) -> bool:
    """Whether an earlier program of this attempt has followed the count ``name``, and has finished."""
    found = notes.read_all(Path(os.environ[notes.FOLDER])) if _link() else []
    return any(note.has_finished and redact(name) in note.steps for note in found)


def forget_error() -> None:
    """Say that the program has gone on, and so has caught any error that it has told of."""
    if (link := _link()) and link.note.ending and link.note.exit_code is None:
        tell_now(ending=None, reason="")


def follow_steps(name: str, step: Callable[[], int], rank: int, world_size: int) -> Callable[[], None]:
    """Keep the count ``step`` in this rank's note, until the result is called."""
    link = _link()
    return link.follow(redact(name), step, rank, world_size) if link else lambda: None


def tell(**fields: Any) -> None:
    """Change fields of this rank's note. This does not wait for the file."""
    if link := _link():
        link.change(**fields)


def tell_now(**fields: Any) -> None:
    """Change fields of this rank's note, and wait briefly until that is written."""
    if link := _link():
        link.change(**fields)
        link.write()


def tell_ending(ending: EndReason, reason: str, exit_code: int | None = None, **fields: Any) -> None:
    """Say what has ended this rank's training, and wait briefly until that is written."""
    if (link := _link()) and (link.note.exit_code is None or exit_code == EXIT_CODE):
        tell_now(ending=ending, reason=reason, exit_code=exit_code, **fields)


def tell_error(error: BaseException, exit_code: int | None = None) -> None:
    """Say that ``error`` has ended this rank's training."""
    if isinstance(error, KeyboardInterrupt):
        tell_ending(EndReason.INTERRUPTED, "Ctrl-C", exit_code)
    elif type(error).__name__ == "SIGTERMException":  # Lightning's, whose exit code is 0
        tell_ending(EndReason.STOPPED, "SIGTERM", 0)
    elif not isinstance(error, SystemExit) and type(error).__name__ != "ProcessExitedException":  # a rank has spoken
        is_refusal = type(error).__name__ == "RunRefusedError"
        summary = redact(f"{type(error).__name__}: {error}").partition("\n")[0][:_MAX_REASON_CHARS].rstrip(": ")
        tell_ending(EndReason.REFUSED if is_refusal else EndReason.ERROR, summary, exit_code)


class _Link:
    """Keeps this process's note, and writes it on a thread while some count of steps is followed."""

    def __init__(self, folder: str) -> None:
        self.note = Note(socket.gethostname(), os.getpid(), psutil.Process().create_time())
        self._folder = folder
        self._written: Note | None = None
        self._counts: dict[str, Callable[[], int]] = {}
        self._pause = _SECONDS_PER_RANK
        self._has_taken_signal = False
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._poller, self._writer = Worker("runner"), Worker("runner-note")
        at_exit(self._at_exit, last=True)

    def follow(self, name: str, step: Callable[[], int], rank: int, world_size: int) -> Callable[[], None]:
        def undo() -> None:
            self._read_counts()
            self._counts.pop(name, None)
            self._wake.set()
            self.write()

        self._counts[name], self._pause = step, _SECONDS_PER_RANK * world_size
        self.change(rank=rank, ending=None, reason="", exit_code=None)
        self.write()  # now, since a rank that is killed writes nothing
        if not self._poller.busy or len(self._counts) == 1:
            self._poller.submit(self._poll)
        return undo

    def change(self, **fields: Any) -> None:
        with self._lock:
            self.note = replace(self.note, **fields)
            self._has_taken_signal &= self.note.takes_signals
        self._wake.set()

    def write(self) -> None:
        run_with_timeout(_WARNING, self._write_now, WRITE, self._writer)

    def _write_now(self) -> None:
        self._read_counts()
        if (note := self.note) != self._written:
            notes.write(self._folder, replace(note, written=time.time()))
            self._written = note

    def _read_counts(self) -> None:
        with self._lock:
            counts = {name: step() for name, step in tuple(self._counts.items())}
            self.note = replace(self.note, steps={**self.note.steps, **counts})

    def _poll(self) -> None:
        is_near = self.note.rank == 0 or self.note.host == os.environ.get(notes.HOST)
        written_at = time.monotonic()
        while self._counts:
            if self._wake.wait(_LOOK_EVERY if is_near else self._pause) or time.monotonic() - written_at >= self._pause:
                self._wake.clear()
                self.write()
                written_at = time.monotonic()
            if self.note.takes_signals and not self._has_taken_signal:
                with suppress(OSError, ValueError):
                    number = int(Path(self._folder, notes.SIGNAL_FILE).read_text())
                    self._has_taken_signal = True
                    os.kill(os.getpid(), number)

    def _at_exit(self) -> None:
        if os.getpid() != self.note.pid:
            return
        if (error := getattr(sys, "last_value", None)) is not None:
            tell_error(error, exit_code=1)
        elif self.note.has_begun and not (self.note.is_fitting or self.note.ending):
            tell_now(has_finished=True)


def _link() -> _Link | None:
    folder = os.environ.get(notes.FOLDER)
    return _link_of_process(folder, os.getpid()) if folder else None


@functools.cache
def _link_of_process(folder: str, pid: int) -> _Link | None:
    return _Link(folder) if os.path.isdir(folder) else None
