"""Runs inside a loader's workers for all their life: seeds their batches, and keeps and restores what only they know.

Persistent workers keep epoch counters and generators from one pass to the next, and a Hugging Face stream keeps its
place inside each worker. They write these to a ``WorkerMemory``, where the rank reads them for a checkpoint.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import get_worker_info

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.resume.loaders import hf_datasets, litdata, torch_loader
from lightning_collguard.resume.rng import RngSources, RngStates, changed_since, seed_global, without_global
from lightning_collguard.resume.seeding import BatchSeeder, batch_seed
from lightning_collguard.resume.workers.shared_memory import RecentValues, WorkerCounts, WorkerMemory, WorkerStart

if TYPE_CHECKING:
    from lightning_collguard.resume.loaders.torch_loader import Fetcher

T = TypeVar("T")

_running: WorkerAgent | None = None
"""The agent of this process, if it is a worker with one."""


def as_next_batch(make_batch: Callable[[], T]) -> T:
    """In a worker, return ``make_batch()`` under the seed of the worker's next batch, and count it as that batch."""
    return make_batch() if _running is None else _running.make(make_batch)


class WorkerAgent:
    """Does one worker's part in each pass. It is a ``WorkerHook``, so each worker has its own copy.

    A pass is usually one ``iter()`` on the worker's loader, but a wrapper around that loader may make several.

    Args:
        memory: Shared with the rank.
        pass_number: The pass in which the workers start.
        starts: By number, how to begin the passes that a resume has prepared.
        seeded: Seed each batch.
    """

    runs_in_threads = False

    def __init__(
        self, memory: WorkerMemory, pass_number: int, starts: Mapping[int, WorkerStart], *, seeded: bool
    ) -> None:
        self._memory = memory
        self._pass_number = pass_number
        self._starts = starts
        self._seeded = seeded
        self._worker = 0
        self._dataset: Any = None
        """The worker's own copy, once the loader's ``worker_init_fn`` has run."""
        self._iter_calls = 0
        self._pass_seed = 0
        self._seeder: BatchSeeder | None = None
        self._waits_a_turn = False
        self._sources: RngSources | None = None
        """The generators and epoch counters that a persistent worker keeps from pass to pass."""
        self._rng_at_worker_start: RngStates = {}
        self._rng_published: RngStates = {}

    @contextmanager
    def starting(self, worker: int) -> Iterator[None]:
        global _running
        torch_loader.around_worker_fetch(self._fetch)  # first, so that a skip's patches lie around these
        torch_loader.around_worker_open(self._open)
        yield
        if (info := get_worker_info()) is None:
            return
        _running, self._worker, self._dataset = self, worker, info.dataset
        if self._memory.rng_now is not None:
            self._sources = RngSources(info.dataset, shared=False)
            self._rng_at_worker_start = self._sources.capture()
            # Now, because torchdata loads a stream's own state before it opens the stream, and that state must win.
            self._sources.restore(self._saved_rng)

    def make(self, make_batch: Callable[[], T]) -> T:
        """Make the worker's next batch under its seed, and count it."""
        counts = self._counts
        if self._seeder is None:
            batch = make_batch()
        else:
            # The loader deals its batches out to the workers in turn.
            skipped = self._start.skipped if counts.iter_calls == 1 else 0
            number = skipped + self._worker + self._memory.workers * counts.made
            batch = self._seeder.make(batch_seed(self._pass_seed, counts.iter_calls - 1, number), make_batch)
        counts.made += 1
        return batch

    @property
    def _counts(self) -> WorkerCounts:
        return self._memory.counts(self._pass_number, self._worker)

    @property
    def _start(self) -> WorkerStart:
        return self._starts.get(self._pass_number) or WorkerStart()

    @property
    def _saved_rng(self) -> RngStates | None:
        saved = self._start.rng
        return None if saved is None else saved[self._worker]

    def _open(self, make_fetcher: Callable[..., None], fetcher: Fetcher, dataset: object, *args: Any) -> None:
        """Wrap the making of a fetcher, which happens at each ``iter()`` on the loader and opens a stream."""
        if dataset is not self._dataset:  # it belongs to a loader inside the dataset
            make_fetcher(fetcher, dataset, *args)
            return
        collate, memory = args[1], self._memory
        if self._iter_calls:
            due = (each.pass_number for each in memory.announcements if each.first_iter <= self._iter_calls)
            self._pass_number = max(self._pass_number, *due, 0)
            if self._starts:
                hf_datasets.forget_loaded_states(dataset)
                litdata.forget_stream_state(dataset)
        counts = self._counts
        counts.made = counts.fetches = counts.ended = 0
        if not counts.iter_calls:
            self._begin_pass(collate)
        counts.iter_calls += 1
        self._iter_calls += 1
        memory.iter_calls[self._worker] = self._iter_calls
        if self._seeded:
            self._pass_seed = memory.announcement(self._pass_number).seed
            self._seeder = BatchSeeder(dataset, collate)
            seed_global(batch_seed(self._pass_seed, counts.iter_calls - 1, -1 - self._worker))
        make_fetcher(fetcher, dataset, *args)
        self._publish_rng(memory.rng_now, only_if_changed=False)

    def _begin_pass(self, collate: object) -> None:
        start = self._start
        if start.made is not None:
            self._counts.made = start.made[self._worker]
        if start.stream_states is not None and start.stream_states[self._worker] is not None:
            self._dataset.load_state_dict(start.stream_states[self._worker])
        self._waits_a_turn = start.waits_a_turn(self._worker)
        if self._sources is None:
            return
        saved = self._saved_rng
        if self._iter_calls:
            self._sources.search()
            self._sources.restore(saved)
        else:  # only the collate_fn's generators are still to be restored
            self._sources.add_root(collate)
            self._rng_at_worker_start = {**self._sources.capture(), **self._rng_at_worker_start}
            self._sources.restore({path: value for path, value in (saved or {}).items() if path.startswith("1.")})
        if saved is not None:
            litdata.keep_own_epoch(self._dataset)
        self._publish_rng(self._memory.rng_at_pass_start, only_if_changed=False)
        self._sources.count_pass()

    def _fetch(self, fetch: Callable[..., object], fetcher: Fetcher, indices: object) -> object:
        """Wrap ``fetch()``: seed the batch, then publish this worker's state."""
        if fetcher.dataset is not self._dataset:
            return fetch(fetcher, indices)
        counts = self._counts
        counts.busy = 1
        has_ended = False
        try:
            if self._waits_a_turn:
                self._waits_a_turn = False
                return None
            batch = self.make(lambda: fetch(fetcher, indices))
            if (states := self._memory.stream_states) is not None:
                stream: Any = self._dataset
                with warn_on_error("cannot read a stream's state_dict(), so a resume will replay that stream"):
                    states.write(self._worker, (self._pass_number, counts.made), stream.state_dict())
            return batch
        except StopIteration:
            has_ended = True
            raise
        finally:
            if self._sources is not None and not counts.fetches:
                self._sources.search()  # a generator function makes its own generators only now
            self._publish_rng(self._memory.rng_now, only_if_changed=True)
            counts.fetches += 1
            counts.ended = has_ended
            counts.busy = 0

    def _publish_rng(self, values: RecentValues | None, *, only_if_changed: bool) -> None:
        """Write the epoch counters, and the generators that this worker has used since it started."""
        if values is None or self._sources is None:
            return
        with warn_on_error("cannot read a persistent worker's generators, so later epochs may resume inexactly"):
            now = self._sources.capture()
            if self._seeded:
                now = without_global(now) or {}
            if only_if_changed and not changed_since(self._rng_published, now):
                return
            self._rng_published = now
            counters = {path: value for path, value in now.items() if type(value) is int}
            used = changed_since(self._rng_at_worker_start, now)
            values.write(self._worker, (self._pass_number,), {**used, **counters})
