"""The backward pass runs without the GIL, so a beat that is made during it takes nothing from the step."""

from __future__ import annotations

import queue
import threading
import time
from contextlib import suppress

_PATIENCE = 0.1
"""A step that is longer than this has no need of the saving."""
_HEAD_START = 0.001
"""Lightning and torch have some Python to run before the engine lets go of the GIL."""


class BackwardGate:
    def __init__(self) -> None:
        self._awaited = False
        self._begun: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe from signal handlers

    def begin(self) -> None:
        """Call this before each backward pass, and after setting the waiter's ``news``."""
        if self._awaited:
            self._awaited = False
            self._begun.put(None)

    def wait(self, news: threading.Event) -> None:
        """The watch thread calls this before a beat that is in no hurry."""
        self._awaited = True  # before the look at news, so that news just after it ends the wait
        with suppress(queue.Empty):
            if not news.is_set():
                self._begun.get(timeout=_PATIENCE)
                time.sleep(_HEAD_START)
        self._awaited = False
