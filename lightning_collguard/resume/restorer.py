"""Opens one pass of a loader, and takes it to a ``Position``: by the loader's own state, by index, or by replay."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from enum import Enum, auto
from itertools import islice, repeat
from types import GeneratorType
from typing import Any

from torch.utils.data import IterableDataset

from lightning_collguard._internals.compat import dataloader
from lightning_collguard.guarding.probes.activity import Task
from lightning_collguard.resume import fingerprint, progress
from lightning_collguard.resume.index_skip import SkippingSampler, discard, identify, sampler_for
from lightning_collguard.resume.loaders import adapter_for, hf_datasets, torch_loader
from lightning_collguard.resume.loaders.adapter import is_stateful
from lightning_collguard.resume.position import Position, StateKind
from lightning_collguard.resume.rng import RngSources, RngStates, capture_global, restore_global
from lightning_collguard.resume.workers.draw_watch import DrawWatch, WatchRng
from lightning_collguard.resume.workers.pass_hooks import ROOT, LoaderHooks, PassHooks
from lightning_collguard.resume.workers.skipping import SkipInWorker

_END = object()


class SkipMethod(Enum):
    """Names the ways past a loader's first batches, cheapest first. Each value completes "500 batches ..."."""

    BY_INDEX = "skipped by index"
    """The indices of a map-style loader's batches are dropped, and nothing is loaded."""
    IN_WORKERS = "discarded inside the loader's workers"
    """Each worker of an iterable loader drops its own samples, which are then neither collated nor sent."""
    REPLAY = "replayed"
    """Each batch is loaded and dropped. This works for any iterable."""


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

    It gives no warnings. The caller words those, from the result of :meth:`restore` and from ``watch``.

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
        self.reached = 0 if position.state is None else position.state.batches
        """How many batches lie behind the loader. That ends below the position's if the loader has no more."""
        self.rest: Iterator[Any] = iter(())
        """Yields the batches after the position."""
        self.refetched: list[object] = []
        """Holds the position's last batch, if that was prefetched and has yet to be trained on."""
        self.method = SkipMethod.REPLAY
        self.sampler: SkippingSampler | None = None
        """Knows the indices of the latest batches, if the loader is map-style."""
        self.watch: DrawWatch | None = None
        """Watches the loader's workers, if their random numbers could differ."""
        self._loader = loader
        self._position = position
        self._pass_ended = pass_ended
        self._replay = replay
        self._is_plain = torch_loader.is_plain(loader) or (like_plain and position.kind_to_load is not StateKind.LOADER)
        self._missed_epochs = missed_epochs
        self._sources = sources or RngSources()
        self._hooks = hooks or LoaderHooks(None, seeded=False)
        self._in_workers: SkipInWorker | None = None
        self._iterator: Iterator[Any] = iter(())
        self._previous_pass: Iterator[Any] | None = None
        """An iterator that is done with. It is kept, because closing a generator would run its clean-up."""

    def restore(self, task_name: str, begin_pass: Callable[[], PassHooks] = PassHooks) -> Arrival:
        """Bring the loader to the position.

        Args:
            task_name: What the skip is called in reports.
            begin_pass: Is called once any state is loaded, just before ``iter(loader)``. It returns the pass's hooks.
        """
        loader, position = self._loader, self._position
        is_over = self._pass_ended or position.ended
        # A finished pass leaves nothing behind in a loader without state, except in its persistent workers.
        must_open = position.state is not None or not is_over
        has_indices = goes_by_index(loader, like_plain=self._is_plain)
        by_index = has_indices and not self._replay
        # The last batch is fetched again if it has yet to be trained on, or if only making it repeats its record.
        has_record = position.fingerprint is not None or position.rng_at_last_fetch is not None
        refetch_last = (position.prefetched or (has_record and not by_index)) and position.fetched > self.reached
        to_skip = position.fetched - self.reached - refetch_last if must_open else 0

        placeholders = self._hooks.prepare_resume(position, is_over=is_over, skipped=to_skip if by_index else 0)
        before_pass = self._hooks.begin_pass(None, stream_states=adapter_for(loader).state_kind() is StateKind.STREAM)
        self._choose_method(to_skip, by_index=by_index)
        note = self._describe(to_skip)  # now, because it depends on whether the loader has been used
        with progress.track_skip(task_name, to_skip) as task, ExitStack() as stack:
            self.sampler = sampler_for(loader, to_skip if by_index else 0, task) if has_indices else None
            for hook in filter(None, [self._in_workers, self.watch]):  # so the watch does not see what is discarded
                stack.enter_context(dataloader.hook_in_new_workers(loader, hook))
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
            skipped = self._skip(to_skip, task)
            self.reached += skipped
            arrival = Arrival.ENDED_EARLY if skipped < to_skip else self._compare_last_batch(refetch=refetch_last)
            if self._stream_state_failed(arrival):
                return Arrival.STREAM_STATE_FAILED
            if position.ended:  # the fetch that raised StopIteration, in which a loader may reset itself
                next(self._iterator, None)
            if position.trained > 0 and not self._pass_ended and arrival is not Arrival.ENDED_EARLY:
                task.note = note
        return arrival

    def _choose_method(self, batches: int, *, by_index: bool) -> None:
        """Choose the cheapest exact way to skip, and have the workers watched if their random numbers could differ."""
        loader, kind, where = self._loader, self._position.kind_to_load, None
        if kind is StateKind.STREAM or (kind is StateKind.LOADER and not self._is_plain):
            has_workers = ROOT in self._hooks.dataloaders and loader.num_workers > 0
            self.watch = DrawWatch(WatchRng.GLOBAL_IN_FETCH) if has_workers and not self._hooks.is_seeded else None
            return
        if by_index:
            self.method = SkipMethod.BY_INDEX
            where = WatchRng.IN_FETCH if batches > 0 and loader.num_workers > 0 else None
        elif batches > 0 and self._is_plain and not self._replay and torch_loader.will_start_workers(loader):
            self.method, where = SkipMethod.IN_WORKERS, WatchRng.IN_COLLATE
            # At least one batch comes through the loader, which is how this process knows that the workers are done.
            self._in_workers = SkipInWorker(loader.num_workers, batches - 1)
        where = WatchRng.IN_FETCH if self._missed_epochs else where
        self.watch = DrawWatch(where) if where else None

    def _stream_state_failed(self, arrival: Arrival) -> bool:
        """Whether a stream's state has led to other batches, where a skip from its start could be exact."""
        watch = self.watch
        if self._position.kind_to_load is not StateKind.STREAM or (watch is not None and watch.drew_in_collate):
            return False  # what collate_fn draws in workers would be lost to a skip from the start as well
        return arrival is not Arrival.AS_RECORDED or (watch is not None and watch.drew)

    def _start_persistent_workers(self) -> None:
        """Start the persistent workers that an earlier pass had started, with the seed that they had."""
        position = self._position
        self._sources.restore(position.rng_at_worker_start or position.rng_at_iter)
        for path, loader in self._hooks.dataloaders.items():
            if path == ROOT or path in position.workers_rng_at_start:
                torch_loader.start_workers(loader, like_plain=self._is_plain and path == ROOT)

    def _load_state(self) -> None:
        loader, position, state = self._loader, self._position, self._position.state
        self._sources.restore(position.rng_at_iter)
        if state is None or state.value is None:
            return
        if position.kind_to_load is StateKind.STREAM:
            if not loader.num_workers:  # otherwise each worker loads its own
                loader.dataset.load_state_dict(state.value[0][1])
            return
        adapter = adapter_for(loader)
        adapter.load_state(state.value)
        if state.is_from_previous_pass:  # that pass's last fetch has to be made again
            self._previous_pass = iter(loader)
            next(self._previous_pass, None)
            adapter.end_restored_pass()
            hf_datasets.forget_loaded_states(loader)
            self._sources.restore(position.rng_at_iter)

    def _open(self, placeholders: int) -> None:
        """Call ``iter(loader)`` with the random states that the position was reached from."""
        self._iterator, rng = open_pass(self._loader, self.sampler), self._position.rng_at_first_fetch
        if not self.reached:
            self._sources.restore(rng)
        elif isinstance(self._iterator, GeneratorType) and rng:
            self._iterator = _opened_with_rng(rng, self._iterator)
        with torch_loader.discarding(self._iterator):
            discard(self._iterator, placeholders)
        if not self._pass_ended:  # a `for` loop would call iter() on the iterator itself, which rewinds some
            self.rest = map(next, repeat(self._iterator))

    def _skip(self, batches: int, task: Task) -> int:
        """Skip in the open pass, and return how many batches that was: fewer than asked if the loader had no more."""
        if self.method is SkipMethod.BY_INDEX and self.sampler is not None:
            self.sampler.skip()
            task.done = skipped = min(self.sampler.drawn, batches)
            return skipped
        with torch_loader.discarding(self._iterator):
            if self._in_workers is not None:
                return self._in_workers.skip(self._iterator, task)
            return discard(self._iterator, batches, task)

    def _compare_last_batch(self, *, refetch: bool) -> Arrival:
        """Fetch the position's last batch if the skip has left it, and compare it with the record."""
        position, batch = self._position, None
        if refetch:
            self._sources.restore(position.rng_at_last_fetch)
            if (batch := next(self._iterator, _END)) is _END:
                return Arrival.ENDED_EARLY
            self.reached += 1
            if position.prefetched and not self._pass_ended:
                self.refetched.append(batch)
        if position.fingerprint is None or not (refetch or self.sampler is not None):
            return Arrival.AS_RECORDED
        values = identify(batch, position.fetched, self.sampler, objects=position.has_details)
        return Arrival.AS_RECORDED if fingerprint.digest(values) == position.fingerprint else Arrival.OTHER_BATCH

    def _describe(self, skipped: int) -> str:
        position = self._position
        if position.state is not None:
            restored = f"loader state restored at batch {position.state.batches:,}"
            return f"{restored}, {skipped:,} more replayed" if skipped else restored
        noun = "batch" if position.fetched == 1 else "batches"
        return f"{position.fetched:,} {noun} {self.method.value}\n{self._what_would_be_faster()}"

    def _what_would_be_faster(self) -> str:
        loader = self._loader
        if self._replay:
            return "Without replay=True it may be much faster."
        if self._position.has_details and hf_datasets.is_stream(getattr(loader, "dataset", None)):
            return "A Hugging Face stream needs no skip if its state is exact, which it is not after shuffle()."
        if self.method is SkipMethod.BY_INDEX:
            return ""
        if self.method is SkipMethod.IN_WORKERS:
            return "A loader with state_dict(), such as torchdata's StatefulDataLoader, would need no skip."
        if is_stateful(loader):
            return "Restoring the loader's state_dict() would need no replay."
        if torch_loader.has_live_workers(loader):
            return "It would be faster before the loader's first use, when its workers can skip by themselves."
        if torch_loader.is_plain(loader):
            return (
                "With num_workers > 0 the workers would share this, and a loader with state_dict() would need no skip."
            )
        return "A plain DataLoader, or one with state_dict(), would be faster."


def goes_by_index(loader: Any, *, like_plain: bool) -> bool:
    """Whether ``loader`` is map-style, and plain or to be treated so."""
    return (like_plain or torch_loader.is_plain(loader)) and not isinstance(loader.dataset, IterableDataset)


def open_pass(loader: Any, sampler: SkippingSampler | None) -> Iterator[Any]:
    """Return ``iter(loader)``. A map-style loader's indices go through ``sampler``."""
    if sampler is not None:
        return torch_loader.iterate_with(loader, sampler)
    if exhausted := adapter_for(loader).exhausted_workers():  # in a state that was just loaded
        with dataloader.hook_in_new_workers(loader, SkipInWorker(loader.num_workers, 0, exhausted)):
            return iter(loader)
    return iter(loader)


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
