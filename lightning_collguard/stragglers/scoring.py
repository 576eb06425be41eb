"""Find the ranks that hold a job back, and why, from each rank's time per step and section.

Every rank has the same step time. Only its *own time*, which is what it spends outside its waits, tells it apart.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

CAUSES = ("data", "compute", "gc", "host")
"""The sections that make up a rank's own time, by their names in ``stragglers.json``."""
SECTIONS = (*CAUSES, "wait")
"""The last axis of every array of times."""

MIN_STEPS = 24
"""No rank is named on fewer steps than this."""

_BLOCKS = 8
"""The steps are averaged in this many consecutive blocks, since one step's noise resembles the next's."""
_EDGE_BLOCKS = 3
"""A straggler must be slow in one of the first this many blocks, and in one of the last."""
_MIN_EXCESS_SHARE = 0.05
_MIN_EXCESS_SECONDS = 0.001
_FALSE_ALARM_RATE = 0.002
"""The accepted chance of naming an innocent rank, for one window and one test."""
_IGNORED_STALLS = 2
"""The lateness of this many steps, the worst, is capped at the next worst: one long stall is no pattern."""
_MAX_RATIO = 1e6
"""Stands in for infinity, which JSON cannot hold."""

_SHORTEST_STALL = 2.0
_STEPS_IN_A_STALL = 5
_NOISE_SHARE = 0.1
_NOISE_SECONDS = 0.005
"""The scheduler alone makes some rank this late in most steps of a small model."""
_LOSS_WORTH_ADVICE = 60.0

Array = NDArray[Any]


@dataclass(frozen=True)
class Straggler:
    """A rank that is steadily slower than the others."""

    rank: int
    cause: str
    """The one of ``CAUSES`` in which it loses the most."""
    excess: float
    """The seconds by which its steps are longer than the median rank's."""


@dataclass(frozen=True)
class Score:
    """What one window of steps shows."""

    steps: int
    step_time: float
    """The median rank's seconds per step."""
    means: Array
    """The mean seconds of a step, by rank and section."""
    ratios: Array
    """Each rank's own time over the median rank's."""
    stragglers: tuple[Straggler, ...] = ()
    """The ranks that are steadily slow, the worst first."""
    lost: float = 0.0
    """The share of step time that the job would save without them."""
    moving_cause: str | None = None
    """The cause of slowness that moves from rank to rank, if there is any."""
    moving_lost: float = 0.0
    """The share of step time that is lost to whichever rank happens to be slow in a step."""


