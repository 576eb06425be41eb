"""Measures how fast a piece of work advances."""

from __future__ import annotations

from collections import deque

from lightning_collguard._internals.protocol.messages import Progress
from lightning_collguard.guarding.probes.activity import Task

_WINDOW = 30.0


class RateMeter:
    """Measures the rate of the current piece of work over the last 30 s. One thread uses it."""

    def __init__(self) -> None:
        self._work: object = None
        self._samples: deque[tuple[float, float]] = deque()

    def rate(self, work: object, started: float, now: float, done: float) -> float:
        """Note that ``done`` units of ``work`` are finished, and return the units per second."""
        if work != self._work:
            self._work = work
            self._samples = deque([(started, 0.0)])
        self._samples.append((now, done))
        while len(self._samples) > 2 and now - self._samples[1][0] > _WINDOW:
            self._samples.popleft()
        then, before = self._samples[0]
        return (done - before) / (now - then) if now > then else 0.0

    def read(self, task: Task, now: float) -> Progress:
        """Return how far ``task`` has got, with its rate."""
        done = task.amount
        rate = self.rate(task, task.started, now, done)
        return Progress(task.name, done, task.total, now - task.started, rate, task.unit, task.between_steps)
