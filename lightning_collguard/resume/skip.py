"""The ways to get a loader past its first batches, and the choice of the cheapest exact one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning_collguard.compat import loader_control, third_party_loaders
from lightning_collguard.probes.activity import Task
from lightning_collguard.resume.index_skip import SkippingSampler, discard
from lightning_collguard.resume.worker_skip import SkipInWorker


class Replay:
    """Load each batch and drop it. The other ways refine this: ``open()`` inside ``starting()``, then ``run()``."""

    verb = "replayed"

    def __init__(self, loader: Any, batches: int, task: Task, *, new_workers: bool = False) -> None:
        """``new_workers``: the loader's persistent workers have missed earlier epochs."""
        self.loader, self.batches, self._task = loader, batches, task
        self.briefing = SkipInWorker(loader, 0, "all") if new_workers else None
        self.tap: SkippingSampler | None = None
        self.iterator: Iterator[Any] = iter(())
        self.hint = ""

    def starting(self) -> AbstractContextManager[None]:
        return loader_control.worker_init(self.loader, self.briefing) if self.briefing else nullcontext()

    def open(self) -> None:
        if loader_control.is_indexed(self.loader):
            self.tap = self.tap or SkippingSampler(self.loader)
            self.iterator = loader_control.iterate_with(self.loader, self.tap)
        else:
            self.iterator = reopen(self.loader)

    def run(self) -> int:
        """Returns how many batches were skipped: fewer than asked when the loader had no more."""
        with loader_control.discarding(self.iterator):
            return discard(self.iterator, self.batches, self._task)


class ByIndex(Replay):
    verb = "skipped by index"

    def __init__(self, loader: Any, batches: int, task: Task, *, new_workers: bool = False) -> None:
        super().__init__(loader, batches, task, new_workers=new_workers or (batches > 0 and loader.num_workers > 0))
        self.tap = SkippingSampler(loader, batches, task)

    def run(self) -> int:
        assert self.tap is not None
        self.tap.position()
        self._task.done = min(self.tap.drawn, self.batches)
        return min(self.tap.drawn, self.batches)


class InWorkers(Replay):
    verb = "discarded inside the loader's workers"

    def __init__(self, loader: Any, batches: int, task: Task, *, new_workers: bool = False) -> None:
        super().__init__(loader, batches, task)
        # One batch at least comes through the loader, which is how this process knows that the workers have done.
        self.briefing = briefing = SkipInWorker(loader, batches - 1, "all" if new_workers else "collate")
        task.poll = lambda: briefing.discarded
        self.hint = "A loader with state_dict(), such as torchdata's StatefulDataLoader, would need no skip."

    def run(self) -> int:
        briefing = self.briefing
        assert briefing is not None
        with loader_control.discarding(self.iterator):
            fetched = discard(self.iterator, 1)
            while briefing.failed and discard(self.iterator, 1):
                pass  # until the worker's error arrives
            fetched += discard(self.iterator, self.batches - briefing.discarded - 1) if fetched else 0
        self._task.done, self._task.poll = briefing.discarded + fetched, None
        return briefing.discarded + fetched


def reopen(loader: Any) -> Iterator[Any]:
    """``iter(loader)``, true to any state that has just been loaded."""
    spent = third_party_loaders.spent_workers(loader)
    with loader_control.worker_init(loader, SkipInWorker(loader, 0, "", spent)) if spent else nullcontext():
        return iter(loader)


def choose(loader: Any, batches: int, task: Task, *, replay: bool = False, new_workers: bool = False) -> Replay:
    if not replay and loader_control.is_indexed(loader):
        return ByIndex(loader, batches, task, new_workers=new_workers)
    fresh_workers = (
        loader_control.is_plain(loader) and loader.num_workers > 0 and not loader_control.has_live_workers(loader)
    )
    if not replay and fresh_workers and batches > 0:
        return InWorkers(loader, batches, task, new_workers=new_workers)
    way = Replay(loader, batches, task, new_workers=new_workers)
    way.hint = "Without replay=True it may be much faster." if replay else _hint(loader)
    return way


def _hint(loader: Any) -> str:
    if third_party_loaders.is_stateful(loader):
        return "Restoring the loader's state_dict() would need no replay."
    if loader_control.has_live_workers(loader):
        return "Before the loader's first use, its workers could have done this themselves."
    if loader_control.is_plain(loader):
        return "With num_workers > 0 the workers would share this, and a loader with state_dict() would need no skip."
    return "A plain DataLoader, or one with state_dict(), would be faster."
