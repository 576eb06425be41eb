"""Carries out a stop: at a safe point if one comes in time, and otherwise with the latest snapshot."""

from __future__ import annotations

import threading
from contextlib import ExitStack

from lightning_collguard._internals.compat import launchers, process_groups
from lightning_collguard._internals.store import restarts
from lightning_collguard._internals.utils.threads import run_with_timeout
from lightning_collguard.exit_codes import EXIT_CODE, STOPPED_CODE
from lightning_collguard.guarding.monitor import endings
from lightning_collguard.recovery.checkpoints.folder import SaveKind
from lightning_collguard.recovery.saving.rescue import SnapshotRescuer
from lightning_collguard.recovery.saving.saves import Saver
from lightning_collguard.recovery.saving.writing import SaveResult
from lightning_collguard.recovery.snapshots.meetings import Report
from lightning_collguard.recovery.stops import requeue
from lightning_collguard.recovery.stops.agreement import Agreement, Request, StopCause
from lightning_collguard.recovery.stops.watcher import StopWatcher
from lightning_collguard.report import console
from lightning_collguard.runner import link
from lightning_collguard.runner.notes import EndReason


class Stopper:
    """Stops one rank, after a signal or before a time limit. Making it starts the threads that agree on a stop.

    Args:
        saver: Knows what has been saved.
        rescuer: Writes the latest snapshot if no safe point comes.
        watcher: Holds the signals' handlers.
        undo: Is closed as the attempt ends.
    """

    def __init__(self, saver: Saver, rescuer: SnapshotRescuer, watcher: StopWatcher, undo: ExitStack) -> None:
        self.is_stopped = False
        self._context = context = saver.context
        self._saver = saver
        self._rescuer = rescuer
        self._watcher = watcher
        self._ending = threading.Lock()
        """Whichever thread ends the process for a stop keeps this."""
        store = process_groups.default_store() if context.ranks.size > 1 else None
        self.agreement = Agreement(context.start.attempt, context.ranks.size, store, self._on_stop)
        undo.callback(self.agreement.close)
        watcher.start(self.agreement, self._stop_at_once, self._is_busy)

    def wait_if_ending(self) -> None:
        """If another thread is ending the process, wait for that."""
        with self._ending:
            pass

    def stop_at_safe_point(self, cause: StopCause, outcome: SaveResult) -> int:
        """Get ready to exit after a save that has had ``outcome``, and return the exit code. Every rank calls this."""
        self._ending.acquire()
        launchers.dismiss_observer()
        self._watcher.close(ignore_signals=True)  # a launcher answers the first exit with SIGTERM to the others
        self.agreement.close()
        code = self._announce(cause, outcome)
        # So that no rank exits before rank 0's launcher has been told.
        self._context.meetings.by_collective(Report())
        self.prepare_restart(cause)
        return code

    def prepare_restart(self, cause: StopCause | None = None) -> None:
        """Leave torchrun's store fit for a restart. After a stop for ``cause``, have SLURM requeue the job if due."""
        context = self._context
        if context.ranks.size > 1 and process_groups.initialized() and launchers.agent_holds_store():
            store = process_groups.default_store()
            run_with_timeout("cannot prepare the store for a restart", lambda: restarts.clear_addresses(store), 1.0)
            restarts.clear_error_at_exit()
        if context.ranks.rank == 0 and cause is not None:
            requeue.after_stop(context.job.strategy, cause, has_saved=self._saver.has_saved)

    def _announce(self, cause: StopCause, outcome: SaveResult) -> int:
        """Tell the user and ``collguard run`` of the stop, and return the exit code."""
        self.is_stopped = True
        stopping, say = f"stopping for {cause.value}", self._context.ranks.say
        code = EXIT_CODE if outcome.refusal else STOPPED_CODE
        link.tell_ending(EndReason.STOPPED, cause.value, code, asks_for_requeue=cause is not StopCause.SIGTERM)
        if outcome.refusal:
            say(f"warning: {stopping} without a new checkpoint, because {outcome.refusal}.")
        elif outcome.path:
            path = console.relative_to_cwd(outcome.path)
            say(f"{stopping}: step {outcome.step:,} is saved in {path}. Run the same command to resume.")
        else:
            say(f"{stopping}: no step has been made since the last checkpoint.")
        return code

    # These run on other threads than the training thread.

    def _is_busy(self) -> bool:
        return self._saver.is_saving or self._ending.locked() or endings.guard_is_ending_job()

    def _on_stop(self, decision: Request) -> None:
        self._watcher.wake()
        if decision.at_once:
            self._stop_at_once(False)

    def _stop_at_once(self, is_overdue: bool) -> None:
        """Write the latest snapshot and exit. A job that has none waits on for a safe point, until it is overdue."""
        if (self._saver.why_no_snapshots and not is_overdue) or not self._ending.acquire(blocking=False):
            return
        cause, rescuer = self.agreement.stop or StopCause.SIGTERM, self._rescuer
        outcome = rescuer.begin(SaveKind.STOP).outcome()
        if rescuer.has_failed:
            rescuer.report()
            self.prepare_restart()
            code = EXIT_CODE
        else:
            code = self._announce(cause, outcome)
            self.prepare_restart(cause)
            self.agreement.wait_until_all_can_exit()
        endings.end_process(code, self._context.job.loggers)
