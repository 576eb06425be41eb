"""Ask the ranks for windows of step times, score each window, and keep the run's totals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from lightning_collguard.diagnosis import stragglers
from lightning_collguard.diagnosis.stragglers import MIN_STEPS, Array, Score
from lightning_collguard.probes import step_timer
from lightning_collguard.protocol.messages import RankTimings, RankView, StepTimes
from lightning_collguard.report import stragglers as report
from lightning_collguard.report.files import Json
from lightning_collguard.report.heatmap import HeatmapData

_MIN_NEW_STEPS = MIN_STEPS // 3
"""A new window is asked for only once every rank has done this many steps since the last."""
_FIRST_INTERVAL = 1.0
_INTERVAL_GROWTH = 1.5
_USUAL_INTERVAL = 10.0
_RANKS_PER_SECOND = 50
"""In a large job the interval is longer, so that the leader reads no more than this many ranks' times a second."""


class StragglerScores:
    """The scores of a run so far. Only one thread at a time may use it, on the leader."""

    def __init__(self) -> None:
        self.step_times_until = 0
        """Ranks are asked for the window that ends before this step."""
        self.heatmap = HeatmapData()
        self._interval = _FIRST_INTERVAL
        self._next_request_at = 0.0
        self._answered: int | None = None
        """The last value of ``wanted`` for which all ranks have sent their times."""
        self._step_times: list[StepTimes] = []
        self._score: Score | None = None
        self._windows = 0
        self._windows_named: Counter[tuple[int, str]] = Counter()
        """In how many windows each rank was named, by rank and cause."""
        self._seconds_lost = 0.0
        self._seconds_accounted = 0.0
        """The time in steps that ``_seconds_lost`` covers."""

    def request_window(self, job: Sequence[RankView], now: float) -> None:
        """Move ``wanted`` on, if a new window is due: often at first, so that a short run gets one, and then less."""
        steps_done = min(view.heartbeat.steps for view in job)
        # An answer takes a few heartbeats. A new request before that would discard the answers that are on their way.
        awaited = self.step_times_until and self._answered != self.step_times_until
        due_at = self._next_request_at + (_USUAL_INTERVAL if awaited else 0.0)
        if now >= due_at and steps_done >= self.step_times_until + _MIN_NEW_STEPS:
            self.step_times_until = steps_done
            growth = _INTERVAL_GROWTH if self._windows else 1.0
            self._interval = max(min(growth * self._interval, _USUAL_INTERVAL), len(job) / _RANKS_PER_SECOND)
            self._next_request_at = now + self._interval

    def update(
        self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings], *, final: bool = False
    ) -> bool:
        """Score the wanted window, once every rank has sent it. Return whether there is anything new to report.

        With ``final``, take whichever window each rank has sent last.
        """
        if not final and self._answered == self.step_times_until:
            return False
        all_step_times = []
        for view in job:
            timings = timings_by_rank.get(view.rank)
            step_times = timings.step_times if timings else None
            if step_times is None or not step_times.upto or (not final and step_times.upto != self.step_times_until):
                return False
            all_step_times.append(step_times)
        if all_step_times == self._step_times:
            return False
        self._answered = self.step_times_until
        self._step_times = all_step_times

        times = _common_steps(all_step_times)
        # A window that is too short to name anyone replaces only a shorter one.
        if times.shape[1] >= min(MIN_STEPS, self._score.steps if self._score else 1):
            self._score = stragglers.score(times)
            self._add_to_totals(self._score, all_step_times[0].stepping)
            self.heatmap.add(max(view.heartbeat.step for view in job), self._score.ratios)
        return True

    def content(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings]) -> Json:
        """Return the content of ``stragglers.json``."""
        return report.build(
            job, timings_by_rank, self._step_times, self._score, self._windows_named, self._windows, self._seconds_lost
        )

    def _add_to_totals(self, score: Score, seconds_in_steps: float) -> None:
        if score.steps < MIN_STEPS:
            return
        self._windows += 1
        self._windows_named.update((each.rank, each.cause) for each in score.stragglers[: report.MAX_NAMED])
        # The window stands for all steps since the last one, sampled or not.
        self._seconds_lost += (score.lost + score.moving_lost) * max(seconds_in_steps - self._seconds_accounted, 0.0)
        self._seconds_accounted = seconds_in_steps


def _common_steps(all_step_times: Sequence[StepTimes]) -> Array:
    """Return the seconds by rank, step and section, for the steps that every rank has sent."""
    tables = [step_timer.unpack(step_times) for step_times in all_step_times]
    steps_by_rank = [
        step_times.upto - table[:, 0].astype(np.int64) for step_times, table in zip(all_step_times, tables, strict=True)
    ]
    distinct = {steps.tobytes(): steps for steps in steps_by_rank}  # usually all ranks have the same
    common = reduce(np.intersect1d, distinct.values())
    rows = [table[np.searchsorted(steps, common), 1:] for steps, table in zip(steps_by_rank, tables, strict=True)]
    return np.maximum(np.stack(rows), 0).astype(np.float64)
