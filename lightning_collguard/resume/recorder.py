"""Keeping track of the place that a checkpoint made now should resume from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_collguard.compat import fit_loop, loader_control
from lightning_collguard.compat.fit_loop import Counters, FitLoopAdapter, Stage
from lightning_collguard.resume.epoch_iterator import Cursor
from lightning_collguard.resume.loader_tracker import Flaw, LoaderTracker
from lightning_collguard.resume.rng import RngStates, capture_global
from lightning_collguard.resume.state import ResumeState
from lightning_collguard.utils.log import warn_on_error

_MID_ACCUMULATION = (
    "the checkpoint was saved between two optimizer steps, and holds no accumulated gradients. "
    "Training goes back to the last optimizer step, and repeats the batches since"
)
_MID_STEP = "the checkpoint was saved inside a training step, so that step may be partly repeated or left unfinished"


@dataclass(frozen=True)
class _Moment:
    counters: Counters
    step: int
    draws: RngStates
    cursors: list[Cursor]
    prefetched: bool
    cycled: list[bool]
    made: tuple[int, RngStates | None]


class PositionRecorder:
    """Listens to the fit loop. Where the loop is in the middle of something, it remembers the moment before."""

    def __init__(self, trainer: Any, loop: FitLoopAdapter, flaw: Flaw) -> None:
        self._trainer, self._loop, self._flaw = trainer, loop, flaw
        self._trackers: list[LoaderTracker] = []
        self._made: tuple[int, RngStates | None] = (0, None)
        self._stage: Stage = "epoch"
        self._anchor: _Moment | None = None
        """Before the epoch's start or the validation that is under way."""
        self._stepped: _Moment | None = None
        """Before the first batch of the optimizer step that is under way."""
        self._in_batch = self._ran_out = False
        self._stopping: _Moment | None = None
        self._final: ResumeState | None = None
        """Once training has stopped, what happens in the process no longer belongs to the run."""

    def bookmark(self) -> ResumeState | None:
        if self._final is not None or not self._trackers:
            return self._final
        loop, stepped = self._loop, self._stepped
        if self._stage in ("epoch", "close") or stepped is None:
            return self._write(self._anchor or self._now(self._stage))
        state = loop.step_state if self._in_batch else "processed"
        fetched_only = self._in_batch and loop.counters("batch").total == stepped.counters.total
        if self._trainer.global_step == stepped.step and (state != "processed" or fetched_only or loop.accumulating):
            repeats = loop.counters("batch").total - stepped.counters.total - (state != "processed")
            return self._write(stepped, *[_MID_ACCUMULATION] * (repeats > 0), *[_MID_STEP] * (state == "started"))
        return self._write(self._anchor or self._now(self._stage), *[_MID_STEP] * (state == "started"))

    def stop(self) -> None:
        with warn_on_error("cannot note where training stopped, so later checkpoints will resume inexactly"):
            self._final = self.bookmark()

    def release(self) -> None:
        for tracker in self._trackers:
            tracker.release()

    def make_loaders(self, proceed: Callable[[], None]) -> None:
        self._made = (self._trainer.current_epoch, capture_global())
        proceed()

    def loaders_made(self, proceed: Callable[[], None]) -> None:
        self.release()
        self._trackers = [LoaderTracker(loader, self._flaw) for loader in self._loop.loaders]
        self._loop.follow(self._trackers)
        proceed()

    def start_epoch(self, proceed: Callable[[], None]) -> None:
        self._final = self._stopping = self._stepped = None
        self._stage, self._anchor, self._ran_out = "epoch", self._now("epoch"), False
        proceed()

    def reset_batches(self, proceed: Callable[[], None]) -> None:
        proceed()

    start_batches = reset_batches

    def run_batch(self, proceed: Callable[[], None]) -> None:
        loop = self._loop
        if not loop.accumulating or self._stepped is None:
            self._stepped = self._now("batch")
            if not loop.step_fetches:
                self._trackers[0].just_captured = {**self._stepped.draws, **self._stepped.cursors[0].draws}
        for tracker in self._trackers:
            tracker.careful = loop.near_end
        self._stage, self._anchor, self._in_batch = "validation", None, True
        try:
            proceed()
        except StopIteration:
            self._in_batch, self._ran_out = False, True
            raise
        finally:
            self._trackers[0].just_captured = None
        self._in_batch = False

    def end_batch(self, proceed: Callable[[], None]) -> None:
        # Lightning validates once more before it stops, which the run that is resumed would not have done.
        self._stopping = self._now(self._stage) if self._trainer.should_stop else None
        try:
            proceed()
        finally:
            if self._anchor is None:
                self._stage = "batch"

    def validate(self, proceed: Callable[[], Any]) -> Any:
        if not self._trainer.sanity_checking:
            self._anchor = self._now("validation")
        return proceed()

    def end_validation(self, proceed: Callable[[], None]) -> None:
        if not self._trainer.sanity_checking:
            self._stage, self._anchor = "validated", None
        proceed()

    def end_epoch(self, proceed: Callable[[], None]) -> None:
        if not self._loop.epoch_is_full and not self._ran_out:  # max_steps or should_stop has cut it short
            self._anchor = self._stopping or self._anchor
            self.stop()
        # Until Lightning counts the epoch as done, which it does before the first hook.
        self._stage, self._anchor = "close", None
        try:
            proceed()
        finally:
            self._stage = "epoch"

    def end_fit(self, proceed: Callable[[], None]) -> None:
        self.stop()
        proceed()

    def _now(self, stage: Stage) -> _Moment:
        loop, trainer = self._loop, self._trainer
        draws, cursors = capture_global(trainer.strategy.root_device), [each.cursor() for each in self._trackers]
        return _Moment(
            loop.counters(stage), trainer.global_step, draws, cursors, loop.prefetched, loop.cycled, self._made
        )

    def _write(self, moment: _Moment, *flaws: str) -> ResumeState:
        trainer, counters, found = self._trainer, moment.counters, list(flaws)
        if counters.stage == "close" and not counters.last:
            counters = replace(counters, stage="epoch")  # Lightning steps no scheduler for an epoch that ran out early
        # Reading a metric waits for the device, which a save does anyway.
        scalars = {name: value for name, value in trainer.callback_metrics.items() if isinstance(value, torch.Tensor)}
        checkpointers = [each for each in trainer.checkpoint_callbacks if hasattr(each, "best_model_path")]
        return ResumeState(
            counters=counters,
            positions=[
                c.position(pending=moment.prefetched, over=counters.over, flaw=found.append) for c in moment.cursors
            ],
            draws=moment.draws,
            made_in=moment.made[0],
            made_with=moment.made[1],
            cycled=moment.cycled,
            validation_workers=any(map(loader_control.has_live_workers, self._loop.validation_loaders)),
            metrics={name: _number(value) for name, value in scalars.items() if value.numel() == 1},
            unsaved=[each.state_key for each in checkpointers if not fit_loop.has_saved_at(each, trainer.global_step)],
            flaws=found,
        )


def _number(value: Any) -> float:
    return float((value.to_local() if hasattr(value, "to_local") else value).item())
