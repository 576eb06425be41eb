"""``Recovery``, the callback that saves, stops, rescues and resumes a Trainer."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_collguard.callbacks import CollGuard
from lightning_collguard.compat import launchers, trainer_checkpoints, trainer_steps
from lightning_collguard.compat.callback import AnyCallback
from lightning_collguard.compat.trainer_checkpoints import Load
from lightning_collguard.exact_resume import ExactResume
from lightning_collguard.monitor.shutdown import STOPPED_CODE
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.job import FORMAT, KEY, read_entry
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.recovery.trainer_job import TrainerJob
from lightning_collguard.report import console

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer


class _Fit(NamedTuple):
    """What belongs to one call of ``Trainer.fit``."""

    job: TrainerJob
    supervisor: Supervisor
    undo: ExitStack


class Recovery(AnyCallback):
    """Makes ``trainer.fit`` go on from where it was stopped, pre-empted or ended by a fault. Give it to every rank.

    It resumes from the newest whole checkpoint in ``dirpath``. Between two steps it copies the state to host memory
    now and then, and after a fault it writes the latest such snapshot. On SIGTERM or SIGUSR1 all ranks save at the same
    step and exit with code 85. It adds ``CollGuard()`` and ``ExactResume()``, unless the Trainer has them.

    Args:
        dirpath: A folder or an fsspec URL that no other job writes to.
        every: Save after this many steps, or this ``timedelta``. By default about every 10 minutes.
        snapshot_every: Take a snapshot after this many steps, or this ``timedelta``. By default as often as costs
            0.5% of the time, and at least 10 s apart.
        keep: How many of its checkpoints to keep.
        stop_after: Save and stop before this many seconds, or this ``timedelta``, have passed since this call.
        seed_batches: For the ``ExactResume`` that it adds: make random augmentation resume exactly.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        *,
        every: int | timedelta | None = None,
        snapshot_every: int | timedelta | None = None,
        keep: int = 2,
        stop_after: float | timedelta | None = None,
        seed_batches: bool = False,
    ) -> None:
        self._settings = Settings.parse(dirpath, every, snapshot_every, keep, stop_after)
        self._companions: tuple[Callback, ...] = (
            CollGuard(),
            ExactResume(**{"seed_batches": True} if seed_batches else {}),
        )
        self._fit: _Fit | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**trainer_steps.without_muted(vars(self)), "_fit": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(callback, Recovery) for callback in callbacks) > 1:
            raise ValueError("The Trainer has more than one Recovery callback. Give it one: they would resume twice.")
        guard, exact_resume = self._companions
        if not any(isinstance(callback, ExactResume) for callback in callbacks):
            callbacks.insert(callbacks.index(self) + 1, exact_resume)  # Lightning goes on to call its setup()
        if not any(isinstance(callback, CollGuard) for callback in callbacks):
            callbacks.insert(callbacks.index(self) + 1, guard)
        # Now, whatever the order of the callbacks, so that the guard watches the search for the checkpoint.
        next(callback for callback in callbacks if isinstance(callback, CollGuard)).setup(trainer, pl_module, stage)
        if stage != "fit" or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        job = TrainerJob(trainer)
        supervisor = Supervisor(job, self._settings)
        undo = ExitStack()
        self._fit = _Fit(job, supervisor, undo)
        undo.callback(trainer_checkpoints.choose_checkpoint(trainer, partial(_resume, trainer, supervisor.context)))
        undo.callback(trainer_checkpoints.keep_signal_handlers(trainer))
        undo.callback(trainer_steps.mute(self))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is None:
            return
        job, supervisor, _ = self._fit
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        loop = next(callback for callback in callbacks if isinstance(callback, ExactResume))._loop()
        if loop is None:
            supervisor.context.say(
                "warning: Recovery does not know this Lightning's loops, so it will not save or rescue."
            )
            supervisor.close_after_training()
            return
        job.follow(supervisor, loop)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.job.extras:
            checkpoint[KEY] = {"format": FORMAT, **self._fit.job.extras}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            self._fit.job.loaded_entry = read_entry(checkpoint)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.undo.close()
            fit.supervisor.close_after_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.undo.close()
            fit.supervisor.after_error(exception)
        elif launchers.worker_exit_code(exception) == STOPPED_CODE:
            sys.exit(STOPPED_CODE)  # this is the process that spawned the ranks


def _resume(trainer: Trainer, context: Context, given: object, weights_only: bool | None, load: Load) -> bool:
    """Read the newest whole checkpoint in place of the user's ``ckpt_path``, and return whether there is one."""
    checkpoint, folder = context.start.load_newest(load, weights_only), context.folder
    if checkpoint is None:
        origin = f"ckpt_path {given}" if given else "the beginning"
        context.say(f"{console.relative_to_cwd(folder.dirpath)} holds no checkpoint; starting from {origin}")
        return False
    message = f"resuming from {console.relative_to_cwd(folder.path(checkpoint.name))}"
    if given:
        message += f", and not from ckpt_path {given}, which counts only while dirpath holds no checkpoint"
    if checkpoint.facts.stopped_early:
        trainer.should_stop = True
        message += ". That run was stopped early, so nothing is left to train; use another dirpath to train on"
    context.say(message)
    return True
