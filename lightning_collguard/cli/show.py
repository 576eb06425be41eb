"""Show a run's attempts, where its time went and its reports, or with --watch what its ranks are doing."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.text import counted
from lightning_collguard.cli.errors import ExitCode, InputError
from lightning_collguard.report import console, files, folder, page, status
from lightning_collguard.report.document import Block, Heading, Paragraph, Verbatim
from lightning_collguard.report.run import tables as run_tables
from lightning_collguard.report.run.record import PlainEnding
from lightning_collguard.stragglers import tables

_REFRESH_SECONDS = 1.0
_NO_STATUS_YET = "Waiting for a status file."
_MAX_INCIDENTS = 3
"""Beside a list of attempts, only this many of the latest incidents are printed in full."""
_MAX_RANKS_IN_PAGE = 16
_DEFAULT_PAGE = "collguard.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of ``collguard show``."""
    parser.add_argument(
        "paths", nargs="*", metavar="DIR", help="a report folder, or any folder above one; one per host"
    )
    parser.add_argument("--all", action="store_true", help="list every attempt and incident, not only the latest")
    parser.add_argument("--watch", action="store_true", help="follow a running job, until it ends or Ctrl-C")
    parser.add_argument(
        "--json", action="store_true", help="print the merged reports as JSON; with --watch, a line per change"
    )
    parser.add_argument(
        "--html",
        nargs="?",
        const=_DEFAULT_PAGE,
        metavar="FILE",
        help=f"write one self-contained page with a timeline by rank, to FILE or {_DEFAULT_PAGE}; - prints it",
    )


def run(arguments: argparse.Namespace) -> ExitCode:
    """Print the reports once, write them as a page, or follow the job."""
    paths, page_path = _paths_and_page(arguments)
    terminal = Console(highlight=False, markup=False)
    if arguments.watch:
        _watch(paths, terminal, as_json=arguments.json)
        return ExitCode.OK
    reports = _read(paths)
    found = bool(reports.run or reports.incidents or reports.status or reports.stragglers)
    if arguments.json:
        print(_as_json(reports, indent=1))
    elif page_path and found:
        _write_page(_as_page(reports), page_path)
    elif text := _render(reports, terminal, everything=arguments.all):
        terminal.print(text, soft_wrap=True)
    for problem in reports.problems:
        Console(stderr=True).print(Text(f"collguard: skipped: {console.plain(problem)}", "yellow"), soft_wrap=True)
    if found:
        return ExitCode.OK
    if reports.problems:
        return ExitCode.BAD_INPUT
    raise InputError(
        f"no reports under {', '.join(paths)}. A guarded job prints its report folder as it starts. "
        "A job with a single-device strategy writes no reports."
    )


def _paths_and_page(arguments: argparse.Namespace) -> tuple[list[str], str | None]:
    """Return the folders to read, and the page to write. In ``--html logs``, argparse takes the folder for the page."""
    paths, page_path = arguments.paths, arguments.html
    if page_path is not None and (arguments.json or arguments.watch):
        raise InputError(f"--html cannot be combined with {'--json' if arguments.json else '--watch'}.")
    if page_path is not None and page_path != "-" and not page_path.lower().endswith((".html", ".htm")):
        if paths and not os.path.isdir(page_path):
            raise InputError(f"--html takes a file name that ends in .html, or - to print the page, got {page_path!r}.")
        paths, page_path = [page_path, *paths], _DEFAULT_PAGE
    if not paths:
        raise InputError("name the folder of the reports, or any above it, as in: collguard show lightning_logs")
    return paths, page_path


def _read(paths: list[str]) -> folder.Reports:
    try:
        return folder.gather(paths)
    except (OSError, ValueError, ImportError) as error:  # fsspec raises the last two for a URL that it cannot open
        raise InputError(str(error)) from None


def _as_json(reports: folder.Reports, indent: int | None = None) -> str:
    content = {
        "format": files.FORMAT,
        "run": run_tables.as_json(reports.run) if reports.run else None,
        "other_runs": [run_tables.as_json(run) for run in reports.other_runs],
        "incidents": reports.incidents,
        "status": reports.status,
        "stragglers": reports.stragglers,
        "problems": reports.problems,
    }
    return json.dumps(content, indent=indent)


