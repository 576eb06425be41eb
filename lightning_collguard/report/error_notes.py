"""Add the cause and the advice for a known error to its traceback."""

from __future__ import annotations

from lightning_collguard._internals.utils.log import log_once, warn_on_error
from lightning_collguard.diagnosis import known_errors


def annotate(error: BaseException) -> None:
    """Attach a note to ``error`` if the table of known errors explains it. Never raises.

    Python 3.10 has no exception notes, so there the note is logged. A timeout in a collective gets none, because the
    guard's verdict says more about it.
    """
    with warn_on_error("cannot annotate errors"):
        known = known_errors.find(f"{type(error).__name__}: {error}")
        if known is None or not known.explains_itself:
            return
        note = f"collguard: {known.explanation}"
        if not hasattr(error, "add_note"):
            log_once(known.explanation, known.explanation)
        elif note not in getattr(error, "__notes__", ()):
            error.add_note(note)
