"""From each rank's own time per step to who holds the job back, and why.

Every rank has the same step time, so only the time that a rank spends outside its waits tells them apart.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

CAUSES = ("data", "compute", "gc", "host")
SECTIONS = (*CAUSES, "wait")
"""The last axis of every array of times."""

FEWEST_STEPS = 24
_BLOCKS = 8
"""Steps are averaged in this many runs, since one step's noise resembles the next's."""
_SMALLEST_SHARE, _SMALLEST_SECONDS = 0.05, 0.001
_FALSE_ALARMS = 0.002
"""Per window and test, over all ranks."""

Array = NDArray[Any]


@dataclass(frozen=True)
class Straggler:
    rank: int
    cause: str
    excess: float
    """Seconds per step, beyond the median rank."""


@dataclass(frozen=True)
class Score:
    steps: int
    step_time: float
    means: Array
    """Seconds per step, by rank and section."""
    ratios: Array
    """Each rank's own time over the median rank's."""
    stragglers: tuple[Straggler, ...] = ()
    """Worst first."""
    lost: float = 0.0
    """The share of step time that the job would save without them."""
    moving_cause: str | None = None
    moving_lost: float = 0.0
    """The share lost to whichever rank happens to be slow in a step."""


def typical(values: Array) -> Any:
    """The lower median over ranks: with two ranks, or two hosts, the slow half must not set the standard."""
    return np.sort(values, axis=0)[(len(values) - 1) // 2]


def skew(own: Array) -> Array:
    """Each rank's time over the median rank's."""
    median = float(typical(own))
    return own / median if median > 0 else np.where(own > 0, np.inf, 1.0)


def score(times: Array) -> Score:
    """``times``: seconds by rank, step and section."""
    ranks, steps, _ = times.shape
    means, own = times.mean(axis=1), times[:, :, :-1].sum(axis=2)
    step_time = float(typical(means.sum(axis=1)))
    ratios = np.minimum(skew(own.mean(axis=1)), 1e6)
    if ranks < 2 or steps < FEWEST_STEPS or step_time <= 0:
        return Score(steps, step_time, means, ratios)
    # What a step would take with no rank late: in a large job, some rank always is.
    unhindered = float(typical(np.median(own, axis=1)) + np.median(times[:, :, -1].min(axis=0)))
    smallest = max(_SMALLEST_SHARE * unhindered, _SMALLEST_SECONDS)
    blocks = np.stack([part.mean(axis=1) for part in np.array_split(times[:, :, :-1], _BLOCKS, axis=1)], axis=1)
    by_cause = means[:, :-1] - typical(means[:, :-1])
    excess = own.mean(axis=1) - typical(own.mean(axis=1))
    named = np.flatnonzero((excess >= smallest) & _stands_out(blocks, by_cause.argmax(axis=1), smallest))
    stragglers = [Straggler(int(rank), CAUSES[by_cause[rank].argmax()], float(excess[rank])) for rank in named]

    # What is left when each straggler's steady excess is taken off.
    evened = times[:, :, :-1].copy()
    evened[named] -= by_cause[named, None, :]
    slowest = evened[evened.sum(axis=2).argmax(axis=0), np.arange(steps)]
    moving = slowest - evened.mean(axis=0)
    # One long stall is an incident, and no pattern.
    lateness = np.minimum(moving.sum(axis=1), np.sort(moving.sum(axis=1))[-3])
    steady = min(float((own.max(axis=0) - slowest.sum(axis=1)).mean()), float(excess.max())) if stragglers else 0.0
    moves = lateness.mean() >= smallest and not (stragglers and lateness.mean() < 2 * smallest)
    return Score(
        steps,
        step_time,
        means,
        ratios,
        tuple(sorted(stragglers, key=lambda each: -each.excess)),
        min(max(steady, 0.0) / step_time, 1.0),
        CAUSES[moving.mean(axis=0).argmax()] if moves else None,
        min(float(lateness.mean()) / step_time, 1.0) if moves else 0.0,
    )


def _stands_out(blocks: Array, causes: Array, smallest: float) -> Array:
    """Per rank, whether its excess recurs, and is beyond what the noise among the ranks would give."""
    ranks, total = len(blocks), blocks.sum(axis=2)
    own_cause = np.arange(ranks), slice(None), causes
    above = (blocks - typical(blocks))[own_cause] > smallest / 2
    recurs = (above.sum(axis=1) >= _BLOCKS // 2) & above[:, :3].any(axis=1) & above[:, -3:].any(axis=1)
    # What slows all ranks in a step is no noise between them. But a sporadic cause shows only beside its absence.
    together = _exceeds((total - total.mean(axis=0)) * math.sqrt(ranks / (ranks - 1)), total.mean(axis=1))
    apart = np.stack([_exceeds(blocks[:, :, i], blocks[:, :, i].mean(axis=1)) for i in range(len(CAUSES))])
    return np.asarray(recurs & (together | apart[causes, np.arange(ranks)]))


def _exceeds(noise: Array, means: Array) -> Array:
    """A one-sided t-test of each mean against the median, by the other ranks' variance between blocks."""
    ranks, variances = len(means), noise.var(axis=1, ddof=1)
    others = np.maximum(variances.sum() - variances, 0) / (ranks - 1)
    error = np.sqrt(others * (1 + 1.5 / ranks * (ranks > 2) + (ranks == 2)) / _BLOCKS)
    z, freedom = NormalDist().inv_cdf(1 - _FALSE_ALARMS / ranks), (_BLOCKS - 1) * (ranks - 1)
    critical = z * (1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2))
    return np.asarray(means - typical(means) > critical * error)
