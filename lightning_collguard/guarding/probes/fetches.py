"""Counts the batches that the training loop fetches from any ``DataLoader``, and times the fetch."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable

from lightning_collguard._internals.compat import dataloader
from lightning_collguard.drift.probe import DriftProbe
from lightning_collguard.guarding.probes.activity import Activity
from lightning_collguard.guarding.probes.epochs import RepeatedOrderProbe
from lightning_collguard.stragglers.step_timer import Section


class FetchHook:
    """Wraps every ``next()`` on a torch loader, on any thread."""

    def __init__(self, activity: Activity, drift: DriftProbe, rank: int) -> None:
        self.order = RepeatedOrderProbe(lambda: activity.steps)
        self._watches_order = rank == 0
        self.feeds_fabric = False
        """The batches go to a Fabric's loop. A Trainer shows its batches and its epochs' ends itself."""
        self._drift = drift
        self._activity = activity
        self._job_loaders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def add_loader(self, loader: object) -> None:
        """Note a loader that the strategy has set up. Its batches are for the loop, whichever thread fetches them."""
        if dataloader.is_torch_loader(loader):
            self._job_loaders[id(loader)] = loader

    def __call__(self, fetch: Callable[[object], object], iterator: object) -> object:
        activity = self._activity
        on_training_thread = threading.get_ident() == activity.thread
        if not on_training_thread and not self._is_for_the_loop(iterator):
            return fetch(iterator)
        if dataloader.is_fresh(iterator):
            activity.expect_skew()
        if on_training_thread:
            self._drift.before_fetch()
        activity.fetching = iterator
        timer = activity.step_timer if on_training_thread and activity.step_timer.measuring else None
        section = timer.switch(Section.DATA) if timer else Section.DATA
        try:
            batch = self.order.fetch(fetch, iterator) if self._watches_order else fetch(iterator)
        except StopIteration:
            activity.ran_out()
            if self.feeds_fabric and on_training_thread:
                self._drift.loader_ended(id(iterator))
            raise
        finally:
            activity.fetching = None
            if timer and section != Section.DATA:
                timer.switch(Section.COMPUTE if section == Section.COMPUTE and timer.in_step else Section.HOST)
        if self.feeds_fabric and on_training_thread:
            self._drift.fetched(id(iterator), batch)
        activity.batches += 1
        activity.ticks += 1
        return batch

    def _is_for_the_loop(self, iterator: object) -> bool:
        return any(dataloader.belongs_to(iterator, loader()) for loader in self._job_loaders.valuerefs())
