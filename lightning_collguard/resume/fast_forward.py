"""``fast_forward``, for hand-written training loops."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain, repeat
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_collguard.compat import loader_control, process_groups, third_party_loaders
from lightning_collguard.probes import activity
from lightning_collguard.probes.activity import Task, TaskKind, track
from lightning_collguard.resume import progress, skip
from lightning_collguard.resume.index_skip import discard
from lightning_collguard.resume.rng import RngSources, is_unused
from lightning_collguard.store.gather import StoreGather, this_member

T = TypeVar("T")

NAME = "fast_forward"
_CHECKED_BATCHES = 8
_NOT_A_POSITION = re.compile(r"epoch|seed|rng|random|generator", re.IGNORECASE)
_AUGMENTED = (
    "warning: fast_forward is not exact: the loader draws random numbers as it makes a batch, and the skipped batches "
    "drew none. The samples are the right ones, but their augmentation differs. replay=True makes every draw."
)
_UNKNOWN_ORDER = (
    "warning: fast_forward cannot recover the order of epoch {}: the loader shuffles by {}. Restore that generator to "
    "its state at the epoch's start first, or give the loader a newly seeded generator= or a DistributedSampler."
)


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
    batches = _count("batches", batches)
    epoch = None if epoch is None else _count("epoch", epoch)
    exchange = StoreGather(NAME, this_member())
    with progress.skipping(NAME, batches) as task:
        inner, transfer = third_party_loaders.unwrap_fabric(loader, epoch)
        rest, available = _skip(inner, batches, epoch, replay, task, exchange)
    if sync and activity.current() and exchange.world_size > 1:
        _barrier()  # before any error, which would leave the other ranks in it
    if available < batches:
        raise ValueError(
            f"fast_forward() was asked to skip {batches} batches, but the loader has only {available} in an epoch. "
            "If the count runs over several epochs, pass the batches done in "
            "the last of them, and its number as epoch=."
        )
    return rest if transfer is None else map(transfer, rest)


def _skip(
    loader: Any, batches: int, epoch: int | None, replay: bool, task: Task, exchange: StoreGather
) -> tuple[Iterator[Any], int]:
    """The rest of the epoch, and how many batches were there to skip."""
    restored = third_party_loaders.restored_batches(loader) if third_party_loaders.tells_if_restored(loader) else None
    if restored is not None:
        return _after_restored(loader, restored, batches, epoch, task)
    if third_party_loaders.is_stateful(loader) and not third_party_loaders.tells_if_restored(loader) and batches:
        return _maybe_restored(loader, batches, epoch, task)
    if loader_control.is_indexed(loader) and not replay and epoch is None and (length := _length(loader)) < batches:
        return iter(()), int(length)
    missed_epochs = bool(epoch) and loader_control.keeps_workers(loader) and not loader_control.has_live_workers(loader)
    way = skip.choose(loader, batches, task, replay=replay, new_workers=missed_epochs)
    with way.starting():
        if epoch is not None and (obstacle := _enter_epoch(loader, epoch)):
            exchange.log_once("order", _UNKNOWN_ORDER.format(epoch, obstacle))
        way.open()
    skipped = way.run()
    if 0 < batches == skipped:
        task.note = f"{batches:,} batches {way.verb}\n{way.hint}"
    rest = _items(way.iterator)
    if batches and (way.briefing or isinstance(way, skip.ByIndex)):
        rest = chain(_checked(way, lambda: exchange.log_once("augmented", _AUGMENTED)), rest)
    return rest, skipped


def _after_restored(
    loader: Any, restored: int, batches: int, epoch: int | None, task: Task
) -> tuple[Iterator[Any], int]:
    if epoch is not None:
        third_party_loaders.set_sampler_epoch(loader, epoch)
    iterator = skip.reopen(loader)
    task.note = f"nothing to skip: the loader's restored state stands at batch {restored:,}"
    # A count that cannot be meant for this epoch, such as that of all steps so far, leaves the state to decide.
    if restored < batches < _length(loader):
        task.note = f"{batches - restored:,} batches replayed after the loader's restored state"
        task.done = restored
        return _items(iterator), restored + discard(iterator, batches - restored, task)
    return _items(iterator), batches


def _maybe_restored(loader: Any, batches: int, epoch: int | None, task: Task) -> tuple[Iterator[Any], int]:
    """Only the state can tell: what one batch adds to a counter says how many batches the counter had behind it."""
    if epoch is not None:
        third_party_loaders.set_every_epoch(loader, epoch)
    before = dict(_counters(deepcopy(loader.state_dict())))
    iterator = iter(loader)
    first = next(iterator, iterator)
    if first is iterator:
        return iter(()), batches if any(before.values()) else 0
    after = dict(_counters(loader.state_dict()))
    moved = [(before[key], after[key]) for key in before.keys() & after.keys() if before[key] != after[key]]
    behind = min((old // (new - old) if new > old else 0 for old, new in moved), default=0)
    if 0 < behind < _length(loader):
        task.note = "nothing to skip: the loader's state has been restored"
        return chain([first], _items(iterator)), batches
    task.done, task.note = 1, f"{batches:,} batches replayed\nRestoring the loader's state_dict() would need no replay."
    return _items(iterator), 1 + discard(iterator, batches - 1, task)


def _counters(state: Any, path: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state if len(state) <= 64 else ()):
            if not _NOT_A_POSITION.search(str(key)):
                yield from _counters(value, f"{path}/{key}")
    else:
        with suppress(TypeError):
            yield path, operator.index(state)


def _enter_epoch(loader: Any, epoch: int) -> str:
    """Returns what stands in the way of that epoch's order, if anything does."""
    if not epoch or not loader_control.is_plain(loader) or loader_control.has_live_workers(loader):
        third_party_loaders.set_every_epoch(loader, epoch)
        return ""
    generators = RngSources(loader).torch_generators()
    if generators and all(map(is_unused, generators)):
        loader_control.start_workers(loader)
        for earlier in range(epoch):
            third_party_loaders.set_every_epoch(loader, earlier)
            loader_control.advance_rng_one_epoch(loader)
    sampler = getattr(loader_control.index_source(loader), "sampler", loader.sampler)
    shuffles = isinstance(sampler, RandomSampler | WeightedRandomSampler | SubsetRandomSampler)
    listens = third_party_loaders.set_every_epoch(loader, epoch)
    return "torch's global generator" if shuffles and not listens and sampler.generator is None else ""


def _checked(way: skip.Replay, warn: Callable[[], None]) -> Iterator[Any]:
    """The first few batches, with an eye on random draws."""
    sources = RngSources(way.loader.dataset, way.loader.collate_fn)
    for _ in range(_CHECKED_BATCHES):
        batch, drew = sources.draws_in(lambda: next(way.iterator, way))
        if batch is way:
            way.iterator = iter(())
            return
        if way.briefing.drew if way.briefing else drew and not way.loader.num_workers:
            warn()
        yield batch


def _items(iterator: Iterator[T]) -> Iterator[T]:
    """``iter()`` would rewind some iterators, such as a ``CombinedLoader``."""
    return map(next, repeat(iterator))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _length(loader: Any) -> float:
    length = length_of(loader)
    return float("inf") if length is None else length


def _barrier() -> None:
    on_gpu = process_groups.world_uses_nccl()
    with track(Task(NAME, kind=TaskKind.WAIT)):
        dist.barrier(device_ids=[torch.cuda.current_device()] if on_gpu else None)


def _count(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {value!r}.")
    return number
