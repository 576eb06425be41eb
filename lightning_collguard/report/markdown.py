"""Build Markdown for the loggers, in which the names of a job's hosts and phases are never read as markup."""

from __future__ import annotations

import re
from itertools import groupby

from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard.report.console import plain

_MARKUP = re.compile(r"[\\`*_{}\[\]<>|&#!~]")


def escape(text: str) -> str:
    """Put ``text`` on one line, with each character that Markdown or HTML would interpret as an entity."""
    one_line = " ".join(redact(plain(text)).split())
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", one_line)


def verbatim(text: str) -> str:
    """Make a code block. It is indented and not fenced, so that nothing in ``text`` can end it."""
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|\r|\n", text))


def from_console(text: str) -> str:
    """Convert console text. Indented lines stay aligned, and the others become paragraphs, which a page can wrap."""
    blocks: list[str] = []
    for indented, group in groupby(text.splitlines(), lambda line: line.startswith("  ")):
        lines = list(group)
        blocks += [verbatim("\n".join(lines))] if indented else map(escape, lines)
    return "\n\n".join(blocks)
