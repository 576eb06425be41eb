"""What a guarded strategy does differently: it marks its waits, loads and saves. It adds no collective."""

from __future__ import annotations

import os
from abc import ABC
from typing import Any

from torch.compiler import is_dynamo_compiling

from lightning_collguard.monitor import monitor
from lightning_collguard.probes import step_hooks
from lightning_collguard.probes.activity import Task, TaskKind, track

SAVE, LOAD = "save_checkpoint", "load_checkpoint"


class Marking(ABC):  # noqa: B024  (a strategy's class can be swapped only for one with the same layout and metaclass)
    """Does nothing while no guard runs."""

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("name", args[0] if args else None)
        label = "barrier" if not name else SAVE if name == "Trainer.save_checkpoint" else f"barrier {str(name)[:60]!r}"
        guard = monitor.current()
        if guard is None or any(task.name == label for task in guard.activity.tasks):
            return super().barrier(*args, **kwargs)  # type: ignore[misc]
        with track(Task(label, kind=TaskKind.BARRIER)):
            return super().barrier(*args, **kwargs)  # type: ignore[misc]

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with track(Task(LOAD, kind=TaskKind.LOADING, path=path_in(args, kwargs))):
            return super().load_checkpoint(*args, **kwargs)  # type: ignore[misc]


class Timed(Marking):
    """For a Trainer's strategy, which sees all of a step's compute. A step that is not sampled goes straight on."""

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> Any:
        if (guard := monitor.instance) is not None:
            guard.activity.begin_step()
        return super().on_train_batch_start(*args, **kwargs)  # type: ignore[misc]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if (guard := monitor.instance) is None or not guard.step_timer.measuring:
            return super().training_step(*args, **kwargs)  # type: ignore[misc]
        return step_hooks.computing(guard.step_timer, super().training_step, *args, **kwargs)  # type: ignore[misc]

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (guard := monitor.instance) is None or not guard.step_timer.measuring:
            return super().optimizer_step(*args, **kwargs)  # type: ignore[misc]
        return step_hooks.computing(guard.step_timer, super().optimizer_step, *args, **kwargs)  # type: ignore[misc]

    def backward(self, closure_loss: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = super().backward  # type: ignore[misc]
        if not is_dynamo_compiling() and (guard := monitor.instance) is not None:
            step_timer = guard.step_timer
            step_timer.gap.begin()
            if step_timer.measuring:
                then = step_timer.section
                return step_hooks.backward(step_timer, closure_loss, then, proceed, closure_loss, *args, **kwargs)
        return proceed(closure_loss, *args, **kwargs)


def path_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The checkpoint's path, under any of the names that Lightning gives it."""
    found = (*args, *(kwargs.get(name) for name in ("path", "filepath", "checkpoint_path")))
    return next((str(value) for value in found if isinstance(value, str | os.PathLike)), None)
