"""Records where a hand-written loop stands in its loader, and takes a new loop back there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lightning_collguard._internals.store.gather import StoreGather
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.resume import rescale
from lightning_collguard.resume.checks import Notices
from lightning_collguard.resume.loader_tracker import RunContext
from lightning_collguard.resume.loaders import lightning_wrappers, torch_loader
from lightning_collguard.resume.rng import RngStates, capture_global, current_device, restore_global
from lightning_collguard.resume.state import Counters, NextAction, ResumeState
from lightning_collguard.resume.tracked_loaders import TrackedLoaders

_AFTER_ERROR = (
    "the loop went on after the loader had raised, so a batch may be repeated for each such error. "
    "Catch the error inside the dataset"
)


class PassCounter:
    """Counts the passes over one loader. Under ``recover``, a pass with no update is *idle*, and is no epoch.

    The idle passes between ``recover`` and the first update are the *opening* ones. A resumed script makes them again.
    """

    def __init__(self) -> None:
        self.number = 0
        """The pass that is under way, or else the next. Fabric gives this to the sampler's ``set_epoch``."""
        self.opening = (0, 0)
        """How many opening passes came before the loop first read its epoch, and how many after."""
        self.count_updates: Callable[[], int] | None = None
        """``recover`` sets this."""
        self._idle = 0
        """How many passes before the latest were idle."""
        self._updates_at_start: int | None = None
        """The count of updates when the latest pass began. It is ``None`` if that pass is not judged by updates."""
        self._is_known_idle = self._is_over = self._began_after_read = False
        self._was_read = self._was_loaded = False
        self._loaded_epoch: int | None = None
        """This is the checkpoint's epoch, while the opening passes are made again."""
        self._opening_left = 0

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next."""
        return self.number - self.idle() if self._loaded_epoch is None else self._loaded_epoch

    @property
    def has_trained_in_this_pass(self) -> bool:
        return self._updates_at_start is not None and not self._latest_is_idle()

    @property
    def was_an_epoch(self) -> bool:
        """Whether the latest pass has had an update, in this process or before a resume."""
        return not self._latest_is_idle()

    def idle(self) -> int:
        """Return how many of the passes before :attr:`number` were idle."""
        return self._idle + (self._is_over and self._latest_is_idle())

    def on_read(self, *, was_left: bool) -> None:
        """Note that the loop has asked for its epoch. A pass that it had left before it first asks was no epoch."""
        if not self._was_read:
            self._is_known_idle |= was_left and self.count_updates is None and not self._was_loaded
            self._opening_left = min(self._opening_left, self.opening[1])
        self._was_read = True

    def begin(self, *, last_was_left: bool) -> None:
        updates = self.count_updates() if self.count_updates else None
        self.number += last_was_left
        self._idle += self._latest_is_idle()
        if updates == self._updates_at_start == 0 and not self._was_loaded:
            before, after = self.opening
            self.opening = (before, after + 1) if self._began_after_read else (before + 1, after)
        self._updates_at_start, self._began_after_read = updates, self._was_read
        self._is_known_idle = self._is_over = False

    def end(self) -> None:
        self.number += 1
        self._is_over = True

    def forget_earlier_passes(self, *, in_pass: bool) -> None:
        """Count no pass so far as an epoch, unless a state has been loaded."""
        self._was_read = False
        if not self._was_loaded:
            self._idle, self._is_known_idle, self._updates_at_start = self.number, in_pass, None

    def expect_opening(self, epoch: int, opening: tuple[int, int]) -> None:
        """Expect the opening passes again, before a loaded state of ``epoch`` applies."""
        self._loaded_epoch, self.opening, self._opening_left, self._was_loaded = epoch, opening, sum(opening), True

    def take_opening_pass(self) -> bool:
        """Return whether the pass that is beginning is one of the expected opening passes."""
        self._opening_left -= 1
        return self._opening_left >= 0

    def load(self, number: int, idle: int, opening: tuple[int, int]) -> None:
        self.number, self._idle, self.opening, self._was_loaded = number, idle, opening, True
        self._updates_at_start = self._loaded_epoch = None
        self._is_known_idle = self._is_over = False

    def _latest_is_idle(self) -> bool:
        if self._updates_at_start is None or self.count_updates is None:
            return self._is_known_idle
        return self.count_updates() == self._updates_at_start


class LoopPosition:
    """Follows a ``ResumableLoader``'s passes, and decides when :class:`TrackedLoaders` takes each step of a resume.

    Its methods run on the thread that iterates, and call no collective. A *pass* is one iteration over the loader.
    """

    def __init__(
        self, loader: Iterable[Any], get_gather: Callable[[], StoreGather], *, replay: bool, seed_batches: bool
    ) -> None:
        self.passes = PassCounter()
        self.yielded = 0
        self.length: int | None = None
        self.untrained = 0
        """The next :meth:`state` reads this. It is 1 if the last batch that was yielded has yet to be trained on."""
        self.inexact_reason: str | None = None
        self._outer = loader
        seed = torch.initial_seed() if seed_batches else None
        run = RunContext(Notices(get_gather), lambda: self.passes.number, lambda: get_gather().rank, replay, seed)
        self._loaders = TrackedLoaders(run)
        self._loaders.track([lightning_wrappers.inside_fabric(loader)])
        (self._tracker,) = self._loaders.trackers
        self._in_pass = False
        self._batches: Iterator[Any] = iter(())
        self._device = lightning_wrappers.fabric_device(loader)
        self._to_device: Callable[[Any], Any] | None = None
        self._target: ResumeState | None = None
        """A loaded place inside a pass, until the loop asks for that pass's batches."""
        self._postponed: Callable[[], None] | None = None
        """Loads a state, once the script has made the passes again that it made before it began to train."""
        self._rng_at_loop_start: RngStates | None = None
        """The generators of a checkpoint from between two epochs wait here until the loop has begun."""
        self._left_at: Callable[[], ResumeState] | None = None
        """Gives where the loop was left early. What the process does after that is no part of the run."""
        self._to_adapt: rescale.ChosenState | None = None
        """This is set if the target has yet to be compared with the loader, which ``set_epoch`` may still change."""
        self._repeats_start = self._ends_epoch = self._leaves_generators = False
        self._is_fetching = self._has_passed_over_error = False

    def state(self) -> ResumeState:
        """Return the present place."""
        if self._target is None:
            return (self._left_at or self._mark())()
        return replace(self._target, rng=self._generators()) if self._leaves_generators else self._target

    @property
    def is_open(self) -> bool:
        """Whether the loop is in the middle of a pass, in this process."""
        return self._in_pass and self._left_at is None and self._target is None

    @property
    def was_left(self) -> bool:
        """Whether the loop has left the latest pass before its end, as by ``break``."""
        return self._left_at is not None

    @property
    def was_cut_short(self) -> bool:
        """Whether the loop has trained in the latest pass, and left it with batches to come."""
        return self.was_left and self.passes.has_trained_in_this_pass and self.yielded != self.length

    @property
    def is_before_training(self) -> bool:
        """Whether this pass is one that the script made before it began to train, and makes again after a resume."""
        return self._postponed is not None

    def has_yielded_all(self, *, but: int = 0) -> bool:
        """Whether the loader's length says that the pass has just ``but`` batches left."""
        return self.is_open and self.yielded + but == self.length

    # The loop's events

    def read_epoch(self) -> int:
        """Return the epoch to run next. After a load from between two, the first call takes back what was drawn."""
        self.passes.on_read(was_left=self.was_left)
        self._restore_generators_at_loop_start()
        return self.passes.epoch

    def start_pass(self) -> None:
        """Begin the next pass, or go on with the one that was loaded."""
        if self._postponed is not None and not self.passes.take_opening_pass():
            self._postponed()
        if self._repeats_start:
            self._restore_generators_at_loop_start()
        target = self._target if self._postponed is None else None
        if target is None:
            self.passes.begin(last_was_left=self._in_pass)
        self._left_at = self._rng_at_loop_start = None
        _, self._to_device = lightning_wrappers.unwrap_fabric(self._outer, self.passes.number)
        self.length = torch_loader.length(self._outer)
        self._in_pass, self._is_fetching, self._has_passed_over_error = True, False, False
        if target is None:
            self.yielded = 0
            self._batches = iter(self._tracker)
        else:
            self._go_to(target if self._to_adapt is None else self._loaders.adapt(target, self._to_adapt))
            self._target = None

    def fetch(self) -> Any:
        """Return the pass's next batch, on the device if Fabric would have moved it there."""
        if self._postponed is not None and self.passes.has_trained_in_this_pass:
            raise RuntimeError(
                "The run that is being resumed went over this ResumableLoader before it began to train, as with "
                "next(iter(loader)), and this run has trained in that pass. Make the same passes on every start."
            )
        self._tracker.expect_fetch(may_be_repeated=self.length is None or self.yielded + 1 >= self.length)
        self._has_passed_over_error |= self._is_fetching
        self._is_fetching = True
        batch = next(self._batches)
        self._is_fetching = False
        self.yielded += 1
        return batch if self._to_device is None else self._to_device(batch)

    def end_pass(self) -> None:
        """Note that the pass is over, and let go of the loader's iterator."""
        self._in_pass, self._left_at = False, None
        self.passes.end()
        self.yielded = 0
        self._tracker.release()

    def leave_pass(self) -> None:
        """Keep the present place for later checkpoints, and let go of the loader's iterator and its workers."""
        with warn_on_error("cannot note where the loop was left, so later checkpoints will resume inexactly"):
            self._left_at = self._mark()
            self._tracker.release()

    def leave_generators_alone(self) -> None:
        """Say that training goes on, so that a resume of this loader must not set the global generators back."""
        self._leaves_generators, self._rng_at_loop_start = True, None

    def restore_generators_now(self) -> None:
        """Restore the global generators of a state that has been loaded, and not at the next fetch."""
        restore_global(self.state().rng or {}, self._current_device())
        self.leave_generators_alone()

    def close(self) -> None:
        """Break the reference cycles that hold the loader."""
        self._tracker.release()
        del self._loaders, self._tracker, self._batches, self._left_at, self._outer, self._to_device

    # Resuming

    def forget_earlier_passes(self) -> None:
        """Count no pass so far as an epoch. ``recover`` calls this, before training begins."""
        self.passes.forget_earlier_passes(in_pass=self._in_pass)

    def on_next_load(self, *, ends_epoch: bool) -> None:
        """Expect the whole script to run again, as under ``recover``. With ``ends_epoch``, the loaded epoch is over."""
        self._repeats_start, self._ends_epoch = True, ends_epoch

    def load(self, saved: ResumeState, chosen: rescale.ChosenState) -> None:
        """Resume from ``saved``: now if that lies between two epochs, or else when its epoch is started."""
        if self._ends_epoch:
            self._ends_epoch, epoch = False, saved.counters.epoch + 1
            saved = replace(saved, counters=Counters(NextAction.EPOCH_START, epoch, 0, 0, 0, is_last_batch=False))
        can_wait = saved.counters.in_epoch and chosen.saved_world_size == chosen.world_size
        self._to_adapt = chosen if can_wait and not chosen.inexact_reason else None
        target = saved if self._to_adapt else self._loaders.adapt(saved, chosen)
        self._leaves_generators = False
        if self._repeats_start and any(target.opening_passes):
            self.passes.expect_opening(target.counters.epoch - target.idle_passes, target.opening_passes)
            self._postponed, self._target = partial(self._load, target), target
        else:
            self._load(target)

    def _load(self, target: ResumeState) -> None:
        self._tracker.release()
        if self._postponed is not None:  # a resume has to start its workers itself
            torch_loader.stop_workers(self._tracker.loader)
        self._left_at = self._postponed = None
        self.passes.load(target.counters.epoch, target.idle_passes, target.opening_passes)
        self._in_pass = target.counters.in_epoch
        if self._in_pass:
            self._target = target
            self._rng_at_loop_start = None
        else:  # not later, when it would undo the set_epoch() that the user calls for the next epoch
            self._target = None
            self._go_to(target)
            self._rng_at_loop_start = None if self._leaves_generators else target.rng

    def _go_to(self, target: ResumeState) -> None:
        """Bring the loader to its position, and then restore the generators, since the skip draws from them."""
        counters = target.counters
        if self._leaves_generators:
            target = replace(target, rng=self._generators())
        if counters.in_epoch or counters.epoch > 0:
            try:
                self._loaders.resume(target)
                self._batches = iter(self._tracker)
            finally:
                self._loaders.end_resume()
        self.yielded = target.positions[0].trained if counters.in_epoch else 0
        self._loaders.restore_generators(target, self._current_device())

    def _current_device(self) -> torch.device | None:
        return self._device or current_device()

    def _generators(self) -> RngStates:
        return capture_global(self._current_device())

    def _restore_generators_at_loop_start(self) -> None:
        if self._rng_at_loop_start is not None:
            restore_global(self._rng_at_loop_start, self._current_device())
            self._rng_at_loop_start = None

    def _mark(self) -> Callable[[], ResumeState]:
        """Note the present place cheaply, and return a function that works out the rest."""
        rng, passes = self._rng_at_loop_start or self._generators(), self.passes
        stage, batch = (
            (NextAction.BATCH, self.yielded - self.untrained) if self._in_pass else (NextAction.EPOCH_START, 0)
        )
        counters = Counters(stage, passes.number, batch, total_batches=batch, logger_step=0, is_last_batch=False)
        get_position = self._tracker.mark(prefetched=bool(self.untrained), pass_ended=counters.pass_ended)
        idle, has_passed_over_error = passes.idle(), self._has_passed_over_error and self._in_pass

        def to_state() -> ResumeState:
            reasons = list(filter(None, [self.inexact_reason, _AFTER_ERROR if has_passed_over_error else None]))
            return ResumeState(
                counters,
                [get_position()],
                rng,
                inexact_reasons=reasons,
                idle_passes=idle,
                opening_passes=passes.opening,
            )

        return to_state