@contextmanager
def _noting_damage(reports: folder.Reports, report: files.Json) -> Iterator[None]:
    """Add ``report`` to the problems, if the block cannot render it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reports.problems.append(f"{report['path']} is damaged ({type(error).__name__}: {error})")


def _render(reports: folder.Reports, terminal: Console, *, live: bool = False, everything: bool = False) -> Text:
    """Render the reports; if ``live``, only the status and the last incident. Damaged ones join the ``problems``."""
    run = None if live else reports.run
    parts: list[Text] = []

    def add(*blocks: Block) -> None:
        parts.append(console.render(list(blocks), console.width_of(terminal)))

    if run:
        add(*run_tables.describe(run, every_attempt=everything))
    if run and reports.other_runs:
        others = counted(len(reports.other_runs), "other run")
        add(Paragraph(f"{others} used this folder too. Name a version_N folder to see its run.", "dim"))
    if reports.status and (live or _status_adds_something(reports)):
        with _noting_damage(reports, reports.status):
            add(*status.describe(reports.status, time.time()))
    incidents = reports.incidents
    if live:
        incidents = incidents[-1:]
    elif run and not everything:
        incidents = _incidents_of_run(reports)[-_MAX_INCIDENTS:]
        if hidden := len(reports.incidents) - len(incidents):
            add(Paragraph(f"{counted(hidden, 'earlier incident')} left out; --all prints them.", "dim"))
    for incident in incidents:
        with _noting_damage(reports, incident):
            heading = Heading(f"{incident.get('time', '')}  {incident['kind']}", "dim")
            add(heading, *console.describe_incident(incident, incident["path"]))
    if not live and (stragglers := _stragglers_of_run(reports)):
        with _noting_damage(reports, stragglers):
            title = [Heading("Step times, from the latest attempt that has any")] if run else []
            add(*title, *tables.describe(stragglers, with_chart=run is None))
    if reports.status and not reports.incidents and not live:
        add(Paragraph("No incidents."))
    return Text("\n\n").join(parts)


def _status_adds_something(reports: folder.Reports) -> bool:
    """Return whether the ranks' last known places say more than a verdict or the list of attempts does."""
    if reports.run:
        return reports.run.attempts[-1].ending.how in (PlainEnding.RUNNING, PlainEnding.KILLED, PlainEnding.INTERRUPTED)
    return not (reports.incidents and reports.incidents[-1]["fatal"])


def _incidents_of_run(reports: folder.Reports) -> list[files.Json]:
    """Leave out the incidents that are known to belong to another run."""
    others = {attempt.record.id for run in reports.other_runs for attempt in run.attempts}
    return [incident for incident in reports.incidents if str(incident.get("attempt")) not in others]


def _stragglers_of_run(reports: folder.Reports) -> files.Json | None:
    """Return ``stragglers.json``, unless it is older than the run."""
    report, run = reports.stragglers, reports.run
    updated = report and report.get("updated")
    return None if run and isinstance(updated, float) and updated < run.started else report


def _as_page(reports: folder.Reports) -> str:
    run = reports.run
    sections = [page.run_section(run)] if run else []
    if reports.status and _status_adds_something(reports):
        with _noting_damage(reports, reports.status):
            ranks = console.render(status.describe(reports.status, time.time()))
            sections.append(page.render([Heading("Ranks"), Verbatim(ranks.plain)]))
    incidents = _incidents_of_run(reports)
    if incidents:
        sections.append(page.render([Heading("Incidents")]))
    for incident in incidents:
        with _noting_damage(reports, incident):
            sections.append(page.incident_section(incident, expanded=incident is incidents[-1]))
    if stragglers := _stragglers_of_run(reports):
        with _noting_damage(reports, stragglers):
            step_times = tables.describe(stragglers, with_chart=False, max_ranks=_MAX_RANKS_IN_PAGE)
            sections.append(page.render([Heading("Step times"), *step_times]))
    return page.whole_page(run_tables.headline(run) if run else "Reports, with no record of attempts", sections)


def _write_page(text: str, path: str) -> None:
    if path == "-":
        sys.stdout.write(text.encode("ascii", "xmlcharrefreplace").decode())
        return
    try:
        files.write_bytes(locations.absolute(path), text.encode())
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"cannot write the page to {path}: {getattr(error, 'strerror', None) or error}") from None
    print(f"Wrote {console.plain(path)}")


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
