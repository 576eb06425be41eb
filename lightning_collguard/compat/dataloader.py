"""Seeing every torch ``DataLoader`` at work without replacing or changing the user's loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from lightning_collguard.compat.patches import Undo, wrap

WorkerInit = Callable[[int], None] | None


def around_fetch(around: Callable[[Callable[[Any], Any], Any], Any]) -> Undo:
    """Route ``next(iterator)`` through ``around(next, iterator)``. torchdata's and litdata's loaders pass here too."""
    return wrap(dataloader._BaseDataLoaderIter, "__next__", around)


def is_fresh(iterator: object) -> bool:
    """Whether the iterator has yet to yield its first batch."""
    return getattr(iterator, "_num_yielded", None) == 0


def around_worker_init(decorate: Callable[[WorkerInit, int], WorkerInit]) -> Undo:
    """Have new iterators start their workers with ``decorate(loader.worker_init_fn, number of workers)``."""

    class Slot:  # with no __get__, reads find the value in the instance
        def __set__(self, iterator: Any, init: WorkerInit) -> None:
            vars(iterator)["_worker_init_fn"] = decorate(init, getattr(iterator, "_num_workers", 0))

    base: Any = dataloader._BaseDataLoaderIter
    base._worker_init_fn = Slot()
    return lambda: delattr(base, "_worker_init_fn")


def worker_init_of(iterator: object) -> object:
    return vars(iterator).get("_worker_init_fn")


def awaited_worker(iterator: Any) -> int | None:
    """The worker whose batch the iterator needs next."""
    task = getattr(iterator, "_task_info", {}).get(getattr(iterator, "_rcvd_idx", None))
    return task[0] if task else None
