"""The folders that a released ``Recovery`` stored resume whole. ``fixtures/make_golden_recovery.py`` wrote them."""

import json
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from packaging.version import Version
from torch.utils.data import DataLoader

from harness.recovering import Attempts, Fault
from lightning_collguard import ResumableLoader
from lightning_collguard.cli import main

GOLDEN = Path(__file__).parents[1] / "fixtures" / "golden" / "format-1"
EXPECTED = json.loads((GOLDEN / "recovery" / "expected.json").read_text())


def restored(name, folder):
    shutil.copytree(GOLDEN / "recovery" / name / "ckpts", folder / "ckpts")
    settings = {
        key: tuple(value) if type(value) is list else value for key, value in EXPECTED[name]["settings"].items()
    }
    if "kind" in settings and Version(torch.__version__).release < (2, 13):
        pytest.skip("torch does not promise to read the sharded checkpoints of a later torch")
    return Attempts(folder, **settings)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_folder_resumes_from_its_newest_checkpoint_to_the_unbroken_weights(name, tmp_path):
    step, kind = EXPECTED[name]["checkpoints"][-1].split("-")
    job = restored(name, tmp_path).run().finished(quiet=True)
    assert f"resuming from ckpts/step-{int(step):08d}-{kind}.ckpt" in job.output, job.gist
    if kind == "final" and name.startswith("trainer"):
        return  # Lightning calls no hook that would give a result
    assert job.result()["trained"] == list(range(int(step) + 1, 13))
    if Version(L.__version__) >= Version("2.5"):  # older ones step the schedulers otherwise
        pairs = list(zip(job.result()["weights"], EXPECTED[name]["weights"], strict=True))
        if "kind" not in EXPECTED[name]["settings"]:
            del pairs[1]  # the gradient of a bias before BatchNorm is only rounding error, which Adam magnifies
        for ours, theirs in pairs:
            torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs))  # another processor rounds otherwise


def test_failures_that_were_recorded_still_count(tmp_path):
    job = restored("fabric-scaler", tmp_path).run(faults=[Fault("raise", rank=0, step=7)])
    assert "3 times in a row" in job.output, job.gist


@pytest.mark.parametrize("index", range(8))
def test_a_loader_goes_on_from_a_stored_state(index):
    stored = torch.load(GOLDEN / "loader-states.pt", weights_only=True)[index]
    loader = ResumableLoader(DataLoader(range(6), 2, shuffle=True))
    loader.load_state_dict(stored["state"])
    assert [batch.tolist() for _ in range(loader.epoch, 3) for batch in loader] == stored["rest"]


@pytest.mark.parametrize(("name", "ending", "step"), [("trainer-rescue", "raised", 8), ("fabric-stop", "stopped", 4)])
def test_attempt_records_are_shown(name, ending, step, capsys):
    main(["show", "--json", str(GOLDEN / "recovery" / name)])
    shown = json.loads(capsys.readouterr().out)
    (attempt,) = shown["run"]["attempts"]
    assert (attempt["ending"]["how"], attempt["last_step"], shown["problems"]) == (ending, step, [])
