"""Lays out the shared memory through which a ``DataLoader``'s workers and their main process follow a pass.

Each pass has a *tag*, a number that goes up by one. The memory has room for the latest few passes, so that a worker
that lags, or a checkpoint of an earlier moment, still finds its own. Nothing is locked: each field has one writer.
"""

from __future__ import annotations

import ctypes
import multiprocessing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_collguard.resume.mailboxes import Mailboxes
from lightning_collguard.resume.position import Carried

if TYPE_CHECKING:
    from torch.utils.data import DataLoader

_PASSES = 4
_CARRIED_BYTES = 64 * 1024
_STREAM_STATE_BYTES = 8 * 1024
_MAX_BATCHES_AHEAD = 16
"""A stream's states are kept for this many of a worker's prefetched batches."""


@dataclass(frozen=True)
class PassStart:
    """How the workers begin a pass that is being resumed. Each sequence has one item for each worker."""

    carried: Carried | None = None
    made: Sequence[int] | None = None
    """How many batches each has behind it, by a state that is loaded."""
    stream_states: Sequence[object] | None = None
    """The state of each one's Hugging Face stream after those batches."""
    skipped: int = 0
    """How many further batches never reach a worker."""

    def waits_a_turn(self, worker: int) -> bool:
        """Whether the worker's first batch is a placeholder, because it has had its turn in the round under way."""
        return self.stream_states is not None and self.made is not None and self.made[worker] == max(self.made)

    @property
    def placeholders(self) -> int:
        return sum(map(self.waits_a_turn, range(len(self.made or ()))))


class Order(ctypes.Structure):
    """Written by the main process before a pass. Persistent workers begin that pass in their ``first_opening``."""

    _fields_ = (("tag", ctypes.c_int64), ("seed", ctypes.c_int64), ("first_opening", ctypes.c_int64))


class Report(ctypes.Structure):
    """Written by one worker about one pass. All but ``openings`` start again whenever it opens its dataset."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("openings", "made", "fetches", "busy", "ended"))


class WorkerBoard:
    """Make it before the workers start. ``stream_states``: they publish their dataset's state after each batch."""

    def __init__(self, loader: DataLoader[Any], *, stream_states: bool) -> None:
        self.workers = workers = loader.num_workers
        self.orders = multiprocessing.RawArray(Order, _PASSES)
        self.openings = multiprocessing.RawArray("q", workers)
        """How often each persistent worker has opened its dataset, in all passes."""
        self._reports = multiprocessing.RawArray(Report, _PASSES * workers)
        persistent = loader.persistent_workers
        self.carried_in = Mailboxes(_PASSES * workers, _CARRIED_BYTES) if persistent else None
        self.carried_now = Mailboxes(_PASSES * workers, _CARRIED_BYTES) if persistent else None
        self._ring = min((loader.prefetch_factor or 2) * workers, _MAX_BATCHES_AHEAD) + 2
        self.stream_states = Mailboxes(self._ring * workers, _STREAM_STATE_BYTES) if stream_states else None

    def announce(self, tag: int, seed: int, first_opening: int) -> None:
        """Make room for the pass ``tag``, and publish its order."""
        for worker in range(self.workers):
            self._reports[self.slot(tag, worker)] = Report()
        order = self.order(tag)
        order.first_opening = first_opening  # first, or a worker that lags could take the old value for this tag's
        order.seed = seed
        order.tag = tag

    def order(self, tag: int) -> Order:
        return self.orders[tag % _PASSES]

    def report(self, tag: int, worker: int) -> Report:
        return self._reports[self.slot(tag, worker)]

    def slot(self, tag: int, worker: int) -> int:
        """Return the worker's box in ``carried_in`` and ``carried_now``."""
        return tag % _PASSES * self.workers + worker

    def stream_slot(self, worker: int, made: int) -> int:
        """Return the worker's box in ``stream_states`` after ``made`` batches."""
        return worker * self._ring + made % self._ring
