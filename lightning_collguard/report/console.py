"""Incidents as text for a terminal or a log. Nothing from a peer or a file is read as markup or terminal codes."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from lightning_collguard.utils.text import duration, name_ranks

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PATH = re.compile(r"(?<![\w.])/(?:[^\s/]+/)+([^\s/]+:\d+ in )")
_MOST_ROWS = 8
_MOST_TRACEBACK = 30


def plain(text: object) -> str:
    return _CONTROL.sub("", str(text))


def short(text: object) -> str:
    """Frames lose their folders; the report keeps them."""
    return _PATH.sub(r"\1", plain(text))


def render_incident(incident: Mapping[str, Any], path: str | None, width: int | None = None) -> Text:
    """``width``: wrap sentences for a terminal. In a log each stays on one line, for grep."""
    fatal = incident["fatal"]
    ending = "ending the job" if fatal else "the job goes on"
    lines = [Text(f"collguard: {plain(incident['headline'])}; {ending}", "bold red" if fatal else "bold yellow")]
    if incident.get("traceback"):
        traceback = plain(incident["traceback"]).splitlines()
        if len(traceback) > _MOST_TRACEBACK:
            traceback[1 : 2 - _MOST_TRACEBACK] = ["  ..."]
        lines += [Text(f"  | {line}", "dim") for line in traceback]
    lines += render_groups(incident["groups"])
    lines.append(Text(wrap(short(incident["summary"]), width)))
    lines.append(Text(wrap(f"Fix: {short(incident['advice'])}", width), "bold"))
    if incident.get("timeout"):
        lines.append(Text(wrap(f"Timeout: {plain(incident['timeout'])}", width), "dim"))
    if path:
        lines.append(Text(f"Report: {plain(near(path))}", "dim"))
    return Text("\n").join(lines)


def render_groups(groups: Sequence[Mapping[str, Any]], *, details: bool = False) -> list[Text]:
    # The last group is the largest, and shows what the job as a whole is doing.
    shown = list(groups) if len(groups) <= _MOST_ROWS else [*groups[: _MOST_ROWS - 1], groups[-1]]
    rows = [
        [name_ranks(group["ranks"], 3), _hosts(group["hosts"]), _doing(group), short((group["frames"] or [""])[0])]
        for group in shown
    ]
    for row, group in zip(rows, shown if details else (), strict=False):
        row[2:2] = [f"step {group['step']:,}"]
        row[4:4] = [_details(group)]
    lines = [Text(row, "red" if group.get("culprit") else "") for row, group in zip(columns(rows), shown, strict=True)]
    if hidden := groups[_MOST_ROWS - 1 : -1] if len(groups) > _MOST_ROWS else []:
        count = sum(len(group["ranks"]) for group in hidden)
        lines.append(Text(f"  and {count} ranks in {len(hidden)} other places; see the report", "dim"))
    return lines


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligned lines that are never cut or wrapped, which a rich table cannot promise in a log."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in rows)
    return ["  " + "   ".join(row).rstrip() for row in padded]


def wrap(text: str, width: int | None) -> str:
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False) if width else text


def near(path: str) -> str:
    """Relative to the working directory, where it is inside that."""
    try:
        inside = os.getcwd().rstrip(os.sep) + os.sep
    except OSError:
        return path
    return path.removeprefix(inside) if len(inside) > 1 else path


def _details(group: Mapping[str, Any]) -> str:
    if group.get("waited"):
        return f"waiting for {duration(group['waited'])}"
    if progress := group.get("progress"):
        return f"{progress['done']:,.0f}" + (f"/{progress['total']:,.0f}" if progress["total"] else "")
    return (
        f"still for {duration(group['still'])}"
        if (group.get("still") or 0) >= 2 and group["state"] == "running"
        else ""
    )


def _hosts(hosts: Sequence[str]) -> str:
    return plain(hosts[0])[:24] if len(hosts) == 1 else f"{len(hosts)} hosts" if hosts else ""


def _doing(group: Mapping[str, Any]) -> str:
    state, phase, operation = group["state"], group["phase"], group.get("operation")
    doing = f"{phase} > {operation}" if operation and not phase.endswith(operation) else phase
    if group.get("worker") is not None:
        doing += f" > loader worker {group['worker']}"
    if state == "finished":
        doing = f"finished after step {group['step']}"
    elif state == "unknown":
        doing = "not heard from"
    elif state not in ("running", "waiting"):
        doing = f"{state} in {doing}" if doing and state != "left" else state
    return plain(doing).replace("\n", " ")[-70:]
