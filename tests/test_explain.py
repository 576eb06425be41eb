"""``collguard explain`` on the logs of our own failing runs, and on those logs as people pass them on."""

import gzip
import io
import json
import sys
import textwrap
import tracemalloc
from pathlib import Path

import pytest

from lightning_collguard import cli
from lightning_collguard.diagnosis import known_errors
from lightning_collguard.logs import reading, scanning

LOGS = Path(__file__).parent / "fixtures" / "logs"
EXPECTED = {
    "gloo-timeout": ("gloo-timeout", [], [0, 2], [1]),
    "raised": ("exception", [2], [0, 1], []),
    "killed-torchrun": ("killed", [1], [0], []),
    "killed-lightning": ("peer-gone", [], [0], [1]),
    "no-interface": ("no-interface", [], [], []),
    "rendezvous": ("rendezvous", [], [], []),
    "detail": ("detail-debug", [0, 1, 2], [], []),
    "duplicate-gpu": ("duplicate-gpu", [], [], []),
    "nccl-no-interface": ("no-interface", [], [], []),
    "watchdog": ("watchdog", [], [0, 2], [1]),
}


@pytest.fixture
def explain(tmp_path, capsys):
    def run(data):
        (tmp_path / "job.out").write_bytes(data.encode() if isinstance(data, str) else data)
        code, found = cli.main(["explain", "--json", str(tmp_path / "job.out")]), json.loads(capsys.readouterr().out)
        assert code == (0 if found["known"] else 3)
        return found

    return run


def gist(found):
    return found["kind"], found["culprits"], found["waited"], found["never_reported"]


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


FORMS = {
    "as it is": str,
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "broken bytes": lambda text: b"\xff\xc3(\0\0" + text.encode().replace(b"\n", b"\xe2\n"),
    "colours": each_line(lambda line: f"\x1b[31m{line}\x1b[0m"),
    "launcher prefix": each_line(lambda line: f"2026-01-01T00:00:00Z node-a: {line}"),
    "progress bars": each_line(lambda line: f"Epoch 0:  4%|#   | 4/100 [00:01<00:09]\r{line}"),
    "after a flood": lambda text: "[rank0]: step 1 failed with a timeout error, retrying\n" * 40_000 + text,
    "after an endless line": lambda text: "x" * 3_000_000 + "\n" + text,
    "rewrapped": each_line(lambda line: textwrap.fill(line, 72, drop_whitespace=True)),
    "cut at a column": each_line(lambda line: "\n".join(line[at : at + 80] for at in range(0, len(line), 80))),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", EXPECTED)
def test_each_log_in_each_form(name, form, explain):
    assert gist(explain(FORMS[form]((LOGS / f"{name}.log").read_text()))) == EXPECTED[name]


def test_an_error_is_found_after_a_flood_of_many_chunks(explain):
    flood = "".join(f"[rank{n % 3}]: request {n} failed with a timeout error, retrying\n" for n in range(400_000))
    assert gist(explain(flood + (LOGS / "raised.log").read_text())) == EXPECTED["raised"]


def test_an_error_is_found_wherever_a_chunk_ends(explain):
    log = (LOGS / "raised.log").read_bytes()
    at = log.index(b"ValueError: bad batch")
    for shift in (-3005, -2995, -8, 0, 8, 2995, 3005):
        lines = (reading.CHUNK - at + shift) // 2
        found = explain(b".\n" * lines + log + b".\n" * reading.CHUNK)
        assert gist(found) == EXPECTED["raised"] and found["first_error"]["line"] == lines + log.count(b"\n", 0, at) + 1
        assert found["first_error"]["frame"].endswith("in raises")


OLD_WATCHDOG = (
    "[E ProcessGroupNCCL.cpp:475] [Rank {}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum={}, OpType={}, "
    "Timeout(ms)=1800000) ran for 1800500 milliseconds before timing out.\n"
)
SYSTEM = "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:1275, unhandled system error, NCCL version 2.14.3\n"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (OLD_WATCHDOG.format(1, 7, "ALLREDUCE"), "watchdog"),
        (OLD_WATCHDOG.format(0, 7, "ALLREDUCE") + OLD_WATCHDOG.format(1, 7, "BROADCAST"), "diverged"),
        ("RuntimeError: Backend nccl does not support allgather_into_tensor_coalesced", "detail-debug"),
        (SYSTEM, "nccl-system"),
        (
            SYSTEM
            + (
                "a:1:2 [0] misc/socket.cc:480 NCCL WARN socketStartConnect: Connect to 172.17.0.1<5> failed : "
                "Connection refused"
            ),
            "refused",
        ),
        (SYSTEM + "a:1:2 [0] misc/ibvwrap.cc:262 NCCL WARN Call to ibv_create_cq failed", "infiniband-memory"),
        (
            "[rank3]: torch.distributed.DistBackendError: NCCL Error 5: invalid usage (run with NCCL_DEBUG=WARN)",
            "nccl-usage",
        ),
        ("`ray.train.report` has not been called by all 4 workers in the group.", "ray-report"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\nsrun: error: a: task 3: Killed", "host-memory"),
        ("[rank: 1] Child process with PID 7 terminated with code -9. Forcefully terminating all", "killed"),
        (
            "torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cuda//0",
            "store-timeout",
        ),
        ("step 3: loss 2.1, error rate 0.2\nWARNING: retrying after ConnectionError: reset\n", "unknown"),
        ("", "unknown"),
    ],
)
@pytest.mark.parametrize("padding", [0, 300_000])
def test_errors_that_our_runs_cannot_make(text, kind, padding, explain):
    assert explain("\n" * padding + text)["kind"] == kind


def test_an_error_that_a_rank_survived_is_not_the_cause(explain):
    caught = (
        '[rank0]: Traceback (most recent call last):\n[rank0]:   File "a.py", line 1, in f\n[rank0]: OSError: flaky\n'
    )
    assert gist(explain(caught + "step\n" * 500 + (LOGS / "watchdog.log").read_text())) == EXPECTED["watchdog"]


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


def test_input_that_cannot_be_used(tmp_path, capsys):
    (tmp_path / "logs.zip").write_bytes(b"PK\x03\x04....")
    for path, said in (("logs.zip", "unpack it"), ("gone.log", "does not exist")):
        assert cli.main(["explain", str(tmp_path / path)]) == 2 and said in capsys.readouterr().err


def test_memory_is_bounded():
    tracemalloc.start()
    scanning.Scanner(scanning.Findings(), "-").scan(b"Error " * (reading.CHUNK // 6) for _ in range(20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * reading.CHUNK


def test_signs_have_distinct_names():
    assert len({sign.name for sign in known_errors.PATTERNS}) == len(known_errors.PATTERNS)
