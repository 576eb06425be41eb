"""Defines ``recover``, which saves, stops, rescues and resumes a training loop written with Fabric."""

from __future__ import annotations

import os
from collections.abc import MutableMapping
from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from torch.nn import Module

from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.guarding.monitor import monitor
from lightning_collguard.guarding.strategy import guard_launched
from lightning_collguard.recovery.checkpoints.folder import SaveKind
from lightning_collguard.recovery.fabric.fabric_job import FabricJob
from lightning_collguard.recovery.fabric.fabric_loop import LoopWatcher
from lightning_collguard.recovery.fabric.flat_state import flattened
from lightning_collguard.recovery.job import StateDict
from lightning_collguard.recovery.run import loggers
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.report import console
from lightning_collguard.runner import link

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def recover(
    fabric: Fabric,
    state: MutableMapping[str, Any],
    dirpath: str | os.PathLike[str],
    *,
    every: int | timedelta | None = None,
    snapshot_every: int | timedelta | None = None,
    keep: int = 2,
    stop_after: float | timedelta | None = None,
    resume: Literal["auto", "always", "never"] = "auto",
    weights_only: bool | None = None,
) -> RecoveryHandle:
    """Load the newest whole checkpoint in ``dirpath`` into ``state``, and look after that state from here on.

    Every rank calls it once, after its modules and optimizers are set up. Between two steps it copies ``state`` to host
    memory now and then, and after a fault it writes the latest such snapshot. On SIGTERM or SIGUSR1 all ranks save at
    the same step and exit with code 85. It starts the guard, if that is not running.

    Args:
        fabric: One that has been launched.
        state: What ``fabric.save`` would be given. Keep your counters in it, and advance them before the next fetch.
        dirpath: A folder or an fsspec URL that no other job writes to.
        every: Save after this many steps, or this ``timedelta``. By default about every 10 minutes.
        snapshot_every: Take a snapshot after this many steps, or this ``timedelta``. By default as often as costs
            0.5% of the time, and at least 10 s apart.
        keep: How many of its checkpoints to keep.
        stop_after: Save and stop before this many seconds, or this ``timedelta``, have passed since this call.
        resume: ``"auto"`` goes on only with the run that ``dirpath`` holds, and refuses a job that differs from it.
            ``"always"`` goes on despite differences. ``"never"`` sets the checkpoints aside and starts afresh, except
            when a launcher has restarted this job.
        weights_only: ``False`` unpickles any checkpoint, and ``True`` only tensors and plain values. By default a
            checkpoint may hold other objects only if it is local, and no other user could have written it.

    Raises:
        OSError: ``dirpath`` cannot be written or read, or its checkpoint is not safe to load.
        RuntimeError: ``dirpath`` holds another run, or another job is using it.
    """
    if not is_a(fabric, "Fabric"):
        raise TypeError(f"recover() takes a Fabric first, got {fabric!r}. For a Trainer, use the Recovery callback.")
    state = flattened(state) if isinstance(state, MutableMapping) else state
    if not isinstance(state, MutableMapping) or not any(isinstance(value, Module) for value in state.values()):
        raise TypeError(f"state must be a dict that holds the model, as for fabric.save, got {state!r:.200}.")
    settings = Settings.parse(dirpath, every, snapshot_every, keep, stop_after, resume)
    if weights_only is not None and not isinstance(weights_only, bool):
        raise TypeError(f"weights_only must be True, False or None, got {weights_only!r}.")
    if fabric.world_size > 1 and not fabric._launched:
        raise RuntimeError("Call fabric.launch(), and set up the model and the optimizer, before recover().")
    _adopt_loggers(fabric, settings)
    guard_launched(fabric, state.values())
    return RecoveryHandle(FabricJob(fabric, state), settings, weights_only)


def _adopt_loggers(fabric: Fabric, settings: Settings) -> None:
    """Point the loggers at the earlier attempts' run. A guard that has begun to report in a new version moves too."""
    running = monitor.current()
    guarded = (running.sessions[-1].paths.loggers or ()) if running else ()
    was_unread = bool(guarded) and getattr(guarded[0], "_version", 0) is None
    if loggers.adopt(fabric.loggers, settings, is_writer=fabric.is_global_zero) and running and guarded:
        running.follow_moved_loggers(is_old_folder_unused=was_unread and fabric.is_global_zero)


class RecoveryHandle:
    """Lets a loop mark its steps, and save. A loop over a ``ResumableLoader`` need not use it, unless it is told to."""

    def __init__(self, job: FabricJob, settings: Settings, weights_only: bool | None) -> None:
        self.resumed_from: str | None = None
        """The checkpoint that was loaded; ``None`` if ``dirpath`` held none."""
        try:
            with ExitStack() as on_failure:
                self._supervisor = supervisor = Supervisor(job, settings)
                on_failure.callback(supervisor.close)
                supervisor.begin_training(self._resume(job, weights_only))
                on_failure.pop_all()
        except Exception as error:
            link.tell_error(error)
            raise
        self._loop = LoopWatcher(job, supervisor)

    def step(self) -> None:
        """Say that a step is complete, with its counters advanced. The job may take a snapshot here, save, or stop.

        Every rank must call it after the same steps, in a loop that has no ``ResumableLoader``, or that reads ahead.
        From the first call on, the loader's batches no longer count as steps.
        """
        self._loop.step_by_hand()

    def save(self) -> str:
        """Save now, and return the checkpoint's path. Every rank must call it, between two steps.

        Raises:
            OSError: The checkpoint could not be written. The earlier ones are untouched.
        """
        self._loop.before_own_save()
        outcome = self._supervisor.save(SaveKind.MANUAL)
        if outcome.path is None:
            raise OSError(f"The checkpoint was not saved, because {outcome.refusal}.")
        return outcome.path

    def _resume(self, job: FabricJob, weights_only: bool | None) -> StateDict:
        """Load the newest whole checkpoint, and return its entry."""
        context = self._supervisor.context
        for loader in job.loaders:
            loader.position.forget_earlier_passes()
        context.run.check(job.describe(), "class", "shape", "layer", "state", "seed", "optimizer", "loader")
        checkpoint = context.start.load_newest(job.read, weights_only)
        context.run.accept(checkpoint.step if checkpoint else 0, [])
        if checkpoint is None:
            folder = console.relative_to_cwd(context.folder.dirpath)
            context.ranks.say(f"{folder} holds no checkpoint; starting from the state as it is")
            return {}
        self.resumed_from = context.start.path
        context.ranks.say(f"resuming from {console.relative_to_cwd(self.resumed_from)}")
        job.step = checkpoint.step
        for loader in job.loaders:
            loader.position.on_next_load(ends_epoch=checkpoint.facts.epoch_is_over)
        return job.load_rest(self.resumed_from)
