"""What a released version stored opens whole. ``fixtures/make_golden.py`` wrote the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from harness import Rank, run
from harness.resuming import Run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import cli
from lightning_collguard.coordinator.history import History
from lightning_collguard.report.console import short

GOLDEN = Path(__file__).parents[1] / "fixtures" / "golden" / "format-1"
REPORTS, CHECKPOINTS = GOLDEN / "reports", GOLDEN / "checkpoints"
EXPECTED = json.loads((CHECKPOINTS / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore")


def stored(name):
    return json.loads((REPORTS / name).read_text())


def shown(capsys, *arguments):
    assert cli.main(["show", *map(str, arguments)]) == 0
    printed = capsys.readouterr()
    assert printed.err == ""
    return printed.out


@pytest.mark.parametrize("kind", ["stalled", "diverged", "raised", "dead", "transport"])
def test_an_incident_is_shown_whole(kind, capsys):
    path, incident = REPORTS / f"incident-{kind}.json", stored(f"incident-{kind}.json")
    assert json.loads(shown(capsys, "--json", path))["incidents"] == [{**incident, "path": str(path)}]
    text = shown(capsys, path)
    frames = [group["frames"][0] for group in incident["groups"] if group["frames"]]
    for part in (incident["headline"], incident["summary"], incident["advice"], incident["timeout"], *frames):
        assert short(part) in text
    assert incident["traceback"].strip().rpartition("\n")[2] in text


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("status", ["3 ranks, ended", "finished after step 150", "30 min (the job's own timeout)"]),
        ("stragglers", ["Rank 1 on vm is steadily slow in other host time", "5.31x", "save_checkpoint", "evaluate"]),
    ],
)
def test_a_table_is_shown_whole(name, parts, capsys):
    path = REPORTS / f"{name}.json"
    assert json.loads(shown(capsys, "--json", path))[name] == {**stored(path.name), "path": str(path)}
    text = shown(capsys, path)
    assert [part for part in parts if part not in text] == []


def test_the_history_is_read_and_written_back_whole(tmp_path):
    path = Path(shutil.copy(REPORTS / "history.json", tmp_path))
    history = History()
    history.load(str(path))
    path.unlink()
    history.save()
    assert json.loads(path.read_text()) == stored("history.json")


def assert_continues(seen, weights, expected):
    """Another processor may round the weights differently. A lost generator changes them by far more."""
    assert json.loads(json.dumps(seen)) == expected["seen"]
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
