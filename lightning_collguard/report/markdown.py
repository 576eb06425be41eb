"""Markdown for TensorBoard, in which names from a job stay text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from lightning_collguard.report.console import plain


def escape(text: str) -> str:
    return re.sub(r"[\\`*_{}\[\]<>|&#!~]", lambda match: f"&#{ord(match[0])};", " ".join(plain(text).split()))


def verbatim(text: str) -> str:
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|\r|\n", text))


def table(rows: Sequence[Sequence[str]], *, bold: int = 0) -> str:
    """The first row is the header, and the ``bold`` rows after it stand out."""

    def line(cells: Sequence[str], strong: bool) -> str:
        return (
            "| "
            + " | ".join(f"**{escape(cell)}**" if strong and cell else escape(cell) or "&nbsp;" for cell in cells)
            + " |"
        )

    lines = [line(row, 0 < index <= bold) for index, row in enumerate(rows)]
    return "\n".join([lines[0], "|" + " --- |" * len(rows[0]), *lines[1:]])
