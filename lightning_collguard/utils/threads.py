"""Work that may block, such as a write to a hung disk, kept off the threads that hold deadlines."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from lightning_collguard.utils.log import survive

processor_time = 0.0
"""What all finished errands have used."""


def start(loss: str, work: Callable[[], object]) -> threading.Thread:
    """``loss`` says what the user is without if ``work`` raises."""

    def run() -> None:
        global processor_time
        with survive(loss):
            work()
        processor_time += time.thread_time()

    thread = threading.Thread(target=run, name="collguard-errand", daemon=True)
    thread.start()
    return thread


def run(loss: str, work: Callable[[], object], patience: float) -> None:
    """Wait for ``work``, but no longer than ``patience``."""
    start(loss, work).join(patience)
