"""Run four short jobs on real ranks: a resume that dies, the same one guarded, a stuck rank, and a lost rank."""

from __future__ import annotations

import argparse
import tempfile
from functools import partial
from pathlib import Path

from rich.console import Console

from lightning_collguard.cli.errors import ExitCode
from lightning_collguard.report.console import wrap

_MAX_TEXT_WIDTH = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``collguard demo``, of which there are none."""


def run(arguments: argparse.Namespace) -> ExitCode:
    """Run the four jobs, and say before and after each what it shows."""
    console = Console(highlight=False, markup=False)
    with console.status("Importing torch and Lightning"):
        from lightning_collguard._internals.compat import backends
        from lightning_collguard.cli import demo_launcher
        from lightning_collguard.tools.demo import job

    if not backends.Gloo.takes_timeouts():
        console.print("This torch cannot change timeouts on CPU, so the second job will die too. It takes torch 2.9.")
    folder = Path(tempfile.mkdtemp(prefix="collguard-demo-"))
    console.print(f"{job.RANKS} real ranks train a small language model. Their collective timeout is {job.TIMEOUT} s.")

    _introduce(
        console,
        "1. A slow resume, unguarded",
        f"The job resumes at batch {job.BATCHES_DONE}. Rank 1 has a slow disk, and "
        f"needs {job.SLOW_REPLAY} s to replay its data.",
    )
    codes = demo_launcher.launch(folder, partial(job.train, guarded=False, stuck=False), guarded=False)
    died = bool(codes[0])
    _conclude(console, died, codes, "The job died, and the error is on rank 0, which only waited.")

    _introduce(
        console, "2. The same resume, guarded", "The same, with guard(strategy) and fast_forward(loader, batches)."
    )
    codes = demo_launcher.launch(folder, partial(job.train, guarded=True, stuck=False))
    finished = codes == [0] * job.RANKS
    _conclude(console, finished, codes, "The job waited for as long as rank 1 advanced, and finished.")

    _introduce(console, "3. A stuck rank, guarded", "Ten steps in, rank 1 waits for a reply that never comes.")
    codes = demo_launcher.launch(folder, partial(job.train, guarded=True, stuck=True))
    diagnosed = all(codes) and any(folder.glob("collguard/incident-*.json"))
    _conclude(console, diagnosed, codes, "The guard named the rank and its line, and ended the job.")

    _introduce(
        console,
        "4. A lost rank, with recover()",
        "The job keeps a snapshot of each step in memory, and has written no file. Rank 1 is killed in step "
        f"{job.KILLED_IN}, and the job is started again.",
    )
    codes = demo_launcher.launch(folder / "recovered", partial(job.train_and_lose_a_rank, kill=True))
    console.print()
    codes += demo_launcher.launch(folder / "recovered", job.train_and_lose_a_rank)
    codes += demo_launcher.launch(
        folder / "unbroken", partial(job.train_and_lose_a_rank, protected=False), guarded=False
    )
    recovered = all(codes[: job.RANKS]) and not any(codes[job.RANKS :])
    recovered = recovered and job.lost_nothing(folder / "recovered", folder / "unbroken")
    _conclude(
        console, recovered, codes, "No step was done twice, and the weights equal an unbroken run's, bit for bit."
    )

    console.print(f"\nTo read the reports again: collguard show {folder}", style="dim", soft_wrap=True)
    return ExitCode.OK if died and finished and diagnosed and recovered else ExitCode.FAULT_FOUND


def _introduce(console: Console, title: str, description: str) -> None:
    console.print(f"\n{title}", style="bold cyan")
    console.print(wrap(description, min(console.width, _MAX_TEXT_WIDTH)) + "\n", soft_wrap=True)


def _conclude(console: Console, as_expected: bool, codes: list[int | None], outcome: str) -> None:
    if as_expected:
        console.print(f"\n=> {outcome}", style="bold")
    else:
        console.print(f"\n=> Unexpected exit codes: {codes}", style="red")
