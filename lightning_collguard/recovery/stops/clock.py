"""Says when a job should take a snapshot, save or stop by the clock. It is arithmetic on times that are passed in."""

from __future__ import annotations

import math

from lightning_collguard.recovery.settings import Interval, Settings
from lightning_collguard.recovery.stops.agreement import StopCause

_MARGIN_SHARE = 0.1
_LONGEST_MARGIN = 60.0
"""SLURM's own signal can come a minute early."""
_SNAPSHOT_SHARE = 0.005
"""By default, snapshots hold training up for this share of the time."""
_SHORTEST_SNAPSHOT_INTERVAL = 10.0
_SAVE_INTERVAL = 600.0
_WRITING_SHARE = 0.1
"""By default, a checkpoint is being written for this share of the time at most."""
_FIRST_SAVE_SHARE = 0.2
"""Under a time limit, the first save comes after this share of the time at the latest."""
_ALLOWANCE = 2.0
"""Seconds that snapshots at the ends of epochs may take beyond their share, so that a short run gets them too."""
UNKNOWN_PAUSE = 1e9


class Clock:
    """Says what is due. The training thread and the writer tell it what happens, and any thread may ask it.

    Args:
        now: The time, as ``time.time()`` counts.
        limits: When each time limit runs out.
        settings: The user's.
    """

    def __init__(self, now: float, limits: dict[StopCause, float], settings: Settings) -> None:
        self.step_seconds = 0.0
        """How long it takes to reach a safe point: the longest of the last few gaps between two."""
        self.pause = UNKNOWN_PAUSE
        """The last such gap that held a validation or an epoch's end."""
        self.keeps_intervals = True
        """Saves and snapshots fall due by this clock. One rank's is enough."""
        self._save_again_at = self._snapshot_again_at = math.inf
        self._settings = settings
        self._began_at = self._saved_at = self._snapshot_at = now
        self._save_seconds = self._last_save_seconds = self._snapshot_seconds = self._held_up_seconds = 0.0
        self._usual_snapshot_seconds = 0.0
        self._safe_point_at: float | None = None
        self._pause_follows = self._has_trained = False
        self._writing_since: float | None = None
        self._limits: dict[StopCause, float] = {}
        for cause, end in limits.items():
            self.set_limit(cause, end)

    def set_limit(self, cause: StopCause, end: float) -> None:
        """Say when a time limit runs out."""
        margin = min(_LONGEST_MARGIN, _MARGIN_SHARE * (end - self._began_at))
        self._limits = {**self._limits, cause: end - margin}

    def at_safe_point(self, now: float, *, pause_follows: bool) -> None:
        if self._safe_point_at is not None:
            self.step_seconds = max(now - self._safe_point_at, self.step_seconds / 2)
            self.pause = now - self._safe_point_at if self._pause_follows else self.pause
            self._has_trained = True
        self._safe_point_at, self._pause_follows = now, pause_follows

    def held_up(self, now: float, seconds: float, *, is_snapshot: bool) -> None:
        """Note that training has just waited ``seconds``. ``is_snapshot``: that is what a snapshot takes."""
        self._snapshot_at = self._safe_point_at = now
        self._snapshot_again_at = math.inf
        if is_snapshot:
            # One slow snapshot, as the first often is, must not put the next off for minutes.
            self._usual_snapshot_seconds, self._snapshot_seconds = min(seconds, self._snapshot_seconds), seconds
            self._held_up_seconds += seconds

    def ask_again(self, when: float, *, save: bool) -> None:
        """Make a save or a snapshot due again, since the ranks did not all come to it."""
        if save:
            self._save_again_at = when
        else:
            self._snapshot_again_at = when

    def began_writing(self, now: float) -> None:
        self._writing_since = now
        self._saved_at = self._save_again_at = math.inf

    def saved(self, now: float, seconds: float) -> None:
        """Note a write, or an attempt at one, that took ``seconds`` and has just ended."""
        self._saved_at, self._last_save_seconds, self._writing_since = now, seconds, None
        self._save_seconds = max(self._save_seconds, seconds)

    def spare_seconds(self, now: float) -> float:
        """Return how much of the snapshots' share of the time would be left after two more."""
        allowed = _ALLOWANCE + _SNAPSHOT_SHARE * (now - self._began_at)
        return allowed - self._held_up_seconds - 2 * self._snapshot_seconds

    def take_due_save(self, now: float) -> bool:
        """Whether a save is due. It is not due again for another interval."""
        if due := now >= self._next_save() and self._has_trained:
            self._saved_at, self._snapshot_at, self._save_again_at = now, now, math.inf
        return due

    def take_due_snapshot(self, now: float) -> bool:
        """Whether a snapshot is due. It is not due again for another interval."""
        if due := now >= self._next_snapshot() and self._has_trained:
            self._snapshot_at, self._snapshot_again_at = now, math.inf
        return due

    def due_stop(self, now: float) -> StopCause | None:
        """Return the limit that leaves only the time for two steps and two saves, and a margin.

        There is none before the first step, or a job that is requeued with too little time would never advance.
        """
        due = (cause for cause, end in self._limits.items() if now + self._time_to_stop(now) >= end)
        return next(due, None) if self._has_trained else None

    def seconds_to_next(self, now: float) -> float:
        """Return how long it is until anything may be due."""
        stops = (end - self._time_to_stop(now) for end in self._limits.values())
        return min(self._next_save(), self._next_snapshot(), *stops) - now

    def _time_to_stop(self, now: float) -> float:
        writing_for = 0.0 if self._writing_since is None else now - self._writing_since
        return 2 * (self.step_seconds + max(self._save_seconds, writing_for))

    def _next_save(self) -> float:
        usual = max(_SAVE_INTERVAL, self._last_save_seconds / _WRITING_SHARE)
        due = min(self._saved_at + self._interval(self._settings.every, usual), self._save_again_at)
        if self._limits and self._saved_at == self._began_at and self.keeps_intervals:
            # Only a save can show how much time to leave for the last one.
            return min(due, self._began_at + _FIRST_SAVE_SHARE * (min(self._limits.values()) - self._began_at))
        return due

    def _next_snapshot(self) -> float:
        usual = max(_SHORTEST_SNAPSHOT_INTERVAL, self._usual_snapshot_seconds / _SNAPSHOT_SHARE)
        return min(self._snapshot_at + self._interval(self._settings.snapshot_every, usual), self._snapshot_again_at)

    def _interval(self, given: Interval, usual: float) -> float:
        return math.inf if given.steps or not self.keeps_intervals else given.seconds or usual
