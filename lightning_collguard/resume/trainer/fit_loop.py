"""Reads and sets the Trainer's private fit loop, and reports the moments between its hooks to a listener.

Lightning's own restart logic skips validations and epoch ends, so a resumed loop is made to look like a fresh one
whose counters have advanced.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lightning_collguard._internals.compat.patches import Undo, mix_into, wrap
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.state import Counters, NextAction
from lightning_collguard.resume.trainer.working_state import is_library_code

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.progress import _ProcessedTracker, _Progress
    from lightning.pytorch.utilities import CombinedLoader

T = TypeVar("T")

Proceed = Callable[[], None]
"""Runs Lightning's own method for an event."""

_STATELESS_AT_EPOCH_START = ("Callback", "ModelHooks", "LearningRateMonitor", "GradientAccumulationScheduler")
"""The ``on_train_epoch_start`` of these classes, and of the progress bars, changes nothing in a checkpoint."""


class StepState(Enum):
    """Says how far the latest batch has got."""

    FETCHED = auto()
    STARTED = auto()
    """``training_step``, the backward pass or the optimizer is under way."""
    PROCESSED = auto()


class _ListenerSlot:
    """Holds the listener on a loop, and leaves it behind when a Trainer is pickled."""

    def __init__(self, listener: object = None) -> None:
        self.listener = listener
        self.inner: Mapping[str, Callable[[Callable[[], Any]], object]] = {}
        """Maps an event to what runs between the listener and Lightning's own method."""

    def __reduce__(self) -> tuple[object, ...]:
        return (_ListenerSlot, ())


class _Routed:
    """In a mixin's body, overrides the loop's method of the same name with one that goes to a listener's ``event``."""

    def __init__(self, event: str, method: str | None = None) -> None:
        self._event = event
        self._method = method

    def __set_name__(self, mixin: type, name: str) -> None:
        event, method = self._event, self._method or name

        def route(loop: Any, *args: object, **kwargs: object) -> object:
            proceed = partial(getattr(super(mixin, loop), method), *args, **kwargs)  # type: ignore[arg-type]
            slot = loop._collguard_listener
            if (inner := slot.inner.get(event)) is not None:
                proceed = partial(inner, proceed)
            listener = slot.listener
            return proceed() if listener is None else getattr(listener, event)(proceed)

        setattr(mixin, name, route)


class _FitLoopEvents:
    run = _Routed("run_fit")
    """Runs the whole loop. If nothing is left to train, that only makes the loaders."""
    _collguard_setup_data = _Routed("make_loaders", method="setup_data")
    """Calls ``train_dataloader()`` and the first ``iter()``."""
    _load_combined_loader_states = _Routed("loaders_made")
    """Loads the loaders' states that Lightning saved. This comes inside ``make_loaders``, before ``iter()``."""
    on_advance_start = _Routed("start_epoch")
    """Reloads the loaders if that is due, and calls the ``on_train_epoch_start`` hooks."""
    on_advance_end = _Routed("end_epoch")
    """Calls the ``on_train_epoch_end`` hooks, and steps the plateau schedulers."""
    on_run_end = _Routed("end_fit")
    """Calls the ``on_train_end`` hooks."""

    def setup_data(self: Any) -> None:
        # Lightning calls this before every epoch, and mostly returns at once.
        if self._combined_loader is None or self._should_reload_train_dl:
            self._collguard_setup_data()


class _EpochLoopEvents:
    reset = _Routed("reset_batches")
    """Sets the epoch's batch counters to 0."""
    on_run_start = _Routed("start_batches")
    """Calls ``iter()`` on the loaders, except in the first epoch."""
    advance = _Routed("run_batch")
    """Fetches a batch and trains on it, up to the ``on_train_batch_end`` hooks."""
    on_advance_end = _Routed("end_batch")
    """Validates if that is due, and counts the loggers' step."""


class _ValidationLoopEvents:
    run = _Routed("validate")
    """Runs a whole validation, or the sanity check."""
    _on_evaluation_end = _Routed("end_validation")
    """Calls the ``on_validation_end`` hooks. This comes inside ``validate``."""
    _collguard_setup_data = _Routed("make_validation_loaders", method="setup_data")
    """Calls ``val_dataloader()``."""

    def setup_data(self: Any) -> None:
        if self._combined_loader is None or self._should_reload_val_dl:
            self._collguard_setup_data()


class _IteratesOverStandIns(Iterable[Any]):
    """Makes a ``CombinedLoader`` iterate over stand-ins. Outside ``iter()`` it still shows the user's own loaders."""

    def __iter__(self: Any) -> Any:
        loaders = self._flattened
        self._flattened = self._collguard_stand_ins
        try:
            return super().__iter__()  # type: ignore[safe-super]
        finally:
            self._flattened = loaders


