"""``recover``, which saves, stops, rescues and resumes a training loop written with Fabric."""

from __future__ import annotations

import os
from collections.abc import MutableMapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from lightning_collguard.recovery.fabric_job import FabricJob
from lightning_collguard.recovery.folder import Kind
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.report import console
from lightning_collguard.strategy import guard_launched
from lightning_collguard.utils.classes import is_a

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def recover(
    fabric: Fabric,
    state: MutableMapping[str, Any],
    dirpath: str | os.PathLike[str],
    *,
    every: int | timedelta | None = None,
    keep: int = 2,
    stop_after: float | timedelta | None = None,
) -> RecoveryHandle:
    """Load the newest whole checkpoint in ``dirpath`` into ``state``, and look after that state from here on.

    Every rank calls it once, after its modules and optimizers are set up. It saves between two batches of the first
    ``ResumableLoader`` in ``state``. On SIGTERM or SIGUSR1 all ranks save at the same step and exit with code 85. After
    a fault, a surviving rank writes the last finished step from memory. It starts the guard, if that is not running.

    Args:
        fabric: One that has been launched.
        state: What ``fabric.save`` would be given. Keep your counters in it, and advance them right after the update.
        dirpath: A folder or an fsspec URL that no other job writes to.
        every: Also save after this many steps, or this ``timedelta``.
        keep: How many of its checkpoints to keep.
        stop_after: Save and stop before this many seconds, or this ``timedelta``, have passed since this call.

    Raises:
        OSError: ``dirpath`` cannot be written or read.
    """
    if not is_a(fabric, "Fabric"):
        raise TypeError(f"recover() takes a Fabric first, got {fabric!r}. For a Trainer, use the Recovery callback.")
    if not isinstance(state, MutableMapping) or not any(isinstance(value, Module) for value in state.values()):
        raise TypeError(f"state must be a dict that holds the model, as for fabric.save, got {state!r:.200}.")
    settings = Settings.parse(dirpath, every, keep, stop_after)
    if fabric.world_size > 1 and not fabric._launched:
        raise RuntimeError("Call fabric.launch(), and set up the model and the optimizer, before recover().")
    guard_launched(fabric, state.values())
    return RecoveryHandle(FabricJob(fabric, state), settings)


class RecoveryHandle:
    """What :func:`recover` returns. A loop over a ``ResumableLoader`` need not use it."""

    def __init__(self, job: FabricJob, settings: Settings) -> None:
        self.resumed_from: str | None = None
        """The checkpoint that was loaded; ``None`` if ``dirpath`` held none."""
        self._job = job
        self._supervisor = supervisor = Supervisor(job, settings)
        self._loader = next(iter(job.loaders.values()), None)
        self._is_stepped_by_hand = False
        self._updates = 0
        """Those by the last boundary."""
        self._fetched_in: int | None = None
        """The loader's epoch at its last fetch."""
        self._has_batch_since_boundary = False
        try:
            self._resume()
        except BaseException:
            supervisor.close()
            raise
        supervisor.begin_training()
        supervisor.before_last_save = self._note_end
        if self._loader is not None:
            self._loader.before_fetch = self._before_fetch
        else:
            supervisor.at_boundary(job.place)

    def step(self) -> None:
        """Say that a step is complete, with its counters advanced. The job may save here, or stop.

        Every rank must call it after each step, in a loop that has no ``ResumableLoader``, or whose optimizers do not
        all update together. From the first call on, the loader's batches no longer count as steps.
        """
        self._is_stepped_by_hand = True
        self._job.step += 1
        self._at_boundary()

    def save(self) -> str:
        """Save now, and return the checkpoint's path. Every rank must call it, between two steps.

        Raises:
            OSError: The checkpoint could not be written. The earlier ones are untouched.
        """
        is_ahead = not self._is_stepped_by_hand and self._has_stepped()
        self._job.step += is_ahead  # the loader counts this step at its next fetch
        try:
            saved = self._supervisor.save(Kind.MANUAL)
        finally:
            self._job.step -= is_ahead
        if saved.path is None:
            raise OSError(f"The checkpoint was not saved, because {saved.error}.")
        return saved.path

    def _resume(self) -> None:
        supervisor = self._supervisor
        if (checkpoint := supervisor.start.checkpoint) is None:
            folder = console.relative_to_cwd(supervisor.folder.dirpath)
            supervisor.say(f"{folder} holds no checkpoint; starting from the state as it is")
            return
        self.resumed_from = supervisor.folder.path(checkpoint.name)
        supervisor.say(f"resuming from {console.relative_to_cwd(self.resumed_from)}")
        self._job.step = checkpoint.step
        with supervisor.saver.readable(checkpoint) as path:
            self._job.load(path)

    def _has_stepped(self) -> bool:
        """Whether there has been an update since the last boundary, or a gradient scaler has skipped one.

        If updates cannot be seen, each batch counts.
        """
        if self._supervisor.sees_updates:
            return self._supervisor.memory.tracker.count != self._updates or self._job.has_scaled_a_step()
        return self._fetched_in is not None and self._loader is not None and self._fetched_in == self._loader.epoch

    def _before_fetch(self) -> None:
        """Make this a boundary, unless a batch has gone by that led to no update, and so may have left gradients."""
        assert self._loader is not None
        epoch = self._loader.epoch
        has_stepped = not self._is_stepped_by_hand and self._has_stepped()
        self._job.scaler_updates.reset()
        begins_epoch = self._fetched_in != epoch
        self._has_batch_since_boundary |= not begins_epoch and not self._is_stepped_by_hand
        self._fetched_in = epoch
        if has_stepped:
            self._job.step += 1
            self._at_boundary(is_routine=not begins_epoch)
        elif begins_epoch and not self._has_batch_since_boundary and not self._is_stepped_by_hand:
            self._at_boundary(is_routine=False)

    def _at_boundary(self, *, is_routine: bool = True) -> None:
        self._updates = self._supervisor.memory.tracker.count
        self._has_batch_since_boundary = False
        self._supervisor.at_boundary(self._job.place, is_routine=is_routine)

    def _note_end(self) -> None:
        """If the loop has run through its last epoch, let the final checkpoint say so."""
        if self._loader is not None and self._fetched_in not in (None, self._loader.epoch):
            self._job.step += not self._is_stepped_by_hand and self._has_stepped()
            self._supervisor.note_end(self._job.place())
