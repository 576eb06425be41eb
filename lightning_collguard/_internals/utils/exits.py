"""Hears of this process's exit, and ends the process at once."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
from collections.abc import Callable
from typing import NoReturn

from lightning_collguard.exit_codes import EXIT_CODE


def at_exit(callback: Callable[[], None], *, last: bool = False) -> Callable[[], None]:
    """Call ``callback`` as the process exits, perhaps twice, unless the result has been called.

    A ``multiprocessing`` child runs its finalizers, and no exit hooks. With ``last``, the others come first there.
    """
    atexit.register(callback)
    finalizer = multiprocessing.util.Finalize(None, callback, exitpriority=0 if last else 100)

    def undo() -> None:
        atexit.unregister(callback)
        finalizer.cancel()

    return undo


def exit_now(code: int = EXIT_CODE) -> NoReturn:
    """End this process at once. Unlike a signal to itself, this works for process 1 of a container too."""
    os._exit(code)
