"""Implements ``fast_forward``, which skips the start of an epoch in a hand-written training loop."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_collguard.compat import backends
from lightning_collguard.probes import activity
from lightning_collguard.probes.activity import Task, TaskKind, track
from lightning_collguard.resume import even_loader, progress, skip
from lightning_collguard.resume.index_skip import discard
from lightning_collguard.resume.loaders import adapter, torch_loader
from lightning_collguard.resume.loaders.adapter import StatefulLoader
from lightning_collguard.resume.progress import TASK_NAME
from lightning_collguard.resume.rng import RngSources, is_unused
from lightning_collguard.store.gather import StoreGather, this_member

T = TypeVar("T")

_WATCHED_BATCHES = 8
_MAX_SEARCHED_LIST = 64
"""A longer list in a loader's state is data, such as a shuffled order, and holds no counter."""
_NOT_A_POSITION = re.compile(r"epoch|seed|rng|random|generator", re.IGNORECASE)
_END = object()
_AUGMENTED = (
    "warning: fast_forward is not exact: the loader draws random numbers as it makes a batch, and the skipped batches "
    "drew none. The samples are the right ones, but their augmentation differs. replay=True makes every draw."
)
_UNKNOWN_ORDER = (
    "warning: fast_forward cannot recover the order of epoch {}: the loader shuffles by torch's global generator. "
    "Restore that generator to its state at the epoch's start first, or give the loader a newly seeded generator= or a "
    "DistributedSampler."
)


class _Skipped(NamedTuple):
    rest: Iterator[Any]
    """The rest of the epoch."""
    batches: int
    """How many there were to skip."""


def fast_forward(
    loader: Iterable[T], batches: int, *, epoch: int | None = None, replay: bool = False, sync: bool = True
) -> Iterator[T]:
    """Skip the first ``batches`` batches of an epoch now, by the cheapest exact way, and return the rest.

    Under a guard every rank must call it, unless ``sync=False``. A loader whose state has just been restored is not
    skipped again. Like ``iter(loader)``, it draws from torch's generator: restore a saved state of that afterwards.

    Args:
        loader: Any iterable. One from ``fabric.setup_dataloaders`` moves only the batches that are not skipped.
        batches: How many this rank has had in this epoch.
        epoch: Take this epoch's order, counted from 0. The loader's later epochs go on from it.
        replay: Load every skipped sample, so that random augmentation draws the same numbers too.
        sync: End with a barrier that waits for as long as the other ranks' skips advance.

    Raises:
        ValueError: The epoch has fewer batches than that.
    """
    if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
        raise TypeError(f"fast_forward() takes a loader or another iterable, got {loader!r}.")
    batches = _checked_count("batches", batches)
    epoch = None if epoch is None else _checked_count("epoch", epoch)
    gather = StoreGather(TASK_NAME, this_member())
    with progress.track_skip(TASK_NAME, batches) as task:
        inner, to_device = adapter.unwrap_fabric(loader, epoch)
        inner, evener = even_loader.split(inner)
        skipped = _skip(inner, batches, epoch, replay, task, gather)
    if sync and activity.current() and gather.world_size > 1:
        _barrier()  # before any error, which would leave the other ranks in it
    if skipped.batches < batches:
        raise ValueError(
            f"fast_forward() was asked to skip {batches} batches, but the loader has only {skipped.batches} in an "
            "epoch. If the count runs over several epochs, pass the batches done in the last of them, and its number "
            "as epoch=."
        )
    rest = (evener and evener.begin_pass(inner, skipped.rest, batches)) or skipped.rest
    return rest if to_device is None else map(to_device, rest)


def _skip(
    loader: Iterable[Any], batches: int, epoch: int | None, replay: bool, task: Task, gather: StoreGather
) -> _Skipped:
    if adapter.resumes_elastically(loader):  # `batches` counts those of another number of ranks
        task.note = "nothing to skip: litdata shares out the rest of the epoch from its restored state"
        return _Skipped(_without_rewind(iter(loader)), batches)
    restored = adapter.restored_batches(loader)
    if restored is not None:
        return _skip_after_restored(loader, restored, batches, epoch, task)
    if batches and adapter.is_stateful(loader) and not adapter.tells_if_restored(loader):
        return _skip_unless_restored(loader, batches, epoch, task)
    if torch_loader.is_map_style(loader) and not replay and epoch is None and (length := _length(loader)) < batches:
        return _Skipped(iter(()), int(length))

    starts_persistent_workers = torch_loader.keeps_workers(loader) and not torch_loader.has_live_workers(loader)
    missed_epochs = bool(epoch) and torch_loader.is_plain(loader) and starts_persistent_workers
    strategy = skip.choose(loader, batches, task, replay=replay, missed_epochs=missed_epochs)
    with strategy.starting_workers():
        if epoch is not None and not _enter_epoch(loader, epoch):
            gather.log_once("order", _UNKNOWN_ORDER.format(epoch))
        strategy.open()
    skipped = strategy.run()
    if 0 < batches == skipped:
        task.note = f"{batches:,} batches {strategy.verb}\n{strategy.hint}"
    rest = _without_rewind(strategy.iterator)
    may_miss_draws = strategy.in_workers is not None or isinstance(strategy, skip.ByIndex)
    if batches and may_miss_draws and torch_loader.is_plain(loader):
        rest = chain(_watch_first_batches(loader, strategy, lambda: gather.log_once("augmented", _AUGMENTED)), rest)
    return _Skipped(rest, skipped)


