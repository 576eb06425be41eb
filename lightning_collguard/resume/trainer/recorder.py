"""Records, as the fit loop runs, the place from which a checkpoint made now should resume."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.position import Position
from lightning_collguard.resume.rng import RngStates, capture_global
from lightning_collguard.resume.saving import is_called_from
from lightning_collguard.resume.state import Counters, NextAction, ResumeState
from lightning_collguard.resume.tracked_loaders import TrackedLoaders
from lightning_collguard.resume.trainer import fit_loop
from lightning_collguard.resume.trainer.fit_loop import FitLoopAdapter, Proceed, StepState
from lightning_collguard.resume.trainer.working_state import WorkingState

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

T = TypeVar("T")

_MID_ACCUMULATION = (
    "the checkpoint was saved between two optimizer steps, and holds no accumulated gradients. "
    "Training goes back to the last optimizer step, and repeats the batches since"
)
_MID_STEP = "the checkpoint was saved inside a training step, so that step may be partly repeated or left unfinished"


@dataclass(slots=True)  # not frozen, which would make each one three times as slow to create
class _ResumePoint:
    """Describes a moment at which the loop can be restarted. One is taken before every optimizer step."""

    counters: Counters
    global_step: int
    rng: RngStates
    positions: list[Callable[[], Position]]
    """The result of each tracker's ``mark``."""
    cycled: list[bool]
    loader_setup_epoch: int
    rng_at_loader_setup: RngStates | None
    validation_setup: dict[str, Any] | None


