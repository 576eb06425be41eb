"""Books a rank's wall time to what its training thread is doing: start-up, a fast-forward, a save, and so on.

Training is what remains, so a steady step costs one reading of the clock.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from lightning_collguard._internals.protocol.messages import START_UP, Span, TimeSpent, TimeUse

MAX_SPANS = 48
_SHORTEST_WAIT = 0.25
"""Shorter waits are left out of the timeline, since some programs have a barrier in every step."""
_STAGES = {
    START_UP: TimeUse.START_UP,
    "validation": TimeUse.VALIDATION,
    "test": TimeUse.VALIDATION,
    "predict": TimeUse.VALIDATION,
    "validation end": TimeUse.TRAINING,
    "epoch end": TimeUse.TRAINING,
}
_PRECEDENCE = (TimeUse.FAST_FORWARD, TimeUse.SAVES, TimeUse.VALIDATION, TimeUse.PHASES, TimeUse.START_UP)
"""Of the uses that are open at once, the first counts. A save is a save even inside a phase or a validation."""


class TimeLedger:
    """Books one rank's time from when the ranks have met. The training thread writes it, and any thread may read it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.spent = TimeSpent()
        """The account so far. It is replaced whole, and never changed."""
        self.steps = 0
        self.first_step = 0
        """The user's step count when training began."""
        self.current_step: Callable[[], int] = lambda: self.first_step + self.steps
        self.saved_step: int | None = None
        self.first_step_ended = 0.0
        self.resumed = False
        """A load or a fast-forward came before the first step."""
        self._exit: tuple[int, int] | None = None
        self._clock = clock
        self._opened_at = self._stepped_at = clock()
        self._stage = TimeUse.START_UP
        self._tasks: dict[object, TimeUse] = {}

    @property
    def elapsed(self) -> float:
        """The seconds since the ranks met."""
        return self._clock() - self._opened_at

    @property
    def last_step_ended(self) -> float:
        return self._stepped_at - self._opened_at

    @property
    def exit_code(self) -> int | None:
        """The code with which the process is exiting, if that is known. A later step shows that it did not."""
        return self._exit[0] if self._exit and self._exit[1] == self.steps else None

    def note_exit(self, code: int) -> None:
        """Say that the process is about to exit with ``code``."""
        self._exit = (code, self.steps)

    def enter(self, stage: str) -> None:
        """Begin one of the stages that ``Activity`` names."""
        use = _STAGES.get(stage, TimeUse.OTHER)
        self._stage = TimeUse.START_UP if use is TimeUse.TRAINING and not self.steps else use
        self._book()

    def stepped(self) -> None:
        """Mark the end of a step."""
        self._stepped_at = self._clock()
        self.steps += 1
        if self.spent.use is not TimeUse.TRAINING:
            self.first_step_ended = self.first_step_ended or self.last_step_ended
            self._stage = TimeUse.TRAINING
            self._tasks.clear()  # a phase that holds whole steps, such as one around the loop, is training
            self._book()

    @contextmanager
    def doing(self, use: TimeUse) -> Iterator[None]:
        """Book the block to ``use``. A load is ``START_UP``."""
        key, started = object(), self.elapsed
        if use in (TimeUse.START_UP, TimeUse.FAST_FORWARD) and not self.steps:
            self.resumed = True
        if use is not TimeUse.WAITING:
            self._tasks[key] = use
            self._book()
        try:
            yield
        finally:
            if self._tasks.pop(key, None):
                self._book()
            elif use is TimeUse.WAITING and not self._tasks and self.elapsed - started >= _SHORTEST_WAIT:
                self.spent = replace(self.spent, spans=self._with_span(use, started))

    def _book(self) -> None:
        """Close the current stretch of time, if its use has changed."""
        open_uses = {self._stage, *self._tasks.values()}
        use = next((each for each in _PRECEDENCE if each in open_uses), self._stage)
        old, now = self.spent, self.elapsed
        if use is old.use:
            return
        totals, spans = old.totals, old.spans
        if old.use is not TimeUse.TRAINING:
            totals = {**totals, old.use: totals.get(old.use, 0.0) + now - old.since}
            spans = self._with_span(old.use, old.since)
        self.spent = TimeSpent(use, now, totals, spans, old.saves + (use is TimeUse.SAVES))

    def _with_span(self, use: TimeUse, start: float) -> tuple[Span, ...]:
        spans = [*self.spent.spans, Span(use, round(start, 3), round(self.elapsed, 3))]
        if len(spans) > MAX_SPANS:
            spans.remove(min(spans, key=lambda span: span.end - span.start))
        return tuple(spans)
