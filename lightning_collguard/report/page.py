"""Render documents as HTML, for ``collguard show --html``. The page is one file, loads nothing and runs no script."""

from __future__ import annotations

import html
import time
from collections.abc import Iterable, Sequence

from lightning_collguard._internals.utils.text import duration
from lightning_collguard.report import console
from lightning_collguard.report.document import Block, Document, Heading, Paragraph, Table, TimeChart, Verbatim
from lightning_collguard.report.files import Json
from lightning_collguard.report.run import advice, timeline
from lightning_collguard.report.run import tables as run_tables
from lightning_collguard.report.run.summary import AttemptSummary, RunSummary

_COLOURS = {timeline.NAMES[key]: colour for key, colour in timeline.COLOURS.items()}
"""The colour of each use of the time, by the name that people read."""
_STYLE = """
:root { color-scheme: light dark; --dim: light-dark(#666, #aaa); --line: light-dark(#ddd, #444); }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.45em; margin-bottom: 0; } h2 { font-size: 1.15em; margin-top: 1.8em; }
p, li { overflow-wrap: anywhere; } .dim { color: var(--dim); } .scroll { overflow-x: auto; }
table { border-collapse: collapse; margin-bottom: 1em; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .2em 1.4em .2em 0; border-bottom: 1px solid var(--line); white-space: nowrap; }
th { color: var(--dim); font-weight: normal; } .bad { color: light-dark(#b3200f, #ff8a7a); }
.bar { display: flex; height: 30px; margin: .8em 0; }
.key { display: inline-block; width: .85em; height: .85em; margin-right: .4em; vertical-align: -.05em; }
.legend span { white-space: nowrap; margin-right: 1.1em; } .legend { font-size: .9em; margin: .3em 0; }
svg { width: 100%; min-width: 720px; font-size: 13px; }
text { fill: currentColor; } text.dim, tspan { fill: var(--dim); }
.edge { stroke: var(--dim); } .culprit { fill: #000; stroke: #fff; stroke-width: 1.5; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: .85em; }
pre { border-left: 3px solid var(--line); padding: 0 1em; }
code { user-select: all; border: 1px solid var(--line); padding: .1em .3em; } summary { cursor: pointer; }
"""


def whole_page(title: str, sections: Iterable[str]) -> str:
    """Return the whole page. ``sections`` are the HTML that the other functions here return."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>collguard: {_text(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{_text(title)}</h1>\n{''.join(sections)}</body></html>\n"
    )


def render(document: Document) -> str:
    """Render ``document`` as a part of the page."""
    return "".join(f"{_render_block(block)}\n" for block in document)


def run_section(run: RunSummary) -> str:
    """Return the advice, the shares of the time, the timelines and the attempts."""
    started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.started))
    parts = [
        f'<p class="dim">Started {_text(started)}</p>',
        render([*map(Paragraph, advice.sentences(run)), *run_tables.describe_time(run)]),
        f"<h2>Timeline by rank</h2>{_timeline(run.attempts)}",
        '<p class="dim">A dot marks the rank that ended an attempt. Point at a bar for its length. A long attempt '
        "shows only its longest pauses, and a large job only some ranks, with the culprits among them.</p>",
    ]
    for attempt in run.attempts[-run_tables.MAX_ATTEMPTS :] if len(run.attempts) > 1 else ():
        title = f"Attempt {attempt.number} alone: {run_tables.describe_ending(attempt)}"
        parts.append(f"<details><summary>{_text(title)}</summary>{_timeline([attempt])}</details>")
    return "\n".join([*parts, render([Heading("Attempts"), run_tables.attempt_table(run.attempts)])])


def incident_section(incident: Json, *, expanded: bool) -> str:
    """Return one incident, which opens at a click."""
    summary = f"{incident.get('time', '')}  {incident['headline']}{'' if incident['fatal'] else ' (a warning)'}"
    text = console.render_incident(incident, incident["path"]).plain
    return f"<details{' open' * expanded}><summary>{_text(summary)}</summary><pre>{_text(text)}</pre></details>\n"


def _render_block(block: Block) -> str:
    match block:
        case Paragraph(text):
            before, flag, hosts = _text(text).partition(": --exclude=")
            return f"<p>{before}: <code>--exclude={hosts}</code></p>" if flag else f"<p>{before}</p>"
        case Heading(text):
            return f"<h2>{_text(text)}</h2>"
        case Verbatim(text):
            return f"<pre>{_text(text)}</pre>"
        case Table():
            return _render_table(block)
        case TimeChart(uses):
            return _render_chart(uses)


def _render_table(table: Table) -> str:
    lines = []
    for index, row in enumerate(console.cells_of(table), start=-1 if table.columns else 0):
        tag, style = "th" if index < 0 else "td", ' class="bad"' * (index in table.marked)
        lines.append(f"<tr{style}>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>")
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _render_chart(uses: Sequence[tuple[str, float, float]]) -> str:
    bar = rows = ""
    for name, seconds, share in uses:
        bar += f'<div style="width:{share:.3%};background:{_colour(name)}" title="{_text(name)}"></div>'
        rows += f"<tr><td>{_key(name)}</td><td>{duration(seconds)}</td><td>{share:.1%}</td></tr>"
    return f'<div class="bar">{bar}</div><table>{rows}</table>'


def _timeline(attempts: Sequence[AttemptSummary]) -> str:
    picture, used = timeline.draw(attempts)
    legend = " ".join(f"<span>{_key(timeline.NAMES[name])}</span>" for name in used)
    return f'<div class="scroll">{picture}</div><p class="legend">{legend}</p>'


def _key(name: str) -> str:
    return f'<i class="key" style="background:{_colour(name)}"></i>{_text(name)}'


def _colour(name: str) -> str:
    return _COLOURS.get(name, "grey")


def _text(text: object) -> str:
    return html.escape(console.plain(text))
