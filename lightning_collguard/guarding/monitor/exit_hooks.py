"""Handles the ways in which a rank ends by itself: an error, a clean exit, a signal, or its launcher's kill.

In each, the rank says so in its heartbeat, and stays just long enough for a verdict to get out.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from msgspec.structs import replace

from lightning_collguard._internals.compat import backends, launchers
from lightning_collguard._internals.compat.patches import Undo, wrap
from lightning_collguard._internals.protocol.messages import ErrorFate, RankState
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.diagnosis import errors
from lightning_collguard.exit_codes import STOPPED_CODE
from lightning_collguard.guarding.monitor.runtime import Runtime, Status
from lightning_collguard.guarding.probes import stacks
from lightning_collguard.report import error_notes
from lightning_collguard.timing import HURRY, LOCAL_POLL, ExitBudget

_BUDGET = ExitBudget()


class ExitHooks:
    """Tells the others that a rank ends. Each method runs on the thread that is ending it, and holds that thread up.

    Args:
        runtime: The rank's shared state.
        is_watched: Says whether the watchdog and the sampling thread are running.
        will_exit: Says whether the watchdog is running, and so will finish a shutdown that has begun.
    """

    def __init__(self, runtime: Runtime, is_watched: Callable[[], bool], will_exit: Callable[[], bool]) -> None:
        self._runtime = runtime
        self._is_watched = is_watched
        self._will_exit = will_exit

    def on_error(self, error: BaseException, fate: ErrorFate = ErrorFate.PENDING, *, printed: bool = False) -> None:
        """Tell the other ranks that ``error`` has ended this rank's training. This raises no error of its own.

        Args:
            error: The exception.
            fate: ``UNCAUGHT`` if it is known that the process will exit because of it.
            printed: Python has printed its traceback.
        """
        with warn_on_error("cannot tell the other ranks of this error"):
            if self._runtime.shutdown.begun:
                if self._is_first_backend_error(error):
                    failure = stacks.failure_of(backends.first_cause(error))
                    self._runtime.machine.move(Status(RankState.RUNNING, failure, printed))
                self.wait_for_exit()
            self._record_error(error, fate, printed=printed)

    def _is_first_backend_error(self, error: BaseException) -> bool:
        """Whether ``error`` comes from a collective, on a rank that had been running until then."""
        running = self._runtime.machine.state is RankState.RUNNING
        return running and backends.is_backend_error(backends.first_cause(error))

    def _record_error(self, error: BaseException, fate: ErrorFate, *, printed: bool) -> None:
        """Move the rank to the state that ``error`` calls for, and have that sent at once."""
        runtime, machine = self._runtime, self._runtime.machine
        cause, status = backends.first_cause(error), machine.status
        error_notes.annotate(error)
        if status.state in (RankState.RAISED, RankState.FAILED) and status.failure:
            # What follows from the first error is not the cause, but it can show that the first was not caught.
            failure = replace(status.failure, fate=ErrorFate.UNCAUGHT if status.uncaught else fate)
            machine.move(Status(status.state, failure, printed or status.printed))
        elif isinstance(error, KeyboardInterrupt) or type(error).__name__ == "SIGTERMException":
            self.before_kill()
            machine.move(Status(RankState.INTERRUPTED))
        elif status.state is RankState.INTERRUPTED:
            return
        elif not isinstance(error, SystemExit) or error.code not in (0, None, STOPPED_CODE):
            state = RankState.FAILED if backends.is_backend_error(cause) else RankState.RAISED
            runtime.raised_at = stacks.where_raised(cause)
            machine.move(Status(state, stacks.failure_of(cause, fate), printed))
        runtime.wake(HURRY)

    def before_kill(self, exit_codes: dict[int, int] | None = None) -> None:
        """The launcher is about to kill this rank. If that is because another rank died, let the verdict out first."""
        runtime = self._runtime
        runtime.local_ranks.exit_codes.update(exit_codes or {})
        if self._is_watched() and runtime.local_ranks.gone():
            runtime.kill_pending = True
            self.wait_for_verdict(_BUDGET.before_kill)
        self.wait_for_exit()

    def on_sigterm(self) -> None:
        """A Fabric rank has got SIGTERM, of which it dies when this returns."""
        self.before_kill()
        self._runtime.machine.move(Status(RankState.INTERRUPTED))
        self._runtime.wake()
        time.sleep(_BUDGET.after_sigterm)

    def on_exit(self, before_last_heartbeat: Callable[[], None]) -> None:
        """This rank will enter no more collectives, since its process or its process group is ending."""
        runtime, machine = self._runtime, self._runtime.machine
        # Trainer's SIGTERM handler can raise anywhere, and so keep an error from reaching on_exception.
        error, was_left = sys.exc_info()[1], machine.state is RankState.LEFT
        if machine.state is RankState.RUNNING and error is not None:
            self.on_error(error, ErrorFate.UNCAUGHT, printed=True)
        elif was_left and error is not None and backends.is_backend_error(backends.first_cause(error)):
            self.on_error(error, ErrorFate.CAUGHT, printed=True)  # a clean-up after fit(), which the script may outlive
        status = machine.status
        unawaited = status.state is RankState.LEFT and runtime.is_idle
        if status.state in (RankState.RUNNING, RankState.LEFT):
            self._wait_for_device()
            before_last_heartbeat()
            machine.move(Status(RankState.EXITED, machine.status.failure))
        elif status.failure is not None and not was_left:
            machine.move(Status(status.state, replace(status.failure, fate=ErrorFate.UNCAUGHT), status.printed))
        runtime.disconnecting = True
        if machine.state is not RankState.INTERRUPTED and not unawaited:
            after_error = 0.0 if machine.state is RankState.EXITED else runtime.intervals.grace
            has_nan = (report := runtime.nonfinite.report) is not None and report.count > 0
            is_nan_end = has_nan and machine.state is RankState.EXITED
            self.wait_for_verdict(_BUDGET.for_nonfinite if is_nan_end else _BUDGET.clean + after_error)

    def wait_for_exit(self) -> None:
        """If the job is being ended, stay here until the watchdog exits. Going on could only bury the verdict."""
        while self._runtime.shutdown.begun and self._will_exit():
            with suppress(Exception):  # Trainer's SIGTERM handler broadcasts, which raises here once a peer has gone
                time.sleep(LOCAL_POLL)

    def on_sys_exit(self, code: int | None) -> None:
        """Note the code that the training thread gives to ``sys.exit``, and the error of a spawned rank."""
        activity = self._runtime.activity
        if code is not None and threading.get_ident() == activity.thread:
            activity.ledger.note_exit(code)
        if (error := launchers.error_of_spawned_rank()) is not None:
            self.on_error(error, ErrorFate.UNCAUGHT)

    def install_excepthook(self) -> Undo:
        """Hear of an error that reaches the top of the main thread."""

        def around(
            original: Callable[..., None], kind: type, error: BaseException, traceback: TracebackType | None
        ) -> None:
            shutdown = self._runtime.shutdown
            with shutdown.printing_error:
                if not shutdown.begun:
                    if hasattr(sys, "ps1"):  # at a prompt the program goes on
                        error_notes.annotate(error)
                    else:  # before it is printed, since that blocks if standard error is a full pipe
                        self._record_error(error, ErrorFate.UNCAUGHT, printed=True)
                    original(kind, error, _shortened(error, traceback))
                    return
                # The verdict on a dead rank can come before the error that the death causes here, or after it.
                # The script's own hook gets that error either way.
                printed = not shutdown.quiet and self._is_first_backend_error(error)
                if printed:
                    original(kind, error, _shortened(error, traceback))
            self.on_error(error, ErrorFate.UNCAUGHT, printed=printed)
            if not printed:  # the watchdog has stopped, so the rank ends as it would unguarded
                original(kind, error, traceback)

        return wrap(sys, "excepthook", around)

    def wait_for_verdict(self, patience: float) -> None:
        """Keep beating until no rank is left running, or for ``patience`` if none turns out to wait for this one."""
        runtime = self._runtime
        started, verdicts = runtime.clock(), runtime.connection.control.verdicts_given
        runtime.wake(HURRY)
        while self._is_watched():
            self.wait_for_exit()
            control, waited = runtime.connection.control, runtime.clock() - started
            if runtime.cut_off:
                pending = False
                over = runtime.machine.state is not RankState.FAILED and not runtime.kill_pending
            else:
                awaited = control.someone_waits and waited < _BUDGET.while_awaited
                pending = control.emergency_save or control.incident_pending or awaited
                over = runtime.is_idle or control.verdicts_given != verdicts
            if over or waited > (runtime.shutdown.budget.longest_save if pending else patience):
                return
            time.sleep(LOCAL_POLL / 2)

    def _wait_for_device(self) -> None:
        """Wait for the collectives still on the device, since torch would wait for them after the guard has gone."""
        runtime = self._runtime
        if runtime.sample is None or not runtime.sample.device_counts:
            return
        started = runtime.clock()
        runtime.wake(HURRY)
        time.sleep(2 * runtime.intervals.quick)
        while self._is_watched() and (sample := runtime.sample):
            busy = any(enqueued != completed for enqueued, completed in sample.device_counts.values())
            # The counters alone can look busy for ever, so after a moment only a wait or progress keeps the rank.
            recent = min(runtime.clock() - started, sample.heartbeat.idle_seconds) < _BUDGET.clean
            if not busy or not (sample.heartbeat.wait or recent):
                return
            time.sleep(LOCAL_POLL)


def _shortened(error: BaseException, start: TracebackType | None) -> TracebackType | None:
    """Keep only the user's frames of an error that merely follows from a peer's end, since the verdict says more."""
    if not (backends.is_backend_error(error) and errors.is_disconnect(str(error))):
        return start
    entries, kept = [], None
    while start is not None:
        entries.append(start)
        start = start.tb_next
    call = next((each for each in reversed(entries) if not stacks.is_ours(each.tb_frame.f_code.co_filename)), None)
    for entry in reversed(entries):
        if stacks.owner(entry.tb_frame.f_code.co_filename) is not stacks.Owner.FRAMEWORK or entry is call:
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    return kept
