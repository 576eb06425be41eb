"""Watches every torch ``DataLoader`` at work, and runs hooks in its workers, without changing the user's loader."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from torch.utils.data import dataloader

from lightning_collguard._internals.compat.patches import Undo, wrap

WorkerInit = Callable[[int], None] | None


class WorkerHook(Protocol):
    """Runs inside each worker of a loader. It is made in the rank's process, and each worker gets a copy."""

    runs_in_threads: bool
    """It also runs in workers that are threads, as litdata's can be. A hook that patches anything must not."""

    def starting(self, worker: int) -> AbstractContextManager[None]:
        """Return a context in which the worker calls the loader's own ``worker_init_fn``."""


class InitWithHooks:
    """Starts hooks in a worker. All of this package's code enters a worker through this ``worker_init_fn``.

    Args:
        init: The loader's present ``worker_init_fn``. If that has hooks already, they start after the new one.
        hook: The hook to add.
    """

    def __init__(self, init: WorkerInit, hook: WorkerHook) -> None:
        self.hooks: tuple[WorkerHook, ...] = (hook, *hooks_in(init))
        self._own_init: WorkerInit = init._own_init if isinstance(init, InitWithHooks) else init
        self._rank_pid = os.getpid()

    def __call__(self, worker: int) -> None:
        with ExitStack() as stack:
            for hook in self.hooks:
                if hook.runs_in_threads or os.getpid() != self._rank_pid:
                    stack.enter_context(hook.starting(worker))
            if self._own_init is not None:
                self._own_init(worker)


def hooks_in(init: object) -> tuple[WorkerHook, ...]:
    """Return the hooks that a ``worker_init_fn`` starts."""
    return init.hooks if isinstance(init, InitWithHooks) else ()


@contextmanager
def hook_in_new_workers(loader: Any, hook: WorkerHook) -> Iterator[None]:
    """Run ``hook`` in each worker that ``loader`` starts during the block."""
    own_init = loader.worker_init_fn
    loader.worker_init_fn = InitWithHooks(own_init, hook)
    try:
        yield
    finally:
        loader.worker_init_fn = own_init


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


def dataset_and_sampler(iterator: object) -> tuple[object, object]:
    """Return the iterator's dataset, and what gives it each batch's indices."""
    return getattr(iterator, "_dataset", None), getattr(iterator, "_index_sampler", None)


@contextmanager
def noting_indices(iterator: object, noted: list[str], limit: int) -> Iterator[None]:
    """Add the indices that ``iterator`` draws during the block to ``noted``, as text, until that has ``limit``."""

    def around(next_index: Callable[[], object]) -> object:
        drawn = next_index()
        indices = drawn if isinstance(drawn, list | tuple) else [drawn]
        noted.extend(map(repr, indices[: limit - len(noted)]))
        return drawn

    undo = wrap(iterator, "_next_index", around) if hasattr(iterator, "_next_index") else lambda: None
    try:
        yield
    finally:
        undo()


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
