"""Follows the workers of one ``DataLoader`` from the main process, through the agents that it starts them with."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from lightning_collguard._internals.compat import dataloader
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.rng import RngStates
from lightning_collguard.resume.workers.agent import WorkerAgent
from lightning_collguard.resume.workers.shared_memory import NOT_WRITTEN, WorkerMemory, WorkerStart
from lightning_collguard.resume.workers.skipping import shares

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

StreamStates = list[tuple[int, object]]
"""Holds for each worker how many batches the loader has taken from it, and its stream's state after those."""

_MAX_WAIT = 2.0
"""Seconds that a save waits for persistent workers to finish the batches that they are prefetching."""
_QUIET_TIME = 0.3
_POLL_INTERVAL = 0.002


class WorkerPool:
    """Starts a loader's workers with agents, and reads what those publish.

    Make it while the loader has no live workers. Only :meth:`rng_at_start_of` may be called from another thread.

    Args:
        loader: One with workers.
        starts: By number, how to begin the passes that a resume has prepared.
        seeded: Seed each batch.
        stream_states: The dataset is a Hugging Face stream whose state is exact.
    """

    def __init__(
        self, loader: DataLoader[Any], starts: Mapping[int, WorkerStart], *, seeded: bool, stream_states: bool
    ) -> None:
        self._loader = loader
        self._starts = starts
        self._seeded = seeded
        self._memory = WorkerMemory(loader, stream_states=stream_states)
        self._pass_number = 0
        self._iterator: weakref.ref[Any] | None = None
        """The one that owns the persistent workers, once they are started."""
        self._started_in = 0
        self._iter_call_at_announcement: object = None
        self._stream_states: StreamStates = []

    @property
    def is_current(self) -> bool:
        """Whether the loader's next pass will run in workers that have this pool's agents."""
        own = self._iterator and self._iterator()
        is_gone = self._iterator is not None and own is None
        is_same = own is torch_loader.live_iterator(self._loader) and self._loader.num_workers == self._memory.workers
        return is_same and not is_gone

    def begin_pass(self, pass_number: int, seed: int) -> None:
        """Tell the workers which pass the loader's next ``iter()`` begins."""
        memory = self._memory
        # A worker may lag, and have yet to open the pass before this one.
        iter_call = torch_loader.latest_iter_call(self._loader)
        was_opened = iter_call is not self._iter_call_at_announcement
        self._iter_call_at_announcement = iter_call
        memory.announce(
            pass_number, seed, max(*memory.iter_calls, memory.announcement(self._pass_number).first_iter + was_opened)
        )
        self._pass_number = pass_number
        start = self._starts.get(pass_number) or WorkerStart()
        self._stream_states = [(0, None)] * memory.workers
        if start.made is not None and start.stream_states is not None:
            self._stream_states = list(zip(start.made, deepcopy(start.stream_states), strict=True))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Give an agent to each worker that the loader starts in the block."""
        loader = self._loader
        had_workers = torch_loader.has_live_workers(loader)
        pass_number = self._pass_number
        agent = WorkerAgent(self._memory, pass_number, self._starts, seeded=self._seeded)
        try:
            with dataloader.hook_in_new_workers(loader, agent):
                yield
        finally:
            if not had_workers and (iterator := torch_loader.live_iterator(loader)) is not None:
                self._iterator = weakref.ref(iterator)
                self._started_in = pass_number

    def made(self) -> list[int]:
        """Return how many batches each worker has made in the present pass, prefetched ones included."""
        at_start = (self._starts.get(self._pass_number) or WorkerStart()).made or [0] * self._memory.workers
        return [max(made, self._memory.counts(self._pass_number, worker).made) for worker, made in enumerate(at_start)]

    def stream_states(self, batches: int) -> StreamStates | None:
        """Return where the workers' streams stood after the pass's first ``batches``, if that is still known."""
        published = self._memory.stream_states
        assert published is not None
        for worker, share in enumerate(shares(batches, self.made())):
            if share != self._stream_states[worker][0]:
                state = published.read(worker, (self._pass_number, share))
                if state is NOT_WRITTEN or state is None:  # overwritten, or too large for its slot
                    return None
                self._stream_states[worker] = (share, state)
        is_whole = sum(share for share, _ in self._stream_states) == batches
        return list(self._stream_states) if is_whole else None

    def rng_at_start_of(self, pass_number: int) -> list[RngStates] | None:
        """Return each persistent worker's generators and epoch counters as that pass begins, if they can be had.

        If that pass has yet to begin, this waits briefly for the batches that the workers are still prefetching.
        """
        if pass_number in self._starts and (saved := self._starts[pass_number].rng) is not None:
            return saved
        memory = self._memory
        if self._iterator is None or pass_number == self._started_in:
            return [{}] * memory.workers
        assert memory.rng_at_pass_start is not None and memory.rng_now is not None
        deadline = time.monotonic() + _MAX_WAIT
        for is_idle in self._watch(pass_number - 1):
            found = []
            for worker in range(memory.workers):
                states = memory.rng_at_pass_start.read(worker, (pass_number,))
                if states is NOT_WRITTEN and is_idle:
                    states = memory.rng_now.read(worker, (pass_number - 1,))
                found.append(states)
            if NOT_WRITTEN not in found:
                return None if None in found else found
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_INTERVAL)
        return None

    def _watch(self, pass_number: int) -> Iterator[bool]:
        """Yield, again and again while the workers live, whether they have done all that they will in that pass."""
        quiet_since = time.monotonic()
        fetches_before = -1
        while True:
            sent = torch_loader.tasks_sent(self._iterator and self._iterator())
            all_counts = [self._memory.counts(pass_number, worker) for worker in range(self._memory.workers)]
            fetches = sum(counts.fetches for counts in all_counts)
            if fetches != fetches_before or any(counts.busy for counts in all_counts):
                quiet_since = time.monotonic()
            fetches_before = fetches
            ended = [counts.ended for counts in all_counts]
            # A worker that has run out drops its tasks, so then only a pause shows that the others are done.
            has_paused = any(ended) and time.monotonic() - quiet_since > _QUIET_TIME
            yield all(ended) or (pass_number == self._pass_number and (fetches == sent or has_paused))
            if sent is None:
                return