def median_rank(values: Array) -> Array:
    """Return the lower median along the first axis. With two ranks or hosts, the slow one must not set the standard."""
    return np.asarray(np.sort(values, axis=0)[(len(values) - 1) // 2])


def skew(times: Array) -> Array:
    """Divide each rank's time by the median rank's."""
    median = float(median_rank(times))
    return times / median if median > 0 else np.where(times > 0, np.inf, 1.0)


def stall_threshold(step_seconds: float) -> float:
    """Return how long a step must take to count as a stall of its own, given how long steps usually take."""
    return max(_SHORTEST_STALL, _STEPS_IN_A_STALL * step_seconds)


def without_stalls(times: Array) -> Array:
    """Return the seconds by rank, step and section, less the steps that were stalls."""
    step_times = median_rank(times.sum(axis=2))
    return np.asarray(times[:, step_times < stall_threshold(float(np.median(step_times)))])


def is_more_than_noise(share: float, step_seconds: float, seconds_lost: float) -> bool:
    """Whether slowness that moves between ranks is worth acting on: it is large in each step, or has added up."""
    return (share >= _NOISE_SHARE and share * step_seconds >= _NOISE_SECONDS) or seconds_lost >= _LOSS_WORTH_ADVICE


def score(times: Array) -> Score:
    """Score a window, given the seconds by rank, step and section."""
    times = _without_pauses(times)
    ranks, steps, _ = times.shape
    own_by_cause, waits = times[:, :, :-1], times[:, :, -1]
    own = own_by_cause.sum(axis=2)
    means = times.mean(axis=1)
    mean_own = own.mean(axis=1)
    step_time = float(median_rank(means.sum(axis=1)))
    ratios = np.minimum(skew(mean_own), _MAX_RATIO)
    if ranks < 2 or steps < MIN_STEPS or step_time <= 0:
        return Score(steps, step_time, means, ratios)

    # The threshold is a share of what a step would take with no rank late, since in a large job some rank always is.
    unhindered_step = float(median_rank(np.median(own, axis=1)) + np.median(waits.min(axis=0)))
    threshold = max(_MIN_EXCESS_SHARE * unhindered_step, _MIN_EXCESS_SECONDS)

    # Steady slowness: ranks whose excess over the median is large, lasting and significant.
    excess = mean_own - median_rank(mean_own)
    excess_by_cause = means[:, :-1] - median_rank(means[:, :-1])
    causes = excess_by_cause.argmax(axis=1)
    blocks = np.stack([block.mean(axis=1) for block in np.array_split(own_by_cause, _BLOCKS, axis=1)], axis=1)
    named = np.flatnonzero((excess >= threshold) & _lasts(blocks, causes, threshold) & _is_significant(blocks, causes))
    stragglers = [Straggler(int(rank), CAUSES[causes[rank]], float(excess[rank])) for rank in named]

    # Moving slowness: how late each step's slowest rank would still be, without the stragglers' steady excess.
    evened = own_by_cause.copy()
    evened[named] -= excess_by_cause[named, None, :]
    slowest = evened[evened.sum(axis=2).argmax(axis=0), np.arange(steps)]
    lateness_by_cause = slowest - evened.mean(axis=0)
    lateness = lateness_by_cause.sum(axis=1)
    moving_loss = float(np.minimum(lateness, np.sort(lateness)[-1 - _IGNORED_STALLS]).mean())
    # A straggler's own variation is left in, so beside one it takes more to count.
    moves = moving_loss >= (2 * threshold if stragglers else threshold)

    steady_loss = 0.0
    if stragglers:
        steady_loss = min(float((own.max(axis=0) - slowest.sum(axis=1)).mean()), float(excess.max()))
    return Score(
        steps,
        step_time,
        means,
        ratios,
        stragglers=tuple(sorted(stragglers, key=lambda straggler: -straggler.excess)),
        lost=min(max(steady_loss, 0.0) / step_time, 1.0),
        moving_cause=CAUSES[lateness_by_cause.mean(axis=0).argmax()] if moves else None,
        moving_lost=min(moving_loss / step_time, 1.0) if moves else 0.0,
    )


def _without_pauses(times: Array) -> Array:
    """Leave out one or two steps that are far longer than all others, such as a stop in a debugger."""
    step_times = times.sum(axis=2).max(axis=0)
    if len(step_times) < MIN_STEPS:
        return times
    return np.asarray(times[:, step_times <= _STEPS_IN_A_STALL * np.sort(step_times)[-1 - _IGNORED_STALLS]])


def _lasts(blocks: Array, causes: Array, threshold: float) -> Array:
    """Return, per rank, whether it is slow in its cause in half of the blocks, and near both ends of the window.

    ``blocks`` holds seconds by rank, block and cause, and ``causes`` each rank's worst cause.
    """
    slow = (blocks - median_rank(blocks))[np.arange(len(blocks)), :, causes] > threshold / 2
    often = slow.sum(axis=1) >= _BLOCKS // 2
    return np.asarray(often & slow[:, :_EDGE_BLOCKS].any(axis=1) & slow[:, -_EDGE_BLOCKS:].any(axis=1))


def _is_significant(blocks: Array, causes: Array) -> Array:
    """Return, per rank, whether its excess is more than noise, either in its whole own time or in its cause alone."""
    ranks = len(blocks)
    own = blocks.sum(axis=2)
    # What slows all ranks at once is no noise between them. The factor restores the variance that centring removes.
    noise = (own - own.mean(axis=0)) * math.sqrt(ranks / (ranks - 1))
    in_total = _exceeds_median(own.mean(axis=1), noise)
    # A sporadic cause, such as garbage collection, can drown in the other sections' noise.
    by_cause = np.stack([_exceeds_median(times.mean(axis=1), times) for times in np.moveaxis(blocks, 2, 0)])
    return np.asarray(in_total | by_cause[causes, np.arange(ranks)])


def _exceeds_median(means: Array, noise: Array) -> Array:
    """Run a one-sided t-test of each rank's mean against the median, on the other ranks' variance between blocks."""
    ranks = len(means)
    variances = noise.var(axis=1, ddof=1)
    others_variance = np.maximum(variances.sum() - variances, 0) / (ranks - 1)
    # The median is uncertain too: with two ranks it is the other's mean, and with more its variance is about pi/2n.
    median_variance = 1.0 if ranks == 2 else 1.5 / ranks
    standard_error = np.sqrt(others_variance * (1 + median_variance) / _BLOCKS)
    critical = _t_quantile(1 - _FALSE_ALARM_RATE / ranks, freedom=(_BLOCKS - 1) * (ranks - 1))
    return np.asarray(means - median_rank(means) > critical * standard_error)


def _t_quantile(probability: float, freedom: int) -> float:
    """Approximate a quantile of Student's t by its Cornish-Fisher expansion, which spares a dependency on SciPy."""
    z = NormalDist().inv_cdf(probability)
    return z * (1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2))
