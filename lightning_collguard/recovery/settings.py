"""The arguments that ``Recovery`` and ``recover`` share."""

from __future__ import annotations

import numbers
import time
from dataclasses import dataclass
from datetime import timedelta

from lightning_collguard.options import parse_folder, parse_seconds
from lightning_collguard.report import files


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked arguments. Build one with :meth:`parse`."""

    dirpath: str
    """An absolute path, or a URL."""

    every_steps: int | None = None
    every_seconds: float | None = None

    keep: int = 2
    """How many checkpoints are left when older ones are pruned."""

    stop_by: float | None = None
    """When ``stop_after`` runs out, as ``time.time()`` counts. A spawned rank gets it from its parent."""

    @classmethod
    def parse(cls, dirpath: object, every: object, keep: object, stop_after: object) -> Settings:
        """Check what the user passed. Raises ``TypeError`` or ``ValueError``, quoting the value."""
        by_time = isinstance(every, timedelta)
        return cls(
            dirpath=files.absolute(parse_folder("dirpath", dirpath)),
            every_steps=None if by_time or every is None else _count("every", every, " of steps, a timedelta or None"),
            every_seconds=parse_seconds("every", every) if by_time else None,
            keep=_count("keep", keep),
            stop_by=None if stop_after is None else time.time() + parse_seconds("stop_after", stop_after, ", or None"),
        )


def _count(name: str, value: object, also: str = "") -> int:
    message = f"{name} must be a positive whole number{also}, got {value!r}."
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(message)
    if int(value) < 1:
        raise ValueError(message)
    return int(value)
