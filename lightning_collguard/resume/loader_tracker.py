"""Follows one training loader, so that it can say where it stands and be put back there."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from lightning_collguard.resume import even_loader
from lightning_collguard.resume.checks import HiddenState, Notices, ResumeCheck, check_loader
from lightning_collguard.resume.even_loader import EvenPass
from lightning_collguard.resume.index_skip import sampler_for
from lightning_collguard.resume.loaders import adapter_for, hf_datasets, torch_loader
from lightning_collguard.resume.loaders.adapter import is_stateful
from lightning_collguard.resume.position import LoaderShape, LoaderState, Position, StateKind
from lightning_collguard.resume.progress import TASK_NAME
from lightning_collguard.resume.recorded_pass import FetchReader, RecordedPass
from lightning_collguard.resume.restorer import Arrival, PassRestorer, goes_by_index, open_pass
from lightning_collguard.resume.rng import RngSources, RngStates, derive_seed
from lightning_collguard.resume.state import Counters
from lightning_collguard.resume.workers.draw_watch import DrawWatch, WatchRng
from lightning_collguard.resume.workers.pass_hooks import ROOT, LoaderHooks, PassHooks

_LAZY_GENERATOR = (
    "the loader's generator {} is made only at its first use, so it starts afresh. Make it in the dataset's __init__"
)


@dataclass
class RunContext:
    """Holds what the trackers of one run share."""

    notices: Notices
    get_epoch: Callable[[], int]
    get_rank: Callable[[], int]
    """Returns this process's data-parallel rank."""
    replay: bool = False
    """A resume loads every skipped sample."""
    seed: int | None = None
    """With ``seed_batches``, the seeds of all batches are derived from this. A resume sets it to the checkpoint's."""


