"""Records where a hand-written loop stands in its loader, and takes a new loop back there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from lightning_collguard.compat import loader_control, third_party_loaders
from lightning_collguard.compat.fit_loop import Counters, Stage
from lightning_collguard.resume import rescale
from lightning_collguard.resume.loader_tracker import Cursor, LoaderTracker, RunContext, shape_of
from lightning_collguard.resume.notices import Notices
from lightning_collguard.resume.progress import TASK_NAME
from lightning_collguard.resume.restorer import Goal
from lightning_collguard.resume.rng import RngStates, capture_global, current_device, restore_global
from lightning_collguard.resume.seeding import RunSeed
from lightning_collguard.resume.state import ResumeState
from lightning_collguard.utils.log import warn_on_error

Mark = Callable[[], ResumeState]
"""Returns the state at the moment when it was made. It may be called later, and on another thread."""


class LoopPosition:
    """Does for ``ResumableLoader`` what the recorder and the driver do for a Trainer.

    Its methods run on the thread that iterates, and call no collective.
    """

    def __init__(self, loader: Iterable[Any], notices: Notices, seed: RunSeed | None, *, replay: bool) -> None:
        self.epoch = 0
        self._outer = loader
        self._notices = notices
        self._replay = replay
        self._tracker = LoaderTracker(
            third_party_loaders.inside_fabric(loader), RunContext(notices, lambda: self.epoch, seed)
        )
        self._in_epoch = False
        self._batches: Iterator[Any] = iter(())
        self._yielded = 0
        self._length: int | None = None
        self._device = third_party_loaders.fabric_device(loader)
        self._to_device: Callable[[Any], Any] | None = None
        self._target: ResumeState | None = None
        """A loaded place inside an epoch, until the loop asks for that epoch's batches."""
        self._rng_at_loop_start: RngStates | None = None
        """From a checkpoint between two epochs, until the loop has begun."""
        self._left_at: Mark | None = None
        """Where the loop was left early. What the process does after that is no part of the run."""

    def mark(self) -> Mark:
        """Note the present place. This is cheap enough for every step."""
        if (target := self._target) is not None:
            return lambda: target
        if self._left_at is not None:
            return self._left_at
        rng = self._rng_at_loop_start or capture_global(self._device or current_device())
        return partial(_to_state, self._tracker.cursor(), rng, self.epoch, self._yielded, self._in_epoch)

    # The loop's events

    def loop_begins(self) -> None:
        """Take back what was drawn since a checkpoint from between two epochs was loaded. Only the first call does."""
        if self._rng_at_loop_start is not None:
            restore_global(self._rng_at_loop_start, self._device or current_device())
            self._rng_at_loop_start = None

    def start_epoch(self) -> None:
        """Begin the next epoch, or go on with the one that was loaded."""
        target = self._target
        if self._in_epoch and target is None:  # the previous one was left early
            self.epoch += 1
        self._left_at = None
        self._rng_at_loop_start = None
        _, self._to_device = third_party_loaders.unwrap_fabric(self._outer, self.epoch)
        self._length = loader_control.length(self._outer)
        self._in_epoch = True
        if target is None:
            self._yielded = 0
            self._batches = iter(self._tracker)
        else:
            self._go_to(target)
            self._target = None

    def fetch(self) -> Any:
        """Return the epoch's next batch, on the device if Fabric would have moved it there."""
        self._tracker.expect_fetch(may_be_repeated=self._length is None or self._yielded + 1 >= self._length)
        try:
            batch = next(self._batches)
        except StopIteration:
            self._in_epoch = False
            self.epoch += 1
            self._yielded = 0
            self._tracker.release()
            raise
        self._yielded += 1
        return batch if self._to_device is None else self._to_device(batch)

    def leave_epoch(self) -> None:
        """Keep the present place for later checkpoints, and let go of the loader's iterator and its workers."""
        with warn_on_error("cannot note where the loop was left, so later checkpoints will resume inexactly"):
            self._left_at = self.mark()
            self._tracker.release()

    def close(self) -> None:
        """Break the reference cycles that hold the loader. After this, only the marks made earlier may be used."""
        self._tracker.close()
        del self._tracker, self._batches, self._left_at, self._outer, self._to_device

    # Resuming

    def load(self, saved: ResumeState, saved_world_size: int, world_size: int, inexact_reason: str | None) -> None:
        """Resume from ``saved``: now if that lies between two epochs, or else when its epoch is started."""
        target, change = rescale.fit_to_loaders(
            saved,
            [shape_of(self._tracker.loader)],
            saved_world_size=saved_world_size,
            world_size=world_size,
            accumulate=1,
        )
        self._notices.all_inexact([inexact_reason, change, *target.inexact_reasons])
        self._tracker.release()
        self._left_at = None
        self.epoch = target.counters.epoch
        self._in_epoch = target.counters.in_epoch
        if self._in_epoch:
            self._target = target
            self._rng_at_loop_start = None
        else:  # not later, when it would undo the set_epoch() that the user calls for the next epoch
            self._target = None
            self._go_to(target)
            self._rng_at_loop_start = target.rng

    def _go_to(self, target: ResumeState) -> None:
        """Bring the loader to its position, and then restore the generators, since the skip draws from them."""
        tracker = self._tracker
        counters = target.counters
        (position,) = target.positions
        tracker.adopt_seed(position.details)
        if counters.in_epoch or counters.epoch > 0:
            position, state = tracker.saved_state(position, counters, replay=self._replay)
            try:
                tracker.resume(Goal(position, state, counters.pass_ended, self._replay), TASK_NAME)
                self._batches = iter(tracker)
            finally:
                tracker.end_resume()
        self._yielded = position.fetched if counters.in_epoch else 0
        tracker.restore_rng(position.rng_now)
        restore_global(target.rng or {}, self._device or current_device())


def _to_state(cursor: Cursor, rng: RngStates, epoch: int, batch: int, in_epoch: bool) -> ResumeState:
    stage = Stage.BATCH if in_epoch else Stage.EPOCH_START
    counters = Counters(stage, epoch, batch, total_batches=batch, logger_step=0, is_last_batch=False)
    position, reason = cursor.tracker.position_at(cursor, prefetched=False, pass_ended=counters.pass_ended)
    return ResumeState(counters, [position], rng, inexact_reasons=[reason] if reason else [])
