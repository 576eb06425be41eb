"""Record which keys a Trainer reduces across the ranks for ``self.log(..., sync_dist=True)``, and in which order."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_collguard._internals.compat import backends, process_groups
from lightning_collguard._internals.compat.patches import Undo
from lightning_collguard.drift.fingerprints import SyncedKeys
from lightning_collguard.drift.schedule import Schedule

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_KEPT = 4
_MAX_KEY_CHARS = 100


def before_each_sync(trainer: Trainer, callback: Callable[[str, bool], None]) -> Undo:
    """Call ``callback(key, is for an epoch)`` before each such reduction on the default group.

    This replaces the property that returns the reducing function, so the guard is on no collective's stack, and in no
    function that Lightning keeps.
    """
    results = trainer.fit_loop.epoch_loop._results
    sync = sys.modules[type(results).__module__]._Sync
    original = vars(sync)["__call__"]
    get_function = original.fget

    def announce(self: Any) -> object:
        if self._should and not self.rank_zero_only and (self._group is None or process_groups.is_world(self._group)):
            caller = sys._getframe(1)
            if (meta := getattr(caller.f_locals.get("self"), "meta", None)) is not None:
                callback(str(meta.name), caller.f_code.co_name == "compute")
        return get_function(self)

    sync.__call__ = property(announce)
    return lambda: setattr(sync, "__call__", original)


def key_of_plateau(trainer: Trainer) -> str:
    """Return the logged key that the Trainer's ``ReduceLROnPlateau`` follows; empty if there is none."""
    return next((each.monitor or "" for each in trainer.lr_scheduler_configs if each.reduce_on_plateau), "")


class KeyLog:
    """One Trainer call's reductions of one sort: those for steps, or those for epochs. The training thread uses it.

    Args:
        name: The name of this log, which is the same on every rank.
        world_size: The number of ranks.
        max_entries: How many keys to remember.
        step: Returns the step as the user counts it.
    """

    def __init__(self, name: str, world_size: int, max_entries: int, step: Callable[[], int]) -> None:
        self.records: deque[SyncedKeys] = deque(maxlen=_KEPT)
        self._name = name
        self._max_entries = max_entries
        self._step = step
        self._schedule = Schedule(world_size)
        self._backends = backends.of_group(process_groups.world())
        self._count = 0
        self._collectives = 0
        """How many collectives the default group had seen before the last reduction."""
        self._recent: deque[str] = deque(maxlen=min(max_entries, 64))
        self._totals: dict[str, int] = {}

    def add(self, key: str) -> bool:
        """Note that ``key`` is about to be reduced. Return whether there is a new record."""
        key = key[:_MAX_KEY_CHARS]
        self._count += 1
        self._collectives = sum(backend.entry_count() or 0 for backend in self._backends)
        self._recent.append(key)
        if key in self._totals or len(self._totals) < self._max_entries:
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
