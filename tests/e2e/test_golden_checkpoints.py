"""The checkpoints that a released version stored resume exactly. ``fixtures/make_golden.py`` wrote the files."""

import json
from pathlib import Path

import lightning as L
import pytest
import torch
from packaging.version import Version

from harness import Rank, run
from harness.resuming import Run
from harness.training import hardware, line_up, make_strategy

CHECKPOINTS = Path(__file__).parents[1] / "fixtures" / "golden" / "format-1" / "checkpoints"
EXPECTED = json.loads((CHECKPOINTS / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_continues(seen, weights, expected):
    """Another processor may round the weights differently. A lost generator changes them by far more."""
    assert json.loads(json.dumps(seen)) == expected["seen"]
    if Version(L.__version__) < Version("2.5"):  # it steps the schedulers otherwise than the release that wrote these
        return
    for ours, theirs in zip(weights, expected["weights"], strict=True):
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs))


@pytest.mark.parametrize("name", [name for name, each in EXPECTED.items() if len(each["ranks"]) == 1])
def test_a_checkpoint_resumes_exactly(name, capfd, monkeypatch):
    loader = EXPECTED[name]["loader"]
    if "stateful" in loader or "streams" in loader:
        pytest.importorskip("torchdata")
    if "litdata" in loader:
        # litdata refuses the state of a dataset in another folder, and the folder differs between machines.
        monkeypatch.setattr(pytest.importorskip("litdata").StreamingDataset, "_validate_state_dict", lambda _: None)
    resumed = Run(loader, checkpoint=CHECKPOINTS / name, max_epochs=2)
    assert_continues(resumed.seen, resumed.weights, EXPECTED[name]["ranks"][0])
    assert "warning" not in capfd.readouterr().err


def resume_on_two_ranks(name):
    loader = EXPECTED[name]["loader"]
    line_up()
    settings = {"strategy": make_strategy("trainer"), "use_distributed_sampler": loader == "shuffled", **hardware()}
    resumed = Run(loader, checkpoint=CHECKPOINTS / name, max_epochs=2, **settings)
    Rank({}, {}).publish((resumed.seen, resumed.weights))


@pytest.mark.parametrize("name", [name for name, each in EXPECTED.items() if len(each["ranks"]) == 2])
def test_each_rank_resumes_exactly(name):
    job = run(resume_on_two_ranks, name=name).finished(quiet=True)
    for rank, expected in enumerate(EXPECTED[name]["ranks"]):
        assert_continues(*job.result(rank), expected)
