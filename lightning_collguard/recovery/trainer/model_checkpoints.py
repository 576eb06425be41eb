"""Follows the saves of a Trainer's ``ModelCheckpoint`` callbacks, so that a restart can resume from their files."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from lightning_collguard._internals.compat.patches import mix_into, wrap
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.recovery.snapshots import finite
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.recovery.trainer.earlier_files import EarlierFiles
from lightning_collguard.report import console
from lightning_collguard.resume import rng, serialization
from lightning_collguard.resume.trainer.fit_loop import FitLoopAdapter
from lightning_collguard.resume.trainer.working_state import WorkingState, is_library_code

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

_followers: dict[int, ModelCheckpoints] = {}
"""Each followed callback's follower, by the callback's ``id``. An attribute would be pickled with the callback."""


class ModelCheckpoints:
    """Tells the supervisor of each file, and whether a resume from it would be exact. If not, ``Recovery`` saves.

    A file is exact if it holds all that had happened when Lightning's loop went on. That is the last full save in a
    batch's, a validation's or an epoch's end, unless a later hook changes the state.
    """

    def __init__(
        self, trainer: Trainer, loop: FitLoopAdapter, supervisor: Supervisor, working: WorkingState, first_dirpath: str
    ) -> None:
        self._trainer, self._loop, self._supervisor, self._working = trainer, loop, supervisor, working
        self.earlier = EarlierFiles(first_dirpath, self.files() if trainer.is_global_zero else ())
        self._path: str | None = None
        self._is_exact = self._matters = False
        self._undo_watch, undo = ExitStack(), ExitStack()
        for checkpointer in loop.model_checkpoints:
            _followers[id(checkpointer)] = self
            undo.callback(_followers.pop, id(checkpointer), None)
            undo.callback(mix_into(checkpointer, _ReportsFiles))
        undo.push(self._undo_watch)
        supervisor.on_close(undo.close)

    def files(self) -> list[str]:
        """Return the files that the callbacks know of."""
        known = (
            (each.best_model_path, each.last_model_path, *each.best_k_models) for each in self._loop.model_checkpoints
        )
        return [str(path) for paths in known for path in paths if path]

    def around_save(self, checkpointer: ModelCheckpoint, path: str, save: Callable[[], None]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        hook = module._current_fx_name or ""
        context = self._supervisor.context
        if path in self.earlier.paths and path != checkpointer.last_model_path:
            context.ranks.say_once(
                f"note: this fit overwrites {console.relative_to_cwd(path)}. If the script is run again, any code that "
                "reads it between the fits gets the new file. To avoid that, put {step} in ModelCheckpoint's filename."
            )
        context.run.note_other(path, context.job.step)
        save()
        self._path = path
        self._matters |= checkpointer.monitor is not None or not checkpointer.save_weights_only
        callbacks = self._loop.callbacks
        later = callbacks[callbacks.index(checkpointer) :]
        self._is_exact = (
            module.automatic_optimization
            and not (checkpointer.save_weights_only or self._loop.accumulating)
            and not is_a(trainer.strategy.checkpoint_io, "AsyncCheckpointIO")
            and hook in ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
            and all(is_library_code(getattr(each, hook)) for each in later if getattr(each, hook))
        )
        self._undo_watch.close()
        if self._is_exact and hook != "on_train_epoch_end" and not is_library_code(getattr(module, hook)):
            self._undo_watch.callback(wrap(module, hook, self._around_later_hook))

    def around_removal(self, path: str, remove: Callable[[], None]) -> None:
        self.earlier.keep(path)
        remove()
        self._supervisor.context.run.forget_other(path)

    def after_event(self) -> None:
        """Settle any save in the part of the loop that has just run."""
        if self._path is None:
            return
        trainer, path, matters = self._trainer, self._path, self._matters
        self._path, self._matters = None, False
        self._undo_watch.close()
        is_last = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if not is_last and not 0 <= (trainer.max_epochs or 0) <= trainer.current_epoch:  # the final save follows
            is_exact = all(self._supervisor.context.ranks.gather(self._is_exact))
            self._supervisor.after_other_save(path if is_exact else None, must_save=matters and not is_exact)

    def _around_later_hook(self, hook: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """See whether the module's hook changes the state. What it keeps for its own save hook cannot be compared."""
        self._undo_watch.close()
        before = self._fingerprint()
        result = hook(*args, **kwargs)
        module = self._trainer.lightning_module
        has_own_state = not is_library_code(module.on_save_checkpoint) or any(
            type(each).get_extra_state is not Module.get_extra_state for each in module.modules()
        )
        self._is_exact = not has_own_state and before == self._fingerprint()
        return result

    def _fingerprint(self) -> bytes:
        trainer, module = self._trainer, self._trainer.lightning_module
        return serialization.pack(
            [
                finite.digest([*module.parameters(), *module.buffers()]),
                repr([{**group, "params": None} for each in trainer.optimizers for group in each.param_groups]),
                rng.capture_global(trainer.strategy.root_device),
                {**self._working.capture(is_settled=True), "changed": None, "latest": None},
            ]
        )


class _ReportsFiles:
    def _save_checkpoint(self: Any, trainer: Trainer, filepath: str, *args: Any, **kwargs: Any) -> None:
        save = partial(super()._save_checkpoint, trainer, filepath, *args, **kwargs)  # type: ignore[misc]
        if follower := _followers.get(id(self)):
            follower.around_save(self, str(filepath), save)
        else:
            save()

    def _remove_checkpoint(self: Any, trainer: Trainer, filepath: str) -> None:
        remove = partial(super()._remove_checkpoint, trainer, filepath)  # type: ignore[misc]
        if follower := _followers.get(id(self)):
            follower.around_removal(str(filepath), remove)
        else:
            remove()
