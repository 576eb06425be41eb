"""Finds the safe points of a loop written with Fabric, or tells the user to call ``step()``.

A safe point is the first fetch from a ``ResumableLoader`` after an update, if the loop holds no other batch by then.
"""

from __future__ import annotations

import gc
import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from lightning_collguard._internals.compat import calls, strategies
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.recovery.checkpoints.folder import Facts
from lightning_collguard.recovery.fabric.fabric_job import FabricJob
from lightning_collguard.recovery.fabric.fetch_sites import FetchSites, users_frames
from lightning_collguard.recovery.snapshots.updates import UpdateWatcher
from lightning_collguard.recovery.supervisor import Supervisor
from lightning_collguard.resume import rng
from lightning_collguard.resume.loop.loop_position import LoopPosition

_Place = tuple[tuple[CodeType, int], ...]
"""The lines of the calls that lead to a fetch."""

_STEPS_UNTIL_TOLD = 3
_UPDATES_WITHOUT_A_FETCH = 64
_READS_AHEAD = "it fetches a batch before it has finished the step on the one before"
_NOT_KNOWN = "too little of it has run yet"
_ON_A_THREAD = "another thread reads its ResumableLoader"
_CYCLES = (
    "warning: this loop cannot be resumed exactly, even if it calls step(): itertools.cycle keeps the batches of the "
    "first epoch, and after a resume would repeat only the rest of them. Write `while True: yield from loader`."
)
_LACKS_DRAWS = (
    "warning: this resume is not exact: the run had finished, and its last epoch's end drew random numbers after the "
    "checkpoint. To make a run longer exactly, call save() on recover()'s handle after the loop."
)
_LEAVES_EPOCHS = (
    "note: this loop leaves its epochs early. A resume is exact if the counter that ends them is in state, but "
    "enumerate() and islice() count from 0 again. With those, call step() on the handle that recover() returns, only "
    "after each epoch."
)
_CANNOT_COMPARE = "cannot tell whether an epoch's end changes the state, so a resume runs it again"


class _EpochEnds:
    """Tells, as a script exits, whether the code after its last epoch's batches has run and left the state alone."""

    def __init__(self, job: FabricJob) -> None:
        self._job = job
        self._state: object = None
        self._generators: rng.RngStates = {}
        self._change_state = False
        """An earlier epoch's end has changed the state. One that has not was cut short, by an error that was caught."""
        self._exits_with_error = False
        self.close = calls.listen_to_sys_exit(self._on_sys_exit)

    def begin(self) -> None:
        """Note the state, of which a snapshot has been taken where the loader ran out."""
        with warn_on_error(_CANNOT_COMPARE):
            self._state = self._job.fingerprint()
            self._generators = rng.capture_global(self._job.strategy.root_device)

    def before_pass(self) -> None:
        if self._state is not None and not self._change_state:
            self._change_state = not self._is_unchanged()

    def forget(self) -> None:
        self._state = None

    def describe(self) -> Facts:
        """Return the facts for a final checkpoint. Without ``is_epoch_end``, training has not come to its end."""
        is_unchanged = self._state is not None and self._is_unchanged()
        if self._exits_with_error or (is_unchanged and self._change_state):
            return Facts()
        device = self._job.strategy.root_device
        has_drawn = is_unchanged and bool(rng.changed_since(self._generators, rng.capture_global(device)))
        return Facts(is_epoch_end=True, epoch_is_over=is_unchanged, lacks_draws=has_drawn)

    def _is_unchanged(self) -> bool:
        with warn_on_error(_CANNOT_COMPARE):
            return self._state == self._job.fingerprint()
        return False

    def _on_sys_exit(self, code: int | None) -> None:
        self._exits_with_error = bool(code)


class _ReadAhead:
    """Works out how many batches a loop has fetched and not yet trained on, from the order of fetches and steps."""

    def __init__(self) -> None:
        self.fetches: Counter[LoopPosition] = Counter()
        self._by_first_backward: Counter[LoopPosition] | None = None
        self._by_last_backward: Counter[LoopPosition] = Counter()
        self._by_step: list[Counter[LoopPosition]] = []
        """The fetches by the last backward pass of each of the first two steps."""

    def begin_pass(self, position: LoopPosition) -> None:
        # The last pass was only a look at the data, or its last batch was dropped, as zip() does.
        if self._by_first_backward is None and (position.was_left or not position.passes.was_an_epoch):
            self.fetches[position] = 0

    def on_backward(self) -> None:
        self._by_last_backward = self.fetches.copy()
        if self._by_first_backward is None:
            self._by_first_backward = self._by_last_backward

    def on_step(self) -> None:
        if len(self._by_step) < 2:
            self._by_step.append(self._by_last_backward)

    def batches(self, position: LoopPosition) -> int | None:
        """Return how many of the loader's batches are untrained; ``None`` until the second step has shown that."""
        if self._by_first_backward is None:
            return 0
        lag = self.lag(position)
        return None if lag is None else lag + self.fetches[position] - self._by_last_backward[position]

    def lag(self, position: LoopPosition) -> int | None:
        """Return how many of them were fetched before the last backward pass: those that only the first step took."""
        if self._by_first_backward is None or self._by_first_backward[position] <= 1:
            return 0
        if len(self._by_step) < 2:
            return None
        first, second = (fetches[position] for fetches in self._by_step)
        return max(2 * first - second, 0) if second > first else 0


