"""Steering one pass over a torch ``DataLoader``. The loader is as it was when each of these returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, dataloader
from torch.utils.data._utils import fetch

from lightning_collguard.compat.patches import Undo, wrap


def is_plain(loader: object) -> bool:
    """Whether torch's own code iterates over ``loader``, so that its parts mean what they seem to."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterDataPipe):
        return False
    names = ("__iter__", "_get_iterator", "_index_sampler")
    return all(getattr(type(loader), name, None) is getattr(DataLoader, name, False) for name in names)


def is_indexed(loader: Any) -> bool:
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def keeps_workers(loader: Any) -> bool:
    return is_plain(loader) and loader.persistent_workers and loader.num_workers > 0


def has_live_workers(loader: Any) -> bool:
    return keeps_workers(loader) and loader._iterator is not None


def index_source(loader: Any) -> Any:
    """What yields each batch's indices."""
    return loader._index_sampler


def iterate_with(loader: Any, source: Iterable[Any]) -> Iterator[Any]:
    """``iter(loader)``, taking this pass's indices from ``source``."""
    own, name = index_source(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
    iterator = loader._iterator if has_live_workers(loader) else None
    vars(loader)[name] = source
    try:
        if iterator is not None:
            iterator._index_sampler = source
        iterator = iter(loader)
    finally:
        vars(loader)[name] = own
        if iterator is not None:
            iterator._index_sampler = own
    return iterator


def start_workers(loader: Any) -> None:
    """Start persistent workers without loading a sample. Like a first ``iter()``, this draws their seed."""
    if keeps_workers(loader) and not has_live_workers(loader):
        iterate_with(loader, ())


def advance_rng_one_epoch(loader: Any) -> None:
    """Make every draw that a whole epoch makes in this process, and load nothing."""
    indices = iter(index_source(loader)) if is_indexed(loader) else iter(())
    if not has_live_workers(loader):
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    for _ in indices:
        pass


@contextmanager
def worker_init(loader: Any, init: Callable[[int], None]) -> Iterator[None]:
    own, loader.worker_init_fn = loader.worker_init_fn, init
    try:
        yield
    finally:
        loader.worker_init_fn = own


def around_iterator_start(around: Callable[..., None]) -> Undo:
    """Route the part of ``iter(loader)`` that draws the workers' seed through ``around(start, iterator, loader)``."""
    return wrap(dataloader._BaseDataLoaderIter, "__init__", around)


@contextmanager
def discarding(iterator: Any) -> Iterator[None]:
    """For batches that will be thrown away: no pinning where that can be stopped, and no timeout."""
    fields = getattr(iterator, "__dict__", {})
    changes = {"_timeout": 0} if fields.get("_num_workers") else {"_pin_memory": False}
    own = {name: fields[name] for name in changes if name in fields and "_dataset_kind" in fields}
    fields.update({name: changes[name] for name in own})
    try:
        yield
    finally:
        fields.update(own)


def around_worker_fetch(around: Callable[..., Any], around_start: Callable[..., Any]) -> None:
    """In a worker, for its lifetime: ``around(fetch, fetcher, indices)``, and the same for a stream's ``iter()``."""
    wrap(fetch._MapDatasetFetcher, "fetch", around)
    wrap(fetch._IterableDatasetFetcher, "fetch", around)
    wrap(fetch._IterableDatasetFetcher, "__init__", around_start)


def samples_of(fetcher: Any) -> Iterator[Any]:
    samples: Iterator[Any] = fetcher.dataset_iter
    return samples


def end_stream(fetcher: Any) -> None:
    fetcher.ended = True
