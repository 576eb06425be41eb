"""The judge's running account of who has been slow. Only the thread that holds the judge's seat uses it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from lightning_collguard.diagnosis import stragglers
from lightning_collguard.diagnosis.stragglers import Score
from lightning_collguard.probes import step_timer
from lightning_collguard.protocol.messages import RankTimings, RankView, StepTimes
from lightning_collguard.report import heatmap
from lightning_collguard.report import stragglers as report


class StragglerScores:
    def __init__(self) -> None:
        self.wanted = 0
        """Ranks are asked for the steps before this one."""
        self.heat = heatmap.Heat()
        self._due, self._gap = 0.0, 1.0
        self._scored: object = None
        self._score: Score | None = None
        self._step_times: list[StepTimes] = []
        self._named: Counter[tuple[int, str]] = Counter()
        self._windows = 0
        self._lost = self._stepping = 0.0

    def ask(self, job: Sequence[RankView], now: float) -> None:
        """Often at first, for short runs; then every 10 s, or less often in a large job."""
        done = min(view.heartbeat.steps for view in job)
        if now >= self._due and done >= self.wanted + stragglers.FEWEST_STEPS // 3:
            self._gap = max(min(1.5 * self._gap, 10.0), len(job) / 50)
            self.wanted, self._due = done, now + self._gap

    def update(
        self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings], *, final: bool = False
    ) -> bool:
        """Score a window once every rank's sheet for it is in. Returns whether there is a new one."""
        if not final and self._scored == self.wanted:
            return False
        all_step_times = [
            step_times
            for view in job
            if (timings := timings_by_rank.get(view.rank)) and (step_times := timings.step_times)
        ]
        if len(all_step_times) < len(job) or not min(step_times.upto for step_times in all_step_times):
            return False
        if all_step_times == self._step_times or (
            not final and any(step_times.upto != self.wanted for step_times in all_step_times)
        ):
            return False
        self._scored, self._step_times = self.wanted, all_step_times
        times = _common_steps(all_step_times)
        if times.shape[1] >= min(stragglers.FEWEST_STEPS, self._score.steps if self._score else 1):
            self._score = score = stragglers.score(times)
            self._windows += score.steps >= stragglers.FEWEST_STEPS
            self._named.update((each.rank, each.cause) for each in score.stragglers[:64])
            if score.steps >= stragglers.FEWEST_STEPS:
                self._lost += (score.lost + score.moving_lost) * max(all_step_times[0].stepping - self._stepping, 0.0)
                self._stepping = all_step_times[0].stepping
            self.heat.add(max(view.heartbeat.step for view in job), score.ratios)
        return True

    def content(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings]) -> dict[str, Any]:
        return report.build(job, timings_by_rank, self._step_times, self._score, self._named, self._windows, self._lost)


def _common_steps(all_step_times: Sequence[StepTimes]) -> stragglers.Array:
    tables = [step_timer.unpack(step_times) for step_times in all_step_times]
    numbers = [
        step_times.upto - table[:, 0].astype(np.int64) for step_times, table in zip(all_step_times, tables, strict=True)
    ]
    common = reduce(np.intersect1d, {each.tobytes(): each for each in numbers}.values())
    picked = [table[np.searchsorted(each, common), 1:] for each, table in zip(numbers, tables, strict=True)]
    return np.maximum(np.stack(picked), 0).astype(np.float64)
