"""Each example runs, and run again resumes from its last checkpoint."""

import pytest
import torch

from harness import run
from harness.examples import example


@pytest.mark.parametrize("name", ["trainer.py", "fabric.py"])
def test_an_example_runs_and_resumes(name):
    first = run(example, name=name, deadline=200).finished()
    weights = torch.load(first.folder / "weights.pt") if name == "fabric.py" else None
    second = run(example, name=name, folder=first.folder).finished()
    assert "batches skipped by index" in second.output and "not exact" not in second.output
    if weights:
        torch.testing.assert_close(torch.load(first.folder / "weights.pt"), weights, rtol=0, atol=0)
