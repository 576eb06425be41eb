"""What the guard says about itself. Saying it never raises."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_said: set[str] = set()


def say(message: str) -> None:
    """Write one message to standard error.

    Not a ``warnings.warn``: under ``-W error`` that would let the guard's own trouble end the job.
    """
    with suppress(Exception):
        text = f"collguard: {message}"
        if sys.stderr.isatty() and "\n" not in text:
            width = shutil.get_terminal_size().columns
            text = textwrap.fill(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()


def say_once(key: str, message: str) -> None:
    """Say ``message`` the first time that this process sees ``key``."""
    if key not in _said:
        _said.add(key)
        say(message)


@contextmanager
def survive(loss: str) -> Iterator[None]:
    """Turn an error in the guard's own work into one warning that says what is lost.

    ``COLLGUARD_DEBUG=1`` adds the traceback.
    """
    try:
        yield
    except Exception as error:
        if loss not in _said and os.environ.get("COLLGUARD_DEBUG"):
            import traceback

            say(traceback.format_exc())
        cause = str(error).partition("\n")[0][:200]
        say_once(loss, f"warning: {loss} ({type(error).__name__}: {cause}). The job goes on.")
