"""Run a training command, and start it again after each fault until it has finished."""

from __future__ import annotations

import argparse
import sys

from lightning_collguard._internals.utils import locations
from lightning_collguard.cli.errors import ExitCode, InputError
from lightning_collguard.report.console import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "collguard run [--restarts N] [--recover DIR] [--] COMMAND..."
    parser.add_argument("--restarts", type=int, default=10, metavar="N", help="give up after this many (default: 10)")
    parser.add_argument("--recover", metavar="DIR", help="add Recovery(DIR) to a Trainer script that has none")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: python train.py, torchrun ..., srun ..."
    )


def run(arguments: argparse.Namespace) -> int:
    from lightning_collguard.runner.runner import Runner  # it needs signals that Windows lacks

    command = arguments.words[arguments.words[:1] == ["--"] :]
    if not command:
        raise InputError("run needs a command, as in: collguard run python train.py")
    if arguments.restarts < 0:
        raise InputError(f"--restarts must be 0 or more, got {arguments.restarts}.")
    if arguments.recover == "":
        raise InputError("--recover must name a folder, and is empty. Is a variable unset?")
    try:
        return Runner(command, arguments.restarts, arguments.recover and locations.absolute(arguments.recover)).run()
    except OSError as error:
        hint = " Put python before a script." if command[0].endswith(".py") else ""
        print(plain(f"collguard: cannot start {command[0]!r}: {error}.{hint}"), file=sys.stderr)
        return ExitCode.NOT_FOUND if isinstance(error, FileNotFoundError) else ExitCode.CANNOT_START
