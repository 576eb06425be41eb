"""Find the first real error in the logs of a job that failed, and say what it means."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import nullcontext
from typing import Any

from rich.console import Console
from rich.text import Text

from lightning_collguard.cli.errors import OK, UNKNOWN, InputError
from lightning_collguard.logs import explanation, reading
from lightning_collguard.logs.scanning import Findings, Scanner
from lightning_collguard.report.console import plain, wrap
from lightning_collguard.utils.text import name_ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs", nargs="*", metavar="LOG", help="a file, gzipped or not, a folder, or - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.logs and sys.stdin.isatty():
        raise InputError("name a log file or folder, or pipe a log in.")
    findings, problems, read = Findings(), [], 0
    try:
        paths = list(reading.expand(arguments.logs or ["-"]))
    except FileNotFoundError as error:
        raise InputError(str(error)) from None
    for path, named in paths:
        damage: list[str] = []
        try:
            with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
                Scanner(findings, "standard input" if path == "-" else path).scan(reading.chunks(file, damage))
            read += 1
        except reading.NotTextError as error:
            damage += [str(error)] * named
        except OSError as error:
            damage.append(error.strerror or str(error))
        problems += [f"{path}: {cause}" for cause in damage]
    if not read:
        raise InputError("; ".join(problems) or f"there is no log in {', '.join(arguments.logs)}.")
    found = {**explanation.explain(findings), "problems": problems}
    if arguments.json:
        print(json.dumps(found, indent=1))
    else:
        terminal = Console(highlight=False)
        terminal.print(_render(found, terminal.width if terminal.is_terminal else None), soft_wrap=True)
    return OK if found["known"] else UNKNOWN


def _render(found: dict[str, Any], width: int | None) -> Text:
    def line(text: str, style: str = "") -> Text:
        return Text(wrap(plain(text), width), style)

    def quoted(error: dict[str, Any], title: str) -> list[Text]:
        rank = "" if error["rank"] is None else f", rank {error['rank']}"
        return [
            line(f"{title} ({error['path']}:{error['line']}{rank}):", "bold"),
            Text(f"  | {plain(error['text'])}", "dim"),
        ]

    first = found["first_error"]
    lines = quoted(first, "First error" if found["only_symptoms"] else "First real error") if first else []
    for key, title in (("culprits", "Had this error"), ("waited", "Only waited"), ("never_reported", "Never reported")):
        lines += [line(f"{title}: {name_ranks(found[key], 8)}")] if found[key] else []
    lines += [
        line(f"Cause: {found['cause']}" if found["known"] else f"Cause unknown. {found['cause']}"),
        line(f"Next: {found['advice']}", "bold"),
    ]
    for error in found["other_errors"]:
        lines += quoted(error, "Also")
    return Text("\n").join(
        [*lines, *(line(f"Could not read all of {problem}", "yellow") for problem in found["problems"])]
    )