class PositionRecorder:
    """Follows the fit loop's events, and returns the :class:`ResumeState` for a checkpoint at any moment.

    The loop cannot be restarted in the middle of an optimizer step, a validation or an epoch's start. So before each of
    those the recorder takes a resume point, and a checkpoint saved inside it resumes from there. The event methods
    are those of ``fit_loop.Listener``.
    """

    def __init__(self, trainer: Trainer, loop: FitLoopAdapter, loaders: TrackedLoaders) -> None:
        self.working = WorkingState(trainer)
        self.rng_at_epoch_start: list[RngStates] = []
        self.validation_setup: dict[str, Any] | None = {}
        self.validation_workers_are_due = False
        """The interrupted run had persistent validation workers, which this one has yet to start."""
        self._trainer = trainer
        self._loop = loop
        self._loaders = loaders
        self._loader_setup_epoch = 0
        self._rng_at_loader_setup: RngStates | None = None
        self._stage = NextAction.EPOCH_START
        self._in_batch = False
        self._data_exhausted = False
        self._before_stage: _ResumePoint | None = None
        """The point before the epoch's start or the validation that is under way."""
        self._before_step: _ResumePoint | None = None
        """The point before the first batch of the optimizer step that is under way."""
        self._before_stop: _ResumePoint | None = None
        """The point after the batch that set ``should_stop``."""
        self._frozen: ResumeState | None = None
        """What every checkpoint gets while the loop's own position means nothing."""

    def resume_state(self) -> ResumeState | None:
        """Return the state for a checkpoint made now; ``None`` before there are loaders."""
        if self._frozen is not None or not self._loaders.trackers:
            return self._frozen
        if self._stage in (NextAction.EPOCH_START, NextAction.PLATEAU_SCHEDULERS) or self._before_step is None:
            return self._to_state(self._before_stage or self._point(self._stage), [])

        step_state = self._loop.step_state if self._in_batch else StepState.PROCESSED
        reasons = [_MID_STEP] if step_state is StepState.STARTED else []
        batches_begun = self._loop.counters(NextAction.BATCH).total_batches - self._before_step.counters.total_batches
        still_fetching = self._in_batch and batches_begun == 0
        batch_unfinished = step_state is not StepState.PROCESSED
        optimizer_has_stepped = self._trainer.global_step != self._before_step.global_step
        if optimizer_has_stepped or not (batch_unfinished or still_fetching or self._loop.accumulating):
            return self._to_state(self._before_stage or self._point(self._stage), reasons)
        if batches_begun - int(batch_unfinished) > 0:
            reasons.insert(0, _MID_ACCUMULATION)
        return self._to_state(self._before_step, reasons)

    def freeze(self, state: ResumeState | None) -> None:
        """Give ``state`` to every checkpoint until the next epoch's start. ``None`` gives the loop's own again."""
        self._frozen = state

    def stop(self) -> None:
        """Freeze at the present position. What the process does after training has stopped is no part of the run."""
        with warn_on_error("cannot note where training stopped, so later checkpoints will resume inexactly"):
            self.freeze(self.resume_state())

    def restart_in(self, stage: NextAction) -> None:
        """Note that a resume has put the loop inside an epoch, before ``stage``."""
        self._stage = stage

    # The loop's events

    def make_loaders(self, proceed: Proceed) -> None:
        self._loader_setup_epoch = self._trainer.current_epoch
        self._rng_at_loader_setup = capture_global()
        proceed()
        self._note_rng_before_hooks()  # a reload comes between the epoch's start and its hooks

    def start_epoch(self, proceed: Proceed) -> None:
        self._frozen = None
        self._before_stop = None
        self._before_step = None
        self._data_exhausted = False
        self._before_stage = self._point(NextAction.EPOCH_START)
        self._stage = NextAction.EPOCH_START
        self._note_rng_before_hooks()
        with self.working.starting_epoch():
            proceed()

    def run_batch(self, proceed: Proceed) -> None:
        first_tracker = self._loaders.trackers[0]
        if not self._loop.accumulating or self._before_step is None:
            self._before_step = point = self._point(NextAction.BATCH)
            if not self._loop.step_does_own_fetching:  # then nothing is drawn between here and the first fetch
                first_tracker.reuse_rng(point.rng)
        may_be_repeated = self._loop.next_fetch_is_early_or_last
        for tracker in self._loaders.trackers:
            tracker.expect_fetch(may_be_repeated=may_be_repeated)
        self._stage = NextAction.VALIDATION  # what comes next for a checkpoint from on_train_batch_end
        self._before_stage = None
        self._in_batch = True
        try:
            proceed()
        except StopIteration:
            self._in_batch = False
            self._data_exhausted = True
            raise
        finally:
            first_tracker.reuse_rng(None)
        self._in_batch = False  # after any other error it stays set, for a checkpoint from on_exception

    def end_batch(self, proceed: Proceed) -> None:
        # Lightning validates once more before it stops, which a run that had not stopped would not have done.
        self._before_stop = self._point(self._stage) if self._trainer.should_stop else None
        try:
            proceed()
        finally:
            if self._before_stage is None:  # otherwise a validation was interrupted, and is still due
                self._stage = NextAction.BATCH

    def make_validation_loaders(self, proceed: Proceed) -> None:
        before = {"epoch": self._trainer.current_epoch, "rng": capture_global()}
        proceed()
        if self._loop.validation_loaders:
            self.validation_setup = {**before, "reloaded_in": self._loop.validation_reloaded_in}

    def validate(self, proceed: Callable[[], T]) -> T:
        if self._trainer.sanity_checking:
            return proceed()
        self._before_stage = self._point(NextAction.VALIDATION)
        with self.working.validating():
            return proceed()

    def end_validation(self, proceed: Proceed) -> None:
        if not self._trainer.sanity_checking:
            self._stage = NextAction.AFTER_VALIDATION
            self._before_stage = None
        proceed()

    def end_epoch(self, proceed: Proceed) -> None:
        if not self._loop.all_batches_begun and not self._data_exhausted:  # max_steps or should_stop has cut it short
            self._before_stage = self._before_stop or self._before_stage
            self.stop()
        # Lightning counts the epoch as done before its first hook, so a checkpoint from a hook is of the next epoch.
        self._stage = NextAction.PLATEAU_SCHEDULERS
        self._before_stage = None
        try:
            proceed()
        finally:
            self._stage = NextAction.EPOCH_START

    def end_fit(self, proceed: Proceed) -> None:
        self.stop()
        if self._frozen is not None:
            rng, working = capture_global(self._trainer.strategy.root_device), self.working.capture(is_settled=True)
            at_end = {"epoch": self._trainer.current_epoch, "rng": rng, "working": working}
            self._frozen = replace(self._frozen, at_end=at_end)
        proceed()

    def _note_rng_before_hooks(self) -> None:
        if self._loop.has_epoch_start_hooks():
            self.rng_at_epoch_start = self._loaders.capture_all_generators(self._trainer.strategy.root_device)

    def _point(self, stage: NextAction) -> _ResumePoint:
        """Return the present moment, as one at which ``stage`` comes next."""
        counters, prefetched = self._loop.counters(stage), self._loop.has_prefetched
        return _ResumePoint(
            counters=counters,
            global_step=self._trainer.global_step,
            rng=capture_global(self._trainer.strategy.root_device),
            positions=[
                each.mark(prefetched=prefetched, pass_ended=counters.pass_ended) for each in self._loaders.trackers
            ],
            cycled=self._loop.cycled,
            loader_setup_epoch=self._loader_setup_epoch,
            rng_at_loader_setup=self._rng_at_loader_setup,
            validation_setup=self.validation_setup,
        )

    def _to_state(self, point: _ResumePoint, inexact_reasons: list[str]) -> ResumeState:
        """Work out all that a checkpoint needs to resume from ``point``."""
        counters = point.counters
        if counters.stage is NextAction.PLATEAU_SCHEDULERS and not counters.is_last_batch:
            # Lightning steps no scheduler for an epoch whose data ran out early.
            counters = replace(counters, stage=NextAction.EPOCH_START)
        # ModelCheckpoint saves through its _save_checkpoint(), when none of the user's code is under way.
        is_users_own_save = is_called_from("save_checkpoint") and not is_called_from("_save_checkpoint")
        unsaved = [
            checkpointer.state_key
            for checkpointer in self._loop.model_checkpoints
            if not fit_loop.has_saved_at(checkpointer, self._trainer.global_step)
        ]
        has_workers = any(map(torch_loader.has_live_workers, self._loop.validation_loaders))
        return ResumeState(
            counters=counters,
            positions=[get_position() for get_position in point.positions],
            rng=point.rng,
            loader_setup_epoch=point.loader_setup_epoch,
            rng_at_loader_setup=point.rng_at_loader_setup,
            cycled=point.cycled,
            validation_workers_alive=has_workers or self.validation_workers_are_due,
            validation_setup=point.validation_setup,
            rng_at_epoch_start=self.rng_at_epoch_start if counters.in_epoch else [],
            working=self.working.capture(
                is_settled=not (is_users_own_save or self._trainer.interrupted),
                repeats_validation=counters.stage is NextAction.VALIDATION,
                has_sums=point.counters.stage is not NextAction.EPOCH_START,
            ),
            unsaved_checkpointers=unsaved,
            inexact_reasons=inexact_reasons,
        )
