"""Follows a SLURM job's time limit, and has the job requeued after a stop."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from typing import Any

from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard.recovery.stops.agreement import StopCause
from lightning_collguard.recovery.stops.clock import Clock
from lightning_collguard.runner import link, slurm

_ASK_EVERY = 600.0
_FRESH = 5.0
"""An answer from SLURM is acted on for this many seconds, and is waited for as long."""


class TimeLimit:
    """Keeps rank 0's clock in step with a time limit that may be extended. No method blocks."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._asked_at = -math.inf
        self._answer: Future[None] | None = None

    def is_confirmed(self) -> bool:
        """Whether the clock has just been set by what SLURM says, or SLURM has failed to answer."""
        self.ask_now_and_then(2 * _FRESH)
        return self._answer is None or self._answer.done() or time.monotonic() - self._asked_at >= _FRESH

    def ask_now_and_then(self, interval: float = _ASK_EVERY) -> None:
        if slurm.job_id() and time.monotonic() - self._asked_at >= interval:
            self._asked_at = time.monotonic()
            self._answer = run_in_background("cannot ask SLURM for the time limit", self._ask)

    def _ask(self) -> None:
        if end := slurm.describe_job().end_time:
            self._clock.set_limit(StopCause.TIME_LIMIT, end)


def requeue_signal(strategy: object) -> int | None:
    """Return the signal on which submitit or Lightning would requeue the job; ``None`` if neither would."""
    environment = _slurm_environment(strategy)
    return slurm.submitit_signal() or (
        int(environment.requeue_signal) if getattr(environment, "auto_requeue", 0) else None
    )


def may_requeue(strategy: object) -> bool:
    """Whether the program has left requeueing switched on."""
    return bool(getattr(_slurm_environment(strategy), "auto_requeue", True))


def after_stop(strategy: object, cause: StopCause, *, has_saved: bool) -> None:
    """Requeue the job where Lightning would have, unless ``collguard run`` is there to. Only rank 0 calls this."""
    if requeue_signal(strategy) and not link.is_under_runner():
        slurm.requeue_if_due(slurm.describe_job(), is_asked=cause is not StopCause.SIGTERM, has_saved=has_saved)


def _slurm_environment(strategy: object) -> Any:
    # A Trainer keeps the environment in its connector, since a strategy with one device has none.
    trainer = getattr(getattr(strategy, "lightning_module", None), "_trainer", None)
    environment = getattr(getattr(trainer, "_accelerator_connector", strategy), "cluster_environment", None)
    return environment if is_a(environment, "SLURMEnvironment") else None
