"""Describes a Trainer's ``fit`` to the supervisor, and tells it of each boundary."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch.nn import Module
from torch.optim import Optimizer

from lightning_collguard.compat import strategies, trainer_checkpoints
from lightning_collguard.compat.fit_loop import FitLoopAdapter, Proceed, StepState
from lightning_collguard.exact_resume import ExactResume
from lightning_collguard.recovery.folder import Kind
from lightning_collguard.recovery.job import Contents, Place, StateDict
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.resume import state
from lightning_collguard.resume.recorder import PositionRecorder
from lightning_collguard.resume.state import ResumeState

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.strategies import Strategy

T = TypeVar("T")

_MODEL = "model"
_DATAMODULE = "the data module"


class TrainerJob:
    """A :class:`~lightning_collguard.recovery.job.Job`. Most of it works only after :meth:`follow`."""

    _supervisor: Supervisor
    _loop: FitLoopAdapter
    _recorder: PositionRecorder
    _counters: trainer_checkpoints.LoopCounters

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._sources: dict[str, Callable[[], object]] = {}
        self._callback_keys: dict[str, str] = {}
        """The ``state_key`` of each callback that has state, by its name among the sources."""
        self._optimizers: dict[str, Optimizer] = {}
        self._is_manual = False
        self._last_boundary = (-1, -1)
        """With manual optimization: the steps and batches by the last boundary."""

    def follow(self, supervisor: Supervisor, loop: FitLoopAdapter, recorder: PositionRecorder) -> None:
        """Tell ``supervisor`` of the loop's boundaries from now on. ``ExactResume`` has noted each of them first."""
        self._supervisor = supervisor
        self._loop = loop
        self._recorder = recorder
        self._counters = trainer_checkpoints.LoopCounters(self._trainer)
        self._is_manual = not self._trainer.lightning_module.automatic_optimization
        self._find_sources()
        loop.listen_inside(
            {
                "start_epoch": self._start_epoch,
                "run_batch": self._run_batch,
                "end_batch": self._end_batch,
                "validate": self._validate,
                "end_fit": self._end_fit,
            }
        )

    # The loop's events

    def _start_epoch(self, proceed: Proceed) -> None:
        if self._is_between_steps():
            self._find_sources()
            self._supervisor.at_boundary(self._place_now, is_routine=False)
        proceed()

    def _run_batch(self, proceed: Proceed) -> None:
        if not self._loop.accumulating and self._is_between_steps():
            self._supervisor.at_boundary(self._place_before_step)
        proceed()

    def _end_batch(self, proceed: Proceed) -> None:
        if self._loop.all_batches_begun:
            self._before_other_work()
        proceed()

    def _validate(self, proceed: Callable[[], T]) -> T:
        if not self._loop.accumulating and not self._loop.all_batches_begun:
            self._before_other_work()
        return proceed()

    def _end_fit(self, proceed: Proceed) -> None:
        self._supervisor.save(Kind.FINAL, stopped_early=self._trainer.should_stop)
        self._supervisor.close_after_training()
        proceed()

    def _before_other_work(self) -> None:
        """A checkpoint from here would resume with an epoch's end that lacks the metrics of its batches."""
        if self._is_between_steps():
            self._supervisor.at_boundary(self._place_now, is_routine=False, may_save=False)

    def _is_between_steps(self) -> bool:
        """With manual optimization, a batch that led to no update may have left gradients."""
        if not self._is_manual:
            return True
        steps, batches = self._trainer.global_step, self._trainer.fit_loop.epoch_loop.batch_progress.total.ready
        if steps == self._last_boundary[0] and batches != self._last_boundary[1]:
            return False
        self._last_boundary = (steps, batches)
        return True

    def _place_before_step(self) -> Place:
        return self._place(self._recorder.mark_step())

    def _place_now(self) -> Place:
        now = self._recorder.resume_state()
        assert now is not None
        return self._place(lambda: now)

    def _place(self, to_state: Callable[[], ResumeState]) -> Place:
        counters = (self._trainer.current_epoch, self._counters.note())
        return Place(self._trainer.global_step, lambda: state.encode(to_state()), counters)

    def _find_sources(self) -> None:
        trainer = self._trainer
        self._optimizers = {f"optimizer_{index}": optimizer for index, optimizer in enumerate(trainer.optimizers)}
        configs = trainer.lr_scheduler_configs
        sources: dict[str, Callable[[], object]] = {
            _scheduler_name(index): config.scheduler.state_dict for index, config in enumerate(configs)
        }
        self._callback_keys = {}
        for callback in self._loop.callbacks:
            if _has_own(callback, "state_dict", "Callback"):
                name = type(callback).__name__
                name = callback.state_key if name in sources else name
                sources[name] = callback.state_dict
                self._callback_keys[name] = callback.state_key
        datamodule = trainer.datamodule  # type: ignore[attr-defined]
        if datamodule is not None and _has_own(datamodule, "state_dict", "LightningDataModule"):
            sources[_DATAMODULE] = datamodule.state_dict
        self._sources = sources

    # What the supervisor asks

    @property
    def strategy(self) -> Strategy:
        return self._trainer.strategy

    @property
    def loggers(self) -> Sequence[Logger]:
        return self._trainer.loggers

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def is_validating(self) -> bool:
        return self._trainer.evaluating or self._trainer.sanity_checking

    def describe_batch(self) -> str:
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.current
        if self.is_validating:
            return f"the validation in epoch {self._trainer.current_epoch}"
        return f"batch {batches.completed} of epoch {self._trainer.current_epoch} (both counted from 0)"

    def modules(self) -> Mapping[str, Module]:
        return {_MODEL: self._trainer.lightning_module}

    def wrapped_modules(self) -> Sequence[Module]:
        return [self.strategy.model or self._trainer.lightning_module]

    def optimizers(self) -> Mapping[str, Optimizer]:
        if list(self._optimizers.values()) != self._trainer.optimizers:
            self._find_sources()
        return self._optimizers

    def module_state(self, module: Module) -> StateDict:
        return self.strategy.lightning_module_state_dict()

    def sources(self) -> Mapping[str, Callable[[], object]]:
        return self._sources

    def place_after_update(self, *, all_optimizers: bool) -> Place | None:
        return self.place_after_batch() if self._loop.step_state is StepState.PROCESSED else None

    def place_after_batch(self) -> Place:
        return self._place(self._recorder.mark_after_step())

    def sources_due(self) -> set[str]:
        intervals = ("step", "epoch") if self._loop.all_batches_begun else ("step",)
        return {
            _scheduler_name(index)
            for index, config in enumerate(self._trainer.lr_scheduler_configs)
            if config.interval in intervals and config.frequency == 1 and not config.reduce_on_plateau
            if not self._is_manual
        }

    def save(self, path: str) -> None:
        self._trainer.save_checkpoint(path, weights_only=False)

    def build_checkpoint(self, contents: Contents) -> StateDict:
        trainer, values = self._trainer, contents.values
        epoch, counters = contents.place.counters
        checkpoint: StateDict = {
            "epoch": epoch,
            "global_step": contents.place.step,
            "pytorch-lightning_version": trainer_checkpoints.lightning_version(),
            "state_dict": contents.modules[_MODEL],
            "loops": self._counters.to_state(counters),
            "callbacks": {key: values[name] for name, key in self._callback_keys.items() if values.get(name)},
            "optimizer_states": list(contents.optimizers.values()),
            "lr_schedulers": [values[_scheduler_name(index)] for index in range(len(trainer.lr_scheduler_configs))],
            **trainer_checkpoints.hyperparameters(trainer),
            state.KEY: state.make_entry(contents.positions, trainer.world_size),
        }
        if contents.scaler:
            checkpoint[type(trainer.precision_plugin).__qualname__] = contents.scaler
        if values.get(_DATAMODULE):
            checkpoint[type(trainer.datamodule).__qualname__] = values[_DATAMODULE]  # type: ignore[attr-defined]
        trainer.precision_plugin.on_save_checkpoint(checkpoint)
        for callback in self._loop.callbacks:
            if not isinstance(callback, ExactResume):
                callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
        trainer.lightning_module.on_save_checkpoint(checkpoint)
        return checkpoint

    def take_sharded_part(self, checkpoint: StateDict) -> StateDict:
        optimizers = {f"optimizer_{index}": each for index, each in enumerate(checkpoint.pop("optimizer_states"))}
        return {strategies.sharded_model_key(self.strategy): checkpoint.pop("state_dict"), **optimizers}


def _scheduler_name(index: int) -> str:
    return f"scheduler {index}"


def _has_own(instance: Callback | Any, method: str, base_name: str) -> bool:
    """Whether ``instance`` overrides a method of its base class, of either Lightning package."""
    owner = next(cls for cls in type(instance).__mro__ if method in vars(cls))
    return owner.__name__ != base_name or method in vars(instance)
