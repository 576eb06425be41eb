"""Hears of each Trainer step without a callback's hooks, each of which costs Lightning some 30 microseconds."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from lightning_collguard._internals.compat.patches import Undo

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.loops.progress import _BatchProgress

_EACH_STEP = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


def mute(callback: Callback) -> Undo:
    """Set the per-step hooks that ``callback`` does not override to ``None``, so that Lightning passes over them."""
    base = next(cls for cls in type(callback).__mro__ if cls.__name__ == "Callback")
    unused = [
        name
        for name in _EACH_STEP
        if getattr(type(callback), name) is getattr(base, name) and name not in vars(callback)
    ]
    vars(callback).update(dict.fromkeys(unused))

    def undo() -> None:
        for name in unused:
            vars(callback).pop(name, None)

    return undo


def without_muted(state: dict[str, object]) -> dict[str, object]:
    """Return a callback's attributes without the hooks that :func:`mute` has set, for pickling."""
    return {name: value for name, value in state.items() if value is not None or name not in _EACH_STEP}


def describe_batch(trainer: Trainer) -> str:
    """Name the batch that is being trained on."""
    batch = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    return f"batch {batch} of epoch {trainer.current_epoch} (both counted from 0)"


def after_each_batch(trainer: Trainer, each: Callable[[], None], last: Callable[[], None]) -> Undo:
    """Call ``each`` once a training batch is processed, and ``last`` too after an epoch's last batch.

    Both run before any callback's ``on_train_batch_end``, in which a checkpoint may be saved.
    """
    progress = trainer.fit_loop.epoch_loop.batch_progress
    vars(progress)["increment_processed"] = _IncrementAndNotify(progress, each, last)

    def undo() -> None:
        vars(progress).pop("increment_processed", None)

    return undo


class _IncrementAndNotify:
    """Stands in for ``increment_processed``. A pickled Trainer gets a copy without the two functions."""

    def __init__(
        self, progress: _BatchProgress, each: Callable[[], None] | None = None, last: Callable[[], None] | None = None
    ) -> None:
        self._progress = progress
        self._each = each
        self._last = last

    def __reduce__(self) -> tuple[object, ...]:
        return (_IncrementAndNotify, (self._progress,))

    def __call__(self) -> None:
        progress = self._progress
        type(progress).increment_processed(progress)
        if self._each:
            self._each()
        if self._last and progress.is_last_batch:
            self._last()
