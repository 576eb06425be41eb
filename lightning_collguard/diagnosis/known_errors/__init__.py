"""This package is the table of known errors, each with its cause and advice. Live jobs and logs share it.

Patterns are matched with all white space removed, from them and from the text, so that rewrapped lines still match.
"""

from __future__ import annotations

import re

from lightning_collguard.diagnosis.known_errors import host, network, program, symptoms
from lightning_collguard.diagnosis.known_errors.pattern import ErrorPattern, ErrorRole, squeeze

__all__ = ["PATTERNS", "ErrorPattern", "ErrorRole", "find", "find_by_traceback", "squeeze"]

_MAX_SEARCHED_CHARS = 8000
"""Only the end of a long text is searched, since that is where a traceback has its message."""

PATTERNS = (*program.PATTERNS, *network.PATTERNS, *host.PATTERNS, *symptoms.PATTERNS)
"""The first that matches a line wins, so specific patterns come before general ones."""


def find(text: str) -> ErrorPattern | None:
    """Return the first entry of the table that matches ``text``, if any."""
    squeezed = squeeze(text[-_MAX_SEARCHED_CHARS:])
    return next((known for known in PATTERNS if known.search(squeezed)), None)


def find_by_traceback(path: str, function: str, error: str) -> ErrorPattern | None:
    """Return the entry for an ``error``, such as a bare ``EOFError``, that is known only by where it was raised."""
    text = f"{path} in {function} raised {error.strip()}"
    return next((known for known in PATTERNS if known.in_traceback and re.search(known.in_traceback, text)), None)
