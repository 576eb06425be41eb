"""Defines ``CollGuard``, the callback that guards a Trainer. Its hooks mark what the rank is doing."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from lightning_collguard._internals.compat import backends, flight_recorder, trainer_steps
from lightning_collguard._internals.compat.callback import AnyCallback
from lightning_collguard._internals.compat.patches import PatchSet, Undo, mix_into
from lightning_collguard._internals.store import restarts
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.drift import logged_values
from lightning_collguard.guarding.monitor import monitor, startup
from lightning_collguard.guarding.monitor.monitor import Monitor
from lightning_collguard.guarding.monitor.session import Session, is_parallel
from lightning_collguard.guarding.monitor.strategy_hooks import SAVE, MarksTrainerSteps, checkpoint_path
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track
from lightning_collguard.guarding.probes.epochs import ShortEpochProbe
from lightning_collguard.guarding.probes.nonfinite import StepAndBatch
from lightning_collguard.options import Options, disabled
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.runner import link

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

Init = TypeVar("Init", bound=Callable[..., None])


def _parse_given_options(init: Init) -> Init:
    """Make ``__init__`` set ``_options`` from the keywords that were passed, even those with their default value.

    The signature keeps the real defaults, which LightningCLI reads.
    """

    @functools.wraps(init)
    def parse_then_init(self: CollGuard, **given: Any) -> None:
        self._options = Options.parse(**given)
        init(self, **given)

    return cast(Init, parse_then_init)


class CollGuard(AnyCallback):
    """Watches and protects a Trainer. It never changes what is trained. Give it to the Trainer on every rank.

    Durations are seconds or ``timedelta``. ``COLLGUARD_DISABLE=1`` switches the guard off. An option that is given here
    wins over the same option of a guarded strategy.

    Args:
        warn_after: Print a verdict when the ranks have made no progress for this long, once for each place in the code.
        stall_timeout: End the job when they have made no progress for this long. With ``None``, a wait keeps the
            timeout that it has without the guard, or gets as little as 2 minutes if the state is in a snapshot and a
            restart is certain. With ``"auto"``, a phase that has run before gets ten times its longest run, and at
            least 2 minutes.
        max_wait: Stop waiting for a rank after this long, even if it advances.
        on_stall: With ``"warn"``, the guard reports, and ends the job no sooner than torch would have.
        on_incident: Call this once with each incident's dict, on the rank that judged it. It may raise or block.
        stragglers: With ``False``, steps are not timed, and there are no straggler reports.
        report_dir: Write reports to this path or fsspec URL. The default is ``collguard/`` in the log directory. Hosts
            need not share it.
        unknown: Any other keyword raises a ``TypeError`` that names the closest option.
    """

    _options: Options
    _stop_reporting: Undo | None = None

    @_parse_given_options
    def __init__(
        self,
        *,
        warn_after: float | timedelta = 30.0,
        stall_timeout: float | timedelta | Literal["auto"] | None = None,
        max_wait: float | timedelta = 12 * 3600.0,
        on_stall: Literal["abort", "warn"] = "abort",
        on_incident: Callable[[dict[str, Any]], object] | None = None,
        stragglers: bool = True,
        report_dir: str | os.PathLike[str] | None = None,
        **unknown: Any,
    ) -> None:
        self._run: _Run | None = None
        if not disabled():
            flight_recorder.switch_on()
            restarts.clear_error_at_start()

    def __getstate__(self) -> dict[str, object]:
        return {**trainer_steps.without_muted(vars(self)), "_run": None, "_stop_reporting": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        link.forget_error()
        self._begin(trainer)
        # Lightning has a barrier before this hook. A call from inside another run leaves that run's counts alone.
        if self._run is not None and len(self._run.monitor.sessions) == 1:
            self._run.monitor.activity.begin_call()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run, self._run = self._run, None
        if stop_reporting := vars(self).pop("_stop_reporting", None):
            link.tell(is_fitting=False)
            stop_reporting()
        if run is not None:
            with warn_on_error("the guard could not undo its set-up"):
                run.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        link.tell_error(exception)
        if self._run is not None:
            self._run.monitor.exit_hooks.on_error(exception)
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        link.tell(has_begun=True, is_fitting=True)
        self._stop_reporting = link.follow_steps(
            "", lambda: trainer.global_step, trainer.global_rank, trainer.world_size
        )
        if self._run is not None:
            self._run.follow_global_step()
            self._run.compare_replicas()
            self._run.watch_epochs()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("epoch end")
        if self._run is not None:
            self._run.monitor.drift.epoch_ended()
            self._run.check_epoch_length()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        link.tell_now(is_fitting=False)  # a later hook may call os._exit(0)
        self._enter("end of training")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("validation")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("validation end")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("test")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._enter("predict")

    def on_validation_batch_end(self, *args: object, **kwargs: object) -> None:
        if self._run is not None:
            self._run.monitor.activity.ticks += 1

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def _enter(self, stage: str) -> None:
        if self._run is not None:
            self._run.monitor.activity.enter(stage)

    def _begin(self, trainer: Trainer, paths: ReportPaths | None = None) -> None:
        """Start guarding. A guarded strategy calls this earlier than ``setup``, as soon as the ranks have met."""
        is_first = next(iter(_guards_of(trainer)), None) is self
        if self._run is not None or not is_first or disabled() or not is_parallel(trainer.strategy):
            return
        with warn_on_error(monitor.UNGUARDED):
            paths = paths or paths_of(trainer)
            session = Session.of(trainer.strategy, options_of(trainer), paths, lambda: trainer.loggers)
            if running := startup.begin(session):
                self._run = _Run(self, trainer, running, session)


def options_of(trainer: Trainer) -> Options:
    """Return the options of the Trainer's guarded strategy, overridden by those that its callbacks were given."""
    options = getattr(trainer.strategy, "_collguard_options", Options())
    for callback in _guards_of(trainer):
        options = callback._options.over(options)
    return options


