"""This module defines what a scan finds in a job's logs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_collguard.diagnosis.known_errors import ErrorPattern, ErrorRole
from lightning_collguard.tools.explain.markers import Marker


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
