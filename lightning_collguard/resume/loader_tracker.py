"""Follows one of a Trainer's loaders, so that it can say where it stands and be put back there."""

from __future__ import annotations

import inspect
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from types import GeneratorType
from typing import Any, cast

from lightning_collguard.compat import loader_control, third_party_loaders
from lightning_collguard.compat.fit_loop import Counters
from lightning_collguard.compat.third_party_loaders import StatefulLoader
from lightning_collguard.resume import fingerprint, progress, serialization, skip
from lightning_collguard.resume.epoch_iterator import EpochIterator, FetchRecord, StateSnapshot
from lightning_collguard.resume.notices import ENDED_EARLY, ORDER_CHANGED, Notices
from lightning_collguard.resume.rng import RngSources, RngStates, capture_global, restore_global
from lightning_collguard.resume.state import LoaderShape, Position
from lightning_collguard.resume.worker_skip import SkipInWorker
from lightning_collguard.utils.log import warn_on_error

# A state_dict() that is this slow this many times in a row is called only where a checkpoint is likely to need it.
_SLOW_SNAPSHOT_SECONDS = 0.001
_SLOW_SNAPSHOTS_IN_A_ROW = 3

_END = object()
_SKIPPED_DRAWS = (
    "the loader's workers draw random numbers, and the skipped batches drew none. The samples are the right ones, but "
    "their augmentation differs. replay=True makes every draw"
)
_MISSED_EPOCHS = (
    "the loader's workers draw random numbers, and as persistent workers they had drawn in earlier epochs. The samples "
    "are the right ones, but their augmentation differs. It takes persistent_workers=False and replay=True"
)
_REORDERED = (
    "batch {:,} is not the one that the checkpoint recorded, so the data or its order has changed, and the rest of "
    "this epoch may repeat or miss samples. Check the dataset's files and seeds; a shuffle needs a seeded generator of "
    "its own"
)


@dataclass(frozen=True)
class Cursor:
    """A place in a pass. Taking one costs next to nothing; :meth:`LoaderTracker.position_at` does the rest later."""

    tracker: LoaderTracker
    epoch_iterator: EpochIterator
    last_fetch: FetchRecord
    ended: bool
    rng: RngStates
    """The loader's own generators."""


