"""Check a cluster's settings, links and collectives. Launch it as you would the job, or run it alone on one host."""

from __future__ import annotations

import argparse
import json
import math
import os
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from rich.console import Console
from rich.text import Text

from lightning_collguard.cli.errors import ExitCode, InputError
from lightning_collguard.guarding.preflight.launch import Launch
from lightning_collguard.guarding.preflight.sockets import LOCALHOST, free_port
from lightning_collguard.report.console import plain, wrap
from lightning_collguard.tools.doctor.mesh import groups_of, parse_mesh

if TYPE_CHECKING:
    from lightning_collguard.tools.doctor.doctor_steps import Step

_DEFAULT_CPU_RANKS = 2
_LABEL_WIDTH = 5
_STDOUT, _STDERR = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``collguard doctor``."""
    parser.add_argument("--mesh", help="also try each group of this mesh, outermost first: 2x4, or dp=2,tp=4")
    parser.add_argument("--backend", choices=("nccl", "gloo"), help="default: nccl where there is a GPU")
    parser.add_argument("--ranks", type=int, help="with no launcher, how many to start; default: one per GPU, or 2")
    parser.add_argument(
        "--timeout", type=float, default=60.0, metavar="SECONDS", help="each step's deadline; default: 60"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> ExitCode:
    """Under a launcher, be one rank of the doctor, and exit the process. Without one, start the ranks on this host."""
    if not 0 < arguments.timeout < math.inf:
        raise InputError(f"--timeout must be a positive number of seconds, got {arguments.timeout}.")
    if arguments.ranks is not None and arguments.ranks < 1:
        raise InputError(f"--ranks must be at least 1, got {arguments.ranks}.")
    import torch

    gpus = torch.cuda.device_count()
    backend = arguments.backend or ("nccl" if gpus else "gloo")
    if backend == "nccl" and not gpus:
        raise InputError(
            f"--backend nccl needs a GPU, and torch {torch.__version__} sees none on {socket.gethostname()}."
        )
    try:
        mesh = {} if arguments.mesh is None else parse_mesh(arguments.mesh)
        launch = Launch.detect()
        if launch is not None:
            world_size = launch.world_size
        elif arguments.ranks or mesh:
            world_size = arguments.ranks or math.prod(mesh.values())
        else:
            world_size = gpus if backend == "nccl" else _DEFAULT_CPU_RANKS
        groups_of(mesh, world_size)  # only to check that the mesh fits
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if launch is None:
        return _start_ranks(arguments, backend, world_size)
    _run_rank(arguments, launch, backend, mesh)


def _run_rank(arguments: argparse.Namespace, launch: Launch, backend: str, mesh: dict[str, int]) -> NoReturn:
    from lightning_collguard.tools.doctor.doctor import Doctor

    prints = launch.local_rank == 0 or launch.rank == 0
    terminal = Console(highlight=False, quiet=arguments.json or not prints)
    doctor = Doctor(launch, backend, mesh, arguments.timeout, on_step=partial(_print_step, terminal))
    # Backends print to standard output from C++. Send that to standard error, and keep the real one for the report.
    with os.fdopen(os.dup(_STDOUT), "w") as output:
        terminal.file = output
        os.dup2(_STDERR, _STDOUT)
        ok = doctor.run()
        if doctor.steps and prints and arguments.json:
            steps = [step.as_dict() for step in doctor.steps]
            report = {"format": 1, "ok": ok, "backend": backend, "world_size": launch.world_size, "steps": steps}
            print(json.dumps(report, indent=1), file=output)
        elif doctor.steps and ok:
            terminal.print("No fault found.", style="bold green")
        elif doctor.steps:
            terminal.print("The job would not run well here.", style="bold red")
    with suppress(OSError, RuntimeError):
        doctor.wait_before_exit()
    # A step that ran out of time is still running, and at an ordinary exit torch would wait for it.
    os._exit(ExitCode.OK if ok else ExitCode.FAULT_FOUND)


def _print_step(terminal: Console, step: Step) -> None:
    if not step.ok:
        label, style = "FAIL", "bold red"
    elif step.findings:
        label, style = "warn", "yellow"
    else:
        label, style = "ok", "green"
    title = f"{step.name}: {step.summary}" if step.ok else step.name
    terminal.print(Text.assemble((label.ljust(_LABEL_WIDTH), style), plain(title)), soft_wrap=True)
    width = terminal.width - _LABEL_WIDTH if terminal.is_terminal else None
    for finding in step.findings:
        for text in (finding.problem, f"Fix: {finding.fix}"):
            terminal.print(Text(textwrap.indent(wrap(plain(text), width), " " * _LABEL_WIDTH)), soft_wrap=True)


def _start_ranks(arguments: argparse.Namespace, backend: str, world_size: int) -> ExitCode:
    """Run this command again in one child process per rank, with the variables that torchrun would set."""
    command = [sys.executable, "-m", "lightning_collguard", "doctor"]
    command += [f"--backend={backend}", f"--timeout={arguments.timeout}"]
    if arguments.json:
        command.append("--json")
    if arguments.mesh:
        command.append(f"--mesh={arguments.mesh}")
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    environment.update(MASTER_ADDR=LOCALHOST, MASTER_PORT=str(free_port()), WORLD_SIZE=str(world_size))
    processes = [
        subprocess.Popen(command, env={**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(world_size)
    ]
    try:
        codes = [process.wait() for process in processes]
    finally:
        for process in processes:
            process.kill()
    return ExitCode.FAULT_FOUND if any(codes) else ExitCode.OK
