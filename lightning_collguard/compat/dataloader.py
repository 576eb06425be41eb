"""Seeing every torch ``DataLoader`` at work without replacing or changing the user's loader."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from lightning_collguard.compat.patches import Undo, wrap

WorkerInit = Callable[[int], None] | None


def around_fetch(around: Callable[[Callable[[object], object], object], object]) -> Undo:
    """Route ``next(iterator)`` through ``around(next, iterator)``. torchdata's and litdata's loaders pass here too."""
    return wrap(dataloader._BaseDataLoaderIter, "__next__", around)


def is_fresh(iterator: object) -> bool:
    """Whether the iterator has yet to yield its first batch."""
    return getattr(iterator, "_num_yielded", None) == 0


def is_torch_loader(loader: object) -> bool:
    """Whether ``loader`` is a ``DataLoader``, or an instance of a subclass."""
    return isinstance(loader, dataloader.DataLoader)


def belongs_to(iterator: object, loader: object) -> bool:
    """Whether ``iterator`` came from ``loader``. It keeps no reference to it, but they share the index sampler."""
    sampler = getattr(iterator, "_index_sampler", None)
    return sampler is not None and sampler is getattr(loader, "_index_sampler", None)


def around_worker_init(decorate: Callable[[WorkerInit, int], WorkerInit]) -> Undo:
    """Have new iterators start their workers with ``decorate(loader.worker_init_fn, number of workers)``."""

    class Slot:  # with no __get__, reads find the value in the instance
        def __set__(self, iterator: object, init: WorkerInit) -> None:
            vars(iterator)["_worker_init_fn"] = decorate(init, getattr(iterator, "_num_workers", 0))

    base: Any = dataloader._BaseDataLoaderIter
    base._worker_init_fn = Slot()
    return lambda: delattr(base, "_worker_init_fn")


def worker_init_of(iterator: object) -> object:
    """Return the ``worker_init_fn`` with which ``iterator`` started its workers."""
    return vars(iterator).get("_worker_init_fn")


def awaited_worker(iterator: object) -> int | None:
    """Return the worker whose batch the iterator needs next."""
    task = getattr(iterator, "_task_info", {}).get(getattr(iterator, "_rcvd_idx", None))
    return task[0] if task else None
