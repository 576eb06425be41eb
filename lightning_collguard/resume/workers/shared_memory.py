"""Lays out the shared memory through which a ``DataLoader``'s workers and their rank follow a pass.

Passes are numbered from 1. The memory has room for the latest few, so that a worker that lags, or a checkpoint of an
earlier moment, still finds its own. Nothing is locked: each field has one writer.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_collguard._internals.utils.shared_slots import WorkerSlots
from lightning_collguard.resume.rng import RngStates

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

NOT_WRITTEN: Any = object()

_PASSES = 4
_RNG_BYTES = 64 * 1024
_STREAM_STATE_BYTES = 8 * 1024
_MAX_BATCHES_AHEAD = 16
"""A stream's states are kept for this many of a worker's prefetched batches."""


@dataclass(frozen=True)
class WorkerStart:
    """Tells a loader's workers how to begin a pass that is being resumed. Each sequence has one item for each."""

    rng: list[RngStates] | None = None
    """The generators and epoch counters that persistent workers keep from earlier passes."""
    made: Sequence[int] | None = None
    """How many batches each worker has behind it, by a state that is loaded."""
    stream_states: Sequence[object] | None = None
    """The state of each worker's Hugging Face stream after those batches."""
    skipped: int = 0
    """How many further batches never reach a worker."""

    def waits_a_turn(self, worker: int) -> bool:
        """Whether the worker's first batch is a placeholder, because it has had its turn in the round under way."""
        return self.stream_states is not None and self.made is not None and self.made[worker] == max(self.made)

    @property
    def placeholders(self) -> int:
        return sum(map(self.waits_a_turn, range(len(self.made or ()))))


class Announcement(ctypes.Structure):
    """The rank writes this before a pass. Persistent workers begin that pass after ``first_iter`` ``iter()`` calls."""

    _fields_ = (("pass_number", ctypes.c_int64), ("seed", ctypes.c_int64), ("first_iter", ctypes.c_int64))


class WorkerCounts(ctypes.Structure):
    """One worker writes these about one pass. All but ``iter_calls`` start again at each ``iter()`` on its loader."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("iter_calls", "made", "fetches", "busy", "ended"))


class RecentValues:
    """Keeps the latest ``depth`` values of each worker. A key is a pass's number, and may end in a count of batches."""

    def __init__(self, workers: int, depth: int, slot_bytes: int) -> None:
        self._depth = depth
        self._slots = WorkerSlots(workers * depth, slot_bytes)

    def write(self, worker: int, key: tuple[int, ...], value: object) -> None:
        """Store ``value`` over the worker's oldest. One that is too large for a slot is stored as ``None``."""
        if not self._slots.write(self._slot(worker, key), pickle.dumps((key, value))):
            self.write(worker, key, None)

    def read(self, worker: int, key: tuple[int, ...]) -> Any:
        """Return the value under ``key``; ``NOT_WRITTEN`` if it has yet to be written, or has been overwritten."""
        data = self._slots.read(self._slot(worker, key))
        written_key, value = pickle.loads(data) if data else (None, None)
        return value if written_key == key else NOT_WRITTEN

    def _slot(self, worker: int, key: tuple[int, ...]) -> int:
        return worker * self._depth + key[-1] % self._depth


class WorkerMemory:
    """Holds all that one loader's workers share with their rank. Make it before they start.

    With ``stream_states``, the workers publish their dataset's ``state_dict()`` after each batch.
    """

    def __init__(self, loader: DataLoader[Any], *, stream_states: bool) -> None:
        self.workers = workers = loader.num_workers
        self.announcements = multiprocessing.RawArray(Announcement, _PASSES)
        self.iter_calls = multiprocessing.RawArray("q", workers)
        """How many ``iter()`` calls on the loader each persistent worker has served, in all passes."""
        self._counts = multiprocessing.RawArray(WorkerCounts, _PASSES * workers)
        persistent = loader.persistent_workers
        self.rng_at_pass_start = RecentValues(workers, _PASSES, _RNG_BYTES) if persistent else None
        self.rng_now = RecentValues(workers, _PASSES, _RNG_BYTES) if persistent else None
        ahead = min((loader.prefetch_factor or 2) * workers, _MAX_BATCHES_AHEAD) + 2
        self.stream_states = RecentValues(workers, ahead, _STREAM_STATE_BYTES) if stream_states else None

    def announce(self, pass_number: int, seed: int, first_iter: int) -> None:
        """Reset the workers' counts, and publish the next pass's seed."""
        for worker in range(self.workers):
            self._counts[pass_number % _PASSES * self.workers + worker] = WorkerCounts()
        announcement = self.announcement(pass_number)
        announcement.first_iter = first_iter  # first, or a worker that lags could take the old value for this pass's
        announcement.seed = seed
        announcement.pass_number = pass_number

    def announcement(self, pass_number: int) -> Announcement:
        return self.announcements[pass_number % _PASSES]

    def counts(self, pass_number: int, worker: int) -> WorkerCounts:
        return self._counts[pass_number % _PASSES * self.workers + worker]
