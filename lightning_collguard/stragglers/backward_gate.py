"""Hold back a routine sample of this rank until a backward pass starts.

The backward pass runs without the GIL, so Python work that another thread does during it takes nothing from the step.
"""

from __future__ import annotations

import queue
import threading
import time
from contextlib import suppress

_MAX_WAIT = 0.1
"""Seconds to wait for a backward pass. In a step that is longer than this, the saving would not show."""
_HEAD_START = 0.001
"""Seconds that Lightning and torch need from ``open`` until the autograd engine releases the GIL."""


class BackwardGate:
    """One background thread waits here, and the training thread lets it through."""

    def __init__(self) -> None:
        self._has_waiter = False
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe from signal handlers

    def open(self) -> None:
        """Release the waiting thread, if any. Call this before each backward pass, and after setting its ``news``."""
        if self._has_waiter:
            self._has_waiter = False
            self._signals.put(None)

    def wait(self, news: threading.Event) -> None:
        """Wait briefly for the next backward pass, unless ``news`` is set, which means that there is urgent work."""
        self._has_waiter = True  # before the check, so that news that is set just after it still ends the wait
        with suppress(queue.Empty):
            if not news.is_set():
                self._signals.get(timeout=_MAX_WAIT)
                time.sleep(_HEAD_START)
        self._has_waiter = False
