"""The harness gives torchrun forked ranks, as often as it restarts them."""

import os
import signal
from pathlib import Path

import psutil

from harness import run, train
from harness.jobs import restarting


def is_killed_twice(rank):
    attempt, process = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), psutil.Process()
    if rank.at(3, 1):
        with Path("attempts").open("a") as file:
            print(attempt, process.ppid(), Path(process.cmdline()[1]).name, file=file)
        if attempt < 2:
            process.send_signal(signal.SIGKILL)


def test_torchrun_restarts_forked_ranks_that_are_its_own_children():
    job = run(train, step=is_killed_twice, **restarting(2))
    assert job.codes == [0] and not job.leftovers and job.result(1)["steps"] == 10, job.gist
    assert (job.folder / "attempts").read_text().splitlines() == [f"{n} {job.pid(0)} zygote.py" for n in range(3)]
