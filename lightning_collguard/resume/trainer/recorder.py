"""Records, as the fit loop runs, the place from which a checkpoint made now should resume."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.position import Position
from lightning_collguard.resume.rng import RngStates, capture_global
from lightning_collguard.resume.saving import is_called_from
from lightning_collguard.resume.state import Counters, NextAction, ResumeState
from lightning_collguard.resume.tracked_loaders import TrackedLoaders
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
    positions: list[Callable[[], Position]]
    """The result of each tracker's ``mark``."""
    make_state: Callable[..., ResumeState]
    """Makes a state with the rest of what was known at that moment, from the fields that only a checkpoint needs."""


class PositionRecorder:
    """Follows the fit loop's events, and returns the :class:`ResumeState` for a checkpoint at any moment.

    The loop cannot be restarted in the middle of an optimizer step, a validation or an epoch's start. So before each of
    those the recorder takes a resume point, and a checkpoint saved inside it resumes from there. ``fit_loop`` says
    what each event is.
    """

    def __init__(self, trainer: Trainer, loop: FitLoopAdapter, loaders: TrackedLoaders) -> None:
        self.working = WorkingState(trainer)
        self.rng_at_epoch_start: list[RngStates] = []
        self.validation_setup: dict[str, Any] | None = {}
        self.validation_workers_are_due = False
        """The interrupted run had persistent validation workers, which this one has yet to start."""
        self.frozen: ResumeState | None = None
        """What every checkpoint gets while the loop's own position means nothing. An epoch's start clears it."""
        self.stage = NextAction.EPOCH_START
        """What the loop does next."""
        self._trainer = trainer
        self._loop = loop
        self._loaders = loaders
        self._loader_setup_epoch = 0
        self._rng_at_loader_setup: RngStates | None = None
        self._in_batch = False
        self._data_exhausted = False
        self._before_stage: _ResumePoint | None = None
        """The point before the epoch's start or the validation that is under way."""
        self._before_step: _ResumePoint | None = None
        """The point before the first batch of the optimizer step that is under way."""
        self._before_stop: _ResumePoint | None = None
        """The point after the batch that set ``should_stop``."""

    def resume_state(self) -> ResumeState | None:
        """Return the state for a checkpoint made now; ``None`` before there are loaders."""
        if self.frozen is not None or not self._loaders.trackers:
            return self.frozen
        if self.stage in (NextAction.EPOCH_START, NextAction.PLATEAU_SCHEDULERS) or self._before_step is None:
            return self._to_state(self._before_stage or self._point(self.stage), [])

        step_state = self._loop.step_state if self._in_batch else StepState.PROCESSED
        reasons = [_MID_STEP] if step_state is StepState.STARTED else []
        batches_begun = self._loop.counters(NextAction.BATCH).total_batches - self._before_step.counters.total_batches
        still_fetching = self._in_batch and batches_begun == 0
        batch_unfinished = step_state is not StepState.PROCESSED
        optimizer_has_stepped = self._trainer.global_step != self._before_step.global_step
        if optimizer_has_stepped or not (batch_unfinished or still_fetching or self._loop.accumulating):
            return self._to_state(self._before_stage or self._point(self.stage), reasons)
        if batches_begun - int(batch_unfinished) > 0:
            reasons.insert(0, _MID_ACCUMULATION)
        return self._to_state(self._before_step, reasons)

    def stop(self) -> None:
        """Freeze at the present position. What the process does after training has stopped is no part of the run."""
        with warn_on_error("cannot note where training stopped, so later checkpoints will resume inexactly"):
            self.frozen = self.resume_state()

    # The loop's events

    def make_loaders(self, proceed: Proceed) -> None:
        self._loader_setup_epoch = self._trainer.current_epoch
        self._rng_at_loader_setup = capture_global()
        proceed()
        self._note_rng_before_hooks()  # a reload comes between the epoch's start and its hooks

    def start_epoch(self, proceed: Proceed) -> None:
        self.frozen = None
        self._before_stop = None
        self._before_step = None
        self._data_exhausted = False
        self._before_stage = self._point(NextAction.EPOCH_START)
        self.stage = NextAction.EPOCH_START
        self._note_rng_before_hooks()
        with self.working.starting_epoch():
            proceed()

    def run_batch(self, proceed: Proceed) -> None:
        first_reader = self._loaders.trackers[0].reader
        if not self._loop.accumulating or self._before_step is None:
            rng = capture_global(self._trainer.strategy.root_device)
            self._before_step = self._point(NextAction.BATCH, rng)
            if not self._loop.step_does_own_fetching:  # then nothing is drawn between here and the first fetch
                first_reader.global_rng = rng
        may_be_repeated = self._loop.next_fetch_is_early_or_last
        for tracker in self._loaders.trackers:
            tracker.expect_fetch(may_be_repeated=may_be_repeated)
        self.stage = NextAction.VALIDATION  # what comes next for a checkpoint from on_train_batch_end
        self._before_stage = None
        self._in_batch = True
        try:
            proceed()
        except StopIteration:
            self._in_batch = False
            self._data_exhausted = True
            raise
        finally:
            first_reader.global_rng = None
        self._in_batch = False  # after any other error it stays set, for a checkpoint from on_exception

    def end_batch(self, proceed: Proceed) -> None:
        # Lightning validates once more before it stops, which a run that had not stopped would not have done.
        self._before_stop = self._point(self.stage) if self._trainer.should_stop else None
        try:
            proceed()
        finally:
            if self._before_stage is None:  # otherwise a validation was interrupted, and is still due
                self.stage = NextAction.BATCH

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
            self.stage = NextAction.AFTER_VALIDATION
            self._before_stage = None
        proceed()

    def end_epoch(self, proceed: Proceed) -> None:
        if not self._loop.all_batches_begun and not self._data_exhausted:  # max_steps or should_stop has cut it short
            self._before_stage = self._before_stop or self._before_stage
            self.stop()
        # Lightning counts the epoch as done before its first hook, so a checkpoint from a hook is of the next epoch.
        self.stage = NextAction.PLATEAU_SCHEDULERS
        self._before_stage = None
        try:
            proceed()
        finally:
            self.stage = NextAction.EPOCH_START

    def end_fit(self, proceed: Proceed) -> None:
        self.stop()
        if self.frozen is not None:
            rng, working = capture_global(self._trainer.strategy.root_device), self.working.capture(is_settled=True)
            at_end = {"epoch": self._trainer.current_epoch, "rng": rng, "working": working}
            self.frozen = replace(self.frozen, at_end=at_end)
        proceed()

    def _note_rng_before_hooks(self) -> None:
        if self._loop.has_epoch_start_hooks():
            self.rng_at_epoch_start = self._loaders.capture_all_generators(self._trainer.strategy.root_device)

    def _point(self, stage: NextAction, rng: RngStates | None = None) -> _ResumePoint:
        """Return the present moment, as one at which ``stage`` comes next. ``rng`` saves capturing the generators."""
        counters, prefetched = self._loop.counters(stage), self._loop.has_prefetched
        make_state = partial(
            ResumeState,
            rng=rng or capture_global(self._trainer.strategy.root_device),
            cycled=self._loop.cycled,
            loader_setup_epoch=self._loader_setup_epoch,
            rng_at_loader_setup=self._rng_at_loader_setup,
            validation_setup=self.validation_setup,
        )
        marks = [each.mark(prefetched=prefetched, pass_ended=counters.pass_ended) for each in self._loaders.trackers]
        return _ResumePoint(counters, self._trainer.global_step, marks, make_state)

    def _to_state(self, point: _ResumePoint, inexact_reasons: list[str]) -> ResumeState:
        """Work out all that a checkpoint needs to resume from ``point``."""
        counters = point.counters
        if counters.stage is NextAction.PLATEAU_SCHEDULERS and not counters.is_last_batch:
            # Lightning steps no scheduler for an epoch whose data ran out early.
            counters = replace(counters, stage=NextAction.EPOCH_START)
        # ModelCheckpoint saves through its _save_checkpoint(), when none of the user's code is under way.
        is_users_own_save = is_called_from("save_checkpoint") and not is_called_from("_save_checkpoint")
        has_workers = any(map(torch_loader.has_live_workers, self._loop.validation_loaders))
        return point.make_state(
            counters=counters,
            positions=[get_position() for get_position in point.positions],
            validation_workers_alive=has_workers or self.validation_workers_are_due,
            rng_at_epoch_start=self.rng_at_epoch_start if counters.in_epoch else [],
            working=self.working.capture(
                is_settled=not (is_users_own_save or self._trainer.interrupted),
                repeats_validation=counters.stage is NextAction.VALIDATION,
                has_sums=point.counters.stage is not NextAction.EPOCH_START,
            ),
            unsaved_checkpointers=self._loop.unsaved_checkpointers(),
            inexact_reasons=inexact_reasons,
        )