class FitLoopAdapter:
    """Gives the resume all that it needs of one Trainer's loops, so that no other module touches their private parts.

    Raises:
        AttributeError: This Lightning's loops lack a method that would be overridden.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
        self._mixins: tuple[tuple[Any, type], ...] = (
            (self._fit_loop, _FitLoopEvents),
            (self._epoch_loop, _EpochLoopEvents),
            (self._epoch_loop.val_loop, _ValidationLoopEvents),
        )
        for loop, mixin in self._mixins:
            for name in vars(mixin):
                if not name.startswith(("__", "_collguard")):
                    getattr(loop, name)
        self._undo_stand_ins = ExitStack()

    def listen(self, listener: object) -> Undo:
        """Send each event to the method of that name, which decides whether to ``proceed`` with Lightning's own.

        The result undoes that, and :meth:`iterate_over` too.
        """
        undo = ExitStack()
        for loop, mixin in self._mixins:
            loop._collguard_listener = _ListenerSlot(listener)
            undo.callback(delattr, loop, "_collguard_listener")
            undo.callback(mix_into(loop, mixin))
        undo.callback(self._undo_stand_ins.close)
        return undo.close

    def listen_inside(self, handlers: Mapping[str, Callable[[Callable[[], Any]], object]]) -> None:
        """Call the handler under an event's name whenever the listener proceeds with that event."""
        for loop, _ in self._mixins:
            loop._collguard_listener.inner = handlers

    # Loaders and callbacks

    @property
    def _combined_loader(self) -> CombinedLoader:
        return cast("CombinedLoader", self._fit_loop._combined_loader)

    @property
    def _fetcher(self) -> _DataFetcher:
        return cast("_DataFetcher", self._fit_loop._data_fetcher)

    @property
    def loaders(self) -> list[Iterable[Any]]:
        """The training loaders, once they are made."""
        return list(self._combined_loader.flattened)

    @property
    def validation_loaders(self) -> list[Iterable[Any]]:
        combined = self._epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def callbacks(self) -> list[Callback]:
        return list(self._trainer.callbacks)  # type: ignore[attr-defined]  # a connector sets it

    @property
    def model_checkpoints(self) -> list[ModelCheckpoint]:
        """The checkpoint callbacks that are a ``ModelCheckpoint``, of either Lightning package."""
        callbacks = self._trainer.checkpoint_callbacks
        return [cast("ModelCheckpoint", callback) for callback in callbacks if hasattr(callback, "best_model_path")]

    def unsaved_checkpointers(self) -> list[str]:
        """Return the ``state_key`` of each ``ModelCheckpoint`` that has not saved at this step."""
        step = self._trainer.global_step
        return [each.state_key for each in self.model_checkpoints if each._last_global_step_saved != step]

    def prevent_repeated_saves(self, unsaved: Sequence[str]) -> None:
        """Keep each ``ModelCheckpoint`` from saving at the loaded step, unless its save there was still due."""
        self.recall_last_saves()
        for each in self.model_checkpoints:
            saves_at_batch_end = each._every_n_train_steps or each._train_time_interval
            is_due = each.state_key in unsaved and not saves_at_batch_end
            if not is_due or self._trainer.ckpt_path == each.last_model_path:
                each._last_global_step_saved = self._trainer.global_step  # it forgets this across a restart

    def recall_last_saves(self) -> None:
        """Tell each ``ModelCheckpoint`` that it has saved before. It would write ``last.ckpt`` anew at the end."""
        for each in self.model_checkpoints:
            if (path := each.last_model_path) and not each._last_checkpoint_saved:
                each._last_checkpoint_saved = os.path.realpath(path) if os.path.islink(path) else path

    @property
    def validation_reloaded_in(self) -> float:
        """The epoch from which Lightning counts until it reloads the validation loaders."""
        return self._epoch_loop.val_loop._last_val_dl_reload_epoch

    @property
    def validation_reload_is_due(self) -> bool:
        return self._epoch_loop.val_loop._should_reload_val_dl

    def make_validation_loaders(self) -> None:
        """Make the validation loaders, unless there are some."""
        if not self.validation_loaders:
            self._epoch_loop.val_loop.setup_data()

    @contextmanager
    def remaking_validation_loaders(self, epoch: int, reloaded_in: float) -> Iterator[None]:
        """Have the block see ``epoch`` as the current one, and make its loaders count as loaded in ``reloaded_in``."""
        progress = _current(self._fit_loop.epoch_progress)
        now, progress.completed = progress.completed, epoch
        try:
            yield
        finally:
            progress.completed = now
            self._epoch_loop.val_loop._last_val_dl_reload_epoch = reloaded_in

    def has_epoch_start_hooks(self) -> bool:
        """Whether some ``on_train_epoch_start`` may change the state or the data."""
        owners: list[Any] = [self._trainer.lightning_module, *self.callbacks]
        hooks = [each.on_train_epoch_start for each in owners]
        names = (getattr(hook, "__qualname__", "").partition(".")[0] if is_library_code(hook) else "" for hook in hooks)
        return any(name not in _STATELESS_AT_EPOCH_START and not name.endswith("ProgressBar") for name in names)

    def iterate_over(self, stand_ins: Sequence[Iterable[Any]]) -> None:
        """Have each pass iterate over ``stand_ins`` in place of the training loaders."""
        self._undo_stand_ins.close()
        combined = self._combined_loader
        vars(combined)["_collguard_stand_ins"] = list(stand_ins)
        self._undo_stand_ins.callback(delattr, combined, "_collguard_stand_ins")
        self._undo_stand_ins.callback(mix_into(combined, _IteratesOverStandIns))

    def drop_loaders(self) -> None:
        """Have Lightning make the loaders again."""
        if self._fit_loop._combined_loader is not None:
            loaders = self.loaders
            self._fetcher.teardown()
            self._fit_loop._combined_loader = self._fetcher._combined_loader = None
            for loader in loaders:
                torch_loader.stop_workers(loader)

    def open_loaders(self) -> None:
        """Call ``iter()`` on the loaders again."""
        iter(self._fetcher)

    def take_loader_states(self) -> list[object]:
        """Return the loader states that Lightning saved, which are rank 0's. It will no longer load them."""
        states = self._fit_loop._combined_loader_states_to_load
        self._fit_loop._combined_loader_states_to_load = []
        return list(states)

    # Where the loop stands

    @property
    def has_prefetched(self) -> bool:
        """Whether Lightning holds a batch that it has fetched ahead, as it does for a loader with no length."""
        return bool(getattr(self._fetcher, "batches", None))

    @property
    def step_does_own_fetching(self) -> bool:
        """Whether ``training_step`` takes ``dataloader_iter``, and fetches when it likes."""
        return type(self._fetcher).__name__ == "_DataLoaderIterDataFetcher"

    @property
    def next_fetch_is_early_or_last(self) -> bool:
        """Whether the next fetch is a prefetch, or the epoch's last."""
        fetcher = self._fetcher
        return fetcher.length is None or fetcher.fetched + 1 >= fetcher.length

    @property
    def cycled(self) -> list[bool]:
        """Which loaders of a ``max_size_cycle`` have come to their end once."""
        return list(getattr(self._combined_loader._iterator, "_consumed", ()))

    @property
    def accumulating(self) -> bool:
        """Whether the latest batch only adds to the gradients, with no optimizer step."""
        return bool(self._epoch_loop.batch_progress.current.ready and self._epoch_loop._should_accumulate())

    @property
    def all_batches_begun(self) -> bool:
        """Whether the epoch has reached its last batch."""
        return bool(self._epoch_loop._num_ready_batches_reached())

    @property
    def validation_or_epoch_end_follows(self) -> bool:
        """Whether the step that is about to begin is its epoch's last, or a validation follows it."""
        trainer, batches = self._trainer, self._epoch_loop.batch_progress
        done, step = batches.current.ready, trainer.accumulate_grad_batches
        if done + step >= self._fit_loop.max_batches:
            return True
        done = batches.total.ready if trainer.check_val_every_n_epoch is None else done
        interval = trainer.val_check_batch
        return type(interval) is int and interval > 0 and (done + step) // interval > done // interval

    @property
    def step_state(self) -> StepState:
        batches = _current(self._epoch_loop.batch_progress)
        if batches.started > batches.processed:
            return StepState.STARTED
        return StepState.FETCHED if batches.ready > batches.processed else StepState.PROCESSED

    def counters(self, stage: NextAction) -> Counters:
        """Return the running loop's counters. Only the caller knows its ``stage``."""
        batches = self._epoch_loop.batch_progress
        return Counters(
            stage=stage,
            epoch=_current(self._fit_loop.epoch_progress).processed,
            batch=batches.current.ready,
            total_batches=batches.total.ready,
            logger_step=self._epoch_loop._batches_that_stepped,
            is_last_batch=batches.is_last_batch or self.all_batches_begun,
        )

    def loaded_counters(self) -> Counters:
        """Return the best reading of the counters that Lightning loaded, for a checkpoint with no state of ours."""
        progress = self._epoch_loop.batch_progress
        batches = _current(progress)
        epochs = _current(self._fit_loop.epoch_progress)
        epoch = epochs.processed
        is_last_batch = progress.is_last_batch and batches.ready == batches.processed
        stage = NextAction.EPOCH_START
        if epochs.started > epochs.processed:
            if batches.ready > batches.processed:
                stage = NextAction.BATCH
            elif batches.processed > batches.completed:
                stage = NextAction.VALIDATION
            else:
                stage = NextAction.AFTER_VALIDATION
        elif epochs.ready == epochs.processed and batches.processed and not is_last_batch:
            # max_steps or should_stop cut the epoch short, and Lightning counted it as done.
            stage = NextAction.BATCH
            epoch -= 1
        return Counters(
            stage=stage,
            epoch=epoch,
            batch=batches.processed,
            total_batches=_total(progress).processed,
            logger_step=self._epoch_loop._batches_that_stepped,
            is_last_batch=is_last_batch,
        )

    # Moving the loop

    def set_epoch(self, epoch: int, *, begun: bool = False) -> None:
        """Set the epoch counters to the start of ``epoch``, or if ``begun`` to its inside."""
        for progress in (_total(self._fit_loop.epoch_progress), _current(self._fit_loop.epoch_progress)):
            progress.ready = progress.started = epoch + 1 if begun else epoch
            progress.processed = progress.completed = epoch

    def restart_at(self, counters: Counters, loader_setup_epoch: int, cycled: Sequence[bool]) -> None:
        """Make the loop look as if it had run up to ``counters`` itself. Call this once the loaders are open."""
        self._forget_restart()
        self.set_epoch(counters.epoch, begun=counters.in_epoch)
        batches = self._epoch_loop.batch_progress
        length = self._fit_loop.max_batches
        batch = int(min(counters.batch, length))
        for progress, count in ((_total(batches), counters.total_batches), (_current(batches), batch)):
            progress.ready = progress.started = progress.processed = progress.completed = count
        batches.is_last_batch = counters.is_last_batch or batch == length
        self._epoch_loop._batches_that_stepped = counters.logger_step
        self._fit_loop._last_train_dl_reload_epoch = loader_setup_epoch
        if counters.in_epoch:
            iterator: Any = self._combined_loader._iterator
            iterator._idx += batch
            if cycled and len(cycled) == len(self.cycled):
                iterator._consumed = list(cycled)

    @contextmanager
    def keeping_iterator(self) -> Iterator[None]:
        """Keep ``start_batches`` from calling ``iter()`` again, which it does not do while it is restarting."""
        self._epoch_loop._restarting = True
        try:
            yield
        finally:
            self._epoch_loop._restarting = False

    def end_batch(self, *, validate: bool) -> None:
        """Run the end of the batch that the counters stand at. Without ``validate``, its validation is left out."""
        if not validate:
            vars(self._epoch_loop)["_should_check_val_fx"] = lambda *_: False
        try:
            self._epoch_loop.on_advance_end(self._fetcher)
        finally:
            vars(self._epoch_loop).pop("_should_check_val_fx", None)

    def step_plateau_schedulers(self) -> None:
        self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def begin_training(self) -> None:
        """Call the ``on_train_start`` hooks of a ``fit`` that Lightning has skipped, since it has nothing to train."""
        self._forget_restart()
        self._fit_loop.on_run_start()

    def end_training(self) -> None:
        self._fit_loop._skip_backward = False  # StochasticWeightAveraging's, from its last epoch's start
        self._fit_loop.on_run_end()

    def call_epoch_start_hooks(self) -> None:
        """Call ``on_train_epoch_start`` for an epoch that has begun before. They can neither log nor save."""
        trainer = self._trainer
        calls = sys.modules[type(self._fit_loop).__module__].call
        with ExitStack() as undo:
            for owner, name in [(trainer, "save_checkpoint"), *((each, "log_metrics") for each in trainer.loggers)]:
                undo.callback(wrap(owner, name, lambda *_, **__: None))
            calls._call_callback_hooks(trainer, "on_train_epoch_start")
            calls._call_lightning_module_hook(trainer, "on_train_epoch_start")

    def _forget_restart(self) -> None:
        for loop, _ in self._mixins:
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


def _current(progress: _Progress) -> _ProcessedTracker:
    """Return ``progress.current`` with its real type. Lightning declares a base class that lacks two counters."""
    return cast("_ProcessedTracker", progress.current)


def _total(progress: _Progress) -> _ProcessedTracker:
    return cast("_ProcessedTracker", progress.total)
