"""Implements ``fast_forward``, which skips the start of an epoch in a hand-written training loop."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from itertools import chain, islice, repeat
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_collguard._internals.compat import backends
from lightning_collguard._internals.store.gather import StoreGather, this_member
from lightning_collguard.guarding.probes import activity
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track
from lightning_collguard.resume import even_loader
from lightning_collguard.resume.loaders import adapter_for, lightning_wrappers, torch_loader
from lightning_collguard.resume.loaders.adapter import is_stateful
from lightning_collguard.resume.position import LoaderState, Position
from lightning_collguard.resume.progress import TASK_NAME
from lightning_collguard.resume.restorer import Arrival, PassRestorer, SkipMethod
from lightning_collguard.resume.rng import RngSources, is_unused
from lightning_collguard.resume.workers.draw_watch import WATCHED_FETCHES, DrawWatch, WatchRng
from lightning_collguard.resume.workers.pass_hooks import PassHooks

T = TypeVar("T")

_END = object()
_MAX_SEARCHED_LIST = 64
"""A longer list in a loader's state is data, such as a shuffled order, and holds no counter."""
_NOT_A_POSITION = re.compile(r"epoch|seed|rng|random|generator", re.IGNORECASE)
_AUGMENTED = (
    "warning: fast_forward is not exact: the loader draws random numbers as it makes a batch, and the skipped batches "
    "drew none. The samples are the right ones, but their augmentation differs. Pass replay=True to repeat the draws."
)
_UNKNOWN_ORDER = (
    "warning: fast_forward cannot recover the order of epoch {}: the loader shuffles by torch's global generator. "
    "Restore that generator to its state at the epoch's start first, or give the loader a newly seeded generator= or a "
    "DistributedSampler."
)


def fast_forward(
    loader: Iterable[T], batches: int, *, epoch: int | None = None, replay: bool = False, sync: bool = True
) -> Iterator[T]:
    """Skip the first ``batches`` batches of an epoch now, by the cheapest exact way, and return the rest.

    Under a guard every rank must call it, unless ``sync=False``. A loader whose state has just been restored is not
    skipped again. Like ``iter(loader)``, it draws from torch's generator: restore a saved state of that afterwards.

    Args:
        loader: Any iterable. One from ``fabric.setup_dataloaders`` moves only the batches that are not skipped.
        batches: How many to skip: those that this rank has already trained on in this epoch.
        epoch: Take this epoch's order, counted from 0. The loader's later epochs go on from it.
        replay: Load every skipped sample, so that random augmentation draws the same numbers too.
        sync: Under a guard, wait until every rank has skipped. That does not time out while they make progress.

    Raises:
        ValueError: The epoch has fewer batches than that.
    """
    if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
        raise TypeError(f"fast_forward() takes a loader or another iterable, got {loader!r}.")
    batches = _checked_count("batches", batches)
    epoch = None if epoch is None else _checked_count("epoch", epoch)
    gather = StoreGather(TASK_NAME, this_member())
    inner, to_device = lightning_wrappers.unwrap_fabric(loader, epoch)
    inner, shortest = even_loader.split(inner)
    source, position = _position_in(inner, batches, epoch)
    needs_epoch = epoch is not None and source is inner and position.state is None

    def begin_pass() -> PassHooks:
        if needs_epoch and not _enter_epoch(inner, epoch or 0):
            gather.log_once("order", _UNKNOWN_ORDER.format(epoch))
        return PassHooks()

    starts_persistent_workers = torch_loader.keeps_workers(source) and not torch_loader.has_live_workers(source)
    missed_epochs = bool(epoch) and torch_loader.is_plain(source) and starts_persistent_workers
    restorer = PassRestorer(source, position, replay=replay, missed_epochs=missed_epochs)
    arrival = restorer.restore(TASK_NAME, begin_pass)
    if sync and activity.current() and gather.world_size > 1:
        _barrier()  # before any error, which would leave the other ranks in it
    if arrival is Arrival.ENDED_EARLY:
        raise ValueError(
            f"fast_forward() was asked to skip {batches} batches, but the loader has only {restorer.reached} in an "
            "epoch. If the count runs over several epochs, pass the batches done in the last of them, and its number "
            "as epoch=."
        )
    rest, watch = restorer.rest, restorer.watch
    if watch is None and restorer.method is SkipMethod.BY_INDEX:  # the restorer watches only workers
        watch = DrawWatch(WatchRng.IN_FETCH)
    if batches and watch is not None and torch_loader.is_plain(source):
        rest = chain(_watch_first_batches(source, rest, watch, lambda: gather.log_once("augmented", _AUGMENTED)), rest)
    rest = (shortest and shortest.begin_pass(inner, rest, batches)) or rest
    return rest if to_device is None else map(to_device, rest)


