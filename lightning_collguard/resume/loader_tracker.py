"""Follows one of a Trainer's loaders, so that it can say where it stands and be put back there."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from lightning_collguard.resume import even_loader, hidden_state, serialization, skip, state_reader
from lightning_collguard.resume.counters import Counters
from lightning_collguard.resume.even_pass import EvenPass
from lightning_collguard.resume.hidden_state import HiddenState
from lightning_collguard.resume.loaders import adapter, torch_loader, torchdata
from lightning_collguard.resume.notices import Notices
from lightning_collguard.resume.position import PassDetails, StateKind
from lightning_collguard.resume.recorded_pass import EpochIterator, FetchNote, FetchRecord, PassInfo
from lightning_collguard.resume.restorer import Goal, PassRestorer
from lightning_collguard.resume.rng import RngSources, RngStates
from lightning_collguard.resume.seeding import RunSeed
from lightning_collguard.resume.state import LoaderShape, Position
from lightning_collguard.resume.state_reader import Snapshots, StateSnapshot
from lightning_collguard.resume.workers.pass_hooks import LoaderHooks

_OTHER_SEEDING = (
    "the checkpoint was saved with seed_batches={}, and this run has seed_batches={}, so the random numbers that go "
    "into its batches differ"
)


@dataclass(frozen=True)
class RunContext:
    """What the trackers of one run share."""

    notices: Notices
    get_epoch: Callable[[], int]
    seed: RunSeed | None
    """With ``seed_batches``."""


class Cursor(NamedTuple):
    """A place in a pass. Taking one costs next to nothing; :meth:`LoaderTracker.position_at` does the rest later."""

    tracker: LoaderTracker
    epoch_iterator: EpochIterator
    last_fetch: FetchRecord
    ended: bool
    rng: RngStates
    """The loader's own generators."""
    yielded: FetchNote | None = None
    """If ``even_batches`` has fetched ahead: the last batch that it has yielded."""
    ahead: Sequence[FetchNote] = ()


