"""Looks after one attempt of a job on one rank: what is due at each safe point, and how the attempt ends."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

from lightning_collguard._internals.compat import launchers, terminate
from lightning_collguard._internals.utils.exits import at_exit
from lightning_collguard._internals.utils.log import log, log_once, warn_on_error
from lightning_collguard._internals.utils.threads import result_within
from lightning_collguard.diagnosis.findings import VerdictKind
from lightning_collguard.exit_codes import EXIT_CODE, STOPPED_CODE
from lightning_collguard.guarding.monitor import endings, monitor
from lightning_collguard.recovery.checkpoints.folder import CheckpointFolder, Facts, SaveKind
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.job import Job, Ranks, StateDict
from lightning_collguard.recovery.nonfinite import NonFiniteCheck
from lightning_collguard.recovery.run import loggers
from lightning_collguard.recovery.run.admission import Run
from lightning_collguard.recovery.run.start import Start
from lightning_collguard.recovery.saving.rescue import SnapshotRescuer
from lightning_collguard.recovery.saving.saves import NOT_MET, NOT_YET, Saver
from lightning_collguard.recovery.saving.writing import SaveResult, in_background
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.snapshots import extras
from lightning_collguard.recovery.snapshots.gradient_order import GradientOrder
from lightning_collguard.recovery.snapshots.host import Host
from lightning_collguard.recovery.snapshots.meetings import Meetings, Report
from lightning_collguard.recovery.stopper import Stopper
from lightning_collguard.recovery.stops import requeue
from lightning_collguard.recovery.stops.agreement import Request, StopCause, combine
from lightning_collguard.recovery.stops.clock import Clock
from lightning_collguard.recovery.stops.watcher import StopWatcher
from lightning_collguard.runner import link, slurm
from lightning_collguard.runner.notes import EndReason
from lightning_collguard.timing import RecoveryBudget

_BUDGET = RecoveryBudget()

_latest: Supervisor | None = None


class Supervisor:
    """Takes snapshots, saves, stops and rescues for one attempt.

    Every rank makes one, at the same point of the program. Its methods run on the training thread, unless they say.

    Raises:
        OSError: ``dirpath`` cannot be written or read.
    """

    def __init__(self, job: Job, settings: Settings) -> None:
        global _latest
        if _latest is not None:
            _latest.at_exit(script_goes_on=True)
        self.describe_end: Callable[[], Facts] | None = None
        """If this is set, the latest snapshot is written as the script exits. See :class:`Rescue` for its result."""
        self._job = job
        self._due = Request()
        self._first_step = 0
        """The step at which this attempt began."""
        self._saved_step = self._snapshot_step = 0
        """The steps at which a save and a snapshot were last due."""
        self._is_exiting = False
        self._nonfinite: NonFiniteCheck | None = None

        ranks, folder = Ranks(job.strategy), CheckpointFolder(settings.dirpath)
        limits = {
            StopCause.TIME_LIMIT: ranks.rank == 0 and slurm.end_time_at_start(),
            StopCause.STOP_AFTER: settings.stop_by,
        }
        self._clock = Clock(time.time(), {cause: end for cause, end in limits.items() if end}, settings)
        self._clock.keeps_intervals = ranks.rank == 0
        self._watcher = StopWatcher(job, self._clock)
        self._gradient_order = GradientOrder(job, ranks)
        with ExitStack() as undo:
            undo.callback(self._watcher.close)
            start = Start(ranks, folder, job.strategy, settings.keep, undo)
            run = Run(job, settings, start)
            meetings = Meetings(start.attempt, ranks, self._is_ending)
            self.context = Context(job, settings, ranks, folder, start, run, Host(ranks, start.attempt), meetings)
            self._saver = Saver(self.context, self._clock)
            self.rescuer = SnapshotRescuer(self._saver)
            self._stopper = Stopper(self._saver, self.rescuer, self._watcher, undo)
            self._agreement = self._stopper.agreement
            undo.callback(at_exit(self.at_exit))
            link.tell(takes_signals=self._watcher.takes_signals, may_requeue=requeue.may_requeue(job.strategy))
            undo.callback(link.follow_steps(settings.dirpath, self._trained_to, ranks.rank, ranks.size))
            undo.callback(link.tell, takes_signals=False)
            if running := monitor.current():
                running.runtime.rescuer = self.rescuer
                undo.callback(setattr, running.runtime, "rescuer", None)
            if job.strategy.root_device.type == "cuda" and sys.platform == "linux":
                with warn_on_error("Recovery cannot write its snapshot if torch aborts the process for a CUDA error"):
                    undo.callback(terminate.before_abort(self._before_abort))
            self._undo = undo.pop_all()
        _latest = self

    def begin_training(self, entry: StateDict) -> None:
        """Say that the optimizers are made, and any checkpoint is loaded. ``entry`` is that checkpoint's own."""
        job, checkpoint = self._job, self.context.start.checkpoint
        self._saved_step = self._snapshot_step = self._first_step = job.step
        if checkpoint:
            self._saver.note_written(checkpoint.step, self.context.start.path)
        loggers.set_training(job.loggers, True)
        self._undo.callback(loggers.set_training, job.loggers, False)
        self._gradient_order.begin(checkpoint.facts.gradient_orders if checkpoint else [])
        extras.restore(job, entry)
        self._saver.begin_training()
        self._nonfinite = NonFiniteCheck(self.context, self._undo, self._end_for_nonfinite)
        if not self._watcher.takes_signals:
            self.context.ranks.say("note: training runs off the main thread, so Recovery cannot stop it on a signal.")

    def on_close(self, callback: Callable[[], None]) -> None:
        self._undo.callback(callback)

    def at_safe_point(self, *, pause_follows: bool, is_in_doubt: bool = False) -> None:
        """Take a snapshot, save or stop here, if that is due. The ranks should come to the same safe points.

        Args:
            pause_follows: A validation or an epoch's end follows the step that begins here.
            is_in_doubt: This rank cannot vouch for the point, so anything that is due waits for the next.
        """
        step, settings, saver = self._job.step, self.context.settings, self._saver
        if self.rescuer.rescue is not None:
            return self._stopper.wait_if_ending()
        if self._nonfinite is not None:
            self._nonfinite.at_safe_point()
        self._clock.at_safe_point(time.time(), pause_follows=pause_follows)
        if request := self._agreement.arrive(step):
            self._due = combine([self._due, request])
        due = self._due
        if due.stop and not is_in_doubt:
            return self._save_and_stop(due.stop)
        saves = due.save or bool(due.stop) or settings.every.has_passed(self._saved_step, step)
        takes_snapshot = due.snapshot or settings.snapshot_every.has_passed(self._snapshot_step, step)
        if not any(settings.snapshot_every):
            is_long = pause_follows and saver.news.pause >= _BUDGET.for_safe_point
            takes_snapshot |= is_long or self._snapshot_step == self._first_step
        if step == self._snapshot_step or not (saves or (takes_snapshot and not saver.why_no_snapshots)):
            return None
        outcome = saver.decline() if is_in_doubt else saver.save(SaveKind.PERIODIC if saves else None, self._facts())
        if outcome is NOT_YET:
            return None
        self._due, self._snapshot_step = Request(stop=due.stop), step
        self._saved_step = step if saves else self._saved_step
        self._after_save(outcome, was_save=saves)
        return None

    def at_epoch_end(self) -> bool:
        """Take a snapshot where a Fabric loader has run out, since training may end there. Return whether it did."""
        saver, before = self._saver, self._saver.snapshots.latest
        is_affordable = saver.news.spare_seconds > 0 or any(self.context.settings.snapshot_every)
        can_take = self.rescuer.rescue is None and not saver.ends_epochs_apart and not saver.why_no_snapshots
        if can_take and is_affordable:
            saver.save(None, self._facts(is_epoch_end=True))
        has_taken = saver.snapshots.latest is not before
        if has_taken and not saver.snapshots.is_small:
            self._due = combine([self._due, Request(snapshot=True)])  # its only buffer should hold a safe point
        return has_taken

    def after_other_save(self, exact_path: str | None, *, must_save: bool) -> None:
        """Take a snapshot at the next safe point, since ``ModelCheckpoint`` has saved, and may have removed a file.

        Args:
            exact_path: Its file, if a restart can resume from that.
            must_save: Write the snapshot too.
        """
        self._due = combine([self._due, Request(snapshot=True, save=must_save)])
        if exact_path is not None and not any(self.context.ranks.gather(self._saver.is_ruined())):
            if self.context.ranks.rank == 0:
                loggers.flush(self._job.loggers)
            self.context.run.note_other(exact_path, self._job.step, self._facts())
            self._saver.note_written(self._job.step, exact_path)

    def save(self, kind: SaveKind) -> SaveResult:
        """Save now, and wait until the checkpoint is written. Every rank must call this."""
        self._saved_step = self._snapshot_step = self._job.step
        return self._saver.save(kind, self._facts())

    def stop_is_asked(self) -> bool:
        """Whether any rank has been asked to stop. This waits until the other ranks' threads have said so."""
        return self._agreement.find_stop() is not None

    def end_training(self) -> None:
        """Save a Trainer's final checkpoint, and undo everything. Every rank must call this."""
        if self._job.step != self._first_step and self._nonfinite is not None:
            self._nonfinite.at_end_of_training(all_ranks_come=True)
            outcome = self.save(SaveKind.FINAL)
            if outcome.refusal:
                self.context.ranks.say(
                    f"warning: the final step {self._job.step:,} was not saved, because {outcome.refusal}."
                )
        self.close_after_training()

    def close_after_training(self) -> None:
        """Undo everything. A SIGTERM that has come too late for a stop ends the job now."""
        if self.close() and self._watcher.signalled is StopCause.SIGTERM and not self._stopper.is_stopped:
            self.context.ranks.say(
                "stopping for SIGTERM: training is complete. Run the same command to finish the script."
            )
            launchers.dismiss_observer()
            link.tell_ending(EndReason.STOPPED, StopCause.SIGTERM.value, STOPPED_CODE)
            sys.exit(STOPPED_CODE)

    def close(self, *, frees_memory: bool = True) -> bool:
        """Undo everything, and return whether that was still to do."""
        global _latest
        if _latest is not self:
            return False
        _latest = None
        self._undo.close()
        if frees_memory:  # after any write, and on that thread since a hung device would block it
            result_within(in_background(self.context.host.close, self._saver.writer.worker), _BUDGET.closing)
        return True

    def _trained_to(self) -> int:
        """Return the step for ``collguard run``. Loading a checkpoint is not yet training."""
        return self._job.step if self._nonfinite is not None else 0

    def _facts(self, *, is_epoch_end: bool = False) -> Facts:
        return Facts(self._job.is_stopping_early, self._gradient_order.read(), is_epoch_end=is_epoch_end)

    def _after_save(self, outcome: SaveResult, *, was_save: bool) -> None:
        meetings = self.context.meetings
        if outcome is NOT_MET:
            self._clock.ask_again(meetings.retry_at, save=was_save)
            self._watcher.wake()
            if meetings.failures >= 3:
                log_once("unmet", f"warning: Recovery cannot save, because {outcome.refusal}. It will keep trying.")
        elif outcome.refusal and was_save:
            self._saver.warn_of_failure(self._job.step, outcome.refusal)
        elif outcome.refusal:
            self.context.ranks.say_once(f"warning: Recovery takes no snapshot, because {outcome.refusal}.")

    def _save_and_stop(self, cause: StopCause) -> None:
        """Save and exit, unless this turns out to be no place for it."""
        has_trained = self._job.step != self._first_step
        outcome = self._saver.save(SaveKind.STOP, self._facts()) if has_trained else SaveResult()
        if outcome is not NOT_YET and outcome is not NOT_MET:
            code = self._stopper.stop_at_safe_point(cause, outcome)
            self.close(frees_memory=False)
            sys.exit(code)

    def _is_ending(self) -> bool:
        return self.rescuer.rescue is not None or endings.guard_is_ending_job()

    # How an attempt ends, other than by a stop

    def after_error(self, error: BaseException) -> None:
        """Write the latest snapshot, since ``error`` has ended this rank's training."""
        if self._stopper.is_stopped:
            return
        if isinstance(error, KeyboardInterrupt):  # whoever pressed Ctrl-C wants the job gone now
            self.close(frees_memory=False)
            return
        link.tell_error(error)
        if running := monitor.current():
            running.exit_hooks.on_error(error)
        can_meet = not self._agreement.has_lost_store
        all_have_failed = can_meet and self.context.meetings.at("failed", Report(), _BUDGET.after_error) is not None
        self._rescue_after_failure()
        if all_have_failed or running is None:  # otherwise a verdict is to come, which has the last word
            self.rescuer.report()
            self._stopper.prepare_restart()
            self.close(frees_memory=all_have_failed)

    def _end_for_nonfinite(self) -> None:
        """End a job of one process, which has no guard to do that."""
        self._rescue_after_failure(VerdictKind.NONFINITE)
        self.rescuer.report()
        self.close(frees_memory=False)
        if self._is_exiting:  # where SystemExit would no longer change the exit code
            endings.end_process(EXIT_CODE, self._job.loggers)
        sys.exit(EXIT_CODE)

    def at_exit(self, *, script_goes_on: bool = False) -> None:
        """Write the latest snapshot, after an error or a Fabric loop. The script is ending, or starts another run."""
        if _latest is not self:
            return
        running, error = monitor.instance, None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        is_uncaught = running is not None and running.runtime.machine.status.uncaught
        if error is not None:
            link.tell_error(error)
        if isinstance(error, KeyboardInterrupt):
            pass
        elif self.rescuer.has_failed or error is not None or is_uncaught:
            self._rescue_after_failure()
            self._stopper.prepare_restart()
            if running is not None and not script_goes_on:
                running.finish()  # if the other ranks wait for this one, a verdict ends the process in here
            self.rescuer.report()
        elif self.describe_end is not None:
            self._is_exiting = True
            if self._nonfinite is not None and not script_goes_on:
                self._nonfinite.at_end_of_training(all_ranks_come=False)
            self._save_as_script_ends(Facts() if self._watcher.signalled else self.describe_end())
        self.close(frees_memory=script_goes_on)

    def _save_as_script_ends(self, end: Facts) -> None:
        if self._saver.has_part():
            self._agreement.close()
            rescue = self.rescuer.begin(SaveKind.FINAL, end)
            if (refusal := rescue.outcome().refusal) and rescue.is_author:
                log(f"warning: the state was not saved as the script ended, because {refusal}.")
        if (step := max(self._saver.written[0], self._first_step)) < self._job.step:
            self.context.ranks.say(
                f"note: the newest checkpoint is from step {step:,} of {self._job.step:,}, so running the script again "
                "repeats the steps since. To keep the last one, call save() on recover()'s handle after the loop."
            )

    def _before_abort(self) -> None:
        """Write the snapshot before NCCL's watchdog aborts the process, perhaps before any error has been raised."""
        self._rescue_after_failure()
        self.rescuer.report()

    def _rescue_after_failure(self, verdict: str = "") -> None:
        self.rescuer.has_failed = True
        rescue = self.rescuer.begin(SaveKind.RESCUE, verdict=verdict)
        self._agreement.close()
        rescue.outcome()
