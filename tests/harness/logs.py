"""This module runs ``collguard explain``, and says what it must make of the logs of our own failing runs."""

import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from lightning_collguard import cli

LOGS = Path(__file__).parents[1] / "fixtures" / "logs"


# Each log's kind, culprits, ranks that waited, and ranks that never reported.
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


def explain(data):
    """Run ``collguard explain --json`` on a file that holds ``data``."""
    return explain_files({"job.out": data})


def explain_files(files):
    """Run ``collguard explain --json`` on ``files``, which maps each path to its content."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        paths = [Path(folder, name) for name in files]
        for path, data in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        code = cli.main(["explain", "--json", *map(str, paths)])
    found = json.loads(output.getvalue())
    assert code == (0 if found["known"] else 3)
    return found


def gist(found):
    return found["kind"], found["culprits"], found["waited"], found["never_reported"]


OLD_WATCHDOG = (
    "[E ProcessGroupNCCL.cpp:475] [Rank {}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum={}, OpType={}, "
    "Timeout(ms)=1800000) ran for 1800500 milliseconds before timing out.\n"
)
