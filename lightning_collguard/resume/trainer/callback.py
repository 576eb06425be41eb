"""Defines ``ExactResume``, the callback that connects a Trainer's saves and loads to the resume package."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_collguard._internals.compat import launchers, trainer_checkpoints, trainer_steps
from lightning_collguard._internals.compat.callback import AnyCallback
from lightning_collguard._internals.store.gather import StoreGather, sole_member, this_member
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.guarding.monitor import session
from lightning_collguard.resume import stored
from lightning_collguard.resume.saving import MAX_GATHER_SECONDS, gather_entry, is_called_from
from lightning_collguard.resume.state import ResumeState
from lightning_collguard.resume.trainer import fit_loop
from lightning_collguard.resume.trainer.driver import ResumeDriver

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_SHARE_OF_STRATEGY_TIMEOUT = 0.25
"""Ranks that have sent their state wait in their next collective, whose timeout must outlast rank 0's wait."""


class FollowedFit(NamedTuple):
    """Holds what belongs to one call of ``Trainer.fit``."""

    driver: ResumeDriver
    gather: StoreGather
    loop: fit_loop.FitLoopAdapter


class ExactResume(AnyCallback):
    """Makes a resumed run see the batches and random numbers that the interrupted one would have seen.

    Give it to the Trainer on every rank, both in the run that saves and in the one that resumes. It adds no
    collective: in a save, rank 0 waits up to 10 s for the other ranks' state.

    Args:
        replay: Load every skipped sample, so that random augmentation in loader workers draws the same numbers too.
        seed_batches: Seed the generators before each batch is made, from the run's seed, the epoch, the rank and the
            batch. Random augmentation then resumes exactly, and no skipped sample is loaded for it.
    """

    _muted: tuple[str, ...] = ()
    """The hooks that are set to ``None`` on this object while a ``fit`` runs."""

    def __init__(self, *, replay: bool = False, seed_batches: bool = False) -> None:
        for name, value in (("replay", replay), ("seed_batches", seed_batches)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}.")
        self._replay = replay
        self._seed_batches = seed_batches
        self._run: FollowedFit | None = None
        """The latest ``fit``. It outlives that call, for a checkpoint that is saved afterwards."""
        self._undo: ExitStack | None = None
        """It is set while a ``fit`` runs."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to a running ``fit``: its state, and the hooks that were muted for it."""
        attributes = {name: value for name, value in vars(self).items() if name not in self._muted}
        return {**attributes, "_run": None, "_undo": None, "_muted": ()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit" or _first_callback(trainer) is not self:
            return
        self._detach()
        self._run = None
        with warn_on_error("ExactResume does not know this Lightning's loops, so resumes will be Lightning's own"):
            self._attach(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._detach()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._run is not None and self._undo is not None:
            self._run.driver.recorder.stop()
            self._detach()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        trainer_checkpoints.mend_spike_detection(trainer)
        if self._run is not None and self._undo is not None and "loops" in checkpoint:
            self._run.driver.load(checkpoint.get(stored.KEY))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._run is None:
            return
        with warn_on_error("cannot keep the loaders' state in checkpoints, so they will resume inexactly"):
            own_state = self._run.driver.recorder.resume_state()
            if own_state is not None:
                checkpoint[stored.KEY] = _gather_entry(trainer, self._run.gather, own_state)

    def _attach(self, trainer: Trainer) -> None:
        loop = fit_loop.FitLoopAdapter(trainer)
        trainer_checkpoints.follow_loading(trainer)
        # Lightning's barrier after the setup hooks is the one that a gather needs before its first use.
        gather = StoreGather("fit", this_member() if session.is_parallel(trainer.strategy) else sole_member())
        driver = ResumeDriver(trainer, loop, gather, replay=self._replay, seed_batches=self._seed_batches)
        self._run = FollowedFit(driver, gather, loop)
        self._undo = ExitStack()
        self._undo.callback(driver.loaders.release)
        self._undo.callback(loop.listen(driver))
        own_attributes = set(vars(self))
        self._undo.callback(trainer_steps.mute(self))
        self._muted = tuple(vars(self).keys() - own_attributes)

    def _detach(self) -> None:
        undo = self._undo
        self._undo = None
        if undo is not None:
            undo.close()
        self._muted = ()


def running_fit(trainer: Trainer) -> FollowedFit | None:
    """Return the ``fit`` that the Trainer's ``ExactResume`` follows; ``None`` if it follows none."""
    callback = _first_callback(trainer)
    return callback._run if callback._undo is not None else None


def _first_callback(trainer: Trainer) -> ExactResume:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]  # a connector sets it
    return next(callback for callback in callbacks if isinstance(callback, ExactResume))


def _gather_entry(trainer: Trainer, gather: StoreGather, own_state: ResumeState) -> dict[str, object]:
    """Return the checkpoint's entry. On rank 0 it holds the state of every rank that joins the save in time."""
    strategy_timeout = launchers.strategy_timeout(trainer.strategy) or math.inf
    timeout = min(MAX_GATHER_SECONDS, strategy_timeout * _SHARE_OF_STRATEGY_TIMEOUT)
    # Every rank calls save_checkpoint(). The other way here is dump_checkpoint(), which one rank may call alone.
    series = "save" if is_called_from("save_checkpoint", ".trainer.trainer") else "dump"
    moment = f"{trainer.global_step}/{own_state.counters.epoch}/{own_state.counters.stage.name}"
    return gather_entry(gather, series, moment, own_state, timeout, f"at step {trainer.global_step}")
