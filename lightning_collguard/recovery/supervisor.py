"""Looks after one attempt of a job on one rank: its start, its saves, its stop, and its rescue."""

from __future__ import annotations

import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import NoReturn

from lightning_collguard.compat import launchers, process_groups, strategies
from lightning_collguard.monitor import exit_hooks, monitor
from lightning_collguard.monitor.shutdown import EXIT_CODE, STOPPED_CODE, exit_now
from lightning_collguard.recovery import blocked, slurm, start
from lightning_collguard.recovery.agreement import Agreement, Cause, Request
from lightning_collguard.recovery.clock import Clock
from lightning_collguard.recovery.folder import CheckpointFolder, Kind
from lightning_collguard.recovery.gradient_order import GradientOrder
from lightning_collguard.recovery.job import Job, Place, Ranks
from lightning_collguard.recovery.memory import Snapshot, StepMemory
from lightning_collguard.recovery.rescue import Context, Outcome, Rescue
from lightning_collguard.recovery.saves import Saved, Saver
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.stopping import StopActions, StopWatcher
from lightning_collguard.report import console
from lightning_collguard.store import restarts
from lightning_collguard.timing import LOCAL_POLL, RecoveryBudget, ShutdownBudget
from lightning_collguard.utils.log import log, warn_on_error
from lightning_collguard.utils.threads import result_within, run_in_background, run_with_timeout
from lightning_collguard.utils.worker import Worker

_BUDGET = RecoveryBudget()
_LAST = "end"
"""The name of the rescue with which an attempt ends."""
_LOOK_AGAIN_EVERY = 1000
"""Boundaries between two searches for the model's tensors, in case the program has replaced some."""

_latest: Supervisor | None = None


