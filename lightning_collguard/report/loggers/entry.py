"""Define what the guard logs at one step."""

from __future__ import annotations

from collections.abc import Mapping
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
