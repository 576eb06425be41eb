"""A table, and the three ways in which it is drawn. Its cells are never read as markup or as terminal codes."""

from __future__ import annotations

import html
from collections.abc import Container, Sequence
from dataclasses import dataclass

from rich.text import Text

from lightning_collguard.report import console, markdown


@dataclass(frozen=True)
class Table:
    """Rows of plain values. All cells of a column have the same type."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str | float]]
    marked: Container[int] = ()
    """The indices of the rows that stand out."""

    @property
    def cells(self) -> list[list[str]]:
        """The header and then each row, as text."""
        return [[console.plain(cell) for cell in row] for row in (self.columns, *self.rows)]

    def as_text(self) -> list[Text]:
        """Return aligned lines for a terminal or a log."""
        header, *rows = console.columns(self.cells)
        return [Text(header, "dim"), *(Text(row, "red" * (index in self.marked)) for index, row in enumerate(rows))]

    def as_markdown(self) -> str:
        lines = []
        for index, row in enumerate(self.cells, start=-1):
            bold = "**" * (index in self.marked)
            cells = (f"{bold}{markdown.escape(cell)}{bold}" if cell else "&nbsp;" for cell in row)
            lines.append(f"| {' | '.join(cells)} |")
        lines.insert(1, "|" + " --- |" * len(self.columns))
        return "\n".join(lines)

    def as_html(self) -> str:
        lines = []
        for index, row in enumerate(self.cells, start=-1):
            tag, style = "th" if index < 0 else "td", ' class="bad"' * (index in self.marked)
            lines.append(f"<tr{style}>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>")
        return f'<div class="scroll"><table>{"".join(lines)}</table></div>'
