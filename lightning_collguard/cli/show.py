"""Show a job's reports, or with --watch what its ranks are doing."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lightning_collguard.cli.errors import ExitCode, InputError
from lightning_collguard.report import console, files, folder, status, tables

_REFRESH_SECONDS = 1.0
_NO_STATUS_YET = "Waiting for a status file."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``collguard show``."""
    parser.add_argument(
        "paths", nargs="+", metavar="DIR", help="a report folder, or any folder above one; one per host"
    )
    parser.add_argument("--watch", action="store_true", help="follow a running job, until it ends or Ctrl-C")
    parser.add_argument(
        "--json", action="store_true", help="print the merged reports as JSON; with --watch, a line per change"
    )


def run(arguments: argparse.Namespace) -> ExitCode:
    """Print the reports once, or follow the job."""
    terminal = Console(highlight=False, markup=False)
    if arguments.watch:
        _watch(arguments.paths, terminal, as_json=arguments.json)
        return ExitCode.OK
    reports = _read(arguments.paths)
    if arguments.json:
        print(_as_json(reports, indent=1))
    elif text := _render(reports, terminal):
        terminal.print(text, soft_wrap=True)
    for problem in reports.problems:
        Console(stderr=True).print(Text(f"collguard: skipped: {console.plain(problem)}", "yellow"), soft_wrap=True)
    if reports.incidents or reports.status or reports.stragglers:
        return ExitCode.OK
    if reports.problems:
        return ExitCode.BAD_INPUT
    raise InputError(
        f"no reports under {', '.join(arguments.paths)}. A guarded job prints its report folder as it starts."
    )


def _read(paths: list[str]) -> folder.Reports:
    try:
        return folder.gather(paths)
    except (OSError, ValueError, ImportError) as error:  # fsspec raises the last two for a URL that it cannot open
        raise InputError(str(error)) from None


def _as_json(reports: folder.Reports, indent: int | None = None) -> str:
    return json.dumps({"format": files.FORMAT, **asdict(reports)}, indent=indent)


def _render(reports: folder.Reports, terminal: Console, *, live: bool = False) -> Text:
    """Render the reports; if ``live``, only the status and the last incident. Damaged ones join the ``problems``."""
    width = terminal.width if terminal.is_terminal else None
    parts: list[Text] = []

    def add(report: files.Json, render: Callable[[files.Json], Text]) -> None:
        try:
            parts.append(render(report))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            reports.problems.append(f"{report['path']} is damaged ({type(error).__name__}: {error})")

    ended_by_guard = bool(reports.incidents) and reports.incidents[-1]["fatal"]
    if reports.status and (live or not ended_by_guard):
        add(reports.status, lambda report: status.render(report, time.time()))
    for incident in reports.incidents[-1:] if live else reports.incidents:
        add(incident, lambda report: _render_incident(report, width))
    if reports.stragglers and not live:
        add(reports.stragglers, lambda report: tables.render(report, width))
    if reports.status and not reports.incidents and not live:
        parts.append(Text("No incidents."))
    return Text("\n\n").join(parts)


def _render_incident(incident: files.Json, width: int | None) -> Text:
    heading = Text(f"{console.plain(incident.get('time', ''))}  {console.plain(incident['kind'])}\n", "dim")
    return heading + console.render_incident(incident, incident["path"], width)


def _watch(paths: list[str], terminal: Console, *, as_json: bool) -> None:
    """Follow the job until it ends: in place on a terminal, and elsewhere by printing each change."""
    old_incidents = {incident["path"] for incident in _read(paths).incidents}
    if terminal.is_terminal and not as_json:
        with Live(console=terminal, auto_refresh=False) as display:
            for reports, _ in _poll(paths, old_incidents):
                display.update(_render(reports, terminal, live=True) or Text(_NO_STATUS_YET), refresh=True)
        return
    printed = None
    for reports, running in _poll(paths, old_incidents):
        version = (reports.status and reports.status["updated"], len(reports.incidents), running)
        if version != printed:
            printed = version
            text = _as_json(reports) if as_json else _render(reports, terminal, live=True).plain
            print(text or _NO_STATUS_YET, flush=True)


def _poll(paths: list[str], old_incidents: set[str]) -> Iterator[tuple[folder.Reports, bool]]:
    """Yield the reports, and whether the job is running, at intervals until it has ended."""
    while True:
        reports = _read(paths)
        running = reports.status is None or status.is_running(reports.status, time.time())
        if running:  # an earlier run may have left incidents in the same folder
            reports.incidents = [incident for incident in reports.incidents if incident["path"] not in old_incidents]
        yield reports, running
        if not running or any(incident["fatal"] for incident in reports.incidents):
            return
        time.sleep(_REFRESH_SECONDS)