class LoopWatcher:
    """Hears from the loop's loaders and from ``step()``, and tells the supervisor of each safe point."""

    def __init__(self, job: FabricJob, supervisor: Supervisor) -> None:
        self._job = job
        self._supervisor = supervisor
        self._positions = [loader.position for loader in job.loaders]
        self._updates = job.updates = UpdateWatcher(
            job, [strategies.gradient_scaler(job.strategy), *job.state.values()]
        )
        self._read_ahead = _ReadAhead()
        self._counted = 0
        """The updates that have been counted as steps."""
        self._seen = 0
        """The updates by the last fetch."""
        self._modes: list[bool] = []
        """Whether each module was in training mode at the last update."""
        self._missed = 0
        """Steps in a row with no safe point."""
        self._fetches_in_step = 0
        self._is_due_after_fetch = self._has_ended_pass = False
        self._pass_began_at: dict[LoopPosition, _Place] = {}
        self._trains_from: dict[_Place, bool] = {}
        """Whether the last pass that began at each place in the program made an update."""
        self._obstacle = ""
        """Why no fetch is a safe point, if that is known for good."""
        self._tell = supervisor.context.ranks.say_once
        self._epoch_ends = _EpochEnds(job)
        self._fetch_sites = FetchSites(job)
        self._updates.on_backward, self._updates.on_update = self._read_ahead.on_backward, self._on_update
        for loader in job.loaders:
            loader.observer = self
            loader.position.passes.count_updates = self._count_work
        self._updates.on_step = self._fetch_sites.on_step
        self._fetch_sites.watch_draws_from_here()
        supervisor.on_close(self._close)
        supervisor.describe_end = self._epoch_ends.describe

    def step_by_hand(self) -> None:
        job = self._job
        job.is_stepped_by_hand = True
        if self._updates.count() == self._counted:
            self._updates.note_update()
        self._count_step()
        self._fetch_sites.watch_draws_from_here()
        if self._prepare_loaders() and job.draws_before_fetch is not None:
            self._safe_point(pause_follows=any(position.has_yielded_all(but=1) for position in self._positions))
        elif self._obstacle is not _CYCLES:
            self._supervisor.at_safe_point(pause_follows=False, is_in_doubt=True)

    def before_own_save(self) -> None:
        """Bring the count of steps and the loaders' positions up to date, for ``save()`` on the handle."""
        if not self._job.is_stepped_by_hand and self._updates.count() != self._counted:
            self._count_step()
        self._prepare_loaders(is_safe_point=False)

    # The loaders' events

    def before_pass(self, position: LoopPosition, batches: Iterator[Any]) -> None:
        if (place := self._pass_began_at.get(position)) is not None:
            self._trains_from[place] = position.passes.was_an_epoch
        self._pass_began_at[position] = tuple((frame.f_code, frame.f_lineno) for frame in users_frames())
        self._read_ahead.begin_pass(position)
        self._epoch_ends.before_pass()
        self._note_draws()
        if position.was_cut_short and len(self._positions) == 1 and not self._job.is_stepped_by_hand:
            self._tell(_LEAVES_EPOCHS)
        if not self._counted and any(type(holder) is itertools.cycle for holder in gc.get_referrers(batches)):
            self._obstacle = _CYCLES
            self._tell(_CYCLES)

    def before_fetch(self, position: LoopPosition) -> None:
        if not position.is_before_training:
            for other in self._positions:  # a loader that resumes later must not set the generators back
                other.leave_generators_alone()
        if threading.get_ident() != self._updates.thread:
            self._obstacle = self._obstacle or (_ON_A_THREAD if self._updates.count() else "")
            return
        self._note_draws()
        if not self._updates.updates_so_far:
            self._fetch_sites.note_first_step()
        follows_end = self._has_ended_pass
        if position.has_yielded_all() or not self._is_first_after_update() or self._job.is_stepped_by_hand:
            return
        if obstacle := self._why_unsafe(position) or self._fetch_sites.why_not_at_top(follows_end=follows_end):
            self._missed += 1
            if obstacle is _NOT_KNOWN:  # on another rank it may be known
                self._supervisor.at_safe_point(pause_follows=False, is_in_doubt=True)
            elif self._missed >= _STEPS_UNTIL_TOLD:
                self._ask_for_step(obstacle)
        elif position.length is None:  # the fetch may find the end
            self._is_due_after_fetch = True
        else:
            self._at_fetch(position, fetched=0)

    def after_fetch(self, position: LoopPosition) -> None:
        if self._is_due_after_fetch:
            self._is_due_after_fetch = False
            self._at_fetch(position, fetched=1)
        self._read_ahead.fetches[position] += 1
        self._fetches_in_step += 1

    def at_end(self, position: LoopPosition) -> None:
        """The pass has no more batches. The first fetch of the next pass can still be a safe point."""
        if threading.get_ident() != self._updates.thread:
            return
        was_due, self._is_due_after_fetch = self._is_due_after_fetch, False
        follows_update = was_due or self._is_first_after_update() or self._fetches_in_step == 0
        self._has_ended_pass = follows_update and self._counted > 0
        is_safe = self._has_ended_pass and not self._why_unsafe(position) and self._prepare_loaders()
        if is_safe and self._supervisor.at_epoch_end() and len(self._positions) == 1:
            self._epoch_ends.begin()

    def _note_draws(self) -> None:
        is_first_in_body = self._updates.is_after_update or not self._updates.backward_passes
        self._fetch_sites.note_draws(is_first_in_body=is_first_in_body)

    def _is_first_after_update(self) -> bool:
        """Whether no batch has been fetched since the last update. This counts the step that the update has ended."""
        updates = self._count_work()
        is_first, self._seen = updates != self._seen or self._has_ended_pass, updates
        self._has_ended_pass = False
        if updates != self._counted and not self._job.is_stepped_by_hand:
            self._count_step()
        return is_first

    def _count_work(self) -> int:
        """Return the number of updates. In a loop with no optimizer and no backward pass, each batch is one."""
        is_inference = not (self._job.has_optimizer or self._updates.backward_passes)
        if is_inference and self._fetches_in_step and self._updates.count() == self._counted:
            self._updates.note_update()
        return self._updates.count()

    def _count_step(self) -> None:
        self._job.step += 1
        self._counted = self._updates.count()
        self._read_ahead.on_step()
        self._fetches_in_step = 0
        self._epoch_ends.forget()

    def _why_unsafe(self, position: LoopPosition) -> str:
        """Say why the fetch that follows an update is no safe point."""
        ahead = [self._read_ahead.batches(each) for each in self._positions if each.is_open]
        if self._obstacle or any(ahead) or not self._updates.is_after_update:
            return self._obstacle or _READS_AHEAD
        if not torch.is_grad_enabled() or self._modes != [module.training for module in self._job.modules()]:
            return "it fetches its batches under no_grad(), or with a module in another mode than at the update"
        # A pass that begins elsewhere than the last epoch did may only score the data, even with other weights.
        may_be_idle = position.yielded == 0 and not self._trains_from.get(self._pass_began_at.get(position, ()))
        return _NOT_KNOWN if None in ahead or may_be_idle else ""

    def _at_fetch(self, position: LoopPosition, fetched: int) -> None:
        self._prepare_loaders()
        position.untrained = fetched
        self._safe_point(pause_follows=position.has_yielded_all(but=1))

    def _prepare_loaders(self, *, is_safe_point: bool = True) -> bool:
        """Tell each loader what the loop has trained on. Return whether that is known."""
        is_known = self._obstacle is not _CYCLES
        for position in self._positions:
            if is_safe_point and position.was_left:  # as the longer of two zipped loaders is
                position.end_pass()
            ahead = self._read_ahead.batches(position)
            is_known &= ahead is not None and (position.is_open or not self._read_ahead.lag(position))
            position.untrained = int(ahead == 1 and position.is_open and not self._obstacle)
            if position.is_open and ((ahead or 0) > 1 or self._obstacle is _ON_A_THREAD):
                position.inexact_reason = "the loop reads several batches ahead, and a resume skips those that it held"
                self._tell(
                    f"warning: a resume will not be exact: {position.inexact_reason}. Leave prefetching to the "
                    "DataLoader's workers."
                )
        return is_known

    def _safe_point(self, *, pause_follows: bool) -> None:
        self._missed = 0
        self._fetch_sites.begin_step()
        self._supervisor.at_safe_point(pause_follows=pause_follows)
        self._updates.begin_step()
        self._seen = self._counted = self._updates.count()  # saving an FSDP2 optimizer may make it take an empty step
        for position in self._positions:
            position.untrained = 0

    def _on_update(self) -> None:
        self._modes = [module.training for module in self._job.modules()]
        loaded = self._supervisor.context.start.checkpoint
        if loaded and loaded.facts.epoch_is_over and loaded.facts.lacks_draws:
            self._tell(_LACKS_DRAWS)
        if not self._job.is_stepped_by_hand:
            unseen = self._updates.updates_so_far - self._seen
            if self._obstacle is _ON_A_THREAD:
                self._ask_for_step(_ON_A_THREAD, after=2 * len(self._job.optimizers()))
            elif unseen >= (_UPDATES_WITHOUT_A_FETCH if self._read_ahead.fetches.total() else _STEPS_UNTIL_TOLD):
                self._ask_for_step("it makes updates without fetching from a ResumableLoader in state")

    def _ask_for_step(self, obstacle: str, after: int = 0) -> None:
        if obstacle is not _CYCLES and self._updates.updates_so_far >= after:
            self._tell(
                f"warning: recover() cannot tell where this loop's steps end, because {obstacle}, so it saves nothing. "
                "Call step() on the handle that recover() returns at the end of each step."
            )

    def _close(self) -> None:
        self._updates.close()
        self._epoch_ends.close()
        for loader in self._job.loaders:
            if loader.observer is self:
                loader.observer = None
