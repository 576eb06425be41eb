"""Takes a Trainer's fit loop from a loaded checkpoint back to the place at which that was saved."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from lightning_collguard._internals.compat import trainer_checkpoints
from lightning_collguard._internals.store.gather import StoreGather
from lightning_collguard._internals.utils.log import log
from lightning_collguard.resume import rescale
from lightning_collguard.resume.checks import Notices
from lightning_collguard.resume.loader_tracker import RunContext
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.loaders.adapter import Adapter, is_stateful
from lightning_collguard.resume.position import LoaderState, Position, StateKind
from lightning_collguard.resume.rng import RngSources, capture_global, restore_global
from lightning_collguard.resume.state import Counters, NextAction, ResumeState
from lightning_collguard.resume.tracked_loaders import TrackedLoaders
from lightning_collguard.resume.trainer import logged_results
from lightning_collguard.resume.trainer.fit_loop import FitLoopAdapter, Proceed
from lightning_collguard.resume.trainer.recorder import PositionRecorder
from lightning_collguard.resume.trainer.working_state import Saved

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

T = TypeVar("T")

_MAX_NAMED = 6


class ResumeDriver:
    """Takes the fit loop from a loaded checkpoint to the batch at which it was saved.

    It decides when :class:`TrackedLoaders` takes each step of the resume, sets the loop's counters, and runs any
    validation or epoch end that was still due. From then on it only hands the loop's events to its
    :class:`PositionRecorder`. It runs on every rank. ``fit_loop`` says what each event is.
    """

    def __init__(
        self, trainer: Trainer, loop: FitLoopAdapter, gather: StoreGather, *, replay: bool, seed_batches: bool
    ) -> None:
        seed = torch.initial_seed() if seed_batches else None
        self.loaders = TrackedLoaders(RunContext(Notices(lambda: gather), self._epoch, self._rank, replay, seed))
        self.recorder = PositionRecorder(trainer, loop, self.loaders)
        self.repeats_end = False
        """With nothing left to train, still call ``on_train_start`` and ``on_train_end``. ``Recovery`` sets this."""
        self.on_loaders_made: Callable[[], None] = lambda: None
        self.after_start_hooks: Callable[[], None] = lambda: None
        """In a resume, this is called once ``on_fit_start`` and ``on_train_start`` have run."""
        self._trainer = trainer
        self._loop = loop
        self._gather = gather
        self._replay = replay
        self._loaded: rescale.ChosenState | None = None
        """What the checkpoint held, from its loading until the loaders are restored."""
        self._target: ResumeState | None = None
        """Where the loop is being taken, from the making of the loaders until it is there."""
        self._unfinished: ResumeState | None = None
        """What the checkpoint held, until the loop has begun."""
        self._to_open_later: rescale.ChosenState | None = None
        """What the checkpoint held, if the loaders are to be restored only after ``on_train_epoch_start``."""
        self._validation_to_remake: dict[str, Any] | None = None
        self._is_running = self._is_repeating = False
        self._no_batch_since_resume = False

    def load(self, entry: object) -> None:
        """Resume from a checkpoint when the loop starts. ``entry`` is its ``collguard_resume``, or ``None``."""
        if not self._is_repeating and not trainer_checkpoints.is_finders_checkpoint(self._trainer):
            self._loaded = rescale.choose_state(entry, self._gather.rank, self._gather.world_size)
            self._unfinished = state = self._loaded.state
            self._validation_to_remake = self.recorder.validation_setup = state.validation_setup if state else None

    def _epoch(self) -> int:
        """Return the epoch that the loaders are in. While they are restored, the Trainer's count is not yet set."""
        return self._trainer.current_epoch if self._target is None else self._target.counters.epoch

    def _rank(self) -> int:
        """Return this process's data-parallel rank."""
        rank: int = (self._trainer.distributed_sampler_kwargs or {}).get("rank", self._trainer.global_rank)
        return rank

    # The loop's events, in their order

    def run_fit(self, proceed: Proceed) -> None:
        # Loaders exist already if a finder has run, or a hook has read estimated_stepping_batches. If that hook came
        # before this callback's setup, nothing follows them.
        if self._loaded is not None or not self.loaders.trackers:
            self._loop.drop_loaders()
        else:
            self.on_loaders_made()
        self._is_running = True
        try:
            proceed()
        finally:
            self._is_running = False
        if self.repeats_end and self._unfinished is not None and self.loaders.trackers:
            self._repeat_end(self._unfinished)

    def make_loaders(self, proceed: Proceed) -> None:
        loaded = self._loaded
        if loaded is None or not self._is_running:
            self.recorder.make_loaders(proceed)
        elif 0 <= self._trainer.max_steps <= self._trainer.global_step:  # nothing will be trained
            self._loaded = None
            self.recorder.frozen = loaded.state
            proceed()
        else:
            self._remake_loaders(loaded.state or ResumeState(self._loop.loaded_counters()), proceed)

    def loaders_made(self, proceed: Proceed) -> None:
        self.loaders.track(self._loop.loaders)
        self._loop.iterate_over(self.loaders.trackers)
        if self._is_running:
            self.on_loaders_made()
        elif self._loaded is not None:  # only their lengths are wanted, and the counters have yet to be loaded
            self.loaders.stay_closed()
            return
        if self._loaded is None or self._target is None:
            proceed()
            return
        # Not proceed(), which would load rank 0's loader states on every rank.
        counters = self._target.counters
        # After the first epoch, a pass begins after on_train_epoch_start, which may change the dataset.
        if counters.in_epoch and counters.epoch > 0 and self._loop.has_epoch_start_hooks():
            self._to_open_later = self._loaded
            self.loaders.stay_closed()
        else:
            self._restore_loaders(self._target, self._loaded)

    def start_epoch(self, proceed: Proceed) -> None:
        target, self._unfinished = self._target, None
        self.recorder.working.begin()
        if target is not None:
            self.after_start_hooks()
            self.recorder.validation_workers_are_due = target.validation_workers_alive
            if target.counters.in_epoch:
                self._enter_epoch(target)
                return
            self._restore_working_state(target, target.working, follows_batch=False)
            logged_results.close_epoch(self._trainer)
            self._arrive(target)
            if target.counters.stage is NextAction.PLATEAU_SCHEDULERS:
                self._loop.step_plateau_schedulers()
        self.recorder.start_epoch(proceed)

    def reset_batches(self, proceed: Proceed) -> None:
        if self._target is None:  # otherwise the counters are already those of the checkpoint
            proceed()

    def start_batches(self, proceed: Proceed) -> None:
        target = self._target
        if target is None:
            proceed()
            return
        with self._loop.keeping_iterator():
            proceed()
        stage = target.counters.stage
        self.recorder.stage = stage
        self._no_batch_since_resume = True
        self._arrive(target)
        if stage is not NextAction.BATCH:
            self._loop.end_batch(validate=stage is NextAction.VALIDATION)

    def run_batch(self, proceed: Proceed) -> None:
        self.recorder.run_batch(proceed)
        self._no_batch_since_resume = False

    def end_batch(self, proceed: Proceed) -> None:
        self.recorder.end_batch(proceed)

    def make_validation_loaders(self, proceed: Proceed) -> None:
        saved = self._validation_to_remake
        if saved:  # val_dataloader() may depend on the epoch, or draw a random subset
            self._validation_to_remake, rng = None, capture_global()
            restore_global(saved["rng"])
            with self._loop.remaking_validation_loaders(saved["epoch"], saved["reloaded_in"]):
                proceed()
            restore_global(rng)
        elif saved is None or self._target is None:  # otherwise the interrupted run had none yet, so they wait
            self.recorder.make_validation_loaders(proceed)

    def validate(self, proceed: Callable[[], T]) -> T:
        if self.recorder.validation_workers_are_due:
            self.recorder.validation_workers_are_due = False
            self._start_validation_workers()
        elif self._validation_to_remake:  # first, since a reload may be due right after
            self._loop.make_validation_loaders()
        return self.recorder.validate(proceed)

    def end_validation(self, proceed: Proceed) -> None:
        self.recorder.end_validation(proceed)

    def end_epoch(self, proceed: Proceed) -> None:
        is_empty, self._no_batch_since_resume = self._no_batch_since_resume, False
        try:
            with self.recorder.working.ending_epoch() as lost:
                self.recorder.end_epoch(proceed)
        except Exception:
            if is_empty:
                log("note: this epoch has run no batch since the resume, in case that explains the error.")
            raise
        self._tell_of_lost(lost)

    def end_fit(self, proceed: Proceed) -> None:
        self.recorder.end_fit(proceed)

    # The steps of a resume

    def _remake_loaders(self, saved: ResumeState, proceed: Proceed) -> None:
        """Have Lightning make and open the loaders as they were, and then set the loop's counters."""
        setup_epoch = _setup_epoch(saved)
        # train_dataloader() may depend on the epoch, or draw a random split.
        self._loop.set_epoch(setup_epoch)
        restore_global(saved.rng_at_loader_setup or {})
        self._target = saved
        try:
            self.recorder.make_loaders(proceed)  # this leads to loaders_made(), which may move the target
        finally:
            self._loaded = None
            if self._to_open_later is None:
                self.loaders.end_resume()
        if not self.loaders.trackers:  # limit_train_batches=0
            self._target = None
            self._loop.set_epoch(saved.counters.epoch)
            return
        self.recorder.frozen = self._target
        self._loop.restart_at(self._target.counters, setup_epoch, self._target.cycled)
        self._loop.prevent_repeated_saves(self._target.unsaved_checkpointers)

    def _restore_loaders(self, saved: ResumeState, chosen: rescale.ChosenState) -> ResumeState:
        """Fit the target to the loaders as they are now, bring each to its position, and return that target."""
        trackers = self.loaders.trackers
        target = self._target = self.loaders.adapt(saved, chosen, self._trainer.accumulate_grad_batches)
        lightning_states = self._loop.take_loader_states()
        stateful = [tracker for tracker in trackers if is_stateful(tracker.loader)]
        fallbacks = dict(zip(stateful, lightning_states, strict=True)) if len(lightning_states) == len(stateful) else {}
        positions = []
        for tracker, position in zip(trackers, target.positions, strict=True):
            if position.has_details:
                tracker.adapter.drop_pending_state()
            tracker.adapter.set_sampler_epoch(target.counters.epoch)
            if tracker in stateful and position.state is None and position.state_kind in (None, StateKind.LOADER):
                position = self._without_own_state(tracker.adapter, position, fallbacks.get(tracker), target.counters)
            positions.append(position)
        self.loaders.resume(replace(target, positions=positions))
        return target

    def _without_own_state(
        self, adapter: Adapter, position: Position, lightning_state: object, counters: Counters
    ) -> Position:
        """Return where to take a stateful loader for which this rank has saved no state.

        ``lightning_state`` is rank 0's, as Lightning saved it. Where that will not do, the loader is replayed.
        """
        if self._replay and not counters.pass_ended:
            return position
        holds_for_this_rank = self._gather.world_size == 1 or adapter.state_is_alike_on_all_ranks
        only_counted = position.rng_at_iter is None  # the position comes from Lightning's counters
        not_rescaled = only_counted or position.rng_at_last_fetch is not None
        if lightning_state is not None and holds_for_this_rank and not_rescaled and not counters.pass_ended:
            return position._replace(state=LoaderState(lightning_state, position.fetched), prefetched=False)
        if only_counted and adapter.state_is_alike_on_all_ranks:  # its order follows from its count of epochs
            adapter.set_epoch(counters.epoch + 1 if counters.in_epoch and counters.pass_ended else counters.epoch)
        return position

    def _enter_epoch(self, target: ResumeState) -> None:
        """Go into the epoch that the interrupted run had begun."""
        chosen, self._to_open_later = self._to_open_later, None
        self.recorder.rng_at_epoch_start = target.rng_at_epoch_start
        if target.rng_at_epoch_start:
            self.loaders.restore_all_generators(target.rng_at_epoch_start, self._trainer.strategy.root_device)
        self._repeat_epoch_start(with_datamodule=chosen is not None)
        self._restore_working_state(target, target.working, follows_batch=target.counters.batch > 0)
        if chosen is not None:
            try:
                target = self._restore_loaders(target, chosen)
                self._loop.open_loaders()
            finally:
                self.loaders.end_resume()
            self.recorder.frozen = target
            self._loop.restart_at(target.counters, _setup_epoch(target), target.cycled)

    def _repeat_end(self, saved: ResumeState) -> None:
        """Leave the script what the run that trained left it."""
        at_end = saved.at_end or {"epoch": self._trainer.current_epoch, "rng": saved.rng, "working": saved.working}
        self._unfinished = None
        self._loop.begin_training()
        self.after_start_hooks()
        self.recorder.working.begin()
        self._loop.set_epoch(max(at_end["epoch"] - 1, 0), begun=True)
        self._repeat_epoch_start(with_datamodule=True)
        self._loop.set_epoch(at_end["epoch"])
        self._restore_working_state(saved, at_end["working"], follows_batch=False)
        self._loop.recall_last_saves()
        self._target = None
        restore_global(at_end["rng"] or {}, self._trainer.strategy.root_device)
        self._loop.end_training()

    def _repeat_epoch_start(self, *, with_datamodule: bool) -> None:
        """Call ``on_train_epoch_start`` again, and then put the checkpoint's state back over what it has done.

        The optimizers' and schedulers' settings become what they were just before: ``on_train_start`` may change them.
        """
        trainer = self._trainer
        groups = {
            each: [copy.deepcopy({**group, "params": None}) for group in each.param_groups]
            for each in trainer.optimizers
        }
        schedulers = [(each.scheduler, copy.copy(each.scheduler.state_dict())) for each in trainer.lr_scheduler_configs]
        self._loop.call_epoch_start_hooks()
        if not self._loop.has_epoch_start_hooks():
            return
        self._is_repeating = True
        try:
            trainer_checkpoints.load_again(trainer, with_datamodule=with_datamodule)
        finally:
            self._is_repeating = False
        for optimizer, settings in groups.items():
            for group, before in zip(optimizer.param_groups, settings, strict=False):
                group.update(before, params=group["params"])
        for scheduler, state in schedulers:
            scheduler.load_state_dict(state)

    def _restore_working_state(self, state: ResumeState, working: Saved, *, follows_batch: bool) -> None:
        if not working:
            self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in state.metrics.items()})
        self._tell_of_lost(self.recorder.working.restore(working, follows_batch=follows_batch))

    def _tell_of_lost(self, lost: list[str]) -> None:
        if lost:
            named = ", ".join(lost[:_MAX_NAMED]) + (f" and {len(lost) - _MAX_NAMED} more" if lost[_MAX_NAMED:] else "")
            self._gather.log_once(
                f"lost {lost[0]}",
                f"note: {named} had changed in training, and the checkpoint does not hold that. If results depend on "
                "it, save it in on_save_checkpoint or in a callback's state_dict.",
            )

    def _arrive(self, target: ResumeState) -> None:
        """End the resume by restoring the generators. This comes last, since the steps before it draw from them."""
        self._target = None
        self.recorder.frozen = None
        self.loaders.restore_generators(target, self._trainer.strategy.root_device)

    def _start_validation_workers(self) -> None:
        """Start persistent validation workers with no effect on the generators: they drew their seed long before."""
        rng = capture_global()
        self._loop.make_validation_loaders()
        sources = RngSources(*self._loop.validation_loaders, counters=False)
        own = sources.capture_own()
        for loader in () if self._loop.validation_reload_is_due else self._loop.validation_loaders:
            torch_loader.start_workers(loader)
        sources.put_back({**rng, **own})


def _setup_epoch(state: ResumeState) -> int:
    return state.counters.epoch if state.loader_setup_epoch is None else state.loader_setup_epoch