def _skip_after_restored(loader: Iterable[Any], restored: int, batches: int, epoch: int | None, task: Task) -> _Skipped:
    """Skip only the batches that lie beyond the ``restored`` ones, which the loader's state already stands after."""
    if epoch is not None:
        adapter.set_sampler_epoch(loader, epoch)
    iterator = skip.iter_restored(loader)
    # A count that cannot be meant for this epoch, such as that of all steps so far, leaves the state to decide.
    if not restored < batches < _length(loader):
        task.note = f"nothing to skip: the loader's restored state stands at batch {restored:,}"
        return _Skipped(_without_rewind(iterator), batches)
    task.note = f"{batches - restored:,} batches replayed after the loader's restored state"
    task.done = restored
    return _Skipped(_without_rewind(iterator), restored + discard(iterator, batches - restored, task))


def _skip_unless_restored(loader: StatefulLoader, batches: int, epoch: int | None, task: Task) -> _Skipped:
    """Replay a stateful loader of an unknown kind, unless its state shows that it has been restored."""
    if epoch is not None:
        adapter.set_every_epoch(loader, epoch)
    before = dict(_counters(deepcopy(loader.state_dict())))
    iterator = iter(loader)
    first = next(iterator, _END)
    if first is _END:  # it was restored to the epoch's end, or is empty
        return _Skipped(iter(()), batches if any(before.values()) else 0)
    if 0 < _batches_behind(before, dict(_counters(loader.state_dict()))) < _length(loader):
        task.note = "nothing to skip: the loader's state has been restored"
        return _Skipped(chain([first], _without_rewind(iterator)), batches)
    task.done = 1
    task.note = f"{batches:,} batches replayed\nRestoring the loader's state_dict() would need no replay."
    return _Skipped(_without_rewind(iterator), 1 + discard(iterator, batches - 1, task))


def _batches_behind(before: dict[str, int], after: dict[str, int]) -> int:
    """Estimate how many batches a loader had behind it, from its counters before and after one fetch.

    A counter that went from 12 to 16 had 3 behind it. One that fell was reset by a new epoch.
    """
    moved = [(before[path], after[path]) for path in before.keys() & after.keys() if before[path] != after[path]]
    return min((old // (new - old) if new > old else 0 for old, new in moved), default=0)


def _counters(state: Any, path: str = "") -> Iterator[tuple[str, int]]:
    """Yield the path and value of each integer in a loader's state that could count samples or batches."""
    items: Iterable[tuple[object, object]] = ()
    if isinstance(state, Mapping):
        items = state.items()
    elif isinstance(state, list | tuple):
        items = enumerate(state) if len(state) <= _MAX_SEARCHED_LIST else ()
    else:
        with suppress(TypeError):
            yield path, operator.index(state)
    for key, value in items:
        if not _NOT_A_POSITION.search(str(key)):
            yield from _counters(value, f"{path}/{key}")


def _enter_epoch(loader: Iterable[Any], epoch: int) -> bool:
    """Make the loader's next pass that of ``epoch``. Return ``False`` if that epoch's order cannot be recovered."""
    if not epoch or not torch_loader.is_plain(loader) or torch_loader.has_live_workers(loader):
        adapter.set_every_epoch(loader, epoch)
        return True
    generators = RngSources(loader).torch_generators()
    if generators and all(map(is_unused, generators)):
        torch_loader.start_workers(loader)
        for earlier in range(epoch):
            adapter.set_every_epoch(loader, earlier)
            torch_loader.advance_rng_one_epoch(loader)
    sampler = getattr(torch_loader.index_source(loader), "sampler", loader.sampler)
    counts_epochs = adapter.set_every_epoch(loader, epoch)
    if isinstance(sampler, RandomSampler | WeightedRandomSampler | SubsetRandomSampler):
        return counts_epochs or sampler.generator is not None
    return True


def _watch_first_batches(
    loader: DataLoader[Any], strategy: skip.SkipStrategy, warn: Callable[[], None]
) -> Iterator[Any]:
    """Yield the first few batches after a skip, and call ``warn`` if making them draws random numbers."""
    sources = RngSources(loader.dataset, loader.collate_fn)
    for _ in range(_WATCHED_BATCHES):
        batch, drew_here = sources.watch(lambda: next(strategy.iterator, _END))
        if batch is _END:
            return
        drew = strategy.in_workers.drew if strategy.in_workers else drew_here and not loader.num_workers
        if drew:
            warn()
        yield batch


def _without_rewind(iterator: Iterator[T]) -> Iterator[T]:
    """Wrap ``iterator`` so that a ``for`` loop does not call ``iter()`` on it, which rewinds a ``CombinedLoader``."""
    return map(next, repeat(iterator))


def _length(loader: Any) -> float:
    """Return ``len(loader)``, or infinity."""
    length = torch_loader.length(loader)
    return math.inf if length is None else length


def _barrier() -> None:
    on_gpu = backends.world_is_on_device()
    with track(Task(TASK_NAME, kind=TaskKind.WAIT)):
        dist.barrier(device_ids=[torch.cuda.current_device()] if on_gpu else None)


def _checked_count(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {value!r}.")
    return number