class Supervisor:
    """Every rank makes one, at the same point of the program. Its methods run on the training thread, unless they say.

    Raises:
        OSError: ``dirpath`` cannot be written or read.
    """

    def __init__(self, job: Job, settings: Settings) -> None:
        global _latest
        if _latest is not None:
            _latest.at_exit(script_goes_on=True)
        self.is_stopped = False
        """The state has been saved for a stop, so the process is on its way out."""
        self._job = job
        self._settings = settings
        self._ranks = ranks = Ranks(job.strategy)
        self._boundaries = 0
        self._saved_step = self._saved_updates = 0
        self._unrescuable: str | None = None
        self._missed_boundary = False
        """The latest could not be noted."""
        self._rescue: Rescue | None = None
        """The one that follows an error, a verdict or the end of the script."""
        self._rescue_lock = threading.Lock()
        self._stop_lock = threading.Lock()
        """Held while the state is rescued for a stop."""
        self._has_failed = False
        self.before_last_save: Callable[[], None] | None = None
        """If this is set, the state is saved as the script exits, after a call of this."""

        limits = {Cause.TIME_LIMIT: slurm.end_time(), Cause.STOP_AFTER: settings.stop_by}
        self._clock = Clock(time.time(), {cause: end for cause, end in limits.items() if end}, settings.every_seconds)
        self._watcher = StopWatcher(job, self._clock)
        with ExitStack() as undo:
            undo.callback(self._watcher.close)
            self.folder = CheckpointFolder(settings.dirpath)
            self.start = start.begin(ranks, self.folder, saves_shards=strategies.saves_shards(job.strategy))
            self.memory = StepMemory(job)
            order = GradientOrder(job, ranks)
            self._context = Context(job, ranks, self.folder, self.start, self.memory.reader, order, settings.keep)
            self.saver = Saver(self._context)
            store = process_groups.default_store() if ranks.size > 1 else None
            self._agreement = Agreement(self.start.run, ranks.size, store, self._on_decision)
            undo.callback(self._agreement.close)
            actions = StopActions(self._on_sigterm, self._rescue_alone, self._give_up, self._is_busy)
            self._watcher.start(self._agreement, actions)
            undo.callback(self.memory.close)
            undo.callback(exit_hooks.at_exit(self.at_exit))
            if running := monitor.current():
                running.runtime.rescuer = self
                undo.callback(setattr, running.runtime, "rescuer", None)
            self._undo = undo.pop_all()
        _latest = self

    def say(self, message: str) -> None:
        """Log ``message`` once for the job."""
        if self._ranks.rank == 0:
            log(message)

    def begin_training(self) -> None:
        """Say that the checkpoint has been loaded, and the optimizers are made."""
        job = self._job
        self._saved_step = job.step
        if (checkpoint := self.start.checkpoint) and (running := monitor.current()):
            running.activity.note_checkpoint(self.folder.path(checkpoint.name), checkpoint.step)
        self._context.gradient_order.begin(checkpoint.gradient_orders if checkpoint else [])
        optimizers = job.optimizers().values()
        self._unrescuable = strategies.why_not_rescuable(job.strategy, optimizers)
        if not optimizers:
            self._unrescuable = "a job whose state holds no optimizer"
        if self._unrescuable:
            self.say(
                f"note: Recovery cannot rescue the state of {self._unrescuable} after a fault. It still resumes, saves "
                "and stops in order; set every= to bound what a fault costs."
            )
        if not self._watcher.signals.are_handled:
            self.say("note: training runs off the main thread, so Recovery cannot stop it on a signal.")

    @property
    def sees_updates(self) -> bool:
        return self._unrescuable is None

    def at_boundary(self, place: Callable[[], Place], *, is_routine: bool = True, may_save: bool = True) -> None:
        """Note a boundary, and save or stop there if that is due. Every rank must come to the same boundaries.

        Args:
            place: Returns where the loop stands.
            is_routine: It lies between two steps, and not at a validation or an epoch's start.
            may_save: A save by steps can be made here. If not, one that is due waits for the next boundary.
        """
        number = self._boundaries = self._boundaries + 1
        self._context.gradient_order.at_boundary()
        if self._unrescuable is None:
            look_again = self._missed_boundary or not is_routine or not number % _LOOK_AGAIN_EVERY
            try:
                self.memory.note_boundary(number, place(), look_again=look_again)
                self._missed_boundary = False
            except Exception:
                self._missed_boundary = True
                with warn_on_error("Recovery cannot note the state between steps, and cannot rescue it until it can"):
                    raise
        self._clock.at_boundary(time.time(), has_trained=number > 2)
        request = self._agreement.arrive(number)
        every = self._settings.every_steps
        if request is not None and request.stop:
            self._save_and_stop(request.stop)
        elif request is not None or (every and may_save and self._job.step // every > self._saved_step // every):
            self.save(Kind.PERIODIC)

    def save(self, kind: Kind, *, stopped_early: bool = False) -> Saved:
        """Save now, and stop if a signal has come meanwhile. Every rank must call this."""
        saved = self._save(kind, stopped_early=stopped_early)
        if saved.error:
            self.say(
                f"warning: step {self._job.step:,} was not saved, because {saved.error}. The earlier checkpoints are "
                "untouched, and training goes on."
            )
        if saved.stop and kind is not Kind.MANUAL:
            self._stop(saved.stop, saved)
        return saved

    def after_error(self, error: BaseException) -> None:
        """Keep hold of the state, before Lightning moves it. If every rank has raised, rescue it at once."""
        if self.is_stopped:
            return
        if isinstance(error, KeyboardInterrupt):  # whoever pressed Ctrl-C wants the job gone now
            self.close()
            return
        self._has_failed = True
        rescue = self._last_rescue(Kind.RESCUE)
        if running := monitor.current():
            running.exit_hooks.on_error(error)
        self._agreement.close()

        def rescue_if_all_have_failed() -> None:
            rescue.offer()
            if rescue.all_have_offered(_BUDGET.after_error):
                self._report(rescue, rescue.finish(()))

        self._wait_for(rescue, rescue_if_all_have_failed)
        if rescue.outcome is not None and self._ranks.size == len(self.start.peers):
            self._clear_store()
            self.close()
        elif running is not None:
            # Lightning's teardown moves the model to the host. Behind a hung kernel that copy would block the rescue's.
            running.exit_hooks.wait_if_peer_failed()

    def rescue_after_verdict(self, absent: Collection[int], made_progress: Callable[[], None]) -> str:
        """Take part in the rescue, on a thread of the guard's. The training thread makes no further update."""
        self.memory.tracker.gate.clear()

        def take_part() -> Outcome:
            rescue = self._last_rescue(Kind.RESCUE)
            rescue.report_progress_to(made_progress)
            return rescue.finish(absent)

        def has_offered() -> bool:
            return own.done() or (self._rescue is not None and self._rescue.has_offered)

        own, outcome = Worker("background").submit(take_part), None
        result_within(own, _BUDGET.for_own_offer)
        if not has_offered():
            with suppress(OSError):  # the rank's own part reports a folder that cannot be written
                outcome = blocked.offer_places(self._context, _LAST, self.memory.places(), made_progress, has_offered)
        outcome = outcome or own.result()
        self._note(outcome)
        return outcome.describe()

    def at_exit(self, *, script_goes_on: bool = False) -> None:
        """Finish a rescue that is due, or save a loop that has ended. The script is ending, or starts another run."""
        if _latest is not self:
            return
        running = monitor.instance
        has_failed = self._has_failed or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
        has_failed = has_failed or (running is not None and running.runtime.machine.status.uncaught)
        was_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        self._agreement.close()
        if not was_interrupted and (has_failed or (self.before_last_save and self._unrescuable is None)):
            with warn_on_error("Recovery could not save the state as the script ended"):
                self._save_at_exit(has_failed=has_failed, script_goes_on=script_goes_on)
        self.close()

    def close_after_training(self) -> None:
        """Undo everything. A SIGTERM that has come too late for a stop has its usual effect now."""
        self.close()
        if self._watcher.signalled is Cause.SIGTERM and not self.is_stopped:
            signal.raise_signal(signal.SIGTERM)

    def close(self) -> None:
        """Undo everything."""
        global _latest
        if _latest is self:
            _latest = None
        self._undo.close()
        self._rescue = None

    # Saving and stopping on the training thread

    def _save(self, kind: Kind, *, stopped_early: bool = False) -> Saved:
        saved = self.saver.save(kind, lambda: self._agreement.stop, stopped_early=stopped_early)
        self._clock.saved(time.time(), saved.seconds)
        self._saved_step = self._job.step
        if saved.path:
            self._saved_updates = self.memory.tracker.count
        return saved

    def _save_and_stop(self, cause: Cause) -> NoReturn:
        self._stop(cause, self._save(Kind.STOP))

    def _stop(self, cause: Cause, saved: Saved) -> NoReturn:
        self.is_stopped = True
        launchers.dismiss_observer()
        self._watcher.close(ignore_signals=True)  # a launcher answers the first exit with SIGTERM to the others
        self._agreement.close()
        self._announce_stop(cause, Outcome(saved.path, self._job.step, saved.error))
        self._ranks.gather(None)  # so that no rank exits before rank 0's launcher has been told
        self._clear_store()
        self._requeue(cause)
        self.close()
        sys.exit(EXIT_CODE if saved.error else STOPPED_CODE)

    def _announce_stop(self, cause: Cause, outcome: Outcome) -> None:
        if outcome.refusal:
            self.say(f"warning: stopping for {cause.value} without a new checkpoint, because {outcome.refusal}.")
        elif outcome.path:
            path = console.relative_to_cwd(outcome.path)
            self.say(f"stopping for {cause.value}: step {outcome.step:,} is saved in {path}. The same command goes on.")
        else:
            self.say(f"stopping for {cause.value}: no step has updated the weights since the last checkpoint.")

    def _requeue(self, cause: Cause) -> None:
        """Not after SIGTERM: that is also what ``scancel`` sends, and SLURM itself requeues a job that it pre-empts."""
        if self._ranks.rank == 0 and cause is not Cause.SIGTERM and slurm.requeue_signal(self._job.strategy):
            slurm.requeue()

    def _clear_store(self) -> None:
        if self._ranks.size > 1 and process_groups.initialized() and launchers.agent_holds_store():
            store = process_groups.default_store()
            run_with_timeout("cannot prepare the store for a restart", lambda: restarts.clear_addresses(store), 1.0)
            restarts.clear_error_at_exit()

    # Stopping when no boundary comes. These run on other threads.

    def _is_busy(self) -> bool:
        running = monitor.instance
        is_ending = running is not None and running.runtime.shutdown.begun
        return self.saver.is_saving or self._stop_lock.locked() or self.is_stopped or is_ending

    def _on_sigterm(self) -> None:
        """A launcher also sends it because another rank has died, and then the guard's verdict should say so."""

        def let_verdict_out() -> None:
            if (running := monitor.instance) is not None:
                running.exit_hooks.before_kill()

        run_in_background("cannot tell the guard of SIGTERM", let_verdict_out)

    def _on_decision(self, number: int, decision: Request) -> None:
        self._watcher.signals.wake()
        if decision.at_once:
            self._stop_by_rescue(f"stop-{number}", needs_all=True)

    def _rescue_alone(self) -> None:
        run_in_background("cannot rescue the state for a stop", lambda: self._stop_by_rescue("stop", needs_all=False))

    def _stop_by_rescue(self, name: str, *, needs_all: bool) -> None:
        """Rescue the last boundary and exit. If that is refused, go on waiting for the next boundary."""
        if not self._stop_lock.acquire(blocking=False):
            return
        gate, cause = self.memory.tracker.gate, self._agreement.stop or Cause.SIGTERM
        try:
            gate.clear()
            rescue = self._rescue or Rescue(self._context, name, self._snapshot(), Kind.STOP, self._saved_updates)
            self._wait_for(rescue, lambda: rescue.finish((), needs_all=needs_all))
            outcome = rescue.outcome or Outcome(refusal="its writing made no progress")
            if self._has_failed:
                self._report(rescue, outcome)
                self._exit(EXIT_CODE)
            elif outcome.refusal:
                self.say(f"waiting for the step's end to stop. The state cannot be rescued, because {outcome.refusal}.")
            elif not self.is_stopped:
                self.is_stopped = True
                self._announce_stop(cause, outcome)
                self._clear_store()
                self._requeue(cause)
                self._exit(STOPPED_CODE)
        finally:
            running = monitor.instance
            if running is None or not running.runtime.shutdown.begun:
                gate.set()
            self._stop_lock.release()

    def _give_up(self) -> None:
        def end() -> None:
            self.say("warning: stopping for SIGTERM without a new checkpoint, because no step has ended since.")
            self._exit(EXIT_CODE)

        run_in_background("cannot end the job", end)

    def _exit(self, code: int) -> None:
        """End the process from a thread other than the training thread, with the loggers finalised."""
        launchers.dismiss_observer()
        if (running := monitor.instance) is not None and running.is_watched():
            running.runtime.shutdown.stop_without_verdict(code)
            return
        for logger in self._job.loggers:
            warning = f"cannot finalise {type(logger).__name__}"
            run_with_timeout(warning, lambda logger=logger: logger.finalize("failed"), ShutdownBudget().loggers)  # type: ignore[misc]
        exit_now(code)

    # Rescues

    def _snapshot(self) -> Snapshot:
        if self._unrescuable:
            return Snapshot({}, f"cannot read the state of {self._unrescuable}")
        if self._missed_boundary:
            return Snapshot({}, "could not note its state after the last step")
        return self.memory.snapshot()

    def _last_rescue(self, kind: Kind) -> Rescue:
        """Return the rescue with which this attempt ends. Only the first call takes a snapshot."""
        with self._rescue_lock:
            if self._rescue is None:
                # At the end of a loop its place counts too, so even a checkpoint of the same step is out of date.
                saved_updates = self._saved_updates if kind is Kind.RESCUE else 0
                self._rescue = Rescue(self._context, _LAST, self._snapshot(), kind, saved_updates)
            return self._rescue

    def _save_at_exit(self, *, has_failed: bool, script_goes_on: bool) -> None:
        if not has_failed and self.before_last_save is not None:
            self.before_last_save()
        rescue = self._last_rescue(Kind.RESCUE if has_failed else Kind.FINAL)
        stays = has_failed or rescue.is_sharded or self._ranks.rank == self.start.peers[0]
        self._wait_for(rescue, lambda: rescue.offer(can_write=stays))
        if has_failed:
            self._clear_store()
        running = None if script_goes_on else monitor.instance
        if running is not None and (has_failed or not rescue.all_have_offered(0.0)):
            running.finish()  # if the other ranks wait for this one, a verdict ends the process in here
        if stays and rescue.outcome is None:
            patience = _BUDGET.for_offers if has_failed else _BUDGET.at_exit
            self._wait_for(
                rescue, lambda: self._report(rescue, rescue.finish((), patience), quiet=not has_failed), patience
            )

    def note_end(self, place: Place) -> None:
        """Note where a loop that has finished stands, for the save at the script's end."""
        self._boundaries += 1
        self.memory.note_end(self._boundaries, place)

    def _report(self, rescue: Rescue, outcome: Outcome, *, quiet: bool = False) -> None:
        self._note(outcome)
        if rescue.is_author and not quiet:
            log(outcome.describe())
        elif rescue.is_author and outcome.refusal:
            log(f"note: the state was not saved as the script ended, because {outcome.refusal}.")

    def _note(self, outcome: Outcome) -> None:
        if outcome.path and (running := monitor.instance) is not None:
            running.activity.note_checkpoint(outcome.path, outcome.step, behind=self._job.step - outcome.step)

    def _wait_for(self, rescue: Rescue, work: Callable[[], object], patience: float = 0.0) -> None:
        """Run ``work`` on another thread, and wait for as long as ``rescue`` shows progress, up to the cap."""
        budget = ShutdownBudget()
        started = progress_at = time.monotonic()

        def made_progress() -> None:
            nonlocal progress_at
            progress_at = time.monotonic()

        rescue.report_progress_to(made_progress)
        future = Worker("background").submit(work)
        if future.done() and isinstance(future.exception(), RuntimeError):
            work()  # Python 3.12 starts no thread while it exits
        while not future.done():
            now = time.monotonic()
            if now - progress_at >= budget.silent_save + patience or now - started >= budget.longest_save:
                log("warning: the rescue has made no progress, and is given up.")
                return
            result_within(future, 5 * LOCAL_POLL)