class LoaderTracker:
    """Stands in for one loader inside Lightning's ``CombinedLoader`` iterator. The user never sees it.

    Only its own methods write its fields.
    """

    def __init__(self, loader: Iterable[Any], notices: Notices) -> None:
        self.loader = loader
        self._notices = notices
        self._thread = threading.get_ident()
        """The one that iterates. No other may call the loader."""
        self._shape: LoaderShape | None = None
        self._sources = RngSources(loader)
        self._current = EpochIterator(self)
        self._rng_at_worker_start: RngStates | None = None
        self._rng_for_next_fetch: RngStates | None = None
        self._can_snapshot = third_party_loaders.is_stateful(loader)
        self._slow_snapshots = 0
        self._next_fetch_may_be_repeated = True
        self._resuming = False
        """``iter()`` hands out the pass that :meth:`resume` has prepared."""
        self._state_was_loaded = False
        self._suspended: Iterator[Any] | None = None
        """An iterator that is done with. It is kept, because closing a generator would run its clean-up."""
        self._watched_workers: SkipInWorker | None = None
        self._reason_if_workers_draw = ""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as an empty tuple: a spawned worker may be handed a dataset that refers to the Trainer."""
        return (tuple, ())

    def __len__(self) -> int:
        return len(cast(Sized, self.loader))

    def __iter__(self) -> EpochIterator:
        if self._resuming:
            return self._current
        self._note_new_pass()
        if self._state_was_loaded:
            self._state_was_loaded = False
            third_party_loaders.forget_restore(self.loader)
        self._sources.search()
        rng_at_iter = self._sources.capture()
        reuses_workers = loader_control.has_live_workers(self.loader)
        if not reuses_workers:
            self._rng_at_worker_start = rng_at_iter
        iterator, sampler = skip.open_pass(self.loader)
        last_fetch = self._current.last_fetch
        # A pass that ended made one more fetch, the one that raised StopIteration.
        state_before_last_fetch = last_fetch.state_after if self._current.ended else last_fetch.state_before
        self.release()
        self._current = EpochIterator(
            self,
            rng_at_worker_start=self._rng_at_worker_start if reuses_workers else None,
            rng_at_iter=rng_at_iter,
            previous_pass_state=state_before_last_fetch,
        )
        self._current.attach(iterator, sampler)
        return self._current

    def release(self) -> None:
        """Let go of the pass's iterator as Lightning does, which is what stops its workers."""
        self._current.release()
        self._suspended = None

    def _note_new_pass(self) -> None:
        self._thread = threading.get_ident()
        self._shape = shape_of(self.loader)

    # Around each fetch

    def expect_fetch(self, *, may_be_repeated: bool) -> None:
        """Say whether a resume may have to make the next fetch again, and so needs the loader's state before it."""
        self._next_fetch_may_be_repeated = may_be_repeated

    def reuse_rng(self, states: RngStates | None) -> None:
        """Give the next fetch states that were just captured, which saves it 0.1 ms. ``None`` takes them back."""
        self._rng_for_next_fetch = states

    def rng_before_fetch(self) -> RngStates:
        """Return the state of every generator, for the fetch that is about to be made."""
        states = self._rng_for_next_fetch or self._sources.capture()
        self._rng_for_next_fetch = None
        return states

    def snapshot(self, batches: int) -> StateSnapshot | None:
        """Return the loader's state before a fetch; ``None`` if it has none, or taking it is not worth the time."""
        is_slow = self._slow_snapshots >= _SLOW_SNAPSHOTS_IN_A_ROW
        if is_slow and batches >= 2 and not self._next_fetch_may_be_repeated:
            return None
        return self._take_snapshot(batches)

    def after_fetch(self, number: int) -> None:
        """Note that the pass has yielded its batch ``number``, counted from 1."""
        if number == 1:
            self._sources.search()  # a generator function makes its own generators only now
        self._warn_if_workers_drew()

    def _take_snapshot(self, batches: int) -> StateSnapshot | None:
        if not self._can_snapshot:
            return None
        with warn_on_error("cannot read a loader's state_dict(), so a resume will replay that loader"):
            started = time.thread_time()
            state = deepcopy(cast(StatefulLoader, self.loader).state_dict())
            was_slow = time.thread_time() - started > _SLOW_SNAPSHOT_SECONDS
            self._slow_snapshots = self._slow_snapshots + 1 if was_slow else 0
            return StateSnapshot(batches, state)
        self._can_snapshot = False
        return None

    def _warn_if_workers_drew(self) -> None:
        if self._watched_workers and self._watched_workers.drew:
            self._notices.inexact("augmented", self._reason_if_workers_draw)
            self._watched_workers = None

    # Saving

    def cursor(self) -> Cursor:
        """Return the place at which the loader stands now."""
        current = self._current
        return Cursor(self, current, current.last_fetch, current.ended, self._sources.capture_own())

    def position_at(self, cursor: Cursor, *, prefetched: bool, may_be_last: bool) -> tuple[Position, str | None]:
        """Return what a checkpoint holds for ``cursor``, and the reason if the loader's state had to be left out.

        Args:
            cursor: One of this tracker's, from now or from earlier. Another thread may pass it while the loop goes on.
            prefetched: Lightning had fetched a batch ahead.
            may_be_last: The pass may be asked for no more batches, or have no more.
        """
        iterator, last_fetch = cursor.epoch_iterator, cursor.last_fetch
        prefetched = prefetched and not cursor.ended
        snapshot = self._snapshot_at(cursor, repeat_last_fetch=prefetched or may_be_last)
        from_previous_pass = False
        # Before a first fetch, many loaders still show the state at which their previous pass ended.
        if (snapshot is None or snapshot.batches == 0) and iterator.previous_pass_state is not None:
            snapshot = StateSnapshot(0, iterator.previous_pass_state.state)
            from_previous_pass = True
        state, inexact_reason = (None, None) if snapshot is None else _pack_state(snapshot.state)
        shape = self._shape or LoaderShape(None, None, None)
        position = Position(
            fetched=last_fetch.number,
            prefetched=prefetched,
            ended=cursor.ended,
            length=shape.length,
            batch_size=shape.batch_size,
            workers=shape.workers,
            rng_at_worker_start=iterator.rng_at_worker_start,
            rng_at_iter=iterator.rng_at_iter,
            rng_at_first_fetch=iterator.rng_at_first_fetch,
            rng_at_last_fetch=last_fetch.rng_before,
            rng_now=cursor.rng,
            fingerprint=last_fetch.fingerprint,
            state=state,
            state_at=snapshot.batches if snapshot and state else 0,
            state_is_from_previous_pass=from_previous_pass,
        )
        return position, inexact_reason

    def _snapshot_at(self, cursor: Cursor, *, repeat_last_fetch: bool) -> StateSnapshot | None:
        """Return the best of the loader's states to resume from at ``cursor``."""
        last_fetch = cursor.last_fetch
        if not cursor.ended:
            if repeat_last_fetch:
                # Making the last fetch again leaves the loader just as it was, with its generator suspended.
                return last_fetch.state_before or last_fetch.state_after
            if last_fetch.is_latest and threading.get_ident() == self._thread:
                return self._take_snapshot(last_fetch.number)
        return last_fetch.state_after or last_fetch.state_before

    # Resuming

    def saved_state(self, position: Position, counters: Counters, *, replay: bool) -> object:
        """Return the loader's own state in ``position``; ``None`` if it has none that should be loaded."""
        if position.state is None or not third_party_loaders.is_stateful(self.loader):
            return None
        if replay and not counters.pass_ended:
            return None
        # A first pass that has not begun needs no state, and loading one may make a loader skip its set-up.
        not_begun = not position.state_at and not position.state_is_from_previous_pass and not counters.epoch
        if not_begun and inspect.isgeneratorfunction(type(self.loader).__iter__):
            return None
        try:
            return serialization.unpack(position.state)
        except ValueError as error:
            self._notices.inexact("loader state", f"a loader's saved state cannot be used: {error}")
            return None

    def resume(self, position: Position, state: object, *, pass_ended: bool, replay: bool, task_name: str) -> None:
        """Bring the loader to ``position``. Until :meth:`end_resume`, ``iter()`` hands out that pass.

        Args:
            position: From the checkpoint.
            state: The loader's own state after ``position.state_at`` batches, or ``None`` to skip from the start.
            pass_ended: Lightning will ask this pass for no more batches.
            replay: Load every skipped sample.
            task_name: What the skip is called in reports.
        """
        loader = self.loader
        has_state = state is not None
        start = position.state_at if has_state else 0
        if getattr(loader, "in_order", True) is False:
            self._notices.inexact("in_order", "with in_order=False a loader's order depends on its workers' timing")
        self._resuming = True
        self._note_new_pass()
        self._rng_at_worker_start = position.rng_at_worker_start or position.rng_at_iter
        self._current = EpochIterator.at(position, self, StateSnapshot(start, deepcopy(state)) if has_state else None)

        # A finished pass leaves nothing behind in a loader without state, except its persistent workers.
        must_open = has_state or not (pass_ended or position.ended)
        started_earlier = position.rng_at_worker_start is not None or not must_open
        missed_epochs = loader_control.keeps_workers(loader) and started_earlier
        # The last batch is fetched again if it has yet to be trained on, or if only its values can identify it.
        needs_last_batch = position.prefetched or replay or not loader_control.is_map_style(loader)
        refetch_last = position.fetched > start and needs_last_batch
        to_skip = position.fetched - start - int(refetch_last) if must_open else 0

        with progress.track_skip(task_name, to_skip) as task:
            strategy = skip.choose(loader, to_skip, task, replay=replay, missed_epochs=missed_epochs)
            with strategy.starting_workers():
                if missed_epochs:
                    self._sources.restore(self._rng_at_worker_start)
                    loader_control.start_workers(loader)
                if must_open:
                    self._open_pass(strategy, position, state)
            if strategy.in_workers is not None:
                self._watched_workers = strategy.in_workers
                self._reason_if_workers_draw = _MISSED_EPOCHS if missed_epochs else _SKIPPED_DRAWS
            if not must_open:
                return
            self._skip_to(strategy, position, refetch_last=refetch_last, pass_ended=pass_ended)
            trained_on = position.fetched - int(position.prefetched)
            if trained_on > 0 and not pass_ended:
                task.note = _describe_skip(strategy, position, has_state)

    def end_resume(self) -> None:
        """Make the next ``iter()`` begin a new pass again."""
        self._resuming = False

    def restore_rng(self, states: RngStates | None) -> None:
        """Set the loader's generators, and the global ones if ``states`` has them."""
        self._sources.restore(states)

    def _open_pass(self, strategy: skip.SkipStrategy, position: Position, state: object) -> None:
        """Begin the pass with the random states, and from the loader's state, that ``position`` was reached from."""
        self._sources.restore(position.rng_at_iter)
        if state is not None:
            cast(StatefulLoader, self.loader).load_state_dict(state)
            self._state_was_loaded = not position.state_is_from_previous_pass
            if position.state_is_from_previous_pass:
                self._finish_previous_pass()
                self._sources.restore(position.rng_at_iter)
        strategy.open()
        if state is None or position.state_is_from_previous_pass:
            self._sources.restore(position.rng_at_first_fetch)
        elif isinstance(strategy.iterator, GeneratorType) and position.rng_at_first_fetch and position.state_at:
            strategy.iterator = _opened_with_rng(position.rng_at_first_fetch, strategy.iterator)
        self._current.attach(strategy.iterator, strategy.sampler)

    def _finish_previous_pass(self) -> None:
        """Make the previous pass's last fetch again, from the state that has just been loaded."""
        self._suspended = iter(self.loader)
        next(self._suspended, None)
        third_party_loaders.forget_restore(self.loader)

    def _skip_to(
        self, strategy: skip.SkipStrategy, position: Position, *, refetch_last: bool, pass_ended: bool
    ) -> None:
        """Skip up to ``position`` in the open pass, and warn if the last batch is not the one that was recorded."""
        batch = None
        ended_early = strategy.run() < strategy.batches
        if refetch_last and not ended_early:
            self._sources.restore(position.rng_at_last_fetch)
            batch = next(strategy.iterator, _END)
            ended_early = batch is _END
            if position.prefetched and not ended_early:
                self._current.put_back(batch)
        if ended_early:
            reason = f"the loader ended before batch {position.fetched:,}, so training goes on with the next epoch"
            self._notices.inexact(ENDED_EARLY, reason)
        elif position.fingerprint and (refetch_last or strategy.sampler is not None):
            self._warn_if_workers_drew()  # first, since it would explain a different fingerprint
            if fingerprint.digest(self._current.sample_values(batch, position.fetched)) != position.fingerprint:
                self._notices.inexact(ORDER_CHANGED, _REORDERED.format(position.fetched))
        if position.ended:
            next(strategy.iterator, None)  # the fetch that raised StopIteration, in which a loader may reset itself
        if pass_ended:
            self._current.release()
            self._suspended = strategy.iterator


