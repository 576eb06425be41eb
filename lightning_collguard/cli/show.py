"""Show a job's reports, or with --watch what its ranks are doing."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lightning_collguard.cli.errors import OK, UNUSABLE, InputError
from lightning_collguard.report import console, folder, status, tables

_REFRESH = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places", nargs="+", metavar="DIR", help="a report folder, or any folder above one; one per host"
    )
    parser.add_argument("--watch", action="store_true", help="follow a running job, until it ends or Ctrl-C")
    parser.add_argument(
        "--json", action="store_true", help="print the merged reports as JSON; with --watch, a line per change"
    )


def run(arguments: argparse.Namespace) -> int:
    terminal = Console(highlight=False, markup=False)
    if arguments.watch:
        return _watch(arguments, terminal)
    reports = _gather(arguments.places)
    if arguments.json:
        print(_as_json(reports, indent=1))
    elif text := _render(reports, terminal):
        terminal.print(text, soft_wrap=True)
    for problem in reports.problems:
        Console(stderr=True).print(Text(f"collguard: skipped: {console.plain(problem)}", "yellow"), soft_wrap=True)
    if reports.incidents or reports.status or reports.stragglers:
        return OK
    if not reports.problems:
        raise InputError(
            f"no reports under {', '.join(arguments.places)}. A guarded job prints its report folder as it starts."
        )
    return UNUSABLE


def _gather(places: list[str]) -> folder.Reports:
    try:
        return folder.gather(places)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(str(error)) from None


def _as_json(reports: folder.Reports, indent: int | None = None) -> str:
    return json.dumps({"format": 1, **asdict(reports)}, indent=indent)


def _render(reports: folder.Reports, terminal: Console, *, live: bool = False) -> Text:
    width = terminal.width if terminal.is_terminal else None
    parts: list[Text] = []

    def add(report: dict[str, Any], render: Callable[[], Text]) -> None:
        try:
            parts.append(render())
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            reports.problems.append(f"{report['path']} is damaged ({type(error).__name__}: {error})")

    ended = bool(reports.incidents) and reports.incidents[-1]["fatal"]
    if (state := reports.status) and (live or not ended):
        add(state, lambda: status.render(state, time.time()))
    for incident in reports.incidents[-1:] if live else reports.incidents:
        add(incident, lambda each=incident: _dated(each) + console.render_incident(each, each["path"], width))  # type: ignore[misc]
    if (slow := reports.stragglers) and not live:
        add(slow, lambda: tables.render(slow, width))
    if reports.status and not reports.incidents and not live:
        parts.append(Text("No incidents."))
    return Text("\n\n").join(parts)


def _dated(incident: dict[str, Any]) -> Text:
    return Text(f"{console.plain(incident.get('time', ''))}  {console.plain(incident['kind'])}\n", "dim")


def _watch(arguments: argparse.Namespace, terminal: Console) -> int:
    known = {incident["path"] for incident in _gather(arguments.places).incidents}
    shown: object = None
    with (
        Live(console=terminal, auto_refresh=False)
        if terminal.is_terminal and not arguments.json
        else nullcontext() as live
    ):
        while True:
            reports = _gather(arguments.places)
            running = reports.status is None or status.is_running(reports.status, time.time())
            if running:  # those of earlier runs in the same folder are not news
                reports.incidents = [incident for incident in reports.incidents if incident["path"] not in known]
            change = (reports.status and reports.status["updated"], len(reports.incidents), running)
            if isinstance(live, Live):
                live.update(_render(reports, terminal, live=True) or Text("Waiting for a status file."), refresh=True)
            elif change != shown:
                text = _as_json(reports) if arguments.json else _render(reports, terminal, live=True).plain
                print(text or "Waiting for a status file.", flush=True)
            shown = change
            if not running or any(incident["fatal"] for incident in reports.incidents):
                return OK
            time.sleep(_REFRESH)
