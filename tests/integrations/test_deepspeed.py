"""DeepSpeed, which Lightning runs only on a GPU."""

import pytest
import torch

from harness import run, train
from harness.examples import example
from harness.gallery import sleeps

pytestmark = pytest.mark.gpu


def test_the_example_resumes_to_the_same_weights():
    first = run(example, name="deepspeed_zero.py", gpu=True, deadline=200).finished(quiet=True)
    weights = torch.load(first.folder / "weights.pt")
    second = run(example, name="deepspeed_zero.py", gpu=True, folder=first.folder).finished(quiet=True)
    assert "60 batches skipped by index" in second.output and "guarding 2 ranks" in second.output
    torch.testing.assert_close(torch.load(first.folder / "weights.pt"), weights)


def test_a_stalled_rank_is_named(api):
    job = run(train, api=api, kind="deepspeed", gpu=True, step=sleeps, options={"stall_timeout": 15}, deadline=200)
    job.verdict("stalled", [1], "time.sleep(1000)")
