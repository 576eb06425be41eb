"""Hearing of each reduction that a Trainer makes for ``self.log(..., sync_dist=True)``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.compat.patches import Undo

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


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
