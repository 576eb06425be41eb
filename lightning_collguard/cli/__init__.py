"""The ``collguard`` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from lightning_collguard import __version__
from lightning_collguard.cli import demo, doctor, explain, show
from lightning_collguard.cli.errors import UNUSABLE, InputError
from lightning_collguard.report.console import plain

_COMMANDS = {"demo": demo, "show": show, "doctor": doctor, "explain": explain}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="collguard", description="Slow jobs survive. Stuck jobs explain themselves.")
    parser.add_argument("--version", action="version", version=f"collguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        code: int = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return code
    except InputError as error:
        print(f"collguard: {plain(error)}", file=sys.stderr)
        return UNUSABLE
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
