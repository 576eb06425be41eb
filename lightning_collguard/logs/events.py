"""The errors that a scan has found in a job's logs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_collguard.diagnosis.known_errors import ErrorPattern, Role


class Collective(NamedTuple):
    """The operation that NCCL's watchdog names when it times out."""

    sequence_number: int
    op: str


@dataclass(frozen=True)
class Event:
    """One error in a log."""

    pattern: ErrorPattern | None
    """The entry of the table of known errors. ``None`` for a Python exception that the table does not know."""
    rank: int | None
    path: str
    line: int
    text: str
    frame: str | None = None
    """The innermost frame of its traceback that is the user's own, as ``path:line in function``."""
    collective: Collective | None = None
    input_size: str = ""
    """The number of elements that the rank passed to ``collective``, where the log gives it."""
    detail: str = ""
    """A sentence with what the message adds to its pattern's cause, such as a peer's address."""

    @property
    def kind(self) -> str:
        """The name of its pattern, or ``"exception"``."""
        return self.pattern.name if self.pattern else "exception"

    @property
    def role(self) -> Role:
        """The role of its pattern. An unknown exception counts as a cause."""
        return self.pattern.role if self.pattern else Role.CAUSE

    @property
    def vague(self) -> bool:
        """Whether any specific cause should take its place."""
        return self.pattern is not None and self.pattern.vague

    @property
    def may_be_remote(self) -> bool:
        """Whether another rank's end would explain it."""
        return self.pattern is not None and self.pattern.may_be_remote


@dataclass
class ScanResult:
    """What has been found so far. The scanners of all of a job's files add to the same one."""

    events: dict[tuple[str, int | None], Event] = field(default_factory=dict)
    """The first event of each kind on each rank, in the order of the input."""
    world_size: int = 0
    """The largest that a line has stated; 0 if none has."""
    ranks: set[int] = field(default_factory=set)
    """The ranks that a line's prefix or a file's name has mentioned."""
    lines: int = 0
