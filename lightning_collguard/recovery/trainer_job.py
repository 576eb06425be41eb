"""Describes a Trainer's ``fit`` to the supervisor, and tells it of each safe point."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch.nn import Module
from torch.optim import Optimizer

from lightning_collguard.compat import strategies, trainer_checkpoints
from lightning_collguard.compat.fit_loop import FitLoopAdapter, Proceed
from lightning_collguard.recovery.job import StateDict, WatchHook
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.recovery.updates import UpdateWatcher
from lightning_collguard.utils.classes import is_a

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import Strategy


class TrainerJob:
    """A :class:`~lightning_collguard.recovery.job.Job`."""

    _supervisor: Supervisor
    _loop: FitLoopAdapter

    def __init__(self, trainer: Trainer) -> None:
        self.updates: UpdateWatcher | None = None
        self.extras: StateDict = {}
        """For the checkpoint that is being saved."""
        self.loaded_entry: StateDict = {}
        self._trainer = trainer
        self._has_begun = False
        self._uncounted_steps = 0
        """Those that ``global_step`` lacks, since they did not go through a ``LightningOptimizer``'s ``step()``."""
        self._seen = (0, 0)
        """With manual optimization: the count of updates and ``global_step`` after the last batch."""
        self._is_between_steps = True

    def follow(self, supervisor: Supervisor, loop: FitLoopAdapter) -> None:
        """Tell ``supervisor`` of the loop's safe points from now on. ``ExactResume`` has noted each of them first."""
        self._supervisor, self._loop = supervisor, loop
        if checkpoint := supervisor.context.start.checkpoint:
            self._uncounted_steps = checkpoint.step - self._trainer.global_step
        events = {"run_batch": self._run_batch, "end_batch": self._end_part, "end_epoch": self._end_part}
        loop.listen_inside({**events, "end_fit": self._end_fit})

    # The loop's events

    def _run_batch(self, proceed: Proceed) -> None:
        if not self._has_begun:
            self._begin()
        if self._is_between_steps and not self._loop.accumulating:
            self._supervisor.at_safe_point(pause_follows=self._loop.validation_or_epoch_end_follows)
            if self.updates is not None:
                self.updates.begin_step()
                self._seen = (self.updates.count(), self._trainer.global_step)
        try:
            proceed()
        finally:
            if self.updates is not None:
                self._count_manual_step(self.updates)

    def _end_part(self, proceed: Proceed) -> None:
        self._leave_stop_to_recovery()
        proceed()
        self._leave_stop_to_recovery()

    def _end_fit(self, proceed: Proceed) -> None:
        if not self._has_begun:
            self._begin()
        self._supervisor.end_training(stopped_early=self._trainer.should_stop)
        proceed()

    def _begin(self) -> None:
        self._has_begun = True
        self._supervisor.begin_training(self.loaded_entry)
        self.loaded_entry = {}
        if not self._trainer.lightning_module.automatic_optimization:
            self.updates = UpdateWatcher(self, [strategies.gradient_scaler(self.strategy)])
            self._supervisor.on_close(self.updates.close)

    def _count_manual_step(self, updates: UpdateWatcher) -> None:
        """A batch that led to no update is part of a step that goes on. With no backward pass, each is a step."""
        before, self._seen = self._seen, (updates.count(), self._trainer.global_step)
        self._is_between_steps = self._seen != before or not updates.backward_passes
        self._uncounted_steps += self._is_between_steps and self._seen[1] == before[1]

    def _leave_stop_to_recovery(self) -> None:
        """A program's own signal handler may set ``should_stop``, which would mark the run as finished for good."""
        trainer = self._trainer
        if not trainer.should_stop:
            return
        stoppers = (each for each in self._loop.callbacks if is_a(each, "EarlyStopping"))
        has_converged = any(each.stopped_epoch or getattr(each, "stopping_reason_message", None) for each in stoppers)  # type: ignore[attr-defined]
        if not has_converged and self._supervisor.stop_is_asked():
            trainer.should_stop = False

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

    def describe_batch(self) -> str:
        trainer = self._trainer
        if trainer.evaluating or trainer.sanity_checking:
            return f"the validation in epoch {trainer.current_epoch}"
        batch = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        return f"batch {batch} of epoch {trainer.current_epoch} (both counted from 0)"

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
