"""Start the demo's ranks as child processes on this host, and wait for them."""

from __future__ import annotations

import logging
import multiprocessing
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from pathlib import Path

import torch

from lightning_collguard.guarding.preflight.sockets import LOCALHOST, free_port
from lightning_collguard.tools.demo import job

_DEADLINE_SECONDS = 90.0
_OUTER_JOB_VARIABLES = ("SLURM_", "TORCHELASTIC_", "COLLGUARD_", "GROUP_RANK", "NODE_RANK")
"""Prefixes of the variables that the ranks drop: the demo is a job of its own, wherever it is started."""


def launch(folder: Path, train: Callable[[], None], *, guarded: bool = True) -> list[int | None]:
    """Run ``train`` in ``folder``, and return each rank's exit code; ``None`` for a rank that had to be killed."""
    folder.mkdir(exist_ok=True)
    # A fork spares each rank the seconds that importing takes, but is not safe on macOS and Windows.
    on_linux = Path("/proc/self").exists()
    context = multiprocessing.get_context("fork") if on_linux else multiprocessing.get_context("spawn")
    port = free_port()
    ready = context.Barrier(job.RANKS)
    processes = [
        context.Process(target=_run_rank, args=(rank, port, folder, ready, train)) for rank in range(job.RANKS)
    ]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + _DEADLINE_SECONDS
        # An unguarded job relies on its launcher to kill the other ranks when one fails.
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            if process.exitcode and not guarded:
                break
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def _run_rank(rank: int, port: int, folder: Path, ready: Barrier, train: Callable[[], None]) -> None:
    _set_environment(rank, port)
    os.chdir(folder)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # The first optimizer that is made imports for seconds, which would outlast the job's short timeout.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    ready.wait()
    sys.excepthook = lambda kind, error, traceback: _print_error(error)
    try:
        train()
    except RuntimeError as error:
        # The guard learns of a script's error from this hook, which multiprocessing does not call.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _print_error(error: BaseException) -> None:
    """Print the first sentence of an error, without gloo's source location. torch puts the rank before it."""
    message = re.sub(r"^\[[^]]*\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
    print(f"{type(error).__name__}: {message}", file=sys.stderr)


def _set_environment(rank: int, port: int) -> None:
    for name in list(os.environ):
        if name.startswith(_OUTER_JOB_VARIABLES):
            del os.environ[name]
    os.environ.update(MASTER_ADDR=LOCALHOST, MASTER_PORT=str(port), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.RANKS))
    if Path("/sys/class/net/lo").exists():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
