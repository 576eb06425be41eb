"""Define the blocks that a report is made of. A report says what it holds, and a renderer decides how it looks.

``console.render`` draws a document for a terminal or a log, ``markdown.render`` for the loggers, and ``page.render``
as HTML. None of them reads a block's text as markup or as terminal codes.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Paragraph:
    """A paragraph holds running text. An empty one is a blank line on a terminal, and nothing elsewhere."""

    text: str = ""
    style: str = ""
    """The name of a rich style, which only a terminal shows."""
    wraps: bool = True
    """Whether a terminal may break the line. Text that is to be copied, such as a flag, stays on one."""


@dataclass(frozen=True)
class Heading:
    """A heading is one line that introduces the blocks after it."""

    text: str
    style: str = "bold"


@dataclass(frozen=True)
class Verbatim:
    """A verbatim block keeps its line breaks and its spaces, as a traceback needs."""

    text: str


@dataclass(frozen=True)
class Table:
    """A table holds rows of plain values. All cells of a column have the same type."""

    columns: Sequence[str]
    """The header. A table may have none."""
    rows: Sequence[Sequence[str | float]]
    marked: Container[int] = ()
    """The indices of the rows that stand out."""


@dataclass(frozen=True)
class TimeChart:
    """A time chart shows how a length of time divides among its uses."""

    uses: Sequence[tuple[str, float, float]]
    """Each use's name, its seconds and its share of the whole."""


Block = Paragraph | Heading | Verbatim | Table | TimeChart
Document = list[Block]
