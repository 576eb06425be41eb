"""Opens one pass of a loader again, takes it to a checkpoint's position, and checks that it is the recorded one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from types import GeneratorType
from typing import Any

from lightning_collguard.probes.activity import Task
from lightning_collguard.resume import fingerprint, progress, skip, state_reader
from lightning_collguard.resume.index_skip import discard
from lightning_collguard.resume.loaders import adapter, hf_datasets, torch_loader, torchdata
from lightning_collguard.resume.notices import ENDED_EARLY, ORDER_CHANGED, Notices
from lightning_collguard.resume.position import PassDetails, StateKind
from lightning_collguard.resume.recorded_pass import EpochIterator
from lightning_collguard.resume.rng import RngSources, RngStates, capture_global, restore_global
from lightning_collguard.resume.state import Position
from lightning_collguard.resume.workers.pass_hooks import ROOT, LoaderHooks
from lightning_collguard.resume.workers.shared_memory import PassStart
from lightning_collguard.resume.workers.skipping import SkipInWorker, WatchRng, shares

_END = object()
_SKIPPED_DRAWS = (
    "the loader's workers draw random numbers, and the skipped batches drew none. The samples are the right ones, but "
    "their augmentation differs. Train with seed_batches=True, or resume with replay=True, which makes every draw"
)
_MISSED_EPOCHS = (
    "the loader's workers draw random numbers or count epochs, and as persistent workers they had done so in earlier "
    "epochs, of which the checkpoint has no record. Their order or augmentation differs. Train with seed_batches=True"
)
_REORDERED = (
    "batch {:,} is not the one that the checkpoint recorded, so the data or its order has changed, and the rest of "
    "this epoch may repeat or miss samples. Check the dataset's files and seeds; a shuffle needs a seeded generator of "
    "its own, and random augmentation in workers needs seed_batches=True"
)
_INCOMPLETE_STATE = (
    "after its state was loaded, the loader's batch {:,} is not the one that the checkpoint recorded. Either the data "
    "or its order has changed, or the state_dict() lacks something, such as a shuffle buffer or a generator. Then "
    "replay=True does without it"
)
_UNREADABLE = (
    "the loader's batches hold nothing that can be compared with the checkpoint's record without waiting for a device. "
    "Put a CPU tensor, a number or a string among a batch's first parts, such as the samples' ids"
)


@dataclass(frozen=True)
class Goal:
    """Where a loader is to be taken."""

    position: Position
    state: Any
    """The state of the loader or its stream after ``position.state_at`` batches; ``None`` to skip from the start."""
    pass_ended: bool
    """The pass will be asked for no more batches."""
    replay: bool
    """Load every skipped sample."""

    @property
    def details(self) -> PassDetails:
        return self.position.details or PassDetails()

    @property
    def kind(self) -> StateKind:
        """That of ``state``."""
        if self.state is None:
            return StateKind.NONE
        return StateKind.STREAM if self.details.state_kind is StateKind.STREAM else StateKind.LOADER

    @property
    def start(self) -> int:
        """How many batches ``state`` stands after."""
        return 0 if self.state is None else self.position.state_at

    @property
    def was_recorded(self) -> bool:
        """Whether this release saved the position for this very rank and loader."""
        return self.position.details is not None and not self.position.details.adapted

    @property
    def is_over(self) -> bool:
        return self.pass_ended or self.position.ended

    @property
    def must_open(self) -> bool:
        """A finished pass leaves nothing behind in a loader without state, except in its persistent workers."""
        return self.state is not None or not self.is_over


class _StateIsNotEnough(Exception):
    """A Hugging Face stream did not go on from its state as it had before."""


class PassRestorer:
    """Makes one resume of one loader.

    Args:
        loader: The user's.
        sources: Its generators and epoch counters.
        hooks: Its hooks.
        notices: Where to warn.
        begin: Begins a pass in ``hooks``, and returns an iterator whose records are those of the goal.
    """

    def __init__(
        self,
        loader: Any,
        sources: RngSources,
        hooks: LoaderHooks,
        notices: Notices,
        begin: Callable[[Goal], EpochIterator],
    ) -> None:
        self.suspended: Iterator[Any] | None = None
        """An iterator that is done with. It is kept, because closing a generator would run its clean-up."""
        self._loader = loader
        self._sources = sources
        self._hooks = hooks
        self._notices = notices
        self._begin = begin
        self._watched_workers: SkipInWorker | None = None
        self._reason_if_workers_draw = _SKIPPED_DRAWS

    def restore(self, goal: Goal, task_name: str) -> None:
        """Bring the loader to ``goal``. ``task_name`` is what the skip is called in reports."""
        if getattr(self._loader, "in_order", True) is False:
            self._notices.inexact("in_order", "with in_order=False a loader's order depends on its workers' timing")
        try:
            self._restore(goal, task_name)
        except _StateIsNotEnough:
            torch_loader.stop_workers(self._loader)
            self._restore(replace(goal, state=None), task_name)

    def warn_if_workers_drew(self) -> None:
        """Call this after each later fetch too: a worker may draw only then."""
        if self._watched_workers and self._watched_workers.drew:
            self._notices.inexact("augmented", self._reason_if_workers_draw)
            self._watched_workers = None

    def _restore(self, goal: Goal, task_name: str) -> None:
        loader, position = self._loader, goal.position
        like_plain = goal.kind is not StateKind.LOADER and state_reader.acts_plain(loader)
        by_index = skip.goes_by_index(loader, like_plain=like_plain)
        # The last batch is fetched again if it has yet to be trained on, or if only its values can identify it.
        refetch_last = position.fetched > goal.start and (position.prefetched or goal.replay or not by_index)
        to_skip = position.fetched - goal.start - int(refetch_last) if goal.must_open else 0
        started_earlier = position.rng_at_worker_start is not None or not goal.must_open
        carried = goal.details.carried_out if goal.is_over else goal.details.carried_in
        missed_epochs = torch_loader.keeps_workers(loader) and started_earlier and carried.get(ROOT) is None

        self._hooks.plan(self._starts(goal, skipped=to_skip if by_index and not goal.replay else 0), after=1)
        before_pass = self._hooks.begin_pass(None, stream_states=state_reader.kind_for(loader) is StateKind.STREAM)
        with progress.track_skip(task_name, to_skip) as task, ExitStack() as stack:
            strategy = self._choose(goal, to_skip, task, like_plain=like_plain, missed_epochs=missed_epochs)
            stack.enter_context(strategy.starting_workers())
            with before_pass.active():
                if started_earlier:
                    self._start_workers(goal, like_plain=like_plain)
                if goal.must_open:
                    self._load_state(goal)
            iterator = self._begin(goal)
            if not goal.must_open:
                return
            stack.enter_context(iterator.info.hooks.active())
            if goal.kind is StateKind.STREAM:
                stack.callback(hf_datasets.forget_state, loader.dataset)
            self._open(goal, strategy, iterator)
            self._skip_to(goal, strategy, iterator, refetch_last=refetch_last)
            if position.fetched - int(position.prefetched) > 0 and not goal.pass_ended:
                task.note = _describe_skip(goal, strategy)

    def _starts(self, goal: Goal, skipped: int) -> dict[str, list[PassStart]]:
        """Return how each ``DataLoader``'s workers begin the goal's pass, and the pass after it."""
        details = goal.details
        starts = {}
        for path, loader in self._hooks.dataloaders.items():
            workers = loader.num_workers
            carried_in, carried_out = (
                carried if carried is not None and len(carried) == workers and loader.persistent_workers else None
                for carried in (details.carried_in.get(path), details.carried_out.get(path))
            )
            start = PassStart(carried_in, skipped=skipped if path == ROOT else 0)
            if goal.kind is StateKind.STREAM and path == ROOT:
                made, states = zip(*goal.state, strict=True)
                start = replace(start, made=made, stream_states=states if workers else None)
            elif goal.kind is StateKind.LOADER:
                batches = goal.start - torchdata.batches_made_again(loader, goal.state)
                limits = details.made.get(path, [])
                is_known = workers and len(limits) == workers and sum(limits) >= batches
                start = replace(start, made=shares(batches, limits if is_known else [batches] * max(workers, 1)))
            starts[path] = [start, PassStart(carried_out if goal.is_over else None)]
        return starts

    def _choose(
        self, goal: Goal, batches: int, task: Task, *, like_plain: bool, missed_epochs: bool
    ) -> skip.SkipStrategy:
        """Return how to skip, and have the workers watched if their random numbers could differ."""
        loader = self._loader
        is_seeded = self._hooks.is_seeded
        missed_epochs = missed_epochs and not is_seeded
        strategy: skip.SkipStrategy
        if goal.state is None or (goal.kind is StateKind.LOADER and torch_loader.is_plain(loader)):
            strategy = skip.choose(
                loader, batches, task, replay=goal.replay, missed_epochs=missed_epochs, like_plain=like_plain
            )
        else:
            strategy = skip.Replay(loader, batches, task, missed_epochs=False, hint="")
            if not is_seeded and getattr(loader, "num_workers", 0) > 0 and ROOT in self._hooks.dataloaders:
                strategy.in_workers = SkipInWorker(loader, 0, WatchRng.GLOBAL_IN_FETCH)
        self._watched_workers = None if is_seeded else strategy.in_workers
        self._reason_if_workers_draw = _MISSED_EPOCHS if missed_epochs else _SKIPPED_DRAWS
        if goal.is_over and not missed_epochs:
            self._watched_workers = None
        return strategy

    def _start_workers(self, goal: Goal, *, like_plain: bool) -> None:
        """Start the persistent workers that an earlier pass had started, with the seed that they had."""
        position = goal.position
        self._sources.restore(position.rng_at_worker_start or position.rng_at_iter)
        for path, loader in self._hooks.dataloaders.items():
            if path == ROOT or path in goal.details.carried_in:
                torch_loader.start_workers(loader, like_plain=like_plain and path == ROOT)

    def _load_state(self, goal: Goal) -> None:
        loader, position = self._loader, goal.position
        self._sources.restore(position.rng_at_iter)
        if goal.kind is StateKind.STREAM and not loader.num_workers:
            loader.dataset.load_state_dict(goal.state[0][1])
        elif goal.kind is StateKind.LOADER:
            adapter.load_state(loader, goal.state)
            if position.state_is_from_previous_pass:  # that pass's last fetch has to be made again
                self.suspended = iter(loader)
                next(self.suspended, None)
                adapter.forget_restore(loader)
                self._hooks.forget_loaded_states()
                self._sources.restore(position.rng_at_iter)

    def _open(self, goal: Goal, strategy: skip.SkipStrategy, iterator: EpochIterator) -> None:
        """Begin the pass with the random states that the goal was reached from."""
        position = goal.position
        strategy.open()
        if goal.state is None or position.state_is_from_previous_pass or not position.state_at:
            self._sources.restore(position.rng_at_first_fetch)
        elif isinstance(strategy.iterator, GeneratorType) and position.rng_at_first_fetch:
            strategy.iterator = _opened_with_rng(position.rng_at_first_fetch, strategy.iterator)
        if goal.kind is StateKind.STREAM:
            with torch_loader.discarding(strategy.iterator):
                discard(strategy.iterator, self._starts(goal, skipped=0)[ROOT][0].placeholders)
        iterator.attach(strategy.iterator, strategy.sampler)

    def _skip_to(self, goal: Goal, strategy: skip.SkipStrategy, iterator: EpochIterator, *, refetch_last: bool) -> None:
        """Skip up to the goal in the open pass, and check its last batch."""
        position = goal.position
        batch = None
        ended_early = strategy.run() < strategy.batches
        if refetch_last and not ended_early:
            self._sources.restore(position.rng_at_last_fetch)
            batch = next(strategy.iterator, _END)
            ended_early = batch is _END
        can_compare = refetch_last or strategy.sampler is not None
        values = iterator.sample_values(batch, position.fetched, objects=position.details is not None)
        differs = can_compare and position.fingerprint not in (None, fingerprint.digest(values))
        workers = strategy.in_workers
        drew = workers is not None and workers.drew
        # What collate_fn draws in workers would be lost to a skip from the start as well.
        skip_could_help = goal.kind is StateKind.STREAM and not (workers and workers.drew_in_collate)
        if skip_could_help and (ended_early or differs or drew):
            iterator.release()
            raise _StateIsNotEnough
        if ended_early:
            reason = f"the loader ended before batch {position.fetched:,}, so training goes on with the next epoch"
            self._notices.inexact(ENDED_EARLY, reason)
        elif differs:
            self._warn_of_difference(goal, workers_drew=drew)
        elif position.fetched and position.fingerprint is None and goal.was_recorded and not goal.is_over:
            self._notices.unchecked(_UNREADABLE)
        if refetch_last and position.prefetched and not ended_early:
            iterator.put_back(batch)
        if position.ended:
            next(strategy.iterator, None)  # the fetch that raised StopIteration, in which a loader may reset itself
        if goal.pass_ended:
            iterator.release()
            self.suspended = strategy.iterator

    def _warn_of_difference(self, goal: Goal, *, workers_drew: bool) -> None:
        self.warn_if_workers_drew()  # first, since it would explain the difference
        reason = (_REORDERED if goal.state is None else _INCOMPLETE_STATE).format(goal.position.fetched)
        if not goal.is_over:
            self._notices.inexact(ORDER_CHANGED, reason)
        elif not workers_drew:  # the next epoch may well be right
            self._notices.unchecked(reason)


def _describe_skip(goal: Goal, strategy: skip.SkipStrategy) -> str:
    if goal.state is None:
        hint = strategy.hint
        if hf_datasets.is_stream(getattr(strategy.loader, "dataset", None)) and not goal.replay:
            hint = "A Hugging Face stream needs no skip if its state is exact, which it is not after shuffle()."
        return f"{goal.position.fetched:,} batches {strategy.verb}\n{hint}"
    restored = f"loader state restored at batch {goal.start:,}"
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

    undo = torch_loader.around_iterator_start(around)
    try:
        first = list(islice(generator, 1))
    finally:
        undo()
    if first:
        yield first.pop()  # popped, so that this frame does not keep the batch alive
    yield from generator