def paths_of(trainer: Trainer) -> ReportPaths:
    """Return where the Trainer's reports go."""
    loggers = getattr(trainer.strategy, "_collguard_loggers", None) or trainer.loggers
    return ReportPaths.find(options_of(trainer), list(loggers), trainer.default_root_dir)


def _guards_of(trainer: Trainer) -> list[CollGuard]:
    return [callback for callback in trainer.callbacks if isinstance(callback, CollGuard)]  # type: ignore[attr-defined]


class _Run:
    """Guards one call of ``fit``, ``validate``, ``test`` or ``predict``, with patches that last as long as it does."""

    def __init__(self, callback: CollGuard, trainer: Trainer, running: Monitor, session: Session) -> None:
        self.monitor = running
        self.patches = PatchSet()
        self._trainer = trainer
        self._session = session
        self._follows_trainer = False
        self._short_epochs: ShortEpochProbe | None = None
        add = self.patches.add
        add("strategy", "cannot mark barriers and loads", lambda: mix_into(trainer.strategy, MarksTrainerSteps))
        # Other callbacks' epoch-end hooks may run before the guard's, so the last batch extends the timeouts.
        add(
            "increment_processed",
            "cannot count steps, so timeouts stay extended and stragglers go unreported",
            lambda: trainer_steps.after_each_batch(trainer, running.stepped, self._after_last_batch),
        )
        add(
            "_Sync.__call__",
            "cannot see which logged keys are synced",
            lambda: logged_values.before_each_sync(trainer, running.drift.synced),
        )
        add("unused hooks", "cannot spare Lightning the guard's unused hooks", lambda: trainer_steps.mute(callback))
        save = vars(trainer).get("save_checkpoint")
        inner = save.inner if isinstance(save, _GuardedSave) else save
        vars(trainer)["save_checkpoint"] = _GuardedSave(trainer, session, inner)

    def follow_global_step(self) -> None:
        """Report the Trainer's own step count. It is five calls deep, so each heartbeat reads it, and not each step."""
        trainer, marks = self._trainer, self.monitor.activity
        marks.global_step = lambda: trainer.global_step
        marks.resumed = f"step {trainer.global_step}"
        marks.note_checkpoint(str(trainer.ckpt_path) if trainer.ckpt_path else None)
        self.monitor.nonfinite.place = lambda: StepAndBatch(trainer.global_step, trainer_steps.describe_batch(trainer))
        self._follows_trainer = True

    def compare_replicas(self) -> None:
        """Tell the search for drift which model is trained, and which key its scheduler follows."""
        trainer, drift = self._trainer, self.monitor.drift
        if trainer.model is not None:
            self.monitor.add_model(trainer.model)
        with warn_on_error("cannot tell which key a scheduler monitors"):
            drift.monitored = logged_values.key_of_plateau(trainer)

    def watch_epochs(self) -> None:
        """Look out for epochs that repeat their order, and after a resume for epochs that are too short."""
        trainer = self._trainer
        self.monitor.fetches.order.trainer_epoch = lambda: trainer.current_epoch
        if trainer.ckpt_path and trainer.is_global_zero:
            self._short_epochs = ShortEpochProbe(trainer.fit_loop.total_batch_idx + 1)

    def check_epoch_length(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        was_cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self._short_epochs is not None and not was_cut_short:
            self._short_epochs.epoch_ended(
                trainer.current_epoch, loop.batch_idx + 1, loop.total_batch_idx + 1, trainer.num_training_batches
            )

    def _after_last_batch(self) -> None:
        self.monitor.activity.ran_out()
        self.monitor.drift.after_last_batch(is_last=self._trainer.current_epoch + 1 == self._trainer.max_epochs)

    def close(self) -> None:
        if self._follows_trainer:
            self.monitor.activity.count_from(self._trainer.global_step)
            self.monitor.fetches.order.trainer_epoch = lambda: None
        self.patches.undo()
        self.monitor.detach(self._session)


class _GuardedSave:
    """Stands in for ``trainer.save_checkpoint``, since Lightning's save hooks come after the gather, or not at all.

    It stays after the run, because scripts save once ``fit`` has returned, and emergency checkpoints follow an error.
    """

    def __init__(self, trainer: Trainer, session: Session | None, inner: Callable[..., None] | None) -> None:
        self.inner = inner
        """A replacement that was there before this one."""
        self._trainer = trainer
        self._session = session

    def __reduce__(self) -> tuple[object, ...]:
        return (_GuardedSave, (self._trainer, None, self.inner))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        save = self.inner or functools.partial(type(self._trainer).save_checkpoint, self._trainer)
        running = None
        with ExitStack() as stack:
            if self._session is not None and monitor.current() is None:
                session = replace(self._session, new_run=False)
                if running := monitor.attach(session):
                    running.activity.count_from(self._trainer.global_step)
                    stack.callback(running.detach, session)
            try:
                with track(Task(SAVE, kind=TaskKind.SAVING, path=checkpoint_path(args, kwargs))) as task:
                    save(*args, **kwargs)
                if guarding := monitor.current():
                    guarding.note_saved(task.path)
            except Exception as error:
                if running is not None and backends.is_backend_error(error):
                    running.exit_hooks.on_error(error)
                raise
