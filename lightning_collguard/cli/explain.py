"""Find the first real error in the logs of a job that failed, and say what it means."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from rich.console import Console

from lightning_collguard._internals.utils.text import name_ranks
from lightning_collguard.cli.errors import ExitCode, InputError
from lightning_collguard.report import console
from lightning_collguard.report.document import Document, Heading, Paragraph, Verbatim
from lightning_collguard.tools.explain import reading
from lightning_collguard.tools.explain.events import ScanResult
from lightning_collguard.tools.explain.explanation import Explanation, FailedAttempt, QuotedError, explain
from lightning_collguard.tools.explain.scanning import Scanner

_MAX_RANK_RANGES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``collguard explain``."""
    parser.add_argument(
        "logs", nargs="*", metavar="LOG", help="a file, gzipped or not, a folder, or - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print the explanation as JSON")


def run(arguments: argparse.Namespace) -> ExitCode:
    """Scan the logs, and print the explanation."""
    if not arguments.logs and sys.stdin.isatty():
        raise InputError("name a log file or folder, or pipe a log in.")
    explanation = explain(*_scan(arguments.logs or [reading.STDIN]))
    if arguments.json:
        print(json.dumps(explanation, indent=1))
    else:
        terminal = Console(highlight=False)
        terminal.print(console.render(_describe(explanation), console.width_of(terminal)), soft_wrap=True)
    return ExitCode.OK if explanation["known"] else ExitCode.CAUSE_UNKNOWN


def _scan(paths: Sequence[str]) -> tuple[ScanResult, list[str]]:
    """Scan every log under ``paths``. Return the result, and why any file could not be read in full."""
    try:
        logs = reading.find_logs(paths)
    except FileNotFoundError as error:
        raise InputError(str(error)) from None
    result = ScanResult()
    problems: list[str] = []
    any_read = False
    for log in logs:
        is_stdin = log.path == reading.STDIN
        reasons: list[str] = []
        try:
            with nullcontext(sys.stdin.buffer) if is_stdin else open(log.path, "rb") as file:
                Scanner(result, "standard input" if is_stdin else log.path).scan(reading.chunks(file, reasons))
            any_read = True
        except reading.NotTextError as error:
            if log.explicit:  # a folder of logs may well hold archives too
                reasons.append(str(error))
        except OSError as error:
            reasons.append(error.strerror or str(error))
        problems += [f"{log.path}: {reason}" for reason in reasons]
    if not any_read:
        raise InputError("; ".join(problems) or f"there is no log in {', '.join(paths)}.")
    return result, problems


def _describe(explanation: Explanation) -> Document:
    attempts, last = explanation["attempts"], explanation["last_failure"]
    document = _describe_failure(explanation)
    has_heading = attempts > 1 and explanation["first_error"] is not None
    if has_heading:
        title = f"Attempt {explanation['attempt']} of {attempts}{', the first to fail' if last else ''}:"
        document.insert(0, Heading(title, "bold underline"))
    if last:
        title = f"Attempt {last['attempt']} of {attempts}, the last to fail:"
        document += [Paragraph(), Heading(title, "bold underline"), *_describe_failure(last)]
    if has_heading and (last or explanation)["attempt"] < attempts:
        text = f"Attempt {attempts}, the last, shows no error: it finished, is still running, or hung with no message."
        document += [Paragraph(), Paragraph(text)]
    for path in explanation["logs_with_fewer_attempts"]:
        text = (
            f"{path} does not show all {attempts} attempts, "
            "so its errors may be assigned to an earlier attempt than their own."
        )
        document.append(Paragraph(text, "yellow"))
    return [*document, *(Paragraph(f"Could not read all of {each}", "yellow") for each in explanation["problems"])]


def _describe_failure(failure: FailedAttempt) -> Document:
    document: Document = []
    if first := failure["first_error"]:
        document += _quote("First error" if failure["only_symptoms"] else "First real error", first)
    for title, ranks in (
        ("Had this error", failure["culprits"]),
        ("Only waited", failure["waited"]),
        ("Never reported", failure["never_reported"]),
    ):
        if ranks:
            document.append(Paragraph(f"{title}: {name_ranks(ranks, _MAX_RANK_RANGES)}"))
    document.append(
        Paragraph(f"Cause: {failure['cause']}" if failure["known"] else f"Cause unknown. {failure['cause']}")
    )
    document.append(Paragraph(f"Next: {failure['advice']}", "bold"))
    for error in failure["other_errors"]:
        document += _quote("Also", error)
    return document


def _quote(title: str, error: QuotedError) -> Document:
    rank = "" if error["rank"] is None else f", rank {error['rank']}"
    return [Paragraph(f"{title} ({error['path']}:{error['line']}{rank}):", "bold"), Verbatim(f"  | {error['text']}")]
