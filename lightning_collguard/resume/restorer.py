"""Opens one pass of a loader, and takes it to a ``Position``: by the loader's own state, by index, or by replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import Enum, auto
from itertools import islice, repeat
from types import GeneratorType
from typing import Any

from lightning_collguard.guarding.probes.activity import Task
from lightning_collguard.resume import fingerprint, progress, skip
from lightning_collguard.resume.index_skip import discard, identify
from lightning_collguard.resume.loaders import adapter_for, hf_datasets, torch_loader
from lightning_collguard.resume.position import Position, StateKind
from lightning_collguard.resume.rng import RngSources, RngStates, capture_global, restore_global
from lightning_collguard.resume.workers.pass_hooks import ROOT, LoaderHooks, PassHooks
from lightning_collguard.resume.workers.skipping import SkipInWorker, WatchRng

_END = object()


class Arrival(Enum):
    """Says what a :class:`PassRestorer` found at the position."""

    AS_RECORDED = auto()
    """The last batch is the recorded one, or there is no record to compare it with."""
    OTHER_BATCH = auto()
    ENDED_EARLY = auto()
    STREAM_STATE_FAILED = auto()
    """A Hugging Face stream did not go on from its state as it had before. Try again without that state."""


class PassRestorer:
    """Makes one resume of one loader. ``ExactResume``, ``ResumableLoader`` and ``fast_forward`` all go through it.

    It gives no warnings. The caller words those, from the result of :meth:`restore` and from ``strategy``.

    Args:
        loader: The user's, without any wrapper of Fabric's or of ``even_batches``.
        position: Where to go. If it has a state, that is loaded, and only the batches after it are skipped.
        pass_ended: The pass will be asked for no more batches.
        replay: Load every skipped sample.
        like_plain: Skip into the loader as into a plain ``DataLoader``, unless its own state is loaded.
        missed_epochs: Its persistent workers are about to start, where they would have run earlier epochs.
        sources: Its generators and epoch counters. By default only the global ones can be restored.
        hooks: Its hooks. By default it has none.
    """

    strategy: skip.SkipStrategy
    """How the batches were skipped."""

    def __init__(
        self,
        loader: Any,
        position: Position,
        *,
        pass_ended: bool = False,
        replay: bool = False,
        like_plain: bool = False,
        missed_epochs: bool = False,
        sources: RngSources | None = None,
        hooks: LoaderHooks | None = None,
    ) -> None:
        self.position = position
        self.reached = 0
        """How many batches lie behind the loader. That is fewer than the position's if the loader had no more."""
        self.rest: Iterator[Any] = iter(())
        """Yields the batches after the position."""
        self.refetched: list[object] = []
        """Holds the position's last batch, if that was prefetched and has yet to be trained on."""
        self._loader = loader
        self._adapter = adapter_for(loader)
        self._pass_ended = pass_ended
        self._replay = replay
        self._like_plain = like_plain and position.kind_to_load is not StateKind.LOADER
        self._missed_epochs = missed_epochs
        self._sources = sources or RngSources()
        self._hooks = hooks or LoaderHooks(None, seeded=False)
        self._previous_pass: Iterator[Any] | None = None
        """An iterator that is done with. It is kept, because closing a generator would run its clean-up."""

    def restore(self, task_name: str, begin_pass: Callable[[], PassHooks] = PassHooks) -> Arrival:
        """Bring the loader to the position.

        Args:
            task_name: What the skip is called in reports.
            begin_pass: Is called once any state is loaded, just before ``iter(loader)``. It returns the pass's hooks.
        """
        loader, position = self._loader, self.position
        is_over = self._pass_ended or position.ended
        # A finished pass leaves nothing behind in a loader without state, except in its persistent workers.
        must_open = position.state is not None or not is_over
        by_index = skip.goes_by_index(loader, like_plain=self._like_plain)
        self.reached = 0 if position.state is None else position.state.batches
        # The last batch is fetched again if it has yet to be trained on, or if only making it repeats its record.
        has_record = position.fingerprint is not None or position.rng_at_last_fetch is not None
        is_wanted = position.prefetched or (has_record and (self._replay or not by_index))
        refetch_last = is_wanted and position.fetched > self.reached
        to_skip = position.fetched - self.reached - refetch_last if must_open else 0

        skipped = to_skip if by_index and not self._replay else 0
        placeholders = self._hooks.prepare_resume(position, is_over=is_over, skipped=skipped)
        has_stream_states = self._adapter.state_kind() is StateKind.STREAM
        before_pass = self._hooks.begin_pass(None, stream_states=has_stream_states)
        with progress.track_skip(task_name, to_skip) as task, ExitStack() as stack:
            self.strategy = self._choose_strategy(to_skip, task)
            stack.enter_context(self.strategy.starting_workers())
            with before_pass.active():
                if position.rng_at_worker_start is not None or not must_open:
                    self._start_persistent_workers()
                if must_open:
                    self._load_state()
            hooks = begin_pass()
            if not must_open:
                return Arrival.AS_RECORDED
            stack.enter_context(hooks.active())
            if position.kind_to_load is StateKind.STREAM:
                stack.callback(hf_datasets.forget_state, loader.dataset)
            self._open(placeholders)
            arrival = self._skip(refetch_last=refetch_last)
            if self._stream_state_failed(arrival):
                return Arrival.STREAM_STATE_FAILED
            if position.ended:  # the fetch that raised StopIteration, in which a loader may reset itself
                next(self.strategy.iterator, None)
            if position.trained > 0 and not self._pass_ended and arrival is not Arrival.ENDED_EARLY:
                task.note = self._describe()
        return arrival

    def _stream_state_failed(self, arrival: Arrival) -> bool:
        """Whether a stream's state has led to other batches, where a skip from its start could be exact."""
        workers = self.strategy.in_workers
        if self.position.kind_to_load is not StateKind.STREAM or (workers is not None and workers.drew_in_collate):
            return False  # what collate_fn draws in workers would be lost to a skip from the start as well
        return arrival is not Arrival.AS_RECORDED or (workers is not None and workers.drew)

    def _choose_strategy(self, batches: int, task: Task) -> skip.SkipStrategy:
        """Return how to skip, and have the workers watched if their random numbers could differ."""
        loader, kind = self._loader, self.position.kind_to_load
        if kind is StateKind.NONE or (kind is StateKind.LOADER and torch_loader.is_plain(loader)):
            return skip.choose(
                loader,
                batches,
                task,
                replay=self._replay,
                missed_epochs=self._missed_epochs,
                like_plain=self._like_plain,
            )
        strategy = skip.Replay(loader, batches, task, missed_epochs=False, hint="")
        if not self._hooks.is_seeded and ROOT in self._hooks.dataloaders and loader.num_workers > 0:
            strategy.in_workers = SkipInWorker(loader.num_workers, 0, WatchRng.GLOBAL_IN_FETCH)
        return strategy

    def _start_persistent_workers(self) -> None:
        """Start the persistent workers that an earlier pass had started, with the seed that they had."""
        position = self.position
        self._sources.restore(position.rng_at_worker_start or position.rng_at_iter)
        for path, loader in self._hooks.dataloaders.items():
            if path == ROOT or path in position.workers_rng_at_start:
                torch_loader.start_workers(loader, like_plain=self._like_plain and path == ROOT)

    def _load_state(self) -> None:
        loader, position, state = self._loader, self.position, self.position.state
        self._sources.restore(position.rng_at_iter)
        if state is None or state.value is None:
            return
        if position.kind_to_load is StateKind.STREAM:
            if not loader.num_workers:  # otherwise each worker loads its own
                loader.dataset.load_state_dict(state.value[0][1])
            return
        self._adapter.load_state(state.value)
        if state.is_from_previous_pass:  # that pass's last fetch has to be made again
            self._previous_pass = iter(loader)
            next(self._previous_pass, None)
            self._adapter.end_restored_pass()
            hf_datasets.forget_loaded_states(loader)
            self._sources.restore(position.rng_at_iter)

    def _open(self, placeholders: int) -> None:
        """Call ``iter(loader)`` with the random states that the position was reached from."""
        strategy, rng = self.strategy, self.position.rng_at_first_fetch
        strategy.open()
        if not self.reached:
            self._sources.restore(rng)
        elif isinstance(strategy.iterator, GeneratorType) and rng:
            strategy.iterator = _opened_with_rng(rng, strategy.iterator)
        with torch_loader.discarding(strategy.iterator):
            discard(strategy.iterator, placeholders)

    def _skip(self, *, refetch_last: bool) -> Arrival:
        """Skip up to the position in the open pass, and compare its last batch with the record."""
        position, strategy = self.position, self.strategy
        if not self._pass_ended:  # a `for` loop would call iter() on the iterator itself, which rewinds some
            self.rest = map(next, repeat(strategy.iterator))
        skipped = strategy.run()
        self.reached += skipped
        if skipped < strategy.batches:
            return Arrival.ENDED_EARLY
        batch = None
        if refetch_last:
            self._sources.restore(position.rng_at_last_fetch)
            if (batch := next(strategy.iterator, _END)) is _END:
                return Arrival.ENDED_EARLY
            self.reached += 1
            if position.prefetched and not self._pass_ended:
                self.refetched.append(batch)
        if position.fingerprint is None or not (refetch_last or strategy.sampler is not None):
            return Arrival.AS_RECORDED
        values = identify(batch, position.fetched, strategy.sampler, objects=position.has_details)
        return Arrival.AS_RECORDED if fingerprint.digest(values) == position.fingerprint else Arrival.OTHER_BATCH

    def _describe(self) -> str:
        position, strategy = self.position, self.strategy
        if position.state is not None:
            restored = f"loader state restored at batch {position.state.batches:,}"
            return f"{restored}, {strategy.batches:,} more replayed" if strategy.batches else restored
        hint = strategy.hint
        if position.has_details and hf_datasets.is_stream(getattr(self._loader, "dataset", None)) and not self._replay:
            hint = "A Hugging Face stream needs no skip if its state is exact, which it is not after shuffle()."
        return f"{position.fetched:,} {'batch' if position.fetched == 1 else 'batches'} {strategy.verb}\n{hint}"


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