def _position_in(loader: Iterable[Any], batches: int, epoch: int | None) -> tuple[Iterable[Any], Position]:
    """Return what to iterate over, and the position to go to. That allows for a state that the user has loaded."""
    adapter = adapter_for(loader)
    restored = adapter.batches_in_loaded_state(batches)
    if restored is not None:
        if epoch is not None:
            adapter.set_sampler_epoch(epoch)
        # A count that cannot be meant for this epoch, such as that of all steps so far, leaves the state to decide.
        length = torch_loader.length(loader) if restored < batches else 0
        fetched = batches if length is None or batches < length else restored
        return loader, Position(fetched, state=LoaderState(None, restored))
    if batches and is_stateful(loader) and not adapter.shows_loaded_state:
        if epoch is not None:
            lightning_wrappers.set_every_epoch(loader, epoch)
        opened = _OpenedLoader(loader)
        return opened, Position(batches, state=LoaderState(None, batches) if opened.was_restored else None)
    return loader, Position(batches)


def _enter_epoch(loader: Iterable[Any], epoch: int) -> bool:
    """Make the loader's next pass that of ``epoch``. Return ``False`` if that epoch's order cannot be recovered."""
    if not epoch or not torch_loader.is_plain(loader) or torch_loader.has_live_workers(loader):
        lightning_wrappers.set_every_epoch(loader, epoch)
        return True
    generators = RngSources(loader).torch_generators()
    if generators and all(map(is_unused, generators)):
        torch_loader.start_workers(loader)
        for earlier in range(epoch):
            lightning_wrappers.set_every_epoch(loader, earlier)
            torch_loader.advance_rng_one_epoch(loader)
    sampler = getattr(torch_loader.index_source(loader), "sampler", loader.sampler)
    counts_epochs = lightning_wrappers.set_every_epoch(loader, epoch)
    if isinstance(sampler, torch_loader.RANDOM_SAMPLERS):
        return counts_epochs or sampler.generator is not None
    return True


def _watch_first_batches(
    loader: DataLoader[Any], batches: Iterator[Any], watch: DrawWatch, warn: Callable[[], None]
) -> Iterator[Any]:
    """Yield the first few of ``batches``, and call ``warn`` if making them draws random numbers."""
    for _ in range(WATCHED_FETCHES):
        with watch.active(loader):
            batch = next(batches, _END)
        if batch is _END:
            return
        if watch.drew:
            warn()
        yield batch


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


class _OpenedLoader:
    """Tells whether the user has loaded a state into a loader of no known library, and still yields all of its pass.

    Such a loader does not say so, and skipping it a second time would silently lose batches. So this fetches one batch,
    and sees how far the counters in the loader's ``state_dict()`` had already got.
    """

    def __init__(self, loader: Any) -> None:
        self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict
        before = dict(_counters(deepcopy(loader.state_dict())))
        rest = map(next, repeat(iter(loader)))  # this never calls iter() again, which could rewind the loader
        first = list(islice(rest, 1))
        self._batches = chain(first, rest) if first else iter(())
        if first:
            behind = _batches_behind(before, dict(_counters(loader.state_dict())))
            length = torch_loader.length(loader)
            self.was_restored = behind > 0 and (length is None or behind < length)
        else:  # it was restored to the epoch's end, or is empty
            self.was_restored = any(before.values())

    def __iter__(self) -> Iterator[Any]:
        return self._batches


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
