"""Simulated step times with the noise of real jobs."""

from base64 import b64encode

import numpy as np

from lightning_collguard.coordinator.straggler_scores import StragglerScores
from lightning_collguard.diagnosis.stragglers import CAUSES
from lightning_collguard.protocol.messages import Heartbeat, RankTimings, RankView, StepTimes

STEP = 0.1


def simulate(seed, ranks, steps=96, slow=None, moving=None):
    """Seconds by rank, step and section. ``slow``: ``(rank, cause)`` of a rank that is 10% slower."""
    rng = np.random.default_rng(seed)
    shape = (ranks, steps)
    drift = np.zeros(shape)
    for step in range(1, steps):  # clocks and neighbours change slowly
        drift[:, step] = 0.9 * drift[:, step - 1] + rng.normal(0, 0.004, ranks)
    silicon, shared = rng.normal(0, 0.007, (ranks, 1)), rng.normal(0, 0.03, steps)
    own = np.stack(
        [
            0.03 * rng.lognormal(0, 0.5, shape) + (rng.random(shape) < 0.005) * rng.exponential(0.5, shape),
            0.90 * (1 + silicon + shared + drift + rng.normal(0, 0.02, shape)),
            0.002 * rng.random(shape) + (rng.random(shape) < 0.005) * 0.4,
            0.05 * rng.lognormal(0, 0.3, shape),
        ],
        axis=2,
    )
    own[0, ::50, 3] += 0.2  # rank 0 logs
    if moving == "compute":
        own[:, :, 1] *= rng.uniform(0.6, 1.4, shape)
    elif moving == "gc":
        own[:, :, 2] += (np.arange(steps) + rng.integers(0, 20, (ranks, 1))) % 20 == 0
    if slow:
        rank, cause = slow
        pauses = (np.arange(steps) + rng.integers(5)) % 5 == 0
        own[rank, :, CAUSES.index(cause)] += 0.5 * pauses if cause == "gc" else 0.1 * rng.lognormal(-0.045, 0.3, steps)
    total = own.sum(axis=2)
    times = STEP * np.concatenate([own, (total.max(axis=0) - total + 0.05)[:, :, None]], axis=2)
    return times


def report_for(windows, host=None):
    """``stragglers.json`` and the heatmap's data, as the judge makes them from these windows. Hosts have 8 ranks."""
    tally, ranks = StragglerScores(), range(len(windows[0]))
    for number, times in enumerate(windows, 1):
        steps = times.shape[1]
        job = [RankView(Heartbeat(rank, host or f"node-{rank // 8}", step=number * steps)) for rank in ranks]
        spent = number * float(times[0].sum())
        rows = [np.column_stack([np.arange(steps, 0, -1), times[rank]]).astype("<f4") for rank in ranks]
        all_step_times = [
            StepTimes(number * steps, b64encode(rows[r].tobytes()).decode(), tuple(times[r].mean(axis=0)), spent, spent)
            for r in ranks
        ]
        timings_by_rank = {rank: RankTimings(step_times=all_step_times[rank]) for rank in ranks}
        tally.update(job, timings_by_rank, final=True)
    return tally.content(job, timings_by_rank), tally.heat
