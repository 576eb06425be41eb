"""Recording which logged keys a Trainer reduces across the ranks, and in which order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

from lightning_collguard._internals.compat import backends, process_groups
from lightning_collguard.drift.fingerprints import SyncedKeys
from lightning_collguard.drift.schedule import Schedule

_KEPT = 4
_MAX_KEY_CHARS = 100


class KeyLog:
    """One Trainer call's reductions of one sort: those for steps, or those for epochs. The training thread uses it.

    Args:
        name: The same on every rank.
        world_size: The number of ranks.
        most: How many keys to remember.
        step: Returns the step as the user counts it.
    """

    def __init__(self, name: str, world_size: int, most: int, step: Callable[[], int]) -> None:
        self.records: deque[SyncedKeys] = deque(maxlen=_KEPT)
        self._name = name
        self._most = most
        self._step = step
        self._schedule = Schedule(world_size)
        self._backends = backends.of_group(process_groups.world())
        self._count = 0
        self._collectives = 0
        """How many collectives the default group had seen before the last reduction."""
        self._recent: deque[str] = deque(maxlen=min(most, 64))
        self._totals: dict[str, int] = {}

    def add(self, key: str) -> bool:
        """Note that ``key`` is about to be reduced. Return whether there is a new record."""
        key = key[:_MAX_KEY_CHARS]
        self._count += 1
        self._collectives = sum(backend.entry_count() or 0 for backend in self._backends)
        self._recent.append(key)
        if key in self._totals or len(self._totals) < self._most:
            self._totals[key] = self._totals.get(key, 0) + 1
        if self._count % self._schedule.stride:
            return False
        self._schedule.took(self._count, time.monotonic(), 0.0)
        self.add_record()
        return True

    def add_record(self) -> None:
        """Add a record of the reductions so far."""
        # Equal counts alone would not show that the ranks were in one collective: a rank may have met it by hand.
        point = f"{self._name}/{self._count}/{self._collectives}"
        if self._count and not (self.records and self.records[-1].point == point):
            self.records.append(SyncedKeys(point, self._step(), tuple(self._recent), dict(self._totals)))

    def close(self) -> None:
        """Take a last record, and let go of the process group."""
        self.add_record()
        self._backends = []
