"""Says when a job should save or stop by the clock. All of it is arithmetic on times that are passed in."""

from __future__ import annotations

import math

from lightning_collguard.recovery.agreement import Cause

_MARGIN_SHARE = 0.1
_LONGEST_MARGIN = 60.0
"""SLURM's own signal can come a minute early."""


class Clock:
    """The training thread tells it of steps and saves; any thread may ask it.

    Args:
        now: The time, as ``time.time()`` counts.
        limits: When each time limit runs out.
        every: Seconds between saves.
    """

    def __init__(self, now: float, limits: dict[Cause, float], every: float | None) -> None:
        self.step_seconds = 0.0
        """How long it takes to reach a boundary: the longest of the last few gaps between two."""
        self._limits = {cause: end - min(_LONGEST_MARGIN, _MARGIN_SHARE * (end - now)) for cause, end in limits.items()}
        self._every = every or math.inf
        self._saved_at = now
        self._save_seconds = 0.0
        self._boundary_at: float | None = None
        self._has_trained = False

    def at_boundary(self, now: float, *, has_trained: bool) -> None:
        if self._boundary_at is not None:
            self.step_seconds = max(now - self._boundary_at, self.step_seconds / 2)
        self._boundary_at = now
        self._has_trained = has_trained

    def saved(self, now: float, seconds: float) -> None:
        """Note a save, or an attempt at one, that took ``seconds`` and has just ended."""
        self._saved_at = self._boundary_at = now
        self._save_seconds = max(self._save_seconds, seconds)

    def take_due_save(self, now: float) -> bool:
        """Whether a save is due. It is not due again for another interval."""
        if due := now - self._saved_at >= self._every and self._has_trained:
            self._saved_at = now
        return due

    def due_stop(self, now: float) -> Cause | None:
        """Return the limit that leaves only the time for two steps and two saves, and a margin.

        There is none before the first step, or a job that is requeued with too little time would never advance.
        """
        needed = 2 * (self.step_seconds + self._save_seconds)
        due = (cause for cause, end in self._limits.items() if now + needed >= end)
        return next(due, None) if self._has_trained else None

    def seconds_to_next(self, now: float) -> float:
        """Return how long it is until a save or a stop may be due."""
        needed = 2 * (self.step_seconds + self._save_seconds)
        return min([self._saved_at + self._every, *(end - needed for end in self._limits.values())]) - now
