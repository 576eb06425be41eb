"""Defines ``Recovery``, the callback that saves, stops, rescues and resumes a Trainer."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from lightning_collguard._internals.compat import launchers, lightning_packages, trainer_checkpoints, trainer_steps
from lightning_collguard._internals.compat.callback import AnyCallback
from lightning_collguard._internals.compat.patches import wrap
from lightning_collguard._internals.compat.trainer_checkpoints import Load
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import log
from lightning_collguard.exit_codes import STOPPED_CODE
from lightning_collguard.guarding.callback import CollGuard
from lightning_collguard.recovery.checkpoints.folder import SaveKind
from lightning_collguard.recovery.job import FORMAT, KEY, read_entry
from lightning_collguard.recovery.run import description, loggers
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.trainer.trainer_job import TrainerJob
from lightning_collguard.report import console
from lightning_collguard.resume.trainer.callback import ExactResume, running_fit
from lightning_collguard.runner import link

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer


_FITS, _RUN = "_collguard_fits", "_collguard_run"
"""A Trainer's attributes for how many calls of ``fit`` it has completed, and for the id of the first one's run."""

_added = itertools.count(1)


class Recovery(AnyCallback):
    """Makes ``trainer.fit`` go on from where it was stopped, pre-empted or ended by a fault. Give it to every rank.

    It resumes from the newest whole checkpoint in ``dirpath``. Between two steps it copies the state to host memory
    now and then, and after a fault it writes the latest such snapshot. On SIGTERM or SIGUSR1 all ranks save at the same
    step and exit with code 85. If the weights turn NaN, it keeps the last good state and ends the job. It adds
    ``CollGuard()`` and ``ExactResume()``, unless the Trainer has them.

    Args:
        dirpath: A folder or an fsspec URL that no other job writes to.
        every: Save after this many steps, or this ``timedelta``. By default about every 10 minutes.
        snapshot_every: Take a snapshot after this many steps, or this ``timedelta``. By default as often as costs
            0.5% of the time, and at least 10 s apart.
        keep: How many of its checkpoints to keep.
        stop_after: Save and stop before this many seconds, or this ``timedelta``, have passed since this call.
        resume: ``"auto"`` goes on only with the run that ``dirpath`` holds, and refuses a job that differs from it.
            ``"always"`` goes on despite differences. ``"never"`` sets the checkpoints aside and starts afresh, except
            when a launcher has restarted this job.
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
        resume: Literal["auto", "always", "never"] = "auto",
        seed_batches: bool = False,
    ) -> None:
        self._settings = Settings.parse(dirpath, every, snapshot_every, keep, stop_after, resume)
        for package in lightning_packages.TRAINERS:
            if hasattr(sys.modules.get(package), "Trainer"):
                _follow_trainers(package)
        self._companions: tuple[Callback, ...] = (
            CollGuard(),
            ExactResume(**{"seed_batches": True} if seed_batches else {}),
        )
        self._fit: TrainerJob | None = None

    @classmethod
    def _for_unchanged_script(cls, dirpath: str) -> Recovery:
        """Return the callback that ``collguard run --recover`` adds. Each later Trainer gets a folder of its own."""
        number = next(_added)
        recovery = cls(dirpath if number == 1 else locations.join(dirpath, f"trainer-{number}"))
        # A script with several Trainers may skip some when it is restarted, and then they no longer match by number.
        has_several = os.path.isdir(locations.join(dirpath, "trainer-2"))
        recovery._settings = replace(recovery._settings, is_added=True, trusts_restarts=not has_several)
        return recovery

    def __getstate__(self) -> dict[str, object]:
        return {**trainer_steps.without_muted(vars(self)), "_fit": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(callback, Recovery) for callback in callbacks) > 1:
            raise ValueError("The Trainer has more than one Recovery callback. Give it one: they would resume twice.")
        missing = [each for each in self._companions if not any(isinstance(own, type(each)) for own in callbacks)]
        after = callbacks.index(self) + 1
        # A new list, since Lightning is going through the old one, which may be the script's own.
        callbacks = trainer.callbacks = [*callbacks[:after], *missing, *callbacks[after:]]  # type: ignore[attr-defined]
        # Even a later guard is set up now, so that it watches the search for the checkpoint.
        for callback in callbacks:
            if isinstance(callback, CollGuard) or callback in missing:
                callback.setup(trainer, pl_module, stage)
        if stage != "fit" or not _is_real_fit(trainer):
            return
        job = self._fit = TrainerJob(trainer, self._settings_for(trainer), self._settings.dirpath)
        undo = job.undo
        undo.callback(trainer_checkpoints.choose_checkpoint(trainer, partial(_resume, trainer, job)))
        undo.callback(trainer_checkpoints.keep_signal_handlers(trainer))
        undo.callback(trainer_steps.mute(self))
        undo.callback(trainer_checkpoints.hide_secrets_in_messages())
        if job.supervisor.context.run.has_begun:
            trainer_checkpoints.keep_saved_config(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit is not None:
            self._fit.on_fit_start(self)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.extras:
            checkpoint[KEY] = {"format": FORMAT, **self._fit.extras}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            self._fit.loaded_entry = read_entry(checkpoint)
            if self._fit.supervisor.context.start.checkpoint is not None:
                trainer_checkpoints.keep_best_scores(trainer, checkpoint)
                self._fit.note_loaded_weights()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.undo.close()
            vars(trainer)[_FITS] = _completed_fits(trainer) + 1
            fit.supervisor.close_after_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        fit, self._fit = self._fit, None
        link.tell_error(exception)
        if fit is not None:
            fit.undo.close()
            if fit.supervisor.context.run.is_accepted:
                fit.supervisor.after_error(exception)
            else:
                fit.supervisor.close()
        elif isinstance(exception, SystemExit) and is_a(exception, "SIGTERMException"):  # its exit code is 0
            exception.code = STOPPED_CODE
            launchers.dismiss_observer()
            if trainer.is_global_zero:
                log("stopping for SIGTERM, before the evaluation has its results. Run the same command to repeat it.")
        elif launchers.worker_exit_code(exception) == STOPPED_CODE:
            sys.exit(STOPPED_CODE)  # this is the process that spawned the ranks

    def _settings_for(self, trainer: Trainer) -> Settings:
        """Each later ``fit`` of one Trainer goes on from memory, so its checkpoints have a folder of their own."""
        settings, done = self._settings, _completed_fits(trainer)
        return replace(settings, dirpath=locations.join(settings.dirpath, f"fit-{done + 1}")) if done else settings


def _completed_fits(trainer: Trainer) -> int:
    return int(vars(trainer).get(_FITS, 0))


def _is_real_fit(trainer: Trainer) -> bool:
    return not (trainer.fast_dev_run or trainer_checkpoints.is_tuning(trainer))  # type: ignore[attr-defined]


@functools.cache
def _follow_trainers(package: str) -> None:
    """Reach each Trainer of ``package`` before a callback's first hook, by when Lightning has opened the loggers."""
    # This is the last call in Trainer.__init__, so it is also reached by a Trainer that is already being made.
    wrap(sys.modules[f"{package}.trainer.setup"], "_init_debugging_flags", _after_init)
    wrap(sys.modules[package].Trainer, "fit", _around_fit)


def _after_init(last_call: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Continue the loggers' earlier run now, since scripts use their loggers between here and ``fit``."""
    last_call(trainer, *args, **kwargs)
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    if len(found := [each for each in callbacks if isinstance(each, Recovery)]) > 1:
        added = [each for each in found if each._settings.is_added]
        has_own = len(added) < len(found)
        # Lightning adds to the script's own list, so one that is used again still holds an earlier Trainer's.
        for each in added if has_own else added[:-1]:
            callbacks.remove(each)
        if added and has_own and trainer.is_global_zero:
            log("note: --recover is ignored, because the script has a Recovery of its own.")
    _adopt_loggers(trainer, needs_checkpoint=True)


def _around_fit(fit: Callable[..., object], trainer: Trainer, *args: Any, **kwargs: Any) -> object:
    """Run ``fit``, and count it. This also runs in the process that spawns the ranks, where no hook does."""
    done, has_recovery = _completed_fits(trainer), _adopt_loggers(trainer, needs_checkpoint=False)
    result = fit(trainer, *args, **kwargs)
    if has_recovery:
        vars(trainer)[_FITS] = done + 1
    return result


def _adopt_loggers(trainer: Trainer, *, needs_checkpoint: bool) -> bool:
    """Return whether the Trainer has a ``Recovery`` that will be at work."""
    recovery = next((each for each in trainer.callbacks if isinstance(each, Recovery)), None)  # type: ignore[attr-defined]
    if recovery is None or not _is_real_fit(trainer):
        return False
    if not _completed_fits(trainer):
        rank = lightning_packages.in_use(lightning_packages.FABRICS, "utilities.rank_zero").rank_zero_only.rank
        loggers.adopt(trainer.loggers, recovery._settings, is_writer=rank == 0, needs_checkpoint=needs_checkpoint)
    return True


def _resume(
    trainer: Trainer, job: TrainerJob, given: object, weights_only: bool | None, load: Load
) -> Callable[[], None] | None:
    """Read the run's newest whole checkpoint in place of the user's ``ckpt_path``, if it has one."""
    context = job.supervisor.context
    run, start = context.run, context.start
    followed = running_fit(trainer)
    described = {**description.of_process(context.ranks.size), **job.describe(), **run.follow_ckpt_path(given)}
    if _completed_fits(trainer):
        described.pop(description.SEED, None)
        described["earlier fit"] = f"run {vars(trainer).get(_RUN)} at step {trainer.global_step}"
    else:
        vars(trainer)[_RUN] = run.record.id
    run.check(described, "class", "shape", "layer", "hparams", "datamodule", "seed", "ckpt_path", "trainer", "earlier")
    checkpoint = start.load_newest(load, weights_only, run.newest_other())
    if followed is None:
        context.ranks.say("warning: Recovery does not know this Lightning's loops, so it will not save or rescue.")
        job.supervisor.close_after_training()
    else:
        job.follow(followed.loop, followed.driver)
    if checkpoint is None:
        origin = (
            f"ckpt_path {given}" if given else "the state in memory" if _completed_fits(trainer) else "the beginning"
        )
        context.ranks.say(
            f"{console.relative_to_cwd(context.folder.dirpath)} holds no checkpoint; starting from {origin}"
        )
        return None
    message = f"{'rolling back to' if run.is_rollback else 'resuming from'} {console.relative_to_cwd(start.path)}"
    if given and locations.absolute(str(given)) != start.path:
        message += f", the run's newest checkpoint, and not from ckpt_path {given}"
    trainer.should_stop = checkpoint.facts.stopped_early
    if checkpoint.facts.stopped_early and checkpoint.kind is SaveKind.FINAL:
        message += ". That run was stopped early, so nothing is left to train; use another dirpath to train on"
    context.ranks.say(message)
    return start.load_again
