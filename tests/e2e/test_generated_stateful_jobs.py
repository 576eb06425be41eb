"""A few of the generated jobs that ``benchmarks/broken_runs.py`` runs by the hundred."""

import pytest

from harness.stateful_jobs import Plan, differences


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled
def test_a_broken_run_ends_as_the_unbroken_one_does(seed):
    differing, struck, resumed = differences(seed)
    assert not differing, f"{Plan.draw(seed)}\n{struck}\n{resumed}"
