"""Hearing of each step without a callback's hooks, each of which costs Lightning some 30 microseconds to call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning_collguard.compat.patches import Undo

_EACH_STEP = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


def mute(callback: Any) -> Undo:
    """Lightning passes over a hook that is not callable. Those that a subclass overrides are kept."""
    base = next(cls for cls in type(callback).__mro__ if cls.__name__ == "Callback")
    idle = [
        name
        for name in _EACH_STEP
        if getattr(type(callback), name) is getattr(base, name) and name not in vars(callback)
    ]
    vars(callback).update(dict.fromkeys(idle))

    def undo() -> None:
        for name in idle:
            vars(callback).pop(name, None)

    return undo


def after_each_batch(trainer: Any, each: Callable[[], None], last: Callable[[], None]) -> Undo:
    """Call ``each`` once a training batch is processed, before any ``on_train_batch_end``; ``last`` too, if it is."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.increment_processed = _Relay(progress, type(progress).increment_processed, (each, last))
    return lambda: vars(progress).pop("increment_processed", None)


class _Relay:
    def __init__(self, progress: Any, increment: Callable[[Any], None], calls: tuple[Callable[[], None], ...]) -> None:
        self._progress, self._increment, self._calls = progress, increment, calls

    def __reduce__(self) -> tuple[Any, ...]:
        return (_Relay, (self._progress, self._increment, ()))

    def __call__(self) -> None:
        self._increment(self._progress)
        if calls := self._calls:
            calls[0]()
            if self._progress.is_last_batch:
                calls[1]()
