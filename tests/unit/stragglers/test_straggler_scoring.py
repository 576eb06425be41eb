"""On simulated step times, the slow rank and its cause are named, and noise names nobody."""

import numpy as np
import pytest

from harness.timings import simulate
from lightning_collguard.stragglers.scoring import CAUSES, score


@pytest.mark.parametrize("ranks", [2, 4, 64])
@pytest.mark.parametrize("cause", CAUSES)
def test_a_simulated_rank_10_percent_slower_is_named(ranks, cause):
    found = [score(simulate(seed, ranks, slow=(1, cause))).stragglers for seed in range(100)]
    assert sum([(each.rank, each.cause) for each in named] == [(1, cause)] for named in found) >= 95


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_noise_names_nobody(ranks):
    assert sum(bool(score(simulate(seed, ranks)).stragglers) for seed in range(200)) <= 2


@pytest.mark.parametrize("cause", ["compute", "gc"])
def test_slowness_that_moves_is_told_apart(cause):
    scores = [score(simulate(seed, 8, moving=cause)) for seed in range(50)]
    assert sum(not each.stragglers and each.moving_cause == cause for each in scores) >= 48


def test_too_few_steps_or_one_long_stall_name_nobody():
    assert not score(simulate(0, 4, steps=20, slow=(1, "data"))).stragglers
    times = simulate(0, 2)
    times[1, 40, 0] += 30
    assert not score(times).stragglers and not score(times).moving_cause


def test_one_pause_does_not_make_a_slightly_slower_rank_a_straggler():
    times = np.zeros((2, 96, 5))
    times[:, :, 1] = 0.1
    times[1, :, 3], times[0, :, 4] = 0.004, 0.004
    times[1, 40, 3], times[0, 40, 4] = 30.0, 30.0
    assert score(times).stragglers == ()
