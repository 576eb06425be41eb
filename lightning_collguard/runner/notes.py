"""Reads and writes the files in which a job tells ``collguard run`` how it is doing, since launchers garble exit codes.

Each attempt has a folder. Every rank keeps one note there, and ``collguard run`` leaves a signal there for the ranks.
"""

from __future__ import annotations

import os
from contextlib import suppress
from enum import Enum
from pathlib import Path

import msgspec

from lightning_collguard._internals.protocol import codec

FOLDER = "COLLGUARD_RUN"
"""The variable that holds the attempt's folder."""
HOST = "COLLGUARD_RUN_HOST"
RESTART_COUNT = "COLLGUARD_RESTART_COUNT"
WILL_RESTART = "COLLGUARD_WILL_RESTART"
"""The variable that is 1 if a fault in this attempt is sure to be followed by another attempt."""
RECOVER = "COLLGUARD_RECOVER"
"""The variable that holds the argument of ``--recover``."""
SIGNAL_FILE = "signal"


class EndReason(str, Enum):
    """What has ended a rank's training. Where the ranks differ, a verdict counts, and else the first of these."""

    NONFINITE = "nonfinite"
    REFUSED = "refused"
    INTERRUPTED = "interrupted"
    """Someone has pressed Ctrl-C."""
    FAULT = "fault"
    """A rank died or stalled, or the network failed."""
    ERROR = "error"
    """The program raised, or its ranks diverged."""
    STOPPED = "stopped"
    OWN_EXIT = "own exit"
    """The program has finished its training, and the command has then exited with a code of its own."""


class Note(msgspec.Struct, frozen=True):
    """What one process has told ``collguard run``."""

    host: str
    pid: int
    started: float
    """When the process was made, which tells it from a later one with the same id."""
    rank: int | None = None
    """``None`` in a process that has not begun to train, such as one that spawns the ranks."""
    written: float = 0.0
    steps: dict[str, int] = {}
    """The step that training has reached, for each ``dirpath``. The key is empty for the guard's own count."""
    has_begun: bool = False
    """A Trainer has entered its loop."""
    is_fitting: bool = False
    """A Trainer is in its loop now."""
    has_finished: bool = False
    """The process has exited in order, after its Trainer had finished."""
    has_saved: bool = False
    """A checkpoint has been written."""
    takes_signals: bool = False
    """``Recovery`` is at work, so SIGTERM and SIGUSR1 stop the job in order."""
    ending: EndReason | None = None
    reason: str = ""
    exit_code: int | None = None
    """The code with which the process is exiting. Without one, the program may yet catch an error and go on."""
    asks_for_requeue: bool = False
    """The job has stopped for a time limit or for SIGUSR1, and not for SIGTERM."""
    may_requeue: bool = True


def write(folder: str, note: Note) -> None:
    """Replace a process's note. The folder is not made: where it is missing, ``collguard run`` cannot see this host."""
    path = Path(folder, f"{note.host}-{note.pid}.json")
    path.with_suffix(".tmp").write_bytes(codec.encode(note))
    os.replace(path.with_suffix(".tmp"), path)


def read_all(folder: Path) -> list[Note]:
    """Return the notes of an attempt, the most recently written last."""
    found = []
    for path in folder.glob("*.json"):
        with suppress(OSError):
            found.append(codec.decode(Note, path.read_bytes()))
    return sorted(filter(None, found), key=lambda note: note.written)
