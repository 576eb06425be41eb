"""Runs inside a loader's workers for all their life: seeds their batches, and keeps and restores what only they know.

Persistent workers carry epoch counters and generators from one pass to the next, and a Hugging Face stream keeps its
place inside each worker. They write these to a ``WorkerBoard``, where the main process reads them for a checkpoint.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch.utils.data import get_worker_info

from lightning_collguard.resume import attributes
from lightning_collguard.resume.loaders import adapter, hf_datasets, torch_loader
from lightning_collguard.resume.mailboxes import Mailboxes
from lightning_collguard.resume.rng import RngSources, RngStates, changed_since, seed_global, without_global
from lightning_collguard.resume.seeding import BatchSeeder, batch_seed
from lightning_collguard.resume.workers.shared_memory import PassStart, WorkerBoard
from lightning_collguard.utils.log import warn_on_error

if TYPE_CHECKING:
    from lightning_collguard.resume.loaders.torch_loader import Fetcher

T = TypeVar("T")

_agent: _Agent | None = None
"""That of this process, if it is a worker with one."""


class StartAgent:
    """A ``worker_init_fn`` that calls the loader's own, and then starts the worker's agent.

    Args:
        own_init: The loader's.
        board: Shared with the main process.
        tag: That of the pass in which the workers start.
        starts: By tag, for the passes that a resume has prepared.
        seeded: Seed each batch.
    """

    def __init__(
        self,
        own_init: Callable[[int], None] | None,
        board: WorkerBoard,
        tag: int,
        starts: Mapping[int, PassStart],
        *,
        seeded: bool,
    ) -> None:
        self.board = board
        self.tag = tag
        self.starts = starts
        self.seeded = seeded
        self._own_init = own_init
        self._parent = os.getpid()

    def __call__(self, worker: int) -> None:
        global _agent
        is_process = os.getpid() != self._parent  # a worker that is only a thread shares the generators
        if is_process:  # first, so that a skip's patches come to lie around these
            torch_loader.around_worker_fetch(_around_fetch, _around_open)
        if self._own_init is not None:
            self._own_init(worker)
        if is_process and (info := get_worker_info()) is not None:
            _agent = _Agent(self, worker, info.dataset)


def _around_fetch(fetch: Callable[..., object], fetcher: Fetcher, indices: object) -> object:
    return fetch(fetcher, indices) if _agent is None else _agent.fetch(fetch, fetcher, indices)


def _around_open(init: Callable[..., None], *args: Any) -> None:
    return init(*args) if _agent is None else _agent.open(init, *args)


def as_next_batch(make_batch: Callable[[], T]) -> T:
    """In a worker, return ``make_batch()`` under the seed of the worker's next batch, and count it as that batch."""
    return make_batch() if _agent is None else _agent.make(make_batch)


def forget_loaded_states(root: object) -> None:
    """Keep the streams in ``root`` from using a state again that was loaded for an earlier pass."""
    for stream in [root, *(member.value for member in attributes.walk((root,), hf_datasets.is_stream))]:
        if hf_datasets.is_stream(stream):
            hf_datasets.forget_state(stream)


