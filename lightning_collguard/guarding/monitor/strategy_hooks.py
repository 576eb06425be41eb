"""Defines the mixins of a guarded strategy. They mark its waits, loads, saves and steps, and add no collective.

A strategy's class can be swapped only for one with the same layout and metaclass, so at run time each mixin derives
from ``ABC``. For the type checker it derives from the strategy that it is mixed into.
"""

from __future__ import annotations

import os
from abc import ABC
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lightning_collguard.guarding.monitor import monitor
from lightning_collguard.guarding.probes import activity
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track
from lightning_collguard.stragglers import step_hooks

if TYPE_CHECKING:
    from lightning.fabric.strategies import ParallelStrategy as FabricStrategy
    from lightning.pytorch.strategies import ParallelStrategy as TrainerStrategy
else:
    FabricStrategy = TrainerStrategy = ABC

T = TypeVar("T")

SAVE = "save_checkpoint"
LOAD = "load_checkpoint"


class MarksWaits(ABC):  # noqa: B024
    """Marks barriers and loads, for Trainer and Fabric alike. It does nothing while no guard runs."""

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        name = kwargs.get("name", args[0] if args else None)
        label = SAVE if name == "Trainer.save_checkpoint" else f"barrier {str(name)[:60]!r}" if name else "barrier"
        marks = activity.watched()
        if marks is None or any(task.name == label for task in marks.tasks):
            return super().barrier(*args, **kwargs)  # type: ignore[misc]
        with track(Task(label, kind=TaskKind.BARRIER)):
            return super().barrier(*args, **kwargs)  # type: ignore[misc]

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if running := monitor.current():
            running.drift.loaded()
            running.fetches.order.forget()
        with track(Task(LOAD, kind=TaskKind.LOADING, path=checkpoint_path(args, kwargs))):
            return super().load_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def process_dataloader(self, dataloader: T) -> T:
        processed: T = super().process_dataloader(dataloader)  # type: ignore[misc]
        if running := monitor.current():
            running.fetches.add_loader(processed)
        return processed


class MarksTrainerSteps(MarksWaits, TrainerStrategy):  # type: ignore[misc]
    """Marks and times the steps of a Trainer's strategy, which sees all of a step's compute.

    A step that is not sampled goes straight on.
    """

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if (running := monitor.instance) is not None:
            running.activity.begin_step()
            running.drift.fetched(id(self), args[0] if args else kwargs.get("batch"))
        return super().on_train_batch_start(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if (running := monitor.instance) is None or not running.step_timer.measuring:
            return super().training_step(*args, **kwargs)
        return step_hooks.computing(running.step_timer, super().training_step, *args, **kwargs)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (running := monitor.instance) is None:
            return super().optimizer_step(*args, **kwargs)
        # With automatic optimization, the forward pass is in the closure.
        forward_is_done = not getattr(self.lightning_module, "automatic_optimization", True)
        running.drift.before_update(args[0] if args else kwargs.get("optimizer"), self, forward_is_done)
        if not running.step_timer.measuring:
            return super().optimizer_step(*args, **kwargs)
        return step_hooks.computing(running.step_timer, super().optimizer_step, *args, **kwargs)

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        proceed = super().backward
        if not is_dynamo_compiling() and (running := monitor.instance) is not None:
            running.drift.backward_passes += 1
            timer = running.step_timer
            if timer.measuring:
                return step_hooks.backward(timer, closure_loss, timer.section, proceed, closure_loss, *args, **kwargs)
        return proceed(closure_loss, *args, **kwargs)


def checkpoint_path(args: tuple[object, ...], kwargs: dict[str, object]) -> str | None:
    """Return the checkpoint's path among a call's arguments, under any of the names that Lightning gives it."""
    found = (*args, *(kwargs.get(name) for name in ("path", "filepath", "checkpoint_path")))
    return next((str(value) for value in found if isinstance(value, str | os.PathLike)), None)
