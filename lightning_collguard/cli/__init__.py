"""The ``collguard`` command: parse the arguments, and run a subcommand.

A subcommand is a module with ``add_arguments(parser)`` and ``run(arguments)``, whose docstring is its help text. Those
that need torch import it inside ``run``, so that the others start quickly.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_collguard import __version__
from lightning_collguard.cli import demo, doctor, explain, run, show
from lightning_collguard.cli.errors import ExitCode, InputError
from lightning_collguard.report.console import plain

__all__ = ["main"]

_COMMANDS = {"run": run, "demo": demo, "show": show, "doctor": doctor, "explain": explain}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in ``argv``, or in ``sys.argv``, and return its exit code."""
    parser = argparse.ArgumentParser(prog="collguard", description="Slow jobs survive. Stuck jobs explain themselves.")
    parser.add_argument("--version", action="version", version=f"collguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        code: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except InputError as error:
        print(f"collguard: {plain(error)}", file=sys.stderr)
        code = ExitCode.BAD_INPUT
    except KeyboardInterrupt:
        code = ExitCode.INTERRUPTED
    except BrokenPipeError:  # as after `| head`
        # Python flushes standard output again as it exits, which would print the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = ExitCode.BROKEN_PIPE
    return int(code)
