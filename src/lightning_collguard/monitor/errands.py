"""Work that may block, such as a write to a hung disk, kept off the threads that hold deadlines."""

from __future__ import annotations

import threading
from collections.abc import Callable

from lightning_collguard.notices import survive


def start(loss: str, work: Callable[[], object]) -> threading.Thread:
    """``loss`` says what the user is without if ``work`` raises."""

    def run() -> None:
        with survive(loss):
            work()

    thread = threading.Thread(target=run, name="collguard-errand", daemon=True)
    thread.start()
    return thread


def run(loss: str, work: Callable[[], object], patience: float) -> None:
    """Wait for ``work``, but no longer than ``patience``."""
    start(loss, work).join(patience)
