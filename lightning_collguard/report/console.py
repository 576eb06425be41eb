"""Render incidents and groups of ranks as text for a terminal or a log.

Nothing that came from a peer or a file is read as markup or as terminal codes.
"""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.text import duration, name_ranks
from lightning_collguard.report import tracebacks

_Fields = Mapping[str, Any]
"""An incident, or one of its groups, as JSON. docs/files.md lists the fields."""

_CONTROL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FRAME_PATH = re.compile(r"(?<![\w.])/(?:[^\s/]+/)+([^\s/]+:\d+ in )")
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


def render_incident(incident: _Fields, path: str | None, width: int | None = None) -> Text:
    """Render an incident that is filed at ``path``.

    Sentences are wrapped to ``width``, for a terminal. Without one each stays on one line, for grep.
    """
    outcome, style = ("ending the job", "bold red") if incident["fatal"] else ("the job goes on", "bold yellow")
    lines = [Text(f"collguard: {plain(incident['headline'])}; {outcome}", style)]
    if incident.get("traceback"):
        traceback = tracebacks.fold(plain(incident["traceback"]))
        if len(traceback) > _MAX_TRACEBACK_LINES:
            traceback = [traceback[0], "  ...", *traceback[-(_MAX_TRACEBACK_LINES - 2) :]]
        lines += [Text(f"  | {line}", "dim") for line in traceback]
    lines += render_groups(incident["groups"])
    lines.append(Text(wrap(short(incident["summary"]), width)))
    lines.append(Text(wrap(f"Fix: {short(incident['advice'])}", width), "bold"))
    if kept := incident.get("kept"):
        lines.append(Text(wrap(f"Kept: {plain(kept['text'])}", width)))
        if kept.get("rescue"):
            lines.append(Text(wrap(f"Rescue: {plain(kept['rescue'])}", width)))
    if incident.get("timeout"):
        lines.append(Text(wrap(f"Timeout: {plain(incident['timeout'])}", width), "dim"))
    if path:
        lines.append(Text(f"Report: {plain(relative_to_cwd(path))}", "dim"))
    return Text("\n").join(lines)


def render_groups(groups: Sequence[_Fields], *, details: bool = False) -> list[Text]:
    """Render one line for each group of ranks, up to a limit. ``details`` adds its step, and its wait or progress."""
    shown, hidden = list(groups), []
    if len(groups) > _MAX_GROUPS:
        # The last group is the largest, and shows what the job as a whole is doing.
        shown = [*groups[: _MAX_GROUPS - 1], groups[-1]]
        hidden = list(groups[_MAX_GROUPS - 1 : -1])
    rows = columns([_cells(group, details=details) for group in shown])
    lines = [Text(row, "red" if group.get("culprit") else "") for row, group in zip(rows, shown, strict=True)]
    if hidden:
        count = sum(len(group["ranks"]) for group in hidden)
        lines.append(Text(f"  and {count} ranks in {len(hidden)} other places; see the report", "dim"))
    return lines


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align cells into lines that are never cut or wrapped, which a rich table cannot promise in a log."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        lines.append("  " + "   ".join(padded).rstrip())
    return lines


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
