"""Describes a Trainer's ``fit`` to the supervisor, and tells it of each safe point."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_collguard._internals.compat import strategies, trainer_checkpoints, trainer_steps
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.recovery.job import StateDict, WatchHook
from lightning_collguard.recovery.run import description
from lightning_collguard.recovery.run.description import Description
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.snapshots import finite
from lightning_collguard.recovery.snapshots.updates import UpdateWatcher
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.recovery.trainer.model_checkpoints import ModelCheckpoints
from lightning_collguard.resume.trainer.driver import ResumeDriver
from lightning_collguard.resume.trainer.fit_loop import FitLoopAdapter, Proceed
from lightning_collguard.resume.trainer.working_state import is_library_code

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.strategies import Strategy


_SETTINGS = ("accumulate_grad_batches", "gradient_clip_val", "precision")
"""The arguments of a Trainer that are hyper-parameters."""


class TrainerJob:
    """Stands for one call of ``fit``, as a :class:`~lightning_collguard.recovery.job.Job`, and makes its supervisor.

    Args:
        trainer: Its ``setup`` hooks are running.
        settings: Those for this ``fit``.
        first_dirpath: The folder of the Trainer's first ``fit``.
    """

    _loop: FitLoopAdapter
    _checkpoints: ModelCheckpoints

    def __init__(self, trainer: Trainer, settings: Settings, first_dirpath: str) -> None:
        self._first_dirpath = first_dirpath
        self.updates: UpdateWatcher | None = None
        self.extras: StateDict = {}
        """The entry that is added to the checkpoint that is being saved."""
        self.loaded_entry: StateDict = {}
        self._optimizer_settings: Description = {}
        """The optimizers' settings from before any checkpoint replaced them."""
        self._loaded_weights: str | None = None
        """A digest of the weights that were loaded from the run's checkpoint, if a start hook may change them."""
        self._first_optimizers: list[tuple[type, int]] = []
        """Each optimizer's class and number of groups. If those change, their saved state could not be loaded."""
        self._trainer = trainer
        self._has_begun = False
        self._uncounted_steps = 0
        """The steps that ``global_step`` lacks, since they did not go through a ``LightningOptimizer``'s ``step()``."""
        self._seen = (0, 0)
        """The count of manual updates, and ``global_step``, after the last batch."""
        self._is_between_steps = True
        self.undo = ExitStack()
        """This undoes the changes to the Trainer, as ``fit`` ends."""
        self.supervisor = Supervisor(self, settings)

    def describe(self) -> Description:
        """Describe what is known of the run before a checkpoint is loaded."""
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            **description.of_model("model", module),
            **{f"trainer {name}": str(getattr(trainer, name)) for name in _SETTINGS},
            **description.of_hyperparameters("hparams", module.hparams),
            **description.of_hyperparameters("datamodule", getattr(trainer.datamodule, "hparams", {})),  # type: ignore[attr-defined]
        }

    def follow(self, loop: FitLoopAdapter, driver: ResumeDriver) -> None:
        """Tell the supervisor of the loop's safe points from now on. ``ExactResume`` has noted each of them first."""
        self._loop, working = loop, driver.recorder.working
        self._checkpoints = ModelCheckpoints(self._trainer, loop, self.supervisor, working, self._first_dirpath)
        driver.repeats_end, driver.on_loaders_made = True, self._check_data
        driver.after_start_hooks = self._undo_start_hooks
        events = {"run_batch": self._run_batch, "end_batch": self._end_part, "end_epoch": self._end_part}
        loop.listen_inside({**events, "end_fit": self._end_fit})

    def note_loaded_weights(self) -> None:
        """Note the weights as the run's checkpoint has them, if a start hook may change them."""
        owners = [self._trainer.lightning_module, *self._trainer.callbacks]  # type: ignore[attr-defined]
        hooks = [getattr(owner, name) for owner in owners for name in ("on_fit_start", "on_train_start")]
        if not all(map(is_library_code, filter(None, hooks))):
            self._loaded_weights = self._digest()

    def on_fit_start(self, recovery: Callback) -> None:
        """Describe the optimizers, before a checkpoint replaces their settings."""
        trainer, callbacks = self._trainer, self._trainer.callbacks  # type: ignore[attr-defined]
        earlier = callbacks[: callbacks.index(recovery)]
        if self._loaded_weights is not None and all(is_library_code(each.on_fit_start) for each in earlier):
            self.note_loaded_weights()  # they have moved to their device since
        # A fine-tuning callback has put the checkpoint's groups in place by now.
        is_finetuned = any(is_a(each, "BaseFinetuning") for each in callbacks)
        self._optimizer_settings = description.of_optimizers(
            trainer.optimizers, lambda each: [each.defaults] if is_finetuned else each.param_groups
        )
        self._first_optimizers = [] if is_finetuned else self._optimizer_shapes()
        if not any(is_a(each, "StochasticWeightAveraging") for each in callbacks):
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            self._optimizer_settings.update(description.of_schedulers(schedulers))

    def _optimizer_shapes(self) -> list[tuple[type, int]]:
        return [(type(each), len(each.param_groups)) for each in self.optimizers()]

    def _digest(self) -> str:
        module = self._trainer.lightning_module
        with warn_on_error("cannot tell whether on_fit_start or on_train_start changes the weights that were loaded"):
            return finite.digest([each for each in (*module.parameters(), *module.buffers()) if not is_lazy(each)])
        return ""

    def _undo_start_hooks(self) -> None:
        """Load the weights again if a start hook has changed them, as one that initialises a teacher does."""
        loaded, self._loaded_weights = self._loaded_weights, None
        if loaded is not None and any(self.supervisor.context.ranks.gather(self._digest() != loaded)):
            trainer_checkpoints.load_again(self._trainer, weights_alone=True)

    def _check_data(self) -> None:
        """Make the last checks of the job against the run's record, before any batch is fetched."""
        trainer, context = self._trainer, self.supervisor.context
        if context.run.is_accepted:
            return
        if checkpoint := context.start.checkpoint:
            self._uncounted_steps = checkpoint.step - trainer.global_step
        data = {} if trainer.reload_dataloaders_every_n_epochs else description.of_loaders(self._loop.loaders)  # type: ignore[attr-defined]
        settings = {name: repr(getattr(trainer, name)) for name in ("limit_train_batches", "overfit_batches")}
        context.run.check({**self._optimizer_settings, **data, **settings}, "optimizer", "loader", *settings)
        logged = trainer.fit_loop.epoch_loop._batches_that_stepped  # one behind, in a save from the end of a batch
        context.run.accept(logged + (trainer.global_step == logged + 1), self._checkpoints.files())
        if trainer.is_global_zero:
            is_new_run = checkpoint is None and context.settings.dirpath == self._first_dirpath
            self._checkpoints.earlier.arrange(self._checkpoints.files(), is_new_run=is_new_run)
        if self._is_out_of_time():
            context.ranks.say(
                "nothing is left to train: the run has used up its max_time. Raise that to train further."
            )

    # The loop's events

    def _run_batch(self, proceed: Proceed) -> None:
        if not self._has_begun:
            self._begin()
        if self._is_between_steps and not self._loop.accumulating:
            self.supervisor.at_safe_point(pause_follows=self._loop.validation_or_epoch_end_follows)
            if self.updates is not None:
                self.updates.begin_step()
                self._seen = (self.updates.count(), self._trainer.global_step)
        try:
            proceed()
        finally:
            if self.updates is not None:
                self._count_manual_step(self.updates)
        self._checkpoints.after_event()

    def _end_part(self, proceed: Proceed) -> None:
        if self._first_optimizers and self._first_optimizers != self._optimizer_shapes():
            self._first_optimizers = []
            self.supervisor.context.ranks.say(
                "warning: the optimizers or their parameter groups are no longer those of configure_optimizers(), so "
                "Lightning cannot resume from the checkpoints after this. Make every group there, or use a "
                "BaseFinetuning callback."
            )
        self._leave_stop_to_recovery()
        proceed()
        self._leave_stop_to_recovery()
        self._checkpoints.after_event()

    def _end_fit(self, proceed: Proceed) -> None:
        if not self._has_begun:
            self._begin()
        self.supervisor.end_training()
        proceed()

    def _begin(self) -> None:
        self._has_begun = True
        self.supervisor.begin_training(self.loaded_entry)
        self.loaded_entry = {}
        context = self.supervisor.context
        if (loaded := context.start.checkpoint) and not (loaded.is_own or context.run.is_rollback):
            trainer_checkpoints.let_checkpoint_be_removed(self._trainer)
        if not self._trainer.lightning_module.automatic_optimization:
            self.updates = UpdateWatcher(self, [strategies.gradient_scaler(self.strategy)])
            self.supervisor.on_close(self.updates.close)

    def _count_manual_step(self, updates: UpdateWatcher) -> None:
        """A batch that led to no update is part of a step that goes on. With no backward pass, each is a step."""
        before, self._seen = self._seen, (updates.count(), self._trainer.global_step)
        self._is_between_steps = self._seen != before or not updates.backward_passes
        self._uncounted_steps += self._is_between_steps and self._seen[1] == before[1]

    def _leave_stop_to_recovery(self) -> None:
        """A program's own signal handler may set ``should_stop``, which would mark the run as finished for good."""
        if self._trainer.should_stop and not self._has_converged() and self.supervisor.stop_is_asked():
            self._trainer.should_stop = False

    def _has_converged(self) -> bool:
        stoppers = (each for each in self._loop.callbacks if is_a(each, "EarlyStopping"))
        return any(each.stopped_epoch or getattr(each, "stopping_reason_message", None) for each in stoppers)  # type: ignore[attr-defined]

    def _is_out_of_time(self) -> bool:
        left = (each.time_remaining() for each in self._loop.callbacks if is_a(each, "Timer"))  # type: ignore[attr-defined]
        return any(seconds is not None and seconds <= 0 for seconds in left)

    # What the supervisor asks

    @property
    def strategy(self) -> Strategy:
        return self._trainer.strategy

    @property
    def loggers(self) -> Sequence[Logger]:
        return self._trainer.loggers

    @property
    def step(self) -> int:
        return self._trainer.global_step + self._uncounted_steps

    @property
    def is_stopping_early(self) -> bool:
        return self._trainer.should_stop and (self._has_converged() or not self._is_out_of_time())

    def describe_batch(self) -> str:
        trainer = self._trainer
        if trainer.evaluating or trainer.sanity_checking:
            return f"the validation in epoch {trainer.current_epoch}"
        return trainer_steps.describe_batch(trainer)

    def modules(self) -> Sequence[Module]:
        return [self.strategy.model or self._trainer.lightning_module]

    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    def save(self, path: str, extras: StateDict, watch: WatchHook) -> None:
        self.extras = extras
        try:
            trainer_checkpoints.dump_and_save(self._trainer, path, watch)
        finally:
            self.extras = {}