class _Agent:
    """One worker's part. An *opening* is one ``iter()`` on its loader; a wrapper may make several in a pass."""

    def __init__(self, settings: StartAgent, worker: int, dataset: Any) -> None:
        self._settings = settings
        self._board = settings.board
        self._worker = worker
        self._dataset: Any = dataset
        self._tag = settings.tag
        self._report = self._board.report(self._tag, worker)
        self._openings = 0
        self._seed = 0
        self._seeder: BatchSeeder | None = None
        self._waits_a_turn = False
        self._sources: RngSources | None = None
        """What a persistent worker carries from pass to pass."""
        self._at_birth: RngStates = {}
        self._latest: RngStates = {}
        if self._board.carried_in is not None:
            self._sources = RngSources(dataset, shared=False)
            self._at_birth = self._sources.capture()
            # Now, because torchdata loads a stream's own state before it opens the stream, and that state must win.
            self._sources.restore(self._carried_in)

    @property
    def _start(self) -> PassStart:
        return self._settings.starts.get(self._tag) or PassStart()

    @property
    def _carried_in(self) -> RngStates | None:
        carried = self._start.carried
        return None if carried is None else carried[self._worker]

    def open(self, init: Callable[..., None], fetcher: Fetcher, dataset: object, *args: Any) -> None:
        """Stand around the making of a fetcher, which calls a stream's ``iter()``."""
        if dataset is not self._dataset:  # that of a loader inside the dataset
            init(fetcher, dataset, *args)
            return
        collate = args[1]
        if self._openings:
            due = (order.tag for order in self._board.orders if order.first_opening <= self._openings)
            self._tag = max(self._tag, *due, 0)
            if self._settings.starts:
                forget_loaded_states(dataset)
                adapter.forget_stream_state(dataset)
        report = self._report = self._board.report(self._tag, self._worker)
        report.made = report.fetches = report.ended = 0
        if not report.openings:
            self._begin_pass(collate)
        report.openings += 1
        self._openings += 1
        self._board.openings[self._worker] = self._openings
        if self._settings.seeded:
            self._seed = self._board.order(self._tag).seed
            self._seeder = BatchSeeder(dataset, collate)
            seed_global(batch_seed(self._seed, report.openings - 1, -1 - self._worker))
        init(fetcher, dataset, *args)
        self._publish(self._board.carried_now, only_news=False)

    def _begin_pass(self, collate: object) -> None:
        start = self._start
        if start.made is not None:
            self._report.made = start.made[self._worker]
        if start.stream_states is not None and start.stream_states[self._worker] is not None:
            self._dataset.load_state_dict(start.stream_states[self._worker])
        self._waits_a_turn = start.waits_a_turn(self._worker)
        if self._sources is None:
            return
        carried = self._carried_in
        if self._openings:
            self._sources.search()
            self._sources.restore(carried)
        else:
            self._sources.add_root(collate)
            self._at_birth = {**self._sources.capture(), **self._at_birth}
            self._sources.restore({path: value for path, value in (carried or {}).items() if path.startswith("1.")})
        if carried is not None:
            adapter.keep_own_epoch(self._dataset)
        self._publish(self._board.carried_in, only_news=False)
        self._sources.count_pass()

    def fetch(self, fetch: Callable[..., object], fetcher: Fetcher, indices: object) -> object:
        """Stand around the making of a batch."""
        if fetcher.dataset is not self._dataset:
            return fetch(fetcher, indices)
        report = self._report
        report.busy = 1
        has_ended = False
        try:
            if self._waits_a_turn:
                self._waits_a_turn = False
                return None
            batch = self.make(lambda: fetch(fetcher, indices))
            if self._board.stream_states is not None:
                stream: Any = self._dataset
                with warn_on_error("cannot read a stream's state_dict(), so a resume will replay that stream"):
                    slot = self._board.stream_slot(self._worker, report.made)
                    self._board.stream_states.write(slot, (self._tag, report.made), stream.state_dict())
            return batch
        except StopIteration:
            has_ended = True
            raise
        finally:
            if self._sources is not None and not report.fetches:
                self._sources.search()  # a generator function makes its own generators only now
            self._publish(self._board.carried_now, only_news=True)
            report.fetches += 1
            report.ended = has_ended
            report.busy = 0

    def make(self, make_batch: Callable[[], T]) -> T:
        """Make the worker's next batch under its seed, and count it."""
        report = self._report
        if self._seeder is None:
            batch = make_batch()
        else:
            # The loader deals its batches out to the workers in turn.
            skipped = self._start.skipped if report.openings == 1 else 0
            number = skipped + self._worker + self._board.workers * report.made
            batch = self._seeder.make(batch_seed(self._seed, report.openings - 1, number), make_batch)
        report.made += 1
        return batch

    def _publish(self, boxes: Mailboxes | None, *, only_news: bool) -> None:
        """Write what this worker would carry into a pass that began now."""
        if boxes is None or self._sources is None:
            return
        with warn_on_error("cannot read a persistent worker's generators, so later epochs may resume inexactly"):
            now = self._sources.capture()
            if self._settings.seeded:
                now = without_global(now) or {}
            if only_news and not changed_since(self._latest, now):
                return
            self._latest = now
            counters = {path: value for path, value in now.items() if type(value) is int}
            carried = {**changed_since(self._at_birth, now), **counters}
            boxes.write(self._board.slot(self._tag, self._worker), (self._tag, 0), carried)
