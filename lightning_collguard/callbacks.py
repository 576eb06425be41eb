"""The Trainer's entrance: hooks that mark what a rank is doing."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal

from lightning_collguard.compat import flight_recorder, hooks
from lightning_collguard.compat.callback import AnyCallback
from lightning_collguard.compat.patches import mix_into
from lightning_collguard.monitor import monitor, session
from lightning_collguard.monitor.monitor import Monitor, Session
from lightning_collguard.monitor.strategy_hooks import SAVE, Timed, path_in
from lightning_collguard.options import Options, disabled
from lightning_collguard.probes.activity import Activity, Task, TaskKind, track
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.utils.log import warn_on_error


class CollGuard(AnyCallback):
    """Watches and protects a Trainer. It never changes what is trained. Give it to the Trainer on every rank.

    Durations are seconds or ``timedelta``. ``COLLGUARD_DISABLE=1`` switches the guard off.

    Args:
        warn_after: Print a verdict after a standstill this long, once per place in the code.
        stall_timeout: End the job after a standstill this long. ``None``: the timeout that the wait would have had
            unguarded. ``"auto"``: that, until a phase has a history; then ten times its longest run, and 2 minutes
            at least.
        max_wait: Cap on a wait that progress keeps extending.
        on_stall: ``"warn"`` reports, and ends the job no sooner than torch would have.
        on_incident: Called once with each incident's dict, on the rank that judged it. It may raise or block.
        report_dir: Where reports go; ``collguard/`` in the log directory by default. Hosts need not share it.
    """

    def __init__(
        self,
        *,
        warn_after: float | timedelta = Options.warn_after,
        stall_timeout: float | timedelta | Literal["auto"] | None = None,
        max_wait: float | timedelta = Options.max_wait,
        on_stall: Literal["abort", "warn"] = "abort",
        on_incident: Callable[[dict[str, Any]], object] | None = None,
        report_dir: str | os.PathLike[str] | None = None,
        **unknown: Any,
    ) -> None:
        self._options = Options.parse(
            warn_after=warn_after,
            stall_timeout=stall_timeout,
            max_wait=max_wait,
            on_stall=on_stall,
            on_incident=on_incident,
            report_dir=report_dir,
            **unknown,
        )
        self._run: _Run | None = None
        if not disabled():
            flight_recorder.switch_on()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "_run": None,
            **{name: value for name, value in vars(self).items() if value is not None and name != "_run"},
        }

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._begin(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        run, self._run = self._run, None
        if run is not None:
            with warn_on_error("the guard could not stand down"):
                run.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run is not None:
            with warn_on_error("cannot tell the other ranks of this error"):
                self._run.guard.fail(exception)
            self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None:
            self._run.follow_steps()
            self._run.activity.resumed = f"step {trainer.global_step}"

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._enter("epoch end")

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._enter("end of training")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter("validation")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._enter("validation end")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter("test")

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._enter("predict")

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._run is not None:
            self._run.activity.ticks += 1

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _enter(self, stage: str) -> None:
        if self._run is not None:
            self._run.activity.enter(stage)

    def _begin(self, trainer: Any, places: ReportPaths | None = None) -> None:
        """A guarded strategy calls this earlier than ``setup``, as soon as the ranks have met."""
        leads = next((callback for callback in trainer.callbacks if isinstance(callback, CollGuard)), None) is self
        if self._run is not None or not leads or disabled() or not session.is_parallel(trainer.strategy):
            return
        with warn_on_error("the guard could not start, so this rank is unguarded"):
            lease = session.lease_for(trainer.strategy, options_of(trainer), places or places_of(trainer))
            if guard := session.begin(lease):
                self._run = _Run(self, trainer, guard, lease)


def options_of(trainer: Any) -> Options:
    """The strategy's options, under whatever the callback sets."""
    options = getattr(trainer.strategy, "_collguard_options", Options())
    for callback in trainer.callbacks:
        if isinstance(callback, CollGuard):
            options = callback._options.over(options)
    return options


def places_of(trainer: Any) -> ReportPaths:
    loggers = getattr(trainer.strategy, "_collguard_loggers", None) or trainer.loggers
    return ReportPaths.find(options_of(trainer), list(loggers), trainer.default_root_dir)


class _Run:
    """One call of ``fit``, ``validate``, ``test`` or ``predict``."""

    def __init__(self, callback: CollGuard, trainer: Any, guard: Monitor, lease: Session) -> None:
        self.guard = guard
        self.activity: Activity = guard.activity
        self._trainer = trainer
        self._undo = ExitStack()
        self._undo.callback(guard.detach, lease)
        with warn_on_error("cannot mark the strategy's barriers and loads"):
            self._undo.callback(mix_into(trainer.strategy, Timed))
        with warn_on_error("cannot count steps, so timeouts stay open and stragglers go unreported"):
            # Other callbacks' epoch-end hooks may run before the guard's, so the last batch opens the timeouts.
            self._undo.callback(hooks.after_each_batch(trainer, guard.stepped, self.activity.ran_out))
            self._undo.callback(hooks.mute(callback))
        save = vars(trainer).get("save_checkpoint")
        trainer.save_checkpoint = _GuardedSave(trainer, lease, save.inner if isinstance(save, _GuardedSave) else save)

    def follow_steps(self) -> None:
        """``global_step`` is five calls deep, so a beat reads it, and not each step."""
        trainer = self._trainer
        self.activity.global_step = lambda: trainer.global_step
        self._undo.callback(lambda: self.activity.count_from(trainer.global_step))

    def close(self) -> None:
        self._undo.close()


class _GuardedSave:
    """``trainer.save_checkpoint`` as a whole: Lightning's hooks come after the gather, or not at all.

    It stays after the run, since scripts save once ``fit`` has returned and emergency checkpoints follow an error.
    """

    def __init__(self, trainer: Any, lease: Session | None, inner: Callable[..., Any] | None) -> None:
        self._trainer, self._lease, self.inner = trainer, lease, inner

    def __reduce__(self) -> tuple[Any, ...]:
        return (_GuardedSave, (self._trainer, None, self.inner))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._lease is not None and monitor.current() is None:
                lease = replace(self._lease, new_run=False)
                if guard := monitor.attach(lease):
                    guard.activity.count_from(self._trainer.global_step)
                    stack.callback(guard.detach, lease)
                    stack.enter_context(session.reporting_errors(guard, collective_only=True))
            stack.enter_context(track(Task(SAVE, kind=TaskKind.SAVING, path=path_in(args, kwargs))))
            if self.inner is not None:
                return self.inner(*args, **kwargs)
            return type(self._trainer).save_checkpoint(self._trainer, *args, **kwargs)
