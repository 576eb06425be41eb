"""Follows the workers of one ``DataLoader`` from the main process, through the agents that it starts them with."""

from __future__ import annotations

import pickle
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.position import Carried
from lightning_collguard.resume.workers.agent import StartAgent
from lightning_collguard.resume.workers.shared_memory import PassStart, WorkerBoard
from lightning_collguard.resume.workers.skipping import shares

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

StreamStates = list[tuple[int, bytes | None]]
"""For each worker: how many batches the loader has taken from it, and its stream's pickled state after those."""

_MAX_WAIT = 2.0
"""Seconds that a save waits for persistent workers to finish the batches that they are prefetching."""
_QUIET_TIME = 0.3
_POLL_INTERVAL = 0.002


class WorkerPool:
    """Make it while the loader has no live workers. Only :meth:`carried_into` may be called from another thread.

    Args:
        loader: One with workers.
        starts: By tag, for the passes that a resume has prepared.
        seeded: Seed each batch.
        stream_states: The dataset is a Hugging Face stream whose state is exact.
    """

    def __init__(
        self, loader: DataLoader[Any], starts: Mapping[int, PassStart], *, seeded: bool, stream_states: bool
    ) -> None:
        self._loader = loader
        self._starts = starts
        self._seeded = seeded
        self._board = WorkerBoard(loader, stream_states=stream_states)
        self._tag = 0
        self._iterator: weakref.ref[Any] | None = None
        """The one that owns the persistent workers, once they are started."""
        self._born_in = 0
        self._opening_at_announcement: object = None
        self._stream_states: StreamStates = []

    @property
    def is_current(self) -> bool:
        """Whether the loader's next pass will run in workers that have this pool's agents."""
        own = self._iterator and self._iterator()
        is_gone = self._iterator is not None and own is None
        is_same = own is torch_loader.live_iterator(self._loader) and self._loader.num_workers == self._board.workers
        return is_same and not is_gone

    def begin_pass(self, tag: int, seed: int) -> None:
        """Tell the workers which pass the loader's next ``iter()`` begins."""
        board = self._board
        # A worker may lag, and have yet to open the pass before this one.
        opening = torch_loader.latest_opening(self._loader)
        was_opened = opening is not self._opening_at_announcement
        self._opening_at_announcement = opening
        board.announce(tag, seed, max(*board.openings, board.order(self._tag).first_opening + was_opened))
        self._tag = tag
        start = self._starts.get(tag) or PassStart()
        self._stream_states = [(0, None)] * board.workers
        if start.made is not None and start.stream_states is not None:
            self._stream_states = list(zip(start.made, map(pickle.dumps, start.stream_states), strict=True))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Give an agent to each worker that the loader starts in the block."""
        loader = self._loader
        had_workers = torch_loader.has_live_workers(loader)
        init = StartAgent(loader.worker_init_fn, self._board, self._tag, self._starts, seeded=self._seeded)
        try:
            with torch_loader.worker_init(loader, init):
                yield
        finally:
            if not had_workers and (iterator := torch_loader.live_iterator(loader)) is not None:
                self._iterator = weakref.ref(iterator)
                self._born_in = init.tag

    def made(self) -> list[int]:
        """Return how many batches each worker has made in the present pass, prefetched ones included."""
        at_start = (self._starts.get(self._tag) or PassStart()).made or [0] * self._board.workers
        return [max(made, self._board.report(self._tag, worker).made) for worker, made in enumerate(at_start)]

    def stream_states(self, batches: int) -> StreamStates | None:
        """Return where the workers' streams stood after the pass's first ``batches``, if that is still known."""
        boxes = self._board.stream_states
        assert boxes is not None
        for worker, share in enumerate(shares(batches, self.made())):
            if share != self._stream_states[worker][0]:
                state = boxes.read(self._board.stream_slot(worker, share), (self._tag, share))
                if state is None or pickle.loads(state) is None:  # overwritten, or too large for its box
                    return None
                self._stream_states[worker] = (share, state)
        is_whole = sum(share for share, _ in self._stream_states) == batches
        return list(self._stream_states) if is_whole else None

    def carried_into(self, tag: int) -> Carried | None:
        """Return what persistent workers carry into the pass ``tag``; ``None`` if that cannot be had.

        If that pass has yet to begin, this waits briefly for the batches that they are still prefetching.
        """
        if tag in self._starts and (carried := self._starts[tag].carried) is not None:
            return carried
        board = self._board
        if self._iterator is None or tag == self._born_in:
            return [{}] * board.workers
        assert board.carried_in is not None and board.carried_now is not None
        deadline = time.monotonic() + _MAX_WAIT
        for is_idle in self._watch(tag - 1):
            found = [
                board.carried_in.read(board.slot(tag, worker), (tag, 0))
                or (is_idle and board.carried_now.read(board.slot(tag - 1, worker), (tag - 1, 0)))
                for worker in range(board.workers)
            ]
            if all(found):
                every = [pickle.loads(data) for data in found if data]
                return None if None in every else every
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_INTERVAL)
        return None

    def _watch(self, tag: int) -> Iterator[bool]:
        """Yield, again and again while the workers live, whether they have done all that they will in pass ``tag``."""
        quiet_since = time.monotonic()
        fetches_before = -1
        while True:
            sent = torch_loader.tasks_sent(self._iterator and self._iterator())
            reports = [self._board.report(tag, worker) for worker in range(self._board.workers)]
            fetches = sum(report.fetches for report in reports)
            if fetches != fetches_before or any(report.busy for report in reports):
                quiet_since = time.monotonic()
            fetches_before = fetches
            ended = [report.ended for report in reports]
            # A worker that has run out drops its tasks, so then only a pause shows that the others are done.
            has_paused = any(ended) and time.monotonic() - quiet_since > _QUIET_TIME
            yield all(ended) or (tag == self._tag and (fetches == sent or has_paused))
            if sent is None:
                return
