"""Controls one pass over a torch ``DataLoader`` through its private parts, and leaves the loader as it was."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeGuard

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    IterDataPipe,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    dataloader,
)
from torch.utils.data._utils import fetch

from lightning_collguard._internals.compat.patches import Undo, wrap

RANDOM_SAMPLERS = (RandomSampler, WeightedRandomSampler, SubsetRandomSampler)
"""These draw from their own generator, or without one from torch's global one."""
_PACKAGES_OF_PLAIN_SAMPLERS = ("builtins", "torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning")


class Fetcher(Protocol):
    """Makes each batch inside a worker. It is one of the classes in ``torch.utils.data._utils.fetch``."""

    dataset: object
    collate_fn: Callable[[Any], object]
    auto_collation: bool
    drop_last: bool
    # Only a stream's has these.
    dataset_iter: Iterator[object]
    ended: bool
    """Once this is set, the worker's next fetch reports that its stream has ended."""


def is_plain(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether torch's own code iterates over ``loader``, so that its sampler and workers mean what they seem to."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterDataPipe):
        return False
    names = ("__iter__", "_get_iterator", "_index_sampler")
    return all(getattr(type(loader), name, None) is getattr(DataLoader, name, False) for name in names)


def is_map_style(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether ``loader`` is plain, and loads its samples by index."""
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def keeps_workers(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether ``loader`` is a ``DataLoader`` with persistent workers."""
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0


def has_live_workers(loader: object) -> bool:
    """Whether ``loader``'s persistent workers have been started."""
    return keeps_workers(loader) and loader._iterator is not None


def will_start_workers(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether ``loader`` is a ``DataLoader`` whose next pass starts workers."""
    return isinstance(loader, DataLoader) and loader.num_workers > 0 and not has_live_workers(loader)


def live_iterator(loader: DataLoader[Any]) -> Any:
    """Return the iterator that owns the loader's persistent workers, or ``None``."""
    return loader._iterator if keeps_workers(loader) else None


def latest_iter_call(loader: DataLoader[Any]) -> object:
    """Return an object that is another one after each ``iter()`` over persistent workers; without them, ``None``."""
    return getattr(live_iterator(loader), "_task_info", None)


def tasks_sent(iterator: object) -> int | None:
    """Return how many batches ``iterator`` has asked of its worker processes in this pass; ``None`` with none left."""
    is_running = hasattr(iterator, "_index_queues") and not getattr(iterator, "_shutdown", False)
    return getattr(iterator, "_send_idx", None) if is_running else None


def stop_workers(loader: Any) -> None:
    """Stop the loader's persistent workers, so that its next pass starts new ones. Any other is left alone."""
    if (iterator := live_iterator(loader)) is not None:
        iterator._shutdown_workers()
        loader._iterator = None


def sampler_rank(loader: object) -> int | None:
    """Return the rank that the loader's ``DistributedSampler`` serves, if it has one."""
    if not isinstance(loader, DataLoader):
        return None
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return next((sampler.rank for sampler in samplers if isinstance(sampler, DistributedSampler)), None)


def samplers_of(loader: DataLoader[Any]) -> list[object]:
    """Return what gives a map-style loader its indices, and the samplers inside that."""
    samplers: list[Any] = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    if hasattr(samplers[-1], "sampler"):
        samplers.append(samplers[-1].sampler)
    if hasattr(getattr(samplers[-1], "dataset", None), "_sampler"):  # Lightning's DistributedSamplerWrapper
        samplers.append(samplers[-1].dataset._sampler)
    return samplers


def is_library_sampler(sampler: object) -> bool:
    """Whether ``sampler`` is a plain sequence, or one of torch's, torchdata's or Lightning's."""
    return package_of(getattr(type(sampler), "__iter__", None)) in _PACKAGES_OF_PLAIN_SAMPLERS


def package_of(function: object) -> str:
    return str(getattr(function, "__module__", "builtins")).partition(".")[0]


def length(loader: Any) -> int | None:
    """Return ``len(loader)``, if it has one. Fabric's ``sized_len`` would import Lightning, which takes seconds."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError, RuntimeError):  # the last is a CombinedLoader's, before its first iter()
        return None


def index_source(loader: DataLoader[Any]) -> Any:
    """Return what yields each batch's indices: the batch sampler, or with no batching the sampler."""
    return loader._index_sampler


def iterate_with(loader: DataLoader[Any], source: Iterable[object]) -> Iterator[Any]:
    """Return ``iter(loader)``, with this pass's indices taken from ``source``."""
    own_source = index_source(loader)
    attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
    # With persistent workers the loader reuses its iterator, which has its own reference to the source.
    iterator = loader._iterator if has_live_workers(loader) else None
    vars(loader)[attribute] = source  # DataLoader.__setattr__ refuses these two
    try:
        if iterator is not None:
            iterator._index_sampler = source
        iterator = iter(loader)
    finally:
        vars(loader)[attribute] = own_source
        if iterator is not None:
            iterator._index_sampler = own_source
    return iterator


def start_workers(loader: object, *, like_plain: bool = False) -> None:
    """Start a plain loader's persistent workers without loading a sample. Like ``iter()``, this draws their seed."""
    if keeps_workers(loader) and not has_live_workers(loader) and (like_plain or is_plain(loader)):
        iterate_with(loader, ())


def advance_rng_one_epoch(loader: DataLoader[Any]) -> None:
    """Draw every random number that a whole epoch draws in this process, and load nothing."""
    indices = iter(index_source(loader)) if is_map_style(loader) else iter(())
    if not has_live_workers(loader):
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # the workers' seed, as torch draws it
    for _ in indices:
        pass


def around_iterator_start(around: Callable[..., None]) -> Undo:
    """Route the part of ``iter(loader)`` that draws the workers' seed through ``around(start, iterator, loader)``."""
    return wrap(dataloader._BaseDataLoaderIter, "__init__", around)


@contextmanager
def discarding(iterator: object) -> Iterator[None]:
    """Set a torch loader's iterator up for batches that will be thrown away. Any other is left alone.

    With workers, its timeout is lifted, since their skip delays the first batch. With none, pinning is switched off.
    """
    attributes = getattr(iterator, "__dict__", {})
    name, value = ("_timeout", 0) if attributes.get("_num_workers") else ("_pin_memory", False)
    if "_dataset_kind" not in attributes or name not in attributes:
        yield
        return
    own_value = attributes[name]
    attributes[name] = value
    try:
        yield
    finally:
        attributes[name] = own_value


def around_worker_fetch(around: Callable[..., object]) -> None:
    """Make each batch as ``around(fetch, fetcher, indices)``. This is never undone, so call it only in a worker."""
    wrap(fetch._MapDatasetFetcher, "fetch", around)
    wrap(fetch._IterableDatasetFetcher, "fetch", around)


def around_worker_open(around: Callable[..., object]) -> None:
    """Make each fetcher, which calls a stream's ``iter()``, through ``around``. Call it only in a worker.

    Its arguments are ``(make_fetcher, fetcher, dataset, auto_collation, collate_fn, drop_last)``.
    """
    wrap(fetch._IterableDatasetFetcher, "__init__", around)
    wrap(fetch._MapDatasetFetcher, "__init__", around)


@contextmanager
def around_local_fetch(dataset: object, around: Callable[..., object]) -> Iterator[None]:
    """In the block, have this thread make each batch of ``dataset`` as ``around(fetch, fetcher, indices)``."""
    caller = (os.getpid(), threading.get_ident())

    def route(make_batch: Callable[..., object], fetcher: Fetcher, indices: object) -> object:
        is_ours = fetcher.dataset is dataset and caller == (os.getpid(), threading.get_ident())
        return around(make_batch, fetcher, indices) if is_ours else make_batch(fetcher, indices)

    is_stream = isinstance(dataset, IterableDataset)
    undo = wrap(fetch._IterableDatasetFetcher if is_stream else fetch._MapDatasetFetcher, "fetch", route)
    try:
        yield
    finally:
        undo()
