"""Define what a scan finds in a job's logs: errors, and the markers that show where one attempt ends."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from lightning_collguard.diagnosis.known_errors import ErrorPattern, ErrorRole

_PREFIX_BYTES = 120
_LAUNCHER_PID = re.compile(rb"E\d{4} [\d:.]+ (\d+) \S+ $")
_ATTEMPTS_LEFT = re.compile(rb"\d+/\d+ $")
_LOGGER_WORDS = (b"INFO", b"lightning")


class Milestone(Enum):
    """A milestone is a point in an attempt's life. Its value is the regular expression of the line that shows it."""

    LAUNCHED = r"Setting OMP_NUM_THREADS environment variable for each process|GPU available: (?:True|False)"
    RANK_STARTED = r"GLOBAL_RANK: (\d{1,6}), MEMBER: \d+/(\d{1,6})"
    RANKS_MET = r"All distributed processes registered"
    WORKER_FAILED = r"failed \(exitcode: -?\d+\) local_rank"
    LAUNCHER_GAVE_UP = r"raise ChildFailedError"
    CANCELLED = r"CANCELLED AT \S+"
    RESTARTING = r"Starting the command again \(restart (\d+) of|attempts left; will restart worker group"


class Marker(NamedTuple):
    """A marker is a line of a log that shows a milestone."""

    milestone: Milestone
    line: int
    text: str
    label: str
    """The label tells markers of one milestone apart: it is torchrun's process id, a restart's number, or a logger."""
    rank: int = 0
    world_size: int = 0


_REGEXES = {milestone: re.compile(milestone.value.replace(" ", r"\s+").encode()) for milestone in Milestone}


def find_markers(buffer: bytes, start: int, stop: int) -> Iterator[tuple[int, Marker]]:
    """Yield each marker that begins between two offsets, with the offset of its end. Its ``line`` is left at 0."""
    for milestone, regex in _REGEXES.items():
        for match in regex.finditer(buffer, start):
            if match.start() >= stop:
                break
            prefix = re.split(rb"[\r\n]", buffer[max(match.start() - _PREFIX_BYTES, 0) : match.start()])[-1]
            text = " ".join((prefix + match[0]).decode(errors="replace").split())
            numbers = map(int, match.groups()) if milestone is Milestone.RANK_STARTED else ()
            yield match.end(), Marker(milestone, 0, text, _label(milestone, prefix, match).decode(), *numbers)


def _label(milestone: Milestone, prefix: bytes, match: re.Match[bytes]) -> bytes:
    if milestone is Milestone.RANK_STARTED:
        # A script that configures logging prints Lightning's lines a second time, with a level or a logger's name.
        return b" ".join(word for word in _LOGGER_WORDS if word in prefix)
    if milestone is Milestone.WORKER_FAILED:
        return pid[1] if (pid := _LAUNCHER_PID.search(prefix)) else b""
    if milestone is Milestone.RESTARTING:
        return left[0] if (left := _ATTEMPTS_LEFT.search(prefix)) else match[1] or b""
    return b""


class Collective(NamedTuple):
    """A collective is the operation that NCCL's watchdog names when it times out."""

    sequence_number: int
    op: str


@dataclass(frozen=True)
class Event:
    """An event is one error in a log."""

    pattern: ErrorPattern | None
    """This is the entry of the table of known errors, or ``None`` for an exception that the table does not know."""
    rank: int | None
    path: str
    line: int
    text: str
    frame: str | None = None
    """This is the innermost frame of its traceback that is the user's own, as ``path:line in function``."""
    collective: Collective | None = None
    input_size: str = ""
    """This is the number of elements that the rank passed to ``collective``, where the log gives it."""
    detail: str = ""
    """This sentence says what the message adds to its pattern's cause, such as a peer's address."""

    @property
    def kind(self) -> str:
        """Return the name of its pattern, or ``"exception"``."""
        return self.pattern.name if self.pattern else "exception"

    @property
    def name(self) -> str:
        """Return the name of a known error, or the class of an unknown exception."""
        if self.pattern:
            return self.pattern.name
        words = (word.rstrip(":") for word in self.text.split())
        return next((word for word in words if word.endswith(("Error", "Exception", "Interrupt"))), "an error")

    @property
    def shows_failure(self) -> bool:
        """Return whether this is more than a hint, such as a retry, that a healthy job may log too."""
        return self.role is not ErrorRole.HINT or self.vague or self.kind in ("attempt-failed", "interrupted")

    @property
    def role(self) -> ErrorRole:
        """Return the role of its pattern. An unknown exception counts as a cause."""
        return self.pattern.role if self.pattern else ErrorRole.CAUSE

    @property
    def vague(self) -> bool:
        """Return whether any specific cause should take its place."""
        return self.pattern is not None and self.pattern.vague

    @property
    def may_be_remote(self) -> bool:
        """Return whether another rank's end would explain it."""
        return self.pattern is not None and self.pattern.may_be_remote


@dataclass
class ScannedLog:
    """A scanned log holds one file's errors and markers, in the order of its lines."""

    path: str
    timeline: list[Event | Marker] = field(default_factory=list)


@dataclass
class ScanResult:
    """A scan result holds what has been found so far. The scanners of all of a job's files add to the same one."""

    logs: list[ScannedLog] = field(default_factory=list)
    world_size: int = 0
    """This is the largest world size that a line has stated, or 0 if none has."""
    ranks: set[int] = field(default_factory=set)
    """These are the ranks that a line's prefix or a file's name has mentioned."""
    lines: int = 0
    kept: int = 0
    """This counts the errors and markers in all the logs."""
    overflowed: set[str] = field(default_factory=set)
    """These logs had errors or markers that were dropped, to keep memory bounded."""
