"""The private parts of a Trainer that ``Recovery`` needs: its loading, its signals, and its saving."""

from __future__ import annotations

import logging
import os
import re
from abc import ABC
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import fsspec

from lightning_collguard._internals.compat import lightning_packages, strategies
from lightning_collguard._internals.compat.patches import Undo, mix_into
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.secrets import redact_all

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Load = Callable[[str, bool], None]
"""Reads the checkpoint at a path, with or without ``weights_only``."""
Choose = Callable[[Any, bool | None, Load], Callable[[], None] | None]
"""Is given the ``ckpt_path`` and ``weights_only`` of ``fit``. If it has read another file, it returns how to again."""


class _Loading:
    """Holds functions on the connector, and leaves them behind when a Trainer is pickled."""

    def __init__(self) -> None:
        self.choose: Choose | None = None
        self.is_for_fit = False
        """The checkpoint is the one that ``fit`` starts from, and not a finder's."""
        self.read_again: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return (_Loading, ())


class _FollowsLoading:
    def _restore_modules_and_callbacks(self: Any, *args: Any, **kwargs: Any) -> None:
        self._collguard_loading.is_for_fit = True
        try:
            super()._restore_modules_and_callbacks(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._collguard_loading.is_for_fit = False

    def resume_start(self: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        proceed, loading = super().resume_start, self._collguard_loading  # type: ignore[misc]

        def load(path: str, weights_only: bool) -> None:
            proceed(path, **strategies.load_options(proceed, weights_only))

        if loading.is_for_fit and (choose := loading.choose):
            loading.choose = None
            loading.read_again = choose(checkpoint_path, kwargs.get("weights_only", args[0] if args else None), load)
            if loading.read_again:
                return
        loading.read_again = partial(proceed, checkpoint_path, *args, **kwargs)
        loading.read_again()


def follow_loading(trainer: Trainer) -> _Loading:
    """Remember from now on how the Trainer reads its checkpoints."""
    connector = trainer._checkpoint_connector
    mix_into(connector, _FollowsLoading)
    loading: _Loading = vars(connector).setdefault("_collguard_loading", _Loading())
    return loading


def choose_checkpoint(trainer: Trainer, choose: Choose) -> Undo:
    """Let ``choose`` read a checkpoint, once, when Lightning is about to read ``ckpt_path``.

    A ``LearningRateFinder`` or ``BatchSizeFinder`` runs first, on the state that it had in the first attempt.
    """
    loading = follow_loading(trainer)
    loading.choose = choose
    if finders_of(trainer) and not trainer.strategy.restore_checkpoint_after_setup:
        undo = mix_into(trainer.strategy, _LoadsAfterFitStart)

        def after_finders(*args: Any) -> Callable[[], None] | None:
            undo()
            return choose(*args)

        loading.choose = after_finders
    return partial(setattr, loading, "choose", None)


class _LoadsAfterFitStart(ABC):  # noqa: B024
    restore_checkpoint_after_setup = True


def finders_of(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if is_a(each, "LearningRateFinder", "BatchSizeFinder")]


def is_tuning(trainer: Trainer) -> bool:
    """Whether a ``Tuner`` has made this call of ``fit``."""
    return any(finder._early_exit for finder in finders_of(trainer))


def is_finders_checkpoint(trainer: Trainer) -> bool:
    """Whether the checkpoint that is being loaded is the one with which a finder undoes its trial."""
    return os.path.basename(str(trainer.ckpt_path)).startswith((".lr_find", ".scale_batch_size"))


def load_again(trainer: Trainer, *, with_datamodule: bool) -> None:
    """Put the checkpoint's state back, apart from the loops'. Every rank must call this."""
    if follow_loading(trainer).read_again and trainer.strategy.lightning_restore_optimizer:
        for optimizer in trainer.optimizers:
            optimizer.state.clear()  # so that the device never holds it twice
    connector = trainer._checkpoint_connector
    datamodule = [connector.restore_datamodule] if with_datamodule else []
    load_model_again(
        trainer, then=[*datamodule, connector.restore_callbacks, connector.restore_optimizers_and_schedulers]
    )


def load_model_again(trainer: Trainer, then: Sequence[Callable[[], None]] = ()) -> None:
    """Put the checkpoint's weights back, and call ``then`` while it is still loaded. Every rank must call this."""
    connector, read_again = trainer._checkpoint_connector, follow_loading(trainer).read_again
    if read_again is not None:
        try:
            for step in (read_again, connector.restore_model, *then):
                step()
        finally:
            connector._loaded_checkpoint = {}


def mend_spike_detection(trainer: Any) -> None:
    """Let ``SpikeDetection`` load its state, for which Lightning 2.6 uses an attribute that it does not have."""
    for callback in trainer.callbacks:
        if is_a(callback, "SpikeDetection") and not hasattr(callback, "running"):
            callback.running = callback.running_mean.to(trainer.strategy.root_device)  # it moves only in batch 0


def keep_saved_config(trainer: Any) -> None:
    """Leave an earlier attempt's ``config.yaml`` alone. LightningCLI would raise for it. Every rank must call this."""
    for callback in trainer.callbacks:
        if is_a(callback, "SaveConfigCallback") and getattr(callback, "save_to_log_dir", True):
            filesystem, path = fsspec.core.url_to_fs(os.path.join(trainer.log_dir, callback.config_filename))
            callback.already_saved |= trainer.strategy.broadcast(trainer.is_global_zero and filesystem.exists(path))


def keep_best_scores(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Have each ``ModelCheckpoint`` load its scores from ``checkpoint``, even if its folder has changed."""
    for callback in trainer.checkpoint_callbacks:
        if "dirpath" in (state := checkpoint.get("callbacks", {}).get(callback.state_key, {})):
            old, new = str(state["dirpath"]), getattr(callback, "dirpath", None)
            if old != new and locations.absolute(old) != old:  # it is the same folder, seen from another working one
                state.update(
                    {name: _rebased(value, old, str(new)) for name, value in state.items() if name != "monitor"}
                )
            state["dirpath"] = new


def _rebased(value: object, old: str, new: str) -> object:
    if isinstance(value, dict):
        return {_rebased(path, old, new): score for path, score in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value


def let_checkpoint_be_removed(trainer: Trainer) -> None:
    """``ModelCheckpoint`` never removes the file that was resumed from, though an unbroken run would have."""
    trainer._checkpoint_connector._ckpt_path = None


class _LeavesSignalsAlone:
    def register_signal_handlers(self) -> None:
        """Install no handler. Lightning's would broadcast and save from inside the handler, in the middle of a step."""


def hide_secrets_in_messages() -> Undo:
    """Keep a password in ``dirpath`` out of the lines in which Lightning names the checkpoint that it restores."""

    def clean(record: logging.LogRecord) -> bool:
        record.msg = redact_all(record.msg)
        return True

    logger = lightning_packages.in_use(lightning_packages.FABRICS, "utilities.rank_zero").rank_zero_module.log
    logger.addFilter(clean)
    return lambda: logger.removeFilter(clean)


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
