"""Checks the arguments that ``Recovery`` and ``recover`` share."""

from __future__ import annotations

import numbers
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from lightning_collguard._internals.utils import locations
from lightning_collguard.options import parse_folder, parse_seconds


class Interval(NamedTuple):
    """Says how often to do something. With neither field, ``Recovery`` chooses."""

    steps: int | None = None
    seconds: float | None = None

    @classmethod
    def parse(cls, name: str, value: object) -> Interval:
        if isinstance(value, timedelta):
            return cls(seconds=parse_seconds(name, value))
        return cls() if value is None else cls(steps=_count(name, value, " of steps, a timedelta or None"))

    def has_passed(self, since: int, step: int) -> bool:
        """Whether a multiple of ``steps`` lies after the step ``since``, and up to ``step``."""
        return self.steps is not None and step // self.steps > since // self.steps


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the checked arguments. Build one with :meth:`parse`."""

    dirpath: str
    """An absolute path, or a URL."""

    every: Interval
    snapshot_every: Interval

    keep: int = 2
    """How many checkpoints are left when older ones are pruned."""

    resume: str = "auto"

    stop_by: float | None = None
    """When ``stop_after`` runs out, as ``time.time()`` counts. A spawned rank gets it from its parent."""

    is_added: bool = False
    """``collguard run --recover`` has added the callback."""

    trusts_restarts: bool = True
    """A launcher's restart is the same run, even if it differs."""

    @classmethod
    def parse(
        cls,
        dirpath: object,
        every: object,
        snapshot_every: object,
        keep: object,
        stop_after: object,
        resume: object = "auto",
    ) -> Settings:
        """Check what the user passed. Raises ``TypeError`` or ``ValueError``, quoting the value."""
        if not isinstance(resume, str) or resume not in ("auto", "always", "never"):
            raise ValueError(f'resume must be "auto", "always" or "never", got {resume!r}.')
        return cls(
            resume=resume,
            dirpath=locations.absolute(parse_folder("dirpath", dirpath)),
            every=Interval.parse("every", every),
            snapshot_every=Interval.parse("snapshot_every", snapshot_every),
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
