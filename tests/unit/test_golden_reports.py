"""The reports that a released version stored open whole. ``fixtures/make_golden.py`` wrote the files."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_collguard import cli
from lightning_collguard.guarding.leader.history import History
from lightning_collguard.report.console import short

REPORTS = Path(__file__).parents[1] / "fixtures" / "golden" / "format-1" / "reports"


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