def shape_of(loader: Any) -> LoaderShape:
    """Return as much of the loader's shape as it shows."""
    batch_size = getattr(loader, "batch_size", None)
    if batch_size is None:
        batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    try:
        if third_party_loaders.is_litdata(loader):
            loader_control.length(loader)  # this tells the dataset the batch size, on which its own length depends
        length = len(getattr(loader, "dataset", loader))
    except Exception:  # not sized_len: Lightning never asks the dataset itself, which may raise anything
        length = None
    workers = None if loader_control.is_map_style(loader) else getattr(loader, "num_workers", None)
    return LoaderShape(*(value if type(value) is int else None for value in (length, batch_size, workers)))


def _pack_state(state: object) -> tuple[bytes | None, str | None]:
    """Return a loader's packed state, or the reason why it cannot be packed."""
    try:
        return serialization.pack(state), None
    except TypeError as error:
        allowed = "only plain data, arrays and tensors can be kept for each rank"
        return None, f"a loader's state_dict() held {error}, and {allowed}"
    except serialization.TooLargeError as error:
        return None, f"a loader's state_dict() could not be kept for each rank: {error}"


def _describe_skip(strategy: skip.SkipStrategy, position: Position, has_state: bool) -> str:
    if not has_state:
        return f"{position.fetched:,} batches {strategy.verb}\n{strategy.hint}"
    restored = f"loader state restored at batch {position.state_at:,}"
    return f"{restored}, {strategy.batches:,} more replayed" if strategy.batches else restored


def _opened_with_rng(states: RngStates, generator: Iterator[Any]) -> Iterator[Any]:
    """Yield from ``generator``. A torch loader that its first fetch opens draws its seed from ``states``.

    In the interrupted run that seed was drawn at the epoch's start, so drawing it now would shift all later numbers.
    """

    def around(start: Callable[..., None], *args: object) -> None:
        now = capture_global()
        restore_global(states)
        try:
            start(*args)
        finally:
            restore_global(now)

    undo = loader_control.around_iterator_start(around)
    try:
        first = list(islice(generator, 1))
    finally:
        undo()
    if first:
        yield first.pop()  # popped, so that this frame does not keep the batch alive
    yield from generator