class LoaderTracker:
    """Stands in for one loader where the loop iterates over it. The user never sees it.

    A ``Position`` comes out through :meth:`mark`, and goes back in through :meth:`resume`.

    Args:
        loader: The user's.
        run: Shared with the run's other trackers.
        index: The loader's place among the run's.
    """

    def __init__(self, loader: Iterable[Any], run: RunContext, index: int = 0) -> None:
        self._outer = loader
        loader, self._shortest = even_loader.split(loader)
        self.loader: Any = loader
        """The user's loader, without any ``even_batches`` around it."""
        self.adapter = adapter_for(loader)
        self.sources = RngSources(loader)
        self.reader = FetchReader(loader, self.sources)
        self._run = run
        self._index = index
        self._hooks = LoaderHooks(loader, seeded=run.seed is not None)
        self._hidden = HiddenState(loader)
        self._pass = RecordedPass(self.reader, Position(state_kind=StateKind.NONE), PassHooks())
        self._even_pass: EvenPass | None = None
        self._passes = 0
        self._run_fingerprints: Sequence[str] = ()
        """The fingerprints of the first batches of the run's first pass."""
        self._rng_at_worker_start: RngStates | None = None
        self._prepared: Iterator[Any] | None = None
        """During a resume, ``iter()`` hands this out, and begins no pass."""
        self._restorer: PassRestorer | None = None
        """It is kept until its pass is released, since it holds generators whose clean-up must not run before then."""
        self._state_was_loaded = False
        self._new_workers: str | None = None
        """Says how the loader's workers have changed since the checkpoint."""
        self._check: ResumeCheck | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as an empty tuple: a spawned worker may be handed a dataset that refers to the Trainer."""
        return (tuple, ())

    def __len__(self) -> int:
        return len(cast(Sized, self._outer))

    def __iter__(self) -> Iterator[Any]:
        if self._prepared is not None:
            return self._prepared
        shape = self.adapter.shape()
        if self._state_was_loaded:
            self._state_was_loaded = False
            self.adapter.end_restored_pass()
            hf_datasets.forget_loaded_states(self.loader)
        previous = self._pass.latest_attempt
        epoch = self._run.get_epoch()
        cycle = previous.cycle + 1 if self._passes and previous.epoch == epoch else 0
        kind = self.adapter.state_kind()
        like_plain = self.adapter.iterates_like_torch() and kind is not StateKind.LOADER
        self.sources.search()
        rng = self.sources.capture()
        hooks = self._begin_pass(epoch, cycle, kind)
        position = Position(epoch=epoch, cycle=cycle, shape=shape, state_kind=kind, rng_at_iter=rng)
        if self._hooks.has_live_workers:
            position = position._replace(rng_at_worker_start=self._rng_at_worker_start)
        else:
            self._rng_at_worker_start = rng
        sampler = sampler_for(self.loader) if goes_by_index(self.loader, like_plain=like_plain) else None
        with hooks.active():
            batches = open_pass(self.loader, sampler)
        self.release()
        previous_state = previous.state if previous.state_kind is StateKind.LOADER else None
        self._pass = RecordedPass(self.reader, position, hooks, previous_state)
        self._pass.go_on_with(batches, sampler, self._check, put_back=[])
        if self._check is not None:
            self._check.later_passes += 1
        self._run_fingerprints = self._run_fingerprints or self._pass.first_fingerprints
        self._begin_even_pass(done=0)
        return self._even_pass or self._pass

    def release(self) -> None:
        """Let go of the pass's iterator as Lightning does, which is what stops its workers."""
        self._pass.release()
        if self._even_pass is not None:
            self._even_pass.release()
        self._even_pass = self._restorer = None

    def _begin_pass(self, epoch: int, cycle: int, kind: StateKind) -> PassHooks:
        self._passes += 1
        self.sources.count_pass()
        return self._hooks.begin_pass(self._seed_of_pass(epoch, cycle), stream_states=kind is StateKind.STREAM)

    def _seed_of_pass(self, epoch: int, cycle: int) -> int | None:
        if self._run.seed is None:
            return None
        # Ranks that share a sampler's rank, as under tensor parallelism, must get the very same batches.
        rank = torch_loader.sampler_rank(self.loader)
        return derive_seed(self._run.seed, self._run.get_rank() if rank is None else rank, self._index, epoch, cycle)

    def _begin_even_pass(self, done: int) -> None:
        if self._shortest is not None:
            recorded = self._pass
            self._even_pass = self._shortest.begin_pass(self.loader, recorded, done, lambda: recorded.latest_attempt)

    def expect_fetch(self, *, may_be_repeated: bool) -> None:
        """Say whether a resume may have to make the next fetch again, and so needs the loader's state before it."""
        self.reader.is_state_needed = may_be_repeated or self._even_pass is not None

    # The way out

    def mark(self, *, prefetched: bool = False, pass_ended: bool = False) -> Callable[[], Position]:
        """Note where the loader stands, in next to no time. The result works out the rest, if a checkpoint needs it.

        It may be called later, and from another thread while the loop goes on.

        Args:
            prefetched: The loop holds the last batch, and has not trained on it.
            pass_ended: The pass will be asked for no more batches.
        """
        position = self._pass.position
        ahead: Sequence[Position] = ()
        if self._even_pass is not None and not pass_ended:
            position, ahead = self._even_pass.last_yielded or position, self._even_pass.fetched_ahead
        position = position._replace(
            prefetched=prefetched and not position.ended,
            rng_now=self.sources.capture_own(),
            rng_ahead=tuple(each.rng_at_last_fetch or {} for each in ahead),
        )
        return partial(self._for_checkpoint, self._pass, position, is_over=pass_ended or position.ended)

    def _for_checkpoint(self, recorded: RecordedPass, position: Position, *, is_over: bool) -> Position:
        position = recorded.completed(position)
        state = position.state
        stream_is_over = position.state_kind is StateKind.STREAM and is_over
        if stream_is_over or (state is not None and not self.adapter.is_worth_loading(state.value)):
            position = position._replace(state_kind=StateKind.NONE, state=None)
        elif state is not None and position.trained and not is_over and self.adapter.fits_any_world_size(state.value):
            position = position._replace(state=state._replace(trained_since=position.trained - state.batches))
        position = position._replace(
            run_seed=self._run.seed,
            run_fingerprints=tuple(self._run_fingerprints) if self._hidden.is_possible else (),
            workers_rng_at_start=recorded.hooks.workers_rng(),
        )
        if is_over:
            position = position._replace(workers_rng_at_end=recorded.hooks.workers_rng(at_end=True))
        if is_over and position.state_kind is StateKind.NONE:
            counting = self._hidden.counting(self._passes, restored=position.rng_now or {})
            position = position._replace(reordered=self._hidden.reordered(), counting=counting)
        return position

    # The way in

    def shape_to_compare(self, saved: Position) -> LoaderShape:
        """Return the loader's shape. Its workers are left out if it goes by index, since its order is then the same."""
        like_plain = self.adapter.iterates_like_torch() and saved.state_kind is StateKind.NONE
        shape = self.adapter.shape()
        return shape._replace(workers=None) if goes_by_index(self.loader, like_plain=like_plain) else shape

    def resume(self, position: Position, counters: Counters, task_name: str = TASK_NAME) -> None:
        """Bring the loader to ``position``. Until :meth:`end_resume`, ``iter()`` hands out that pass.

        Args:
            position: It is left unchanged, so that a checkpoint can still be made of it.
            counters: Where the loop stood.
            task_name: What the skip is called in reports.
        """
        self._new_workers = check_loader(self._run.notices, self.loader, position, self.sources)
        self._hooks.watch = DrawWatch(WatchRng.IN_FETCH) if self._new_workers and not self._hooks.is_seeded else None
        self._rng_at_worker_start = position.rng_at_worker_start or position.rng_at_iter
        shape = self.adapter.shape()
        if position.shape.workers and shape.workers == 0:  # with workers, the sampler had shuffled in iter() already
            position = position._replace(rng_at_first_fetch=None)
        position = position._replace(shape=shape, state=self._state_to_load(position, counters))
        if not position.has_details:
            position = position._replace(epoch=self._run.get_epoch() - counters.pass_ended)
        if not self._restore(position, task_name, pass_ended=counters.pass_ended):
            torch_loader.stop_workers(self.loader)
            position = position._replace(state=None)
            self._restore(position, task_name, pass_ended=counters.pass_ended)
        if not counters.pass_ended:
            self._resume_even_pass(position)
        self._run_fingerprints = position.run_fingerprints
        goes_on = position.state is not None or not (counters.pass_ended or position.ended)
        if goes_on and position.run_fingerprints == position.first_fingerprints:  # the first pass may yet add to them
            self._run_fingerprints = self._pass.first_fingerprints
        self._prepared = self._even_pass or self._pass

    def stay_closed(self) -> None:
        """Have ``iter()`` yield nothing and leave the loader alone, because it will be resumed later."""
        self._prepared = iter(())

    def end_resume(self) -> None:
        """Make the next ``iter()`` begin a new pass again."""
        self._prepared = None

    def own_rng(self) -> RngStates:
        """Return the states of the loader's own generators. Its epoch counters are left out."""
        return {path: state for path, state in self.sources.capture_own().items() if type(state) is not int}

    def make_lazy_generators(self, saved: RngStates) -> None:
        """Load one sample if the dataset lacks generators that it had, since many make theirs at their first use."""
        loader = self.loader
        loads_here = torch_loader.is_map_style(loader) and not loader.num_workers
        if not (loads_here and (before := self.sources.lacks(saved))):
            return
        with suppress(Exception):  # its keys may not be numbers
            loader.dataset[0]
        if (lacking := self.sources.lacks(saved)) and lacking != before:
            self._run.notices.inexact("lazy", _LAZY_GENERATOR.format(lacking[0].partition(".")[2]))

    def _state_to_load(self, position: Position, counters: Counters) -> LoaderState | None:
        """Return a copy of the position's state, or ``None`` if the batches are to be skipped from the pass's start."""
        state = position.state
        if position.kind_to_load is StateKind.STREAM:
            can_load = self.adapter.state_kind() is StateKind.STREAM
        else:
            can_load = is_stateful(self.loader)
        if state is None or not can_load or (self._run.replay and not counters.pass_ended):
            return None
        value = deepcopy(state.value)
        if position.adapted and state.trained_since is not None:
            value = self.adapter.advance(value, state.trained_since, begins_pass=not state.batches)
            return LoaderState(value, position.trained)
        # A first pass that has not begun needs no state, and loading one may make a loader skip its set-up.
        has_begun = state.batches or state.is_from_previous_pass or counters.epoch
        if not has_begun and inspect.isgeneratorfunction(getattr(type(self.loader), "__iter__", None)):
            return None
        return state._replace(value=value)

    def _restore(self, position: Position, task_name: str, *, pass_ended: bool) -> bool:
        """Make the current pass one that stands at ``position``. Return ``False`` if its stream's state has failed."""
        is_over = pass_ended or position.ended
        missed_epochs = self._workers_miss_epochs(position, is_over=is_over)
        restorer = PassRestorer(
            self.loader,
            position,
            pass_ended=pass_ended,
            replay=self._run.replay,
            like_plain=self.adapter.iterates_like_torch(),
            missed_epochs=missed_epochs,
            sources=self.sources,
            hooks=self._hooks,
        )
        arrival = restorer.restore(task_name, partial(self._begin_pass_at, position))
        if arrival is Arrival.STREAM_STATE_FAILED:
            return False
        self._restorer = restorer
        self._check = ResumeCheck(
            self._run.notices,
            position,
            is_over=is_over,
            watch=None if self._hooks.is_seeded else self._hooks.watch or restorer.watch,
            missed_epochs=missed_epochs,
            new_workers=self._new_workers,
        )
        self._check.on_arrival(arrival)
        self._pass.go_on_with(restorer.rest, restorer.sampler, self._check, restorer.refetched)
        return True

    def _workers_miss_epochs(self, position: Position, *, is_over: bool) -> bool:
        """Whether persistent workers had run earlier passes, of which the position has no record."""
        ran_before = position.rng_at_worker_start is not None or (is_over and position.state is None)
        saved = position.workers_rng_at_end if is_over else position.workers_rng_at_start
        is_lost = ran_before and saved.get(ROOT) is None
        return is_lost and torch_loader.keeps_workers(self.loader) and not self._hooks.is_seeded

    def _begin_pass_at(self, position: Position) -> PassHooks:
        """Begin the pass that ``position`` lies in. Its state has been loaded, and the loader may have changed that."""
        kind = StateKind.LOADER if position.kind_to_load is StateKind.LOADER else self.adapter.state_kind()
        hooks = self._begin_pass(position.epoch, position.cycle, kind)
        loaded = position.state
        state = None if loaded is None else LoaderState(deepcopy(loaded.value), loaded.batches, loaded.made)
        is_from_previous_pass = loaded is not None and loaded.is_from_previous_pass
        self._state_was_loaded = position.kind_to_load is StateKind.LOADER and not is_from_previous_pass
        position = position._replace(
            state_kind=kind, state=state, adapted=False, workers_rng_at_end={}, reordered=(), counting=()
        )
        self._pass = RecordedPass(self.reader, position, hooks, state if is_from_previous_pass else None)
        return hooks

    def _resume_even_pass(self, position: Position) -> None:
        """Have ``even_batches`` fetch as far ahead as it had, with the same random numbers."""
        self._begin_even_pass(done=position.trained)
        if self._even_pass is None:
            return
        if position.prefetched:
            self._even_pass.fetch_ahead()
        elif position.rng_ahead:
            self._even_pass.last_yielded = self._pass.position
        for states in position.rng_ahead:
            self.sources.restore(states)
            self._even_pass.fetch_ahead()
