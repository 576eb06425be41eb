"""Check a cluster's settings, links and collectives. Launch it as you would the job, or run it alone on one host."""

from __future__ import annotations

import argparse
import json
import math
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from lightning_collguard.cli.errors import FOUND, OK, InputError
from lightning_collguard.report.console import plain, wrap

if TYPE_CHECKING:
    from lightning_collguard.preflight.doctor import Step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mesh", help="also try each group of this mesh, outermost first: 2x4, or dp=2,tp=4")
    parser.add_argument("--backend", choices=("nccl", "gloo"), help="default: nccl where there is a GPU")
    parser.add_argument("--ranks", type=int, help="with no launcher, how many to start; default: one per GPU, or 2")
    parser.add_argument(
        "--timeout", type=float, default=60.0, metavar="SECONDS", help="each step's deadline; default: 60"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout < math.inf:
        raise InputError(f"--timeout must be a positive number of seconds, got {arguments.timeout}.")
    if arguments.ranks is not None and arguments.ranks < 1:
        raise InputError(f"--ranks must be at least 1, got {arguments.ranks}.")
    import torch

    from lightning_collguard.preflight import collective_checks, doctor, doctor_store

    gpus = torch.cuda.device_count()
    backend = arguments.backend or ("nccl" if gpus else "gloo")
    if backend == "nccl" and not gpus:
        raise InputError(
            f"--backend nccl needs a GPU, and torch {torch.__version__} sees none on {socket.gethostname()}."
        )
    try:
        mesh, launch = (
            collective_checks.parse_mesh(arguments.mesh) if arguments.mesh is not None else {},
            doctor_store.Launch.detect(),
        )
        world = (
            launch.world
            if launch
            else arguments.ranks or (math.prod(mesh.values()) if mesh else gpus if backend == "nccl" else 2)
        )
        collective_checks.groups_of(mesh, world)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if launch is None:
        return _launch(arguments, backend, world)

    speaks = launch.local_rank == 0 or launch.rank == 0
    terminal = Console(highlight=False, quiet=arguments.json or not speaks)
    examiner = doctor.Doctor(launch, backend, mesh, arguments.timeout, lambda step: _show(terminal, step))
    # Backends print to standard output from C++.
    with os.fdopen(os.dup(1), "w") as output:
        terminal.file = output
        os.dup2(2, 1)
        well = examiner.run()
        if examiner.steps and speaks and arguments.json:
            steps = [step.as_dict() for step in examiner.steps]
            print(
                json.dumps(
                    {"format": 1, "ok": well, "backend": backend, "world_size": world, "steps": steps}, indent=1
                ),
                file=output,
            )
        elif examiner.steps:
            terminal.print(
                "No fault found." if well else "The job would not run well here.",
                style="bold green" if well else "bold red",
            )
    with suppress(OSError, RuntimeError):
        examiner.take_leave()
    os._exit(OK if well else FOUND)  # a step that ran out of time is still running, and torch would wait for it


def _show(terminal: Console, step: Step) -> None:
    word, style = ("FAIL", "bold red") if not step.ok else ("warn", "yellow") if step.findings else ("ok", "green")
    terminal.print(
        Text.assemble((f"{word:<5}", style), plain(f"{step.name}: {step.summary}" if step.ok else step.name)),
        soft_wrap=True,
    )
    width = terminal.width - 5 if terminal.is_terminal else None
    for finding in step.findings:
        for text in (finding.problem, f"Fix: {finding.fix}"):
            terminal.print(
                Text("\n".join(f"     {line}" for line in wrap(plain(text), width).splitlines())), soft_wrap=True
            )


def _launch(arguments: argparse.Namespace, backend: str, world: int) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(world)}
    command = [
        sys.executable,
        "-m",
        "lightning_collguard",
        "doctor",
        f"--backend={backend}",
        f"--timeout={arguments.timeout}",
    ]
    command += ["--json"] * arguments.json + [f"--mesh={arguments.mesh}"] * bool(arguments.mesh)
    environments = (
        {"OMP_NUM_THREADS": "1", **os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
        for rank in range(world)
    )
    ranks = [subprocess.Popen(command, env=environment) for environment in environments]
    try:
        return OK if [rank.wait() for rank in ranks] == [OK] * world else FOUND
    finally:
        for rank in ranks:
            rank.kill()
