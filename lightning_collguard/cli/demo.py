"""Run three short jobs on real ranks: a resume that dies, the same one guarded, and a stuck rank."""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from rich.console import Console

from lightning_collguard.cli.errors import FOUND, OK
from lightning_collguard.report.console import wrap

_DEADLINE = 90.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    console = Console(highlight=False, markup=False)
    with console.status("Importing torch and Lightning"):
        from lightning_collguard.compat import process_groups
        from lightning_collguard.demo import job

    if not process_groups.gloo_takes_timeouts():
        console.print("This torch cannot change timeouts on CPU, so the second job will die too. It takes torch 2.9.")

    def act(title: str, story: str, **settings: bool) -> list[int | None]:
        console.print(f"\n{title}", style="bold cyan")
        console.print(wrap(story, min(console.width, 100)) + "\n", soft_wrap=True)
        return _launch(folder, job.RANKS, settings)

    def outcome(as_told: bool, text: str, codes: list[int | None]) -> bool:
        console.print(
            f"\n=> {text if as_told else f'Unexpected exit codes: {codes}'}", style="bold" if as_told else "red"
        )
        return as_told

    folder = Path(tempfile.mkdtemp(prefix="collguard-demo-"))
    console.print(f"{job.RANKS} real ranks train a small language model. Their collective timeout is {job.TIMEOUT} s.")
    story = (
        f"The job resumes at batch {job.BATCHES_DONE}. Rank 1 has a slow disk, and "
        f"needs {job.SLOW_REPLAY} s to replay its data."
    )
    codes = act("1. A slow resume, unguarded", story, guarded=False, stuck=False)
    results = [outcome(bool(codes[0]), "The job died, and the error is on rank 0, which only waited.", codes)]
    story = "The same, with guard(strategy) and fast_forward(loader, batches)."
    codes = act("2. The same resume, guarded", story, guarded=True, stuck=False)
    results.append(
        outcome(codes == [0] * job.RANKS, "The job waited for as long as rank 1 advanced, and finished.", codes)
    )
    story = "Ten steps in, rank 1 waits for a reply that never comes."
    codes = act("3. A stuck rank, guarded", story, guarded=True, stuck=True)
    named = all(codes) and any(folder.glob("collguard/incident-*.json"))
    results.append(outcome(named, "The guard named the rank and its line, and ended the job.", codes))
    console.print(f"\nTo read that report again: collguard show {folder}", style="dim", soft_wrap=True)
    return OK if all(results) else FOUND


def _launch(folder: Path, ranks: int, settings: dict[str, bool]) -> list[int | None]:
    # A fork spares each rank the seconds that importing takes; macOS and Windows cannot do it safely.
    context: Any = multiprocessing.get_context("fork" if Path("/proc/self").exists() else "spawn")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ready = context.Barrier(ranks)
    processes = [
        context.Process(target=_rank, args=(rank, ranks, port, folder, ready, settings)) for rank in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + _DEADLINE
        processes[0].join(_DEADLINE)
        if settings["guarded"]:  # an unguarded job's launcher ends the other ranks when one fails
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def _rank(rank: int, ranks: int, port: int, folder: Path, ready: Any, settings: dict[str, bool]) -> None:
    for name in [
        name
        for name in os.environ
        if name.startswith(("SLURM_", "TORCHELASTIC_", "COLLGUARD_", "GROUP_RANK", "NODE_RANK"))
    ]:
        del os.environ[name]  # the demo is a job of its own, wherever it is started
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    if Path("/sys/class/net/lo").exists():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(folder)
    import torch

    from lightning_collguard.demo import job

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # its first use imports for seconds, beyond the timeout
    ready.wait()
    try:
        job.train(**settings)
    except RuntimeError as error:
        if settings["guarded"]:
            sys.excepthook(type(error), error, error.__traceback__)  # as it would be in a script of its own
        message = re.sub(r"^\[[^]]*\] ", "", str(error).partition("\n")[0])
        Console(stderr=True, highlight=False, markup=False).print(f"[rank{rank}] RuntimeError: {message}", style="red")
        os._exit(1)
