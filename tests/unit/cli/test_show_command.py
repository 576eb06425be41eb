"""``collguard show`` on files that are damaged or missing."""

import json
from pathlib import Path

from lightning_collguard import cli

INCIDENT = Path(__file__).parents[2] / "fixtures/golden/format-1/reports/incident-stalled.json"


def test_bad_files_are_named_and_the_rest_is_shown(tmp_path, capsys):
    good = {**json.loads(INCIDENT.read_text()), "summary": "[red]x[/red] \x1b[2J\x1b]0;title\x07"}
    files = {
        "good": good,
        "newer": {**good, "format": 2},
        "odd": {**good, "groups": [3], "summary": ""},
        "empty": {"format": 1},
    }
    for name, content in files.items():
        (tmp_path / f"incident-{name}.json").write_text(
            json.dumps(content), encoding="utf-16" if name == "good" else "utf-8"
        )
    (tmp_path / "incident-cut.json").write_text('{"format": 1, "ki')
    assert cli.main(["show", str(tmp_path)]) == 0
    shown = capsys.readouterr()
    assert "[red]x[/red]" in shown.out and "\x1b" not in shown.out and "\x07" not in shown.out
    assert (
        all(f"incident-{name}.json" in shown.err for name in ("newer", "odd", "empty", "cut"))
        and "upgrade" in shown.err
    )


def test_no_reports_is_an_error(tmp_path, capsys):
    assert cli.main(["show", str(tmp_path)]) == 2
    message = capsys.readouterr().err
    assert "no reports" in message and "single-device" in message
    assert cli.main(["show", str(tmp_path / "gone")]) == 2 and "does not exist" in capsys.readouterr().err
