"""Render a document as text for a terminal or a log, and lay out an incident as a document.

Nothing that came from a peer or a file is read as markup or as terminal codes.
"""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.text import duration, name_ranks
from lightning_collguard.report import tracebacks
from lightning_collguard.report.document import Block, Document, Heading, Paragraph, Table, TimeChart, Verbatim

_Fields = Mapping[str, Any]
"""An incident, or one of its groups, as JSON. docs/files.md lists the fields."""

_CONTROL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FRAME_PATH = re.compile(r"(?<![\w.])/(?:[^\s/]+/)+([^\s/]+:\d+ in )")
_BAR_WIDTH = 30
_MAX_GROUPS = 8
_MAX_TRACEBACK_LINES = 30
_MAX_RANK_RANGES = 3
_MAX_HOST_CHARS = 24
_MAX_ACTIVITY_CHARS = 70
_MIN_IDLE_SECONDS_SHOWN = 2


def plain(text: object) -> str:
    """Return ``text`` as a string without terminal codes, or control characters other than tab and line feed."""
    return _CONTROL_CODES.sub("", str(text))


def short(text: object) -> str:
    """Like :func:`plain`, and drop the folders from each ``path:line in function``. The report file keeps them."""
    return _FRAME_PATH.sub(r"\1", plain(text))


def wrap(text: str, width: int | None) -> str:
    """Wrap ``text`` to ``width``, if there is one, without breaking paths or flags."""
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False) if width else text


def relative_to_cwd(path: str) -> str:
    """Return ``path`` as messages show it: relative to the working directory if it lies inside, and with no secret."""
    path = redact(path)
    try:
        prefix = os.getcwd().rstrip(os.sep) + os.sep
    except OSError:  # the working directory has been deleted
        return path
    return path if prefix == os.sep else path.removeprefix(prefix)


def width_of(terminal: Console) -> int | None:
    """Return the width to which sentences are wrapped; ``None`` if the output is not a terminal."""
    return terminal.width if terminal.is_terminal else None


def render(document: Document, width: int | None = None) -> Text:
    """Render ``document``. Sentences are wrapped to ``width``. Without one each stays on one line, for grep."""
    return Text("\n").join(line for block in document for line in _lines(block, width))


def cells_of(table: Table) -> list[list[str]]:
    """Return the header, if there is one, and then each row, as plain text."""
    return [[plain(cell) for cell in row] for row in (table.columns, *table.rows) if row]


def render_incident(incident: _Fields, path: str | None, width: int | None = None) -> Text:
    """Render an incident that is filed at ``path``, wrapped to ``width`` if there is one."""
    return render(describe_incident(incident, path), width)


def describe_incident(incident: _Fields, path: str | None) -> Document:
    """Lay out an incident that is filed at ``path``."""
    outcome, style = ("ending the job", "bold red") if incident["fatal"] else ("the job goes on", "bold yellow")
    document: Document = [Heading(f"collguard: {incident['headline']}; {outcome}", style)]
    if incident.get("traceback"):
        traceback = tracebacks.fold(plain(incident["traceback"]))
        if len(traceback) > _MAX_TRACEBACK_LINES:
            traceback = [traceback[0], "  ...", *traceback[-(_MAX_TRACEBACK_LINES - 2) :]]
        document.append(Verbatim("\n".join(f"  | {line}" for line in traceback)))
    document += describe_groups(incident["groups"])
    document += [Paragraph(short(incident["summary"])), Paragraph(f"Fix: {short(incident['advice'])}", "bold")]
    if kept := incident.get("kept"):
        document.append(Paragraph(f"Kept: {kept['text']}"))
        if kept.get("rescue"):
            document.append(Paragraph(f"Rescue: {kept['rescue']}"))
    if incident.get("timeout"):
        document.append(Paragraph(f"Timeout: {incident['timeout']}", "dim"))
    if path:
        document.append(Paragraph(f"Report: {relative_to_cwd(path)}", "dim", wraps=False))
    return document


def describe_groups(groups: Sequence[_Fields], *, details: bool = False) -> Document:
    """Lay out one row for each group of ranks, up to a limit. ``details`` adds its step, and its wait or progress."""
    # The last group is the largest, and shows what the job as a whole is doing.
    hidden = groups[_MAX_GROUPS - 1 : -1]
    shown = [*groups[: _MAX_GROUPS - 1], groups[-1]] if hidden else groups
    culprits = {index for index, group in enumerate(shown) if group.get("culprit")}
    document: Document = [Table((), [_cells(group, details=details) for group in shown], culprits)]
    if hidden:
        count = sum(len(group["ranks"]) for group in hidden)
        document.append(Verbatim(f"  and {count} ranks in {len(hidden)} other places; see the report"))
    return document


def _lines(block: Block, width: int | None) -> list[Text]:
    match block:
        case Paragraph(text, style, wraps):
            return [Text(wrap(plain(text), width if wraps else None), style)]
        case Heading(text, style):
            return [Text(plain(text), style)]
        case Verbatim(text):
            return [Text(plain(text), "dim")]
        case Table():
            return _table_lines(block)
        case TimeChart(uses):
            rows = [
                [name, f"{duration(seconds):>7}", f"{share:6.1%}", "#" * round(_BAR_WIDTH * share)]
                for name, seconds, share in uses
            ]
            return _table_lines(Table((), rows))


def _table_lines(table: Table) -> list[Text]:
    """Align cells into lines that are never cut or wrapped, which a rich table cannot promise in a log."""
    rows = cells_of(table)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for index, row in enumerate(rows, start=-1 if table.columns else 0):
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        style = "dim" if index < 0 else "red" * (index in table.marked)
        lines.append(Text("  " + "   ".join(padded).rstrip(), style))
    return lines


def _cells(group: _Fields, *, details: bool) -> list[str]:
    ranks = name_ranks(group["ranks"], _MAX_RANK_RANGES)
    frame = short(group["frames"][0]) if group["frames"] else ""
    if details:
        return [ranks, _hosts(group["hosts"]), f"step {group['step']:,}", _activity(group), _details(group), frame]
    return [ranks, _hosts(group["hosts"]), _activity(group), frame]


def _details(group: _Fields) -> str:
    if group.get("waited"):
        return f"waiting for {duration(group['waited'])}"
    if progress := group.get("progress"):
        total = f"/{progress['total']:,.0f}" if progress["total"] else ""
        return f"{progress['done']:,.0f}{total}"
    idle_seconds = group.get("still") or 0
    if idle_seconds >= _MIN_IDLE_SECONDS_SHOWN and group["state"] == "running":
        return f"still for {duration(idle_seconds)}"
    return ""


def _hosts(hosts: Sequence[str]) -> str:
    if len(hosts) > 1:
        return f"{len(hosts)} hosts"
    return plain(hosts[0])[:_MAX_HOST_CHARS] if hosts else ""


def _activity(group: _Fields) -> str:
    """Say what the group is doing, as in ``training step > all_reduce`` or ``dead in validation``."""
    state, activity, operation = group["state"], group["phase"], group.get("operation")
    if operation and not activity.endswith(operation):
        activity = f"{activity} > {operation}"
    if group.get("worker") is not None:
        activity += f" > loader worker {group['worker']}"
    if state == "finished":
        activity = f"finished after step {group['step']}"
    elif state == "unknown":
        activity = "not heard from"
    elif state not in ("running", "waiting"):
        activity = f"{state} in {activity}" if activity and state != "left" else state
    return plain(activity).replace("\n", " ")[-_MAX_ACTIVITY_CHARS:]
