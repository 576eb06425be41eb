"""The Trainer's fit loop: where it stands, the moments between its hooks, and restarting it at any of them.

Lightning's own restart logic skips validations and epoch ends, so a resumed loop is made to look like a fresh one
whose counters have advanced.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol

from lightning_collguard.compat.patches import Undo, mix_into

Stage = Literal["epoch", "batch", "validation", "validated", "close"]
"""What comes next: an epoch's start, a batch, validation if it is due, what follows that, or plateau schedulers."""


@dataclass(frozen=True)
class Counters:
    stage: Stage
    epoch: int
    batch: int
    total: int
    logged: int
    """The step on the loggers' axis."""
    last: bool
    """The epoch has no more batches."""

    @property
    def in_epoch(self) -> bool:
        return self.stage not in ("epoch", "close")

    @property
    def over(self) -> bool:
        """The loaders' pass has ended. That of epoch 0 begins before the epoch does."""
        return self.last if self.in_epoch else self.epoch > 0


class Listener(Protocol):
    """``proceed`` is Lightning's own method."""

    def make_loaders(self, proceed: Callable[[], None]) -> None: ...
    def loaders_made(self, proceed: Callable[[], None]) -> None: ...
    def start_epoch(self, proceed: Callable[[], None]) -> None: ...
    def reset_batches(self, proceed: Callable[[], None]) -> None: ...
    def start_batches(self, proceed: Callable[[], None]) -> None: ...
    def run_batch(self, proceed: Callable[[], None]) -> None: ...
    def end_batch(self, proceed: Callable[[], None]) -> None: ...
    def validate(self, proceed: Callable[[], Any]) -> Any: ...
    def end_validation(self, proceed: Callable[[], None]) -> None: ...
    def end_epoch(self, proceed: Callable[[], None]) -> None: ...
    def end_fit(self, proceed: Callable[[], None]) -> None: ...


class _Line:
    """Holds the listener, and leaves it behind when a Trainer is pickled."""

    def __init__(self, listener: Listener | None = None) -> None:
        self.listener = listener

    def __reduce__(self) -> tuple[Any, ...]:
        return (_Line, ())


