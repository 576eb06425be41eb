"""The table of errors that the guard recognises, each with its cause and advice. Live jobs and logs share it.

Patterns are matched with all white space removed, from them and from the text, so that rewrapped lines still match.
"""

from __future__ import annotations

from lightning_collguard.diagnosis.known_errors import host, network, program, symptoms
from lightning_collguard.diagnosis.known_errors.pattern import ErrorPattern, Role, squeeze

__all__ = ["PATTERNS", "ErrorPattern", "Role", "find", "squeeze"]

_MAX_SEARCHED_CHARS = 8000
"""Only the end of a long text is searched, since that is where a traceback has its message."""

PATTERNS = (*program.PATTERNS, *network.PATTERNS, *host.PATTERNS, *symptoms.PATTERNS)
"""The first that matches a line wins, so specific patterns come before general ones."""


def find(text: str) -> ErrorPattern | None:
    """Return the first entry of the table that matches ``text``, if any."""
    squeezed = squeeze(text[-_MAX_SEARCHED_CHARS:])
    return next((known for known in PATTERNS if known.regex.search(squeezed)), None)
