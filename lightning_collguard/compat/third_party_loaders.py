"""What is special about Fabric's, torchdata's and litdata's loaders."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_collguard.compat import lightning_packages
from lightning_collguard.utils.classes import is_a


def is_stateful(loader: object) -> bool:
    return callable(getattr(loader, "state_dict", None)) and callable(getattr(loader, "load_state_dict", None))


def is_litdata(loader: object) -> bool:
    return is_a(loader, "StreamingDataLoader") and hasattr(loader, "restore")


def tells_if_restored(loader: object) -> bool:
    return is_litdata(loader) or hasattr(loader, "next_iter_state")


def restored_batches(loader: Any) -> int | None:
    """How far into an epoch the state that was just loaded stands. ``None``: none was, or its epoch is over."""
    if is_litdata(loader):
        if not loader.restore:
            return None
        samples = loader.state_dict().get("num_samples_yielded", 0)
        if isinstance(samples, dict):  # a combined dataset counts per worker and part
            samples = sum(map(sum, samples.values()))
        return int(samples // (loader.batch_size or 1))
    state = loader.next_iter_state
    if not state or state.get("_iterator_finished"):
        return None
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
    return int(state["_num_yielded"])


def spent_workers(loader: Any) -> list[int]:
    """The workers that had run out in the state just loaded. torchdata would start their streams again."""
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        states = loader.next_iter_state["_snapshot"]["_worker_snapshots"].values()
        if not loader.next_iter_state["_iterator_finished"]:
            return [state["worker_id"] for state in states if state["fetcher_state"]["fetcher_ended"]]
    return []


def forget_restore(loader: Any) -> None:
    """litdata does this only when a pass is exhausted, and Trainer never exhausts a loader that has a length."""
    if is_litdata(loader):
        loader.restore = False


def unwrap_fabric(loader: Any, epoch: int | None) -> tuple[Any, Callable[[Any], Any] | None]:
    """Begin a pass as Fabric's wrapper would. Returns the loader inside, and what moves a batch to the device."""
    if not is_a(loader, "_FabricDataLoader"):
        return loader, None
    if epoch is not None:
        loader._num_iter_calls = epoch
    set_sampler_epoch(loader._dataloader, loader._num_iter_calls)
    loader._num_iter_calls += 1
    device, move = (
        loader._device,
        lightning_packages.in_use(lightning_packages.FABRICS, "utilities").move_data_to_device,
    )
    return loader._dataloader, None if device is None else lambda batch: move(batch, device)


def set_sampler_epoch(loader: object, epoch: int) -> None:
    """What Lightning does before each epoch."""
    _call_set_epoch(
        [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)], epoch
    )


def set_every_epoch(loader: Any, epoch: int) -> bool:
    """Tell every part of ``loader`` that listens which epoch begins. Returns whether any does."""
    if is_litdata(loader):
        if not loader.restore:
            loader.current_epoch = epoch  # it counts from 1, and adds 1 as a pass begins
        return True
    if is_a(loader, "CombinedLoader"):
        for part in loader.flattened:
            if is_a(part, "_FabricDataLoader"):
                part._num_iter_calls = epoch
        return any([set_every_epoch(part, epoch) for part in loader.flattened])  # noqa: C419
    parts = [loader]
    for name in ("sampler", "batch_sampler", "dataset"):
        with suppress(Exception):
            parts.append(getattr(loader, name))
    return _call_set_epoch([*parts, getattr(getattr(loader, "batch_sampler", None), "sampler", None)], epoch)


def _call_set_epoch(parts: list[Any], epoch: int) -> bool:
    listening = {id(part): part for part in parts if callable(getattr(part, "set_epoch", None))}
    for part in listening.values():
        part.set_epoch(epoch)
    return bool(listening)
