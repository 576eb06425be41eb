"""The leader of a large job, with simulated ranks."""

from pathlib import Path

import pytest

from harness import program


@pytest.mark.parametrize("kind", ["diverged", "raised", "dead"])
@pytest.mark.sampled
def test_the_judge_names_one_of_300_simulated_ranks_over_a_real_store(kind):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    source = f"import sys; sys.path.insert(0, {str(benchmarks)!r}); import scale; scale.verdict(300, {kind!r})"
    job = program("-c", source).wait()
    assert job.codes == [0] and "rank 42 " in job.output and len(job.output.splitlines()) < 20, job.output
