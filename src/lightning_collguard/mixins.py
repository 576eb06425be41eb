"""What a guarded strategy does differently: it marks its waits, loads and saves. It adds no collective."""

from __future__ import annotations

import os
from abc import ABC
from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from lightning_collguard.monitor import monitor, stopwatch
from lightning_collguard.monitor.activity import Task
from lightning_collguard.monitor.timeline import COMPUTE, Timeline
from lightning_collguard.phases import marked

SAVE, LOAD = "save_checkpoint", "load_checkpoint"


class Marking(ABC):  # noqa: B024  (a strategy's class can be swapped only for one with the same layout and metaclass)
    """Does nothing while no guard runs."""

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("name", args[0] if args else None)
        label = "barrier" if not name else SAVE if name == "Trainer.save_checkpoint" else f"barrier {str(name)[:60]!r}"
        guard = monitor.current()
        if guard is None or any(task.name == label for task in guard.activity.tasks):
            return super().barrier(*args, **kwargs)  # type: ignore[misc]
        with marked(Task(label, kind="wait")):
            return super().barrier(*args, **kwargs)  # type: ignore[misc]

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with marked(Task(LOAD, kind="loading", path=path_in(args, kwargs))):
            return super().load_checkpoint(*args, **kwargs)  # type: ignore[misc]


class Timed(Marking):
    """For a Trainer's strategy, which sees all of a step's compute."""

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> Any:
        if (guard := monitor.current()) is not None:
            guard.activity.begin_step()
        return super().on_train_batch_start(*args, **kwargs)  # type: ignore[misc]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return computing(super().training_step, *args, **kwargs)  # type: ignore[misc]

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        return computing(super().optimizer_step, *args, **kwargs)  # type: ignore[misc]

    def backward(self, closure_loss: Any, *args: Any, **kwargs: Any) -> Any:
        proceed = super().backward  # type: ignore[misc]
        if (timeline := _measuring()) is None:
            return proceed(closure_loss, *args, **kwargs)
        return stopwatch.backward(timeline, closure_loss, proceed, closure_loss, *args, **kwargs)


def computing(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (timeline := _measuring()) is None:
        return work(*args, **kwargs)
    outer, timeline.in_step = timeline.in_step, True
    try:
        return stopwatch.during(timeline, COMPUTE, work, *args, **kwargs)
    finally:
        timeline.in_step = outer


def _measuring() -> Timeline | None:
    guard = None if is_compiling() else monitor.current()
    return guard.activity.timeline if guard is not None and guard.activity.timeline.measuring else None


def path_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The checkpoint's path, under any of the names that Lightning gives it."""
    found = (*args, *(kwargs.get(name) for name in ("path", "filepath", "checkpoint_path")))
    return next((str(value) for value in found if isinstance(value, str | os.PathLike)), None)
