"""Render a document as Markdown for the loggers. The names of a job's hosts and phases are never read as markup."""

from __future__ import annotations

import re

from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.text import duration
from lightning_collguard.report import console
from lightning_collguard.report.document import Block, Document, Heading, Paragraph, Table, TimeChart

_MARKUP = re.compile(r"[\\`*_{}\[\]<>|&#!~]")


def escape(text: str) -> str:
    """Put ``text`` on one line, with each character that Markdown or HTML would interpret as an entity."""
    one_line = " ".join(redact(console.plain(text)).split())
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", one_line)


def render(document: Document) -> str:
    """Render ``document``. Its paragraphs are not wrapped, since the page that shows them does that."""
    return "\n\n".join(filter(None, map(_render_block, document)))


def _render_block(block: Block) -> str:
    match block:
        case Paragraph(text):
            return escape(text)
        case Heading(text):
            return f"**{escape(text)}**"
        case TimeChart(uses):
            rows = [[name, duration(seconds), f"{share:.1%}"] for name, seconds, share in uses]
            return _render_table(Table(["time spent on", "time", "share"], rows))
        case Table(columns) if columns:
            return _render_table(block)
        case _:
            # A Markdown table needs a header, so one without is a code block too. The block is indented and not
            # fenced, so that nothing in it can end it.
            return "\n".join(f"    {line}" for line in console.render([block]).plain.splitlines())


def _render_table(table: Table) -> str:
    lines = []
    for index, row in enumerate(console.cells_of(table), start=-1):
        bold = "**" * (index in table.marked)
        cells = (f"{bold}{escape(cell)}{bold}" if cell else "&nbsp;" for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    lines.insert(1, "|" + " --- |" * len(table.columns))
    return "\n".join(lines)
