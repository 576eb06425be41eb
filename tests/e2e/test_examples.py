"""Each example runs, and run again goes on from its newest checkpoint to the same weights."""

import pytest
import torch

from harness import run
from harness.examples import example

SHORTER = {"8000": "800", "every=400": "every=40"}


@pytest.mark.parametrize(("name", "key"), [("trainer.py", "state_dict"), ("fabric.py", "model")])
@pytest.mark.sampled
def test_an_example_runs_and_resumes(name, key):
    first = run(example, name=name, changes=SHORTER, deadline=200).finished()
    final = first.folder / "checkpoints/step-00000150-final.ckpt"
    weights = torch.load(final)[key]
    final.unlink()
    second = run(example, name=name, changes=SHORTER, folder=first.folder).finished()
    assert "batches skipped by index" in second.output and "not exact" not in second.output
    (final,) = first.folder.glob("checkpoints/*-final*.ckpt")
    torch.testing.assert_close(torch.load(final)[key], weights, rtol=0, atol=0)