def _routed(owner: Callable[[], type], method: str, event: str) -> Callable[..., Any]:
    def route(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, listener = getattr(super(owner(), self), method), self._collguard_line.listener
        return own(*args, **kwargs) if listener is None else getattr(listener, event)(lambda: own(*args, **kwargs))

    return route


class _Fit:
    _load_combined_loader_states = _routed(lambda: _Fit, "_load_combined_loader_states", "loaders_made")
    on_advance_start = _routed(lambda: _Fit, "on_advance_start", "start_epoch")
    on_advance_end = _routed(lambda: _Fit, "on_advance_end", "end_epoch")
    on_run_end = _routed(lambda: _Fit, "on_run_end", "end_fit")
    _make = _routed(lambda: _Fit, "setup_data", "make_loaders")

    def setup_data(self: Any) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            self._make()


class _Epoch:
    reset = _routed(lambda: _Epoch, "reset", "reset_batches")
    on_run_start = _routed(lambda: _Epoch, "on_run_start", "start_batches")
    advance = _routed(lambda: _Epoch, "advance", "run_batch")
    on_advance_end = _routed(lambda: _Epoch, "on_advance_end", "end_batch")


class _Validation:
    run = _routed(lambda: _Validation, "run", "validate")
    _on_evaluation_end = _routed(lambda: _Validation, "_on_evaluation_end", "end_validation")


class _Followed(Iterable[Any]):
    def __iter__(self: Any) -> Any:
        own, self._flattened = self._flattened, self._collguard_stand_ins
        try:
            return super().__iter__()  # type: ignore[safe-super]
        finally:
            self._flattened = own


class _Catching:
    """Stands in for a method, and returns ``None`` in place of an error that ``excuse`` accepts."""

    def __init__(self, method: Callable[..., object], excuse: Callable[[Exception], bool]) -> None:
        self._method = method
        self._excuse = excuse

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as the plain method: a hook may copy or save the module that holds this."""
        return (partial, (self._method,))

    def __call__(self, *args: object, **kwargs: object) -> object:
        try:
            return self._method(*args, **kwargs)
        except Exception as error:
            if not self._excuse(error):
                raise
            return None


class FitLoopAdapter:
    """Raises ``AttributeError`` where this Lightning's loops are not the ones that it knows."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._fit = trainer, trainer.fit_loop
        self._epoch = self._fit.epoch_loop
        self._parts = ((self._fit, _Fit), (self._epoch, _Epoch), (self._epoch.val_loop, _Validation))
        for loop, mixin in self._parts:
            for name in vars(mixin).keys() - vars(_Line).keys() - {"_make"}:
                getattr(loop, name)
        self._undo, self._unfollow = ExitStack(), ExitStack()

    def listen(self, listener: Listener) -> Undo:
        for loop, mixin in self._parts:
            loop._collguard_line = _Line(listener)
            self._undo.callback(delattr, loop, "_collguard_line")
            self._undo.callback(mix_into(loop, mixin))
        self._undo.callback(self._unfollow.close)
        return self._undo.close

    @property
    def loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    @property
    def validation_loaders(self) -> list[Any]:
        combined = self._epoch.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def make_validation_loaders(self) -> None:
        self._epoch.val_loop.setup_data()

    def follow(self, stand_ins: Sequence[Any]) -> None:
        """Have each pass iterate over ``stand_ins`` in place of the loaders."""
        self._unfollow.close()
        combined = self._fit._combined_loader
        combined._collguard_stand_ins = list(stand_ins)
        self._unfollow.callback(delattr, combined, "_collguard_stand_ins")
        self._unfollow.callback(mix_into(combined, _Followed))

    def take_loader_states(self) -> list[Any]:
        """Rank 0's, as Lightning saved them. It will no longer load them."""
        states, self._fit._combined_loader_states_to_load = self._fit._combined_loader_states_to_load, []
        return list(states)

    @property
    def prefetched(self) -> bool:
        return bool(getattr(self._fit._data_fetcher, "batches", None))

    @property
    def step_fetches(self) -> bool:
        """Whether ``training_step`` takes ``dataloader_iter``, and fetches when it likes."""
        return type(self._fit._data_fetcher).__name__ == "_DataLoaderIterDataFetcher"

    @property
    def near_end(self) -> bool:
        """Whether the next fetch is a prefetch, or the epoch's last."""
        fetcher = self._fit._data_fetcher
        return fetcher.length is None or fetcher.fetched + 1 >= fetcher.length

    @property
    def cycled(self) -> list[bool]:
        return list(getattr(self._fit._combined_loader._iterator, "_consumed", ()))

    @property
    def accumulating(self) -> bool:
        return bool(self._epoch.batch_progress.current.ready and self._epoch._should_accumulate())

    @property
    def epoch_is_full(self) -> bool:
        return bool(self._epoch._num_ready_batches_reached())

    @property
    def step_state(self) -> Literal["fetched", "started", "processed"]:
        current = self._epoch.batch_progress.current
        return (
            "started"
            if current.started > current.processed
            else "fetched"
            if current.ready > current.processed
            else "processed"
        )

    def counters(self, stage: Stage) -> Counters:
        batches, epochs = self._epoch.batch_progress, self._fit.epoch_progress.current
        last = batches.is_last_batch or self.epoch_is_full
        return Counters(
            stage, epochs.processed, batches.current.ready, batches.total.ready, self._epoch._batches_that_stepped, last
        )

    def loaded_counters(self) -> Counters:
        """The best reading of Lightning's own counters, for a checkpoint that has no bookmark."""
        batches, epochs = self._epoch.batch_progress, self._fit.epoch_progress.current
        done, epoch, last = (
            batches.current,
            epochs.processed,
            batches.is_last_batch and batches.current.ready == batches.current.processed,
        )
        stage: Stage = "epoch"
        if epochs.started > epoch:
            stage = (
                "batch"
                if done.ready > done.processed
                else "validation"
                if done.processed > done.completed
                else "validated"
            )
        elif epochs.ready == epoch and done.processed and not last:  # max_steps or should_stop cut the epoch short
            stage, epoch = "batch", epoch - 1
        return Counters(stage, epoch, done.processed, batches.total.processed, self._epoch._batches_that_stepped, last)

    def set_epoch(self, epoch: int, *, begun: bool = False) -> None:
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            tracker.ready = tracker.started = epoch + begun
            tracker.processed = tracker.completed = epoch

    def restart_at(self, counters: Counters, made_in: int, cycled: Sequence[bool]) -> None:
        """Call this once the loaders are open."""
        for loop, _ in self._parts:
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        self.set_epoch(counters.epoch, begun=counters.in_epoch)
        batches, length = self._epoch.batch_progress, self._fit.max_batches
        batch = int(min(counters.batch, length))
        for tracker, count in ((batches.total, counters.total), (batches.current, batch)):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = count
        batches.is_last_batch = counters.last or batch == length
        self._epoch._batches_that_stepped = counters.logged
        self._fit._last_train_dl_reload_epoch = made_in
        if counters.in_epoch:
            iterator = self._fit._combined_loader._iterator
            iterator._idx += batch
            if len(cycled) == len(getattr(iterator, "_consumed", ())) > 0:
                iterator._consumed = list(cycled)

    def keeping_iterator(self, start_batches: Callable[[], None]) -> None:
        self._epoch._restarting = True
        try:
            start_batches()
        finally:
            self._epoch._restarting = False

    def end_batch(self, *, validate: bool) -> None:
        if not validate:
            self._epoch._should_check_val_fx = lambda *_: False
        try:
            self._epoch.on_advance_end(self._fit._data_fetcher)
        finally:
            vars(self._epoch).pop("_should_check_val_fx", None)

    @contextmanager
    def catching_at_epoch_end(self, excuse: Callable[[str, Exception, bool], bool]) -> Iterator[None]:
        """Let each part of an epoch's end fail by itself, so that the parts after it still run.

        The parts are each ``on_train_epoch_end``, and the step of the plateau schedulers.

        Args:
            excuse: Takes the part's name, its error, and whether it is a checkpoint callback. Unless it returns true,
                the error is raised as usual.
        """
        trainer = self._trainer
        parts: list[tuple[object, str]] = [(self._epoch, "update_lr_schedulers")]
        parts += [(owner, "on_train_epoch_end") for owner in (*trainer.callbacks, trainer.lightning_module)]
        with ExitStack() as undo:
            for owner, name in parts:
                method = getattr(owner, name)
                if not callable(method):
                    continue
                if name in vars(owner):  # as in a LambdaCallback
                    undo.callback(vars(owner).__setitem__, name, method)
                else:
                    undo.callback(vars(owner).pop, name, None)
                label = f"{type(owner).__name__}.{name}"
                saves = any(owner is callback for callback in trainer.checkpoint_callbacks)
                vars(owner)[name] = _Catching(method, partial(_ask, excuse, label, saves))
            yield

    def step_plateau_schedulers(self) -> None:
        self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)


def _ask(excuse: Callable[[str, Exception, bool], bool], label: str, saves: bool, error: Exception) -> bool:
    return excuse(label, error, saves)


def in_save_checkpoint() -> bool:
    """Whether the caller is inside ``Trainer.save_checkpoint``, which ends with a barrier.

    The other way to a save hook is ``dump_checkpoint()``, which one rank may call alone.
    """
    return any(
        frame.f_code.co_name == "save_checkpoint" and frame.f_globals.get("__name__", "").endswith(".trainer.trainer")
        for frame, _ in traceback.walk_stack(None)
    )


def has_saved_at(checkpointer: Any, step: int) -> bool:
    return bool(checkpointer._last_global_step_saved == step)


def mark_saved_at(checkpointer: Any, step: int) -> None:
    """``ModelCheckpoint`` forgets this across a restart, and then saves again at the step that it was loaded from."""
    checkpointer._last_global_step_saved = step


def saves_by_steps(checkpointer: Any) -> bool:
    return bool(checkpointer._every_n_train_steps or checkpointer._train_time_interval)
