"""These tests check the inputs of ``collguard explain``, and its output for people."""

import gzip
import io
import sys

from harness.logs import LOGS, OLD_WATCHDOG
from lightning_collguard import cli


def test_a_folder_of_logs_and_standard_input(tmp_path, capsys, monkeypatch):
    for rank, text in enumerate([OLD_WATCHDOG.format(0, 7, "ALLREDUCE"), "loading\n"]):
        (tmp_path / f"rank{rank}.log.gz").write_bytes(gzip.compress(text.encode())[: -4 if rank else None])
    assert cli.main(["explain", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "Never reported: rank 1" in shown and "cut short" in shown
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(b"[bold]\x1b[2J\x1b]0;x\x07 CUDA out of memory[/bold]"))
    )
    assert cli.main(["explain"]) == 0
    shown = capsys.readouterr().out
    assert "[bold]" in shown and "\x1b" not in shown and "\x07" not in shown


def test_the_first_and_the_last_failure_are_both_shown(tmp_path, capsys):
    path = tmp_path / "job.out"
    path.write_text((LOGS / "torchrun-restarted.log").read_text() + "GPU available: False, used: False\n")
    assert cli.main(["explain", str(path)]) == 0
    first, last, end = capsys.readouterr().out.split("\n\n")
    assert first.startswith("Attempt 1 of 3, the first to fail:") and "ValueError: bad batch" in first
    assert last.startswith("Attempt 2 of 3, the last to fail:") and "SIGKILL" in last
    assert end.startswith("Attempt 3, the last, shows no error")


def test_input_that_cannot_be_used(tmp_path, capsys):
    (tmp_path / "logs.zip").write_bytes(b"PK\x03\x04....")
    for path, said in (("logs.zip", "unpack it"), ("gone.log", "does not exist")):
        assert cli.main(["explain", str(tmp_path / path)]) == 2 and said in capsys.readouterr().err


def test_a_terminal_gets_a_blank_line_between_attempts(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert cli.main(["explain", str(LOGS / "torchrun-restarted.log")]) == 0
    _, last = capsys.readouterr().out.split("\n\n")
    assert "the last to fail" in last.splitlines()[0]
