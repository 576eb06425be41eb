"""Taking a Trainer's fit loop from a loaded checkpoint back to the place where that was saved."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lightning_collguard.compat import fit_loop, loader_control, third_party_loaders
from lightning_collguard.compat.fit_loop import FitLoopAdapter
from lightning_collguard.resume import empty_epoch, rescale, serialization
from lightning_collguard.resume.epoch_iterator import describe
from lightning_collguard.resume.fast_forward import NAME, length_of
from lightning_collguard.resume.loader_tracker import LoaderTracker
from lightning_collguard.resume.recorder import PositionRecorder
from lightning_collguard.resume.rng import capture_global, restore_global
from lightning_collguard.resume.state import Position, ResumeState
from lightning_collguard.store.gather import StoreGather
from lightning_collguard.utils.classes import is_a
from lightning_collguard.utils.log import log

_NEED_EPOCH_START = ("ProgressBar", "GradientAccumulationScheduler")
"""Callbacks whose state is not in a checkpoint, and comes from ``on_train_epoch_start``."""


class ResumeDriver(PositionRecorder):
    """A scribe whose first round through the loop may be a resume."""

    def __init__(self, trainer: Any, loop: FitLoopAdapter, exchange: StoreGather, *, replay: bool) -> None:
        super().__init__(trainer, loop, self._inexact)
        self._exchange, self._replay = exchange, replay
        self._loaded = False
        self._target: ResumeState | None = None
        """Where the loop is being taken, until it is there."""
        self._saved_world = exchange.world_size
        self._causes: list[str] = []
        self._explained = False
        self._start_validation_workers = False
        self._no_batch_yet = False

    def load(self, content: Any) -> None:
        """``content``: the checkpoint's entry, if it has one."""
        self._loaded = True
        self._target, self._saved_world, cause = rescale.pick(content, self._exchange.rank, self._exchange.world_size)
        self._causes = [cause] if cause else []

    def make_loaders(self, proceed: Callable[[], None]) -> None:
        trainer, loop = self._trainer, self._loop
        if not self._loaded:
            return super().make_loaders(proceed)
        if 0 <= trainer.max_steps <= trainer.global_step:  # nothing will be trained
            self._loaded, self._final, self._target = False, self._target, None
            return proceed()
        counters = self._target.counters if self._target else loop.loaded_counters()
        target = self._target = self._target or ResumeState(counters)
        made_in = counters.epoch if target.made_in is None else target.made_in
        # train_dataloader() may depend on the epoch, or draw a random split.
        loop.set_epoch(made_in)
        restore_global(target.made_with or {})
        try:
            super().make_loaders(proceed)
        finally:
            self._loaded = False
            for tracker in self._trackers:
                tracker.resuming = False
        if not self._trackers:  # limit_train_batches=0
            self._target = None
            return loop.set_epoch(counters.epoch)
        target = self._final = self._target
        loop.restart_at(target.counters, made_in, target.cycled)
        self._spare_checkpoint(target)
        return None

    def loaders_made(self, proceed: Callable[[], None]) -> None:
        if not self._loaded:
            return super().loaders_made(proceed)
        super().loaders_made(lambda: None)
        target = self._target = self._adapted()
        for cause in dict.fromkeys([*self._causes, *target.flaws]):
            self._inexact(cause[:40], cause)
        shared = self._loop.take_loader_states()
        stateful = [tracker for tracker in self._trackers if third_party_loaders.is_stateful(tracker.loader)]
        fallbacks = dict(zip(stateful, shared, strict=True)) if len(shared) == len(stateful) else {}
        for index, (tracker, position) in enumerate(zip(self._trackers, target.positions, strict=True)):
            third_party_loaders.set_sampler_epoch(tracker.loader, target.counters.epoch)
            position, state = self._with_state(tracker, position, fallbacks.get(tracker), target)
            name = f"{NAME} of loader {index}" if len(self._trackers) > 1 else NAME
            tracker.resume(position, state, over=target.counters.over, replay=self._replay, name=name)
            if getattr(tracker.loader, "in_order", True) is False:
                self._inexact("in_order", "with in_order=False a loader's order depends on its workers' timing")
        return None

    def start_epoch(self, proceed: Callable[[], None]) -> None:
        target, trainer = self._target, self._trainer
        if target is None:
            return super().start_epoch(proceed)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in target.metrics.items()})
        self._start_validation_workers = target.validation_workers
        if target.counters.in_epoch:
            for callback in trainer.callbacks:
                if is_a(callback, *_NEED_EPOCH_START):
                    callback.on_train_epoch_start(trainer, trainer.lightning_module)
            return None
        self._arrive()
        if target.counters.stage == "close":
            self._loop.step_plateau_schedulers()
        return super().start_epoch(proceed)

    def reset_batches(self, proceed: Callable[[], None]) -> None:
        if self._target is None:
            proceed()

    def start_batches(self, proceed: Callable[[], None]) -> None:
        if self._target is None:
            return proceed()
        self._loop.keeping_iterator(proceed)
        self._stage, self._no_batch_yet = self._target.counters.stage, True
        self._arrive()
        if self._stage != "batch":
            self._loop.end_batch(validate=self._stage == "validation")
        return None

    def run_batch(self, proceed: Callable[[], None]) -> None:
        super().run_batch(proceed)
        self._no_batch_yet = False

    def validate(self, proceed: Callable[[], Any]) -> Any:
        if self._start_validation_workers:
            # They had drawn their seed long before, and must not draw it from the training's generator now.
            self._start_validation_workers, draws = False, capture_global()
            self._loop.make_validation_loaders()
            for loader in self._loop.validation_loaders:
                loader_control.start_workers(loader)
            restore_global(draws)
        return super().validate(proceed)

    def end_epoch(self, proceed: Callable[[], None]) -> None:
        if not self._no_batch_yet:
            return super().end_epoch(proceed)
        self._no_batch_yet = False
        with self._loop.catching_at_epoch_end(self._excuse):
            return super().end_epoch(proceed)

    def _excuse(self, hook: str, error: Exception, saves_checkpoints: bool) -> bool:
        if empty_epoch.comes_from_no_batches(error, saves_checkpoints=saves_checkpoints):
            self._inexact(f"hook {hook}", empty_epoch.describe(hook, error))
            return True
        log(f"note: {hook} raised at the end of an epoch that has run no batch since the resume.")
        return False

    def _arrive(self) -> None:
        target, self._target, self._final = self._target, None, None
        assert target is not None
        for tracker, position in zip(self._trackers, target.positions, strict=True):
            tracker.sources.restore(position.now)
        restore_global(target.draws or {}, self._trainer.strategy.root_device)

    def _adapted(self) -> ResumeState:
        target, loaders, accumulate = self._target, self._loop.loaders, self._trainer.accumulate_grad_batches
        assert target is not None
        if len(target.positions) != len(loaders):
            if target.positions:
                self._causes.append(
                    f"there were {len(target.positions)} training loaders, and now there are {len(loaders)}"
                )
            counted = rescale.by_count(target.counters, [length_of(loader) for loader in loaders], accumulate)
            return replace(target, counters=counted.counters, positions=counted.positions)
        worlds = (self._saved_world, self._exchange.world_size)
        target, cause = rescale.to_loaders(target, [describe(loader) for loader in loaders], worlds, accumulate)
        self._causes += [cause] if cause else []
        return target

    def _with_state(
        self, tracker: LoaderTracker, position: Position, shared: Any, target: ResumeState
    ) -> tuple[Position, Any]:
        """``shared``: rank 0's state, as Lightning saved it."""
        if not third_party_loaders.is_stateful(tracker.loader) or (self._replay and not target.counters.over):
            return position, None
        if position.state is not None:
            # A first pass that has not begun needs no state, and loading one may make a loader skip its set-up.
            unstarted = not position.state_at and not position.state_is_prior and not target.counters.epoch
            lazy = inspect.isgeneratorfunction(type(tracker.loader).__iter__)
            try:
                return position, None if unstarted and lazy else serialization.unpack(position.state)
            except ValueError as error:
                self._inexact("loader state", f"a loader's saved state cannot be used: {error}")
        # It is every rank's only in a job of one, or for litdata, and it is of no use once the loader has changed.
        fits = self._exchange.world_size == 1 or third_party_loaders.is_litdata(tracker.loader)
        unchanged = position.opening is None or position.before is not None
        if shared is not None and fits and unchanged and not target.counters.over:
            return replace(position, state_at=position.count, pending=False, state_is_prior=False), shared
        if position.opening is None and third_party_loaders.is_litdata(tracker.loader):
            third_party_loaders.set_every_epoch(
                tracker.loader, target.counters.epoch + (target.counters.in_epoch and target.counters.over)
            )
        return position, None

    def _spare_checkpoint(self, target: ResumeState) -> None:
        for callback in self._trainer.checkpoint_callbacks:
            if hasattr(callback, "best_model_path"):
                due = callback.state_key in target.unsaved and not fit_loop.saves_by_steps(callback)
                if not due or self._trainer.ckpt_path == callback.last_model_path:
                    fit_loop.mark_saved_at(callback, self._trainer.global_step)

    def _inexact(self, key: str, cause: str) -> None:
        if key not in ("order", "short") or not self._explained:  # these follow from most other causes
            self._explained = True
            self._exchange.log_once(key, f"warning: this resume is not exact: {cause}.")
