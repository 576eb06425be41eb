"""Ask the ranks for windows of step times, score each window, and keep the run's totals."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from lightning_collguard._internals.protocol.messages import RankTimings, RankView, StepTimes
from lightning_collguard.report.files import FORMAT, Json
from lightning_collguard.stragglers import report_file, scoring, step_timer
from lightning_collguard.stragglers.heatmap import HeatmapData
from lightning_collguard.stragglers.scoring import MIN_STEPS, Array, Score

_MIN_NEW_STEPS = MIN_STEPS // 3
"""A new window is asked for only once every rank has done this many steps since the last."""
_MAX_NAMED = 64
"""How many ranks are listed as having been named over the run."""
_FIRST_INTERVAL = 1.0
_INTERVAL_GROWTH = 1.5
_USUAL_INTERVAL = 10.0
_RANKS_PER_SECOND = 50
"""In a large job the interval is longer, so that the leader reads no more than this many ranks' times a second."""


@dataclass(frozen=True)
class Slowness:
    """What the scores have found so far, for the record of the attempt."""

    share_lost: float = 0.0
    """The share of the time in steps that slow ranks have cost."""
    now: Sequence[int] = ()
    """The stragglers of the latest window."""
    lasting: Sequence[tuple[int, str]] = ()
    """The ranks that were named in at least half of the windows, each with its cause."""


class StragglerScores:
    """The scores of a run so far. Only one thread at a time may use it, on the leader."""

    def __init__(self) -> None:
        self.step_times_until = 0
        """Ranks are asked for the window that ends before this step."""
        self.heatmap = HeatmapData()
        self.slowness = Slowness()
        """The findings so far, which are replaced after each window."""
        self._interval = _FIRST_INTERVAL
        self._next_request_at = 0.0
        self._answered: int | None = None
        """The last value of ``step_times_until`` for which all ranks have sent their times."""
        self._step_times: list[StepTimes] = []
        self._score: Score | None = None
        self._windows = 0
        self._windows_named: Counter[tuple[int, str]] = Counter()
        """The number of windows in which each rank was named, by rank and cause."""
        self._lost_to_stragglers = 0.0
        self._lost_to_moving = 0.0
        self._seconds_lost = 0.0
        """The time lost in all. It leaves out slowness that moves between ranks while that may be noise."""
        self._seconds_accounted = 0.0
        """The time in steps that the scored windows stand for."""

    def request_window(self, job: Sequence[RankView], now: float) -> None:
        """Ask for a new window if one is due: often at first, so that a short run gets one, and then less often."""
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
            self._score = scoring.score(times)
            self._add_to_totals(self._score, times, all_step_times[0].stepping)
            self.heatmap.add(max(view.heartbeat.step for view in job), self._score.ratios)
        return True

    def content(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings]) -> Json:
        """Return the content of ``stragglers.json``."""
        wall = self._step_times[0].wall if self._step_times else 0.0
        content: Json = {
            "format": FORMAT,
            "updated": time.time(),
            "world_size": len(job),
            "step": max(view.heartbeat.step for view in job),
            "steps_scored": self._score.steps if self._score else 0,
            "stragglers": [],
            "slow_hosts": [],
            "moving": None,
            "ranks": [],
            "phases": report_file.phases(timings_by_rank),
            "wall_clock": report_file.wall_clock(self._step_times, timings_by_rank),
            "time_lost": round(min(self._seconds_lost / wall, 1.0), 4) if wall else 0.0,
            "windows": self._windows,
            "named": [
                {"rank": rank, "cause": cause, "windows": count}
                for (rank, cause), count in self._windows_named.most_common(_MAX_NAMED)
            ],
        }
        if self._score is not None:
            content.update(report_file.window_fields(self._score, [view.heartbeat.host for view in job]))
        return content

    def _add_to_totals(self, score: Score, times: Array, seconds_in_steps: float) -> None:
        if score.steps < MIN_STEPS:
            return
        self._windows += 1
        self._windows_named.update((each.rank, each.cause) for each in score.stragglers[:_MAX_NAMED])
        # A stall is timed as it happens. Here it would be counted again, and in every window that holds its step.
        usual_times = scoring.without_stalls(times)
        usual = score if usual_times.shape == times.shape else scoring.score(usual_times)
        # The window stands for all steps since the last one, sampled or not.
        new_seconds = max(seconds_in_steps - self._seconds_accounted, 0.0)
        self._lost_to_stragglers += usual.lost * new_seconds
        self._lost_to_moving += usual.moving_lost * new_seconds
        total = self._seconds_accounted = self._seconds_accounted + new_seconds
        moving_share = self._lost_to_moving / total if total else 0.0
        counts = scoring.is_more_than_noise(moving_share, usual.step_time, self._lost_to_moving)
        self._seconds_lost = self._lost_to_stragglers + (self._lost_to_moving if counts else 0.0)
        most_named = self._windows_named.most_common(_MAX_NAMED)
        self.slowness = Slowness(
            share_lost=min(self._seconds_lost / total, 1.0) if total else 0.0,
            now=[each.rank for each in score.stragglers],
            lasting=[named for named, windows in most_named if 2 * windows >= self._windows],
        )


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
