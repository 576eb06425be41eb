"""Simulated step times with the noise of real jobs, and the reports that the leader makes of them."""

from base64 import b64encode

import numpy as np

from lightning_collguard._internals.protocol.messages import Heartbeat, RankTimings, RankView, StepTimes
from lightning_collguard.stragglers.scoring import CAUSES
from lightning_collguard.stragglers.windows import StragglerScores

STEP_SECONDS = 0.1
RANKS_PER_HOST = 8


def simulate(seed, ranks, steps=96, slow=None, moving=None):
    """Return seconds by rank, step and section.

    ``slow`` is the ``(rank, cause)`` of a rank that is 10% slower. ``moving``, which is ``"compute"`` or ``"gc"``, adds
    slowness that moves between ranks. The numbers in here are shares of a step.
    """
    rng = np.random.default_rng(seed)
    shape = (ranks, steps)
    drift = np.zeros((steps, ranks))
    for step, change in enumerate(rng.normal(0, 0.004, (steps - 1, ranks)), 1):  # clocks and neighbours change slowly
        drift[step] = 0.9 * drift[step - 1] + change
    by_device = rng.normal(0, 0.007, (ranks, 1))
    by_step = rng.normal(0, 0.03, steps)
    own = {
        "data": 0.03 * rng.lognormal(0, 0.5, shape) + (rng.random(shape) < 0.005) * rng.exponential(0.5, shape),
        "compute": 0.90 * (1 + by_device + by_step + drift.T + rng.normal(0, 0.02, shape)),
        "gc": 0.002 * rng.random(shape) + (rng.random(shape) < 0.005) * 0.4,
        "host": 0.05 * rng.lognormal(0, 0.3, shape),
    }
    own["host"][0, ::50] += 0.2  # rank 0 logs
    if moving == "compute":
        own["compute"] *= rng.uniform(0.6, 1.4, shape)
    elif moving == "gc":
        own["gc"] += (np.arange(steps) + rng.integers(0, 20, (ranks, 1))) % 20 == 0
    if slow:
        rank, cause = slow
        every_fifth = (np.arange(steps) + rng.integers(5)) % 5 == 0
        own[cause][rank] += 0.5 * every_fifth if cause == "gc" else 0.1 * rng.lognormal(-0.045, 0.3, steps)
    total = sum(own.values())
    wait = total.max(axis=0) - total + 0.05
    return STEP_SECONDS * np.stack([*(own[cause] for cause in CAUSES), wait], axis=2)


def report_for(windows, host=None):
    """Return ``stragglers.json`` and the heatmap's data after ``windows``. ``host`` gives all hosts that name."""
    scores = StragglerScores()
    for count, times in enumerate(windows, 1):
        ranks, steps, _ = times.shape
        step, seconds = count * steps, count * float(times[0].sum())
        job, timings_by_rank = [], {}
        for rank in range(ranks):
            job.append(RankView(Heartbeat(rank=rank, host=host or f"node-{rank // RANKS_PER_HOST}", step=step)))
            rows = np.column_stack([np.arange(steps, 0, -1), times[rank]]).astype("<f4")
            means = tuple(times[rank].mean(axis=0))
            packed = b64encode(rows.tobytes()).decode()
            step_times = StepTimes(upto=step, rows=packed, means=means, stepping=seconds, wall=seconds)
            timings_by_rank[rank] = RankTimings(step_times=step_times)
        scores.update(job, timings_by_rank, final=True)
    return scores.content(job, timings_by_rank), scores.heatmap
