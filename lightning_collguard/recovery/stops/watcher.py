"""Turns signals and time limits into requests to stop, and sees a stop through, on a thread of its own."""

from __future__ import annotations

import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from lightning_collguard._internals.compat import worker_signals
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard.guarding.monitor import endings
from lightning_collguard.guarding.monitor.signals import SignalListener
from lightning_collguard.recovery.job import Job
from lightning_collguard.recovery.stops import requeue
from lightning_collguard.recovery.stops.agreement import Agreement, StopCause, first_cause
from lightning_collguard.recovery.stops.clock import Clock
from lightning_collguard.runner import slurm
from lightning_collguard.timing import RecoveryBudget

_BUDGET = RecoveryBudget()
_SHORTEST_PAUSE = 0.05
_PAUSE_WHILE_STOPPING = 0.1
_LONGEST_PAUSE = 2.0


class StopWatcher:
    """Installs the signal handlers at once. :meth:`start` adds the thread, which does no I/O."""

    def __init__(self, job: Job, clock: Clock) -> None:
        self._time_limit = requeue.TimeLimit(clock) if clock.keeps_intervals else None
        self.signalled: StopCause | None = None
        self._clock = clock
        self._agreement: Agreement | None = None
        self._is_closed = False
        self._thread: threading.Thread | None = None
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # unlike an Event, safe from signal handlers
        self._causes = {int(signal.SIGTERM): StopCause.SIGTERM, int(signal.SIGUSR1): StopCause.SIGUSR1}
        if number := requeue.requeue_signal(job.strategy):
            self._causes[number] = StopCause.REQUEUE_SIGNAL
        # torch has SIGINT sent to a spawned rank when its parent dies, as that does of SIGTERM.
        self._parent = os.getppid() if multiprocessing.parent_process() else None
        self._listener: SignalListener | None = None
        if threading.current_thread() is threading.main_thread():
            self._listener = SignalListener([*self._causes, *[signal.SIGINT] * bool(self._parent)], self._on_signal)
            self._unshield = worker_signals.shield_new_workers(tuple(self._causes))

    @property
    def takes_signals(self) -> bool:
        """Whether the handlers could be set, which is so only on the main thread."""
        return self._listener is not None

    def wake(self) -> None:
        """Have the thread look at the clock now."""
        self._wakes.put(None)

    def start(self, agreement: Agreement, stop_alone: Callable[[bool], None], is_busy: Callable[[], bool]) -> None:
        """Start the thread.

        Args:
            agreement: Is asked for what falls due.
            stop_alone: Ends the job if no safe point has come, and the ranks cannot agree on anything. It gets a
                thread of its own, and is told whether the stop is overdue.
            is_busy: Says whether a save or a rescue is under way. It must not block.
        """

        def run() -> None:
            with warn_on_error("Recovery can no longer stop by the clock, or while a rank is in a collective"):
                self._follow_clock(agreement)
                if not self._is_closed:
                    agreement.ask()
                    self._see_stop_through(agreement, stop_alone, is_busy)

        self._agreement = agreement
        agreement.stop = self.signalled
        self._thread = threading.Thread(target=run, name="collguard-stop", daemon=True)
        self._thread.start()

    def close(self, *, ignore_signals: bool = False) -> None:
        """End the thread, and give the signals back."""
        if not self._is_closed:
            self._is_closed = True
            if self._listener is not None:
                self._unshield()
                self._listener.close(ignore=ignore_signals)
            self.wake()
            if self._thread is not None:
                self._thread.join()

    def _on_signal(self, number: int) -> bool:
        """Ask for a stop, and return whether the program's own handler is to be called too."""
        is_orphaned = number == signal.SIGINT and self._parent != os.getppid()
        if cause := StopCause.SIGTERM if is_orphaned else self._causes.get(number):
            self.signalled = first_cause([self.signalled, cause])
            if (agreement := self._agreement) is not None:
                agreement.stop = first_cause([agreement.stop, cause])
            self.wake()
        return not is_orphaned and number != slurm.submitit_signal()  # either would raise in the middle of a step

    def _sleep(self, seconds: float) -> None:
        with suppress(queue.Empty):
            self._wakes.get(timeout=seconds)

    def _follow_clock(self, agreement: Agreement) -> None:
        """Ask for saves and snapshots as they fall due, until there is a cause to stop."""
        while not self._is_closed and agreement.stop is None:
            now = time.time()
            cause, limit = self._clock.due_stop(now), self._time_limit
            if limit is not None and cause is not StopCause.TIME_LIMIT:
                limit.ask_now_and_then()
            elif limit is not None:  # it may have been extended
                cause = self._clock.due_stop(now) if limit.is_confirmed() else None
            if cause:
                agreement.stop = cause
                break
            save, snapshot = self._clock.take_due_save(now), self._clock.take_due_snapshot(now)
            if save or snapshot:
                agreement.ask(save=save, snapshot=snapshot)
            self._sleep(min(max(self._clock.seconds_to_next(now), _SHORTEST_PAUSE), _LONGEST_PAUSE))

    def _see_stop_through(
        self, agreement: Agreement, stop_alone: Callable[[bool], None], is_busy: Callable[[], bool]
    ) -> None:
        """Wait for the training thread to save and stop. If that takes too long, have the latest snapshot written."""
        waiting_since = began = time.monotonic()
        has_seen_sigterm = False
        while not self._is_closed:
            now = time.monotonic()
            if self.signalled is StopCause.SIGTERM and not has_seen_sigterm:
                has_seen_sigterm = True
                endings.tell_of_sigterm()
            is_urgent = agreement.stop is StopCause.SIGTERM
            is_overdue = is_urgent and now - began >= _BUDGET.after_sigterm
            patience = max(_BUDGET.for_safe_point, 0 if is_urgent else 2 * self._clock.step_seconds)
            if is_busy():
                waiting_since = now
            elif now - waiting_since >= patience:
                waiting_since = now
                if agreement.is_broken or is_overdue:
                    run_in_background("cannot end the job", partial(stop_alone, is_overdue))
                else:
                    agreement.ask(at_once=True)
            self._sleep(_PAUSE_WHILE_STOPPING)