class LoaderTracker:
    """Stands in for one loader inside Lightning's ``CombinedLoader`` iterator. The user never sees it.

    Only its own methods write its fields.

    Args:
        loader: The user's.
        run: Shared with the run's other trackers.
        index: The loader's place among the run's.
    """

    def __init__(self, loader: Iterable[Any], run: RunContext, index: int = 0) -> None:
        self._outer = loader
        loader, self._evener = even_loader.split(loader)
        self.loader = loader
        """The user's, without any ``even_batches`` around it."""
        self._even_pass: EvenPass | None = None
        self._run = run
        self._index = index
        self._shape: LoaderShape | None = None
        self._sources = RngSources(loader)
        self._hooks = LoaderHooks(loader, seeded=run.seed is not None)
        self._snapshots = Snapshots(loader)
        self._hidden = HiddenState(loader)
        self._current = EpochIterator(self, PassInfo())
        self._passes = 0
        self._run_fingerprints: list[str] = []
        """Those of the first batches of the run's first pass."""
        self._rng_at_worker_start: RngStates | None = None
        self._rng_for_next_fetch: RngStates | None = None
        self._next_fetch_may_be_repeated = True
        self._resuming = False
        """``iter()`` hands out the pass that :meth:`resume` has prepared."""
        self._state_was_loaded = False
        self._restorer: PassRestorer | None = None
        self._resumed_after: tuple[PassDetails, int] | None = None
        """After a resume from between two passes: the earlier of them, and the number of the later one."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as an empty tuple: a spawned worker may be handed a dataset that refers to the Trainer."""
        return (tuple, ())

    def __len__(self) -> int:
        return len(cast(Sized, self._outer))

    def __iter__(self) -> Iterator[Any]:
        if self._resuming:
            return self._even_pass or self._current
        self._shape = shape_of(self.loader)
        if self._state_was_loaded:
            self._state_was_loaded = False
            adapter.forget_restore(self.loader)
            self._hooks.forget_loaded_states()
        previous = self._current
        epoch = self._run.get_epoch()
        cycle = previous.info.cycle + 1 if self._passes and previous.info.epoch == epoch else 0
        like_plain = state_reader.acts_plain(self.loader)
        self._sources.search()
        rng_at_iter = self._sources.capture()
        info = self._begin_pass(epoch, cycle, state_reader.kind_for(self.loader))
        reuses_workers = self._hooks.has_live_workers
        if not reuses_workers:
            self._rng_at_worker_start = rng_at_iter
        with info.hooks.active():
            like_plain = like_plain and info.state_kind is not StateKind.LOADER
            iterator, sampler = skip.open_pass(self.loader, like_plain=like_plain)
        # A pass that ended made one more fetch, the one that raised StopIteration.
        state_before_last_fetch = (
            previous.last_fetch.state_after if previous.ended else previous.last_fetch.state_before
        )
        self.release()
        self._current = EpochIterator(
            self,
            info,
            rng_at_worker_start=self._rng_at_worker_start if reuses_workers else None,
            rng_at_iter=rng_at_iter,
            previous_pass_state=state_before_last_fetch if previous.info.state_kind is StateKind.LOADER else None,
        )
        self._current.attach(iterator, sampler)
        if not self._run_fingerprints:
            self._run_fingerprints = self._current.first_fingerprints
        self._begin_evening(done=0)
        return self._even_pass or self._current

    def release(self) -> None:
        """Let go of the pass's iterator as Lightning does, which is what stops its workers."""
        self._current.release()
        if self._even_pass is not None:
            self._even_pass.release()
            self._even_pass = None
        if self._restorer is not None:
            self._restorer.suspended = None

    def close(self) -> None:
        """Drop all that refers back to this tracker. After this, only :meth:`position_at` may be called."""
        self.release()
        del self._current, self._restorer

    def _begin_pass(self, epoch: int, cycle: int, state_kind: StateKind) -> PassInfo:
        self._passes += 1
        self._sources.count_pass()
        run_seed = self._run.seed
        seed = None if run_seed is None else run_seed.of_pass(self.loader, self._index, epoch, cycle)
        hooks = self._hooks.begin_pass(seed, stream_states=state_kind is StateKind.STREAM)
        return PassInfo(epoch, cycle, state_kind, hooks)

    def _begin_evening(self, done: int) -> None:
        if self._evener is not None:
            self._even_pass = self._evener.begin_pass(self.loader, self._current, done, self._current.note_fetch)

    # Around each fetch

    def expect_fetch(self, *, may_be_repeated: bool) -> None:
        """Say whether a resume may have to make the next fetch again, and so needs the loader's state before it."""
        self._next_fetch_may_be_repeated = may_be_repeated or self._even_pass is not None

    def reuse_rng(self, states: RngStates | None) -> None:
        """Give the next fetch states that were just captured, which saves reading them. ``None`` takes them back."""
        self._rng_for_next_fetch = states

    def rng_before_fetch(self) -> RngStates:
        """Return the state of every generator, for the fetch that is about to be made."""
        states = self._rng_for_next_fetch or self._sources.capture()
        self._rng_for_next_fetch = None
        return states

    def snapshot(self, info: PassInfo, batches: int) -> StateSnapshot | None:
        """Return the loader's state before a fetch; ``None`` if it has none, or taking it is not worth the time."""
        return self._snapshots.take(info.state_kind, info.hooks, batches, is_needed=self._next_fetch_may_be_repeated)

    def after_fetch(self, number: int) -> None:
        """Note that the pass has yielded its batch ``number``, counted from 1."""
        if number == 1:
            self._sources.search()  # a generator function makes its own generators only now
        if self._restorer is None:
            return
        self._restorer.warn_if_workers_drew()
        if self._resumed_after is not None and self._resumed_after[1] == self._passes:
            doubt = hidden_state.doubt_about(self._resumed_after[0], self._current.first_fingerprints)
            if doubt:
                self._run.notices.unchecked(doubt)
            if doubt or number > len(self._current.first_fingerprints):
                self._resumed_after = None

    # Saving

    def cursor(self) -> Cursor:
        """Return the place at which the loader stands now."""
        current = self._current
        cursor = Cursor(self, current, current.last_fetch, current.ended, self._sources.capture_own())
        even = self._even_pass
        return cursor if even is None else cursor._replace(yielded=even.latest_note, ahead=even.notes_ahead)

    def position_at(self, cursor: Cursor, *, prefetched: bool, pass_ended: bool) -> tuple[Position, str | None]:
        """Return what a checkpoint holds for ``cursor``, and the reason if the loader's state had to be left out.

        Args:
            cursor: One of this tracker's, from now or from earlier. Another thread may pass it while the loop goes on.
            prefetched: Lightning had fetched a batch ahead.
            pass_ended: The pass will be asked for no more batches.
        """
        if pass_ended:
            cursor = cursor._replace(ahead=())
        elif cursor.yielded is not None:
            cursor = cursor._replace(last_fetch=cursor.yielded.last_fetch, ended=False)
        iterator, last_fetch = cursor.epoch_iterator, cursor.last_fetch
        prefetched = prefetched and not cursor.ended
        is_over = pass_ended or cursor.ended
        kind = iterator.info.state_kind
        # A resume makes the last fetch again. That checks the state, and leaves a generator suspended as it was.
        snapshot = last_fetch.state_before or (None if last_fetch.number else last_fetch.state_after)
        # Before a first fetch, many loaders still show the state at which their previous pass ended.
        from_previous_pass = (snapshot is None or snapshot.batches == 0) and iterator.previous_pass_state is not None
        if from_previous_pass and iterator.previous_pass_state is not None:
            snapshot = StateSnapshot(0, iterator.previous_pass_state.state, {})
        stream_is_over = kind is StateKind.STREAM and is_over
        if stream_is_over or (snapshot is not None and torchdata.lacks_stream_state(self.loader, snapshot.state)):
            kind, snapshot, from_previous_pass = StateKind.NONE, None, False
        state, inexact_reason = (None, None) if snapshot is None else state_reader.pack(snapshot, kind)
        details = self._details_at(cursor, kind, is_over=is_over)
        if snapshot is not None and state is not None:
            details = replace(details, made=snapshot.made)
            trained = last_fetch.number - prefetched
            if adapter.holds_for_all_ranks(self.loader, snapshot.state) and trained and not is_over:
                details = replace(details, batches_since_shared_state=trained - snapshot.batches)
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
            details=details,
        )
        return position, inexact_reason

    def _details_at(self, cursor: Cursor, kind: StateKind, *, is_over: bool) -> PassDetails:
        iterator = cursor.epoch_iterator
        hooks = iterator.info.hooks
        details = PassDetails(
            epoch=iterator.info.epoch,
            cycle=iterator.info.cycle,
            run_seed=None if self._run.seed is None else self._run.seed.value,
            state_kind=kind,
            first_fingerprints=iterator.first_fingerprints[: cursor.last_fetch.number],
            run_fingerprints=list(self._run_fingerprints) if self._hidden.is_possible else [],
            rng_ahead=[note.rng_before or {} for note in cursor.ahead],
            carried_in=hooks.carried_into(hooks.tag),
        )
        if not is_over:
            return details
        details = replace(details, carried_out=hooks.carried_into(hooks.tag + 1))
        if kind is not StateKind.NONE:
            return details
        counting = self._hidden.counting(self._passes, restored=cursor.rng)
        return replace(details, reordered=self._hidden.reordered(), counting=counting)

    # Resuming

    def saved_state(self, position: Position, counters: Counters, *, replay: bool) -> tuple[Position, object]:
        """Return the position to go to, and the state in it that should be loaded on the way, or ``None``."""
        details = position.details
        if details is not None and details.state_kind is StateKind.STREAM:
            can_load = state_reader.kind_for(self.loader) is StateKind.STREAM
        else:
            can_load = adapter.is_stateful(self.loader)
        if position.state is None or not can_load or (replay and not counters.pass_ended):
            return position, None
        since_shared = details.batches_since_shared_state if details is not None and details.adapted else None
        # A first pass that has not begun needs no state, and loading one may make a loader skip its set-up.
        not_begun = not position.state_at and not position.state_is_from_previous_pass and not counters.epoch
        if not_begun and since_shared is None and inspect.isgeneratorfunction(type(self.loader).__iter__):
            return position, None
        try:
            state = serialization.unpack(position.state)
        except ValueError as error:
            self._run.notices.inexact("loader state", f"a loader's saved state cannot be used: {error}")
            return position, None
        if since_shared is not None:
            state = state if position.state_at else adapter.at_next_pass(state)
            state = adapter.moved_on(state, since_shared)
            done = position.fetched - position.prefetched
            position = replace(position, state_at=done, state_is_from_previous_pass=False)
        return position, state

    def resume(self, goal: Goal, task_name: str) -> None:
        """Bring the loader to ``goal``. Until :meth:`end_resume`, ``iter()`` hands out that pass."""
        position = goal.position
        self._resuming = True
        self._shape = shape_of(self.loader)
        self._rng_at_worker_start = position.rng_at_worker_start or position.rng_at_iter
        self._run_fingerprints = goal.details.run_fingerprints
        self.adopt_seed(position.details)
        self._restorer = PassRestorer(self.loader, self._sources, self._hooks, self._run.notices, self._begin_again)
        self._restorer.restore(goal, task_name)
        self._state_was_loaded = goal.kind is StateKind.LOADER and not position.state_is_from_previous_pass
        if not goal.pass_ended:
            self._resume_evening(goal)
        if goal.is_over and goal.state is None:
            self._resumed_after = (goal.details, self._passes + 1)
        elif goal.details.run_fingerprints == goal.details.first_fingerprints:  # the first pass may yet add to them
            self._run_fingerprints = self._current.first_fingerprints

    def _resume_evening(self, goal: Goal) -> None:
        """Have ``even_batches`` fetch as far ahead as it had, with the same random numbers."""
        position = goal.position
        self._begin_evening(done=position.fetched - position.prefetched)
        if self._even_pass is None:
            return
        if position.prefetched:
            self._even_pass.fetch_ahead()
        elif goal.details.rng_ahead:
            self._even_pass.latest_note = self._current.note_fetch()
        for states in goal.details.rng_ahead:
            self._sources.restore(states)
            self._even_pass.fetch_ahead()

    def adopt_seed(self, details: PassDetails | None) -> None:
        """Seed the batches as the run that saved ``details`` did, or warn that only one of the two seeds them."""
        run_seed = self._run.seed
        saved = None if details is None else details.run_seed
        if details is not None and (saved is None) != (run_seed is None):
            self._run.notices.inexact("seeding", _OTHER_SEEDING.format(saved is not None, run_seed is not None))
        if run_seed is not None and saved is not None:
            run_seed.value = saved

    def _begin_again(self, goal: Goal) -> EpochIterator:
        """Begin the pass that ``goal`` lies in."""
        details = goal.position.details or PassDetails(epoch=self._run.get_epoch() - goal.pass_ended)
        kind = StateKind.LOADER if goal.kind is StateKind.LOADER else state_reader.kind_for(self.loader)
        info = self._begin_pass(details.epoch, details.cycle, kind)
        snapshot = None if goal.state is None else StateSnapshot(goal.start, deepcopy(goal.state), details.made)
        self._current = EpochIterator.at(goal.position, self, info, snapshot)
        return self._current

    def end_resume(self) -> None:
        """Make the next ``iter()`` begin a new pass again."""
        self._resuming = False

    def restore_rng(self, states: RngStates | None) -> None:
        """Set the loader's generators, and the global ones if ``states`` has them."""
        self._sources.restore(states)


def shape_of(loader: Any) -> LoaderShape:
    """Return as much of the loader's shape as it shows."""
    batch_size = getattr(loader, "batch_size", None)
    if batch_size is None:
        batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    try:
        if adapter.is_litdata(loader):
            torch_loader.length(loader)  # this tells the dataset the batch size, on which its own length depends
        length = len(getattr(loader, "dataset", loader))
    except Exception:  # not sized_len: Lightning never asks the dataset itself, which may raise anything
        length = None
    workers = None if torch_loader.is_map_style(loader) else getattr(loader, "num_workers", None)
    return LoaderShape(*(value if type(value) is int else None for value in (length, batch_size, workers)))
