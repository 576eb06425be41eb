"""The private parts of a Trainer that ``Recovery`` needs: its loading, its signals, and its saving."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from lightning_collguard.compat import strategies
from lightning_collguard.compat.patches import Undo, mix_into

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Load = Callable[[str, bool], None]
"""Reads the checkpoint at a path, with or without ``weights_only``."""
Resume = Callable[[Any, bool | None, Load], bool]
"""Is given the ``ckpt_path`` and ``weights_only`` of ``fit``, and returns whether it has read another checkpoint."""


class _ResumeSlot:
    """Holds a function on the connector, and leaves it behind when a Trainer is pickled."""

    def __init__(self, resume: Resume | None = None) -> None:
        self.resume = resume

    def __reduce__(self) -> tuple[object, ...]:
        return (_ResumeSlot, ())


class _LoadsChosenPath:
    def resume_start(self: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        proceed = super().resume_start  # type: ignore[misc]
        resume, self._collguard_resume.resume = self._collguard_resume.resume, None

        def load(path: str, weights_only: bool) -> None:
            proceed(path, **strategies.load_options(proceed, weights_only))

        if resume is None or not resume(checkpoint_path, kwargs.get("weights_only", args[0] if args else None), load):
            proceed(checkpoint_path, *args, **kwargs)


def choose_checkpoint(trainer: Trainer, resume: Resume) -> Undo:
    """Let ``resume`` read a checkpoint, once, when Lightning is about to read ``ckpt_path``."""
    connector: Any = trainer._checkpoint_connector
    connector._collguard_resume = _ResumeSlot(resume)
    return mix_into(connector, _LoadsChosenPath)


class _LeavesSignalsAlone:
    def register_signal_handlers(self) -> None:
        """Lightning's handlers would broadcast and save from inside the handler, in the middle of a step."""


def keep_signal_handlers(trainer: Trainer) -> Undo:
    """Keep Lightning from replacing the handlers of SIGTERM and of SLURM's signal."""
    return mix_into(trainer._signal_connector, _LeavesSignalsAlone)


class _HookWatcher:
    """Stands in for a Trainer's profiler, which Lightning enters around each hook."""

    def __init__(self, watch: Callable[[str], AbstractContextManager[object]]) -> None:
        self._watch = watch

    def profile(self, action: str) -> AbstractContextManager[object]:
        name = re.sub(r"^\[\w+\]|\{.*\}", "", action)  # from "[Callback]Saver{'mode': 'min'}.on_save_checkpoint"
        return nullcontext() if name.startswith(("ExactResume.", "Recovery.")) else self._watch(name)


def dump_and_save(trainer: Any, path: str, watch: Callable[[str], AbstractContextManager[object]]) -> None:
    """Do what ``trainer.save_checkpoint(path)`` does before its barrier, with each hook inside ``watch(its name)``."""
    profiler, trainer.profiler = trainer.profiler, _HookWatcher(watch)
    try:
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
    finally:
        trainer.profiler = profiler
    trainer.strategy.save_checkpoint(checkpoint, path, storage_options=None)
