"""How often ranks beat and the judge reads, by the size of the job."""

from __future__ import annotations

import math
from dataclasses import dataclass

from lightning_collguard.utils.worker import Worker

PEEK = 0.5
"""How often a rank whose steps advance checks that they still do."""


@dataclass(frozen=True)
class Intervals:
    """All times are seconds."""

    world: int

    @property
    def interval(self) -> float:
        """Between the beats of a rank that stands still. The store's load and a verdict's delay share the growth."""
        return max(0.25, math.sqrt(self.world) / 64)

    @property
    def calm(self) -> float:
        """Between the beats of a rank that advances."""
        return 4 * self.interval

    @property
    def overdue(self) -> float:
        """The link waits this long for the next beat, and then reads the bulletin without one."""
        return self.calm + PEEK

    @property
    def quick(self) -> float:
        """Between beats and looks at the bulletin while a verdict or an exit is near."""
        return max(self.interval / 8, min(self.world / 8000, self.interval))

    @property
    def stale(self) -> float:
        """A rank that has not been heard for this long is silent."""
        return 1.0 + self.calm + self.interval

    @property
    def proof(self) -> float:
        """How long ranks must have been seen waiting at once."""
        return 1.0 + self.interval

    @property
    def grace(self) -> float:
        """From a broken connection until the rank at its other end surely counts as silent."""
        return self.stale + self.interval + 0.5


class CpuBudget:
    """Reading the beats holds the GIL of a rank that trains, so it gets a share of the time, by what is at stake."""

    ROUTINE, SUSPICION, ALARM = 0.004, 0.05, 0.75

    def __init__(self, world: int) -> None:
        self._longest_gap = world / 20
        self._spent_at, self._cost, self._errands = -math.inf, 0.0, 0.0

    def allows(self, now: float, share: float) -> bool:
        """A routine reading's cost includes the reports that other threads have written since."""
        reports = Worker.cpu_seconds - self._errands if share == self.ROUTINE else 0.0
        return now - self._spent_at >= min((self._cost + reports) / share, self._longest_gap)

    def spend(self, now: float, cost: float) -> None:
        self._spent_at, self._cost, self._errands = now, cost, Worker.cpu_seconds
