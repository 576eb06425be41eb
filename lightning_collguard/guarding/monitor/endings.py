"""Does what ``Recovery`` asks of the guard as a rank ends. Each function also works in a process that has no guard."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from lightning_collguard._internals.compat import launchers
from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard.guarding.monitor import monitor, saving
from lightning_collguard.guarding.monitor.shutdown import SavingHook, Shutdown
from lightning_collguard.timing import LOCAL_POLL, ShutdownBudget

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger


def guard_is_ending_job() -> bool:
    return (running := monitor.instance) is not None and running.runtime.shutdown.begun


def tell_of_sigterm() -> None:
    """Tell the guard of SIGTERM. A launcher also sends it because a rank has died, and a verdict should say so."""
    if (running := monitor.instance) is not None:
        run_in_background("cannot tell the guard of SIGTERM", running.exit_hooks.before_kill)


def end_process(code: int, loggers: Sequence[Logger]) -> None:
    """End the process from any thread, once its loggers are finalised. This returns if the guard's watchdog does it."""
    launchers.dismiss_observer()
    if (running := monitor.instance) is not None and running.is_watched():
        running.runtime.shutdown.stop_without_verdict(code)
        return
    shutdown = Shutdown(ShutdownBudget())
    shutdown.steps, shutdown.all_acknowledged = _UnguardedSteps(loggers), True
    shutdown.stop_without_verdict(code)
    while True:
        shutdown.poll()
        time.sleep(LOCAL_POLL)


class _UnguardedSteps:
    """Shuts down without the guard, and only keeps what the program has logged and written."""

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self._loggers = loggers

    def after_decision(self, *, reporting: bool) -> None: ...

    def saving_hooks(self) -> Sequence[SavingHook]:
        return saving.output_hooks(self._loggers)

    def before_exit(self, silent: Collection[int], *, kills_others: bool) -> None: ...
