"""What the guard has to log at one step, and the interface of the loggers that take all of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lightning_collguard.report.document import Table
from lightning_collguard.stragglers.scoring import Array


@dataclass(frozen=True)
class LogEntry:
    """Values for one step. ``texts`` and ``tables`` say the same, for loggers that show only one of the two."""

    step: int
    texts: Mapping[str, str] = field(default_factory=dict)
    """Markdown. Like tables and images, a text is logged under ``collguard/`` and its name."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    images: Mapping[str, Array] = field(default_factory=dict)
    """RGB, of height by width."""
    tables: Mapping[str, Table] = field(default_factory=dict)
    fatal: tuple[str, str] | None = None
    """The headline and the explanation of a verdict that ends the job."""


class Sink(ABC):
    """One logger, which any thread may write to."""

    name: str

    @property
    def is_ready(self) -> bool:
        """Whether the logger has started its run. The guard's threads never start one."""
        return True

    @abstractmethod
    def write(self, entry: LogEntry) -> None:
        """Log ``entry``. This may block."""

    def before_finish(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """Have ``callback`` called if the logger ends its run while the guard is still at work. Must not block."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever the sink has opened or hooked. This may block."""
