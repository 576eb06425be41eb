"""Tells when the state of torchdata's ``StatefulDataLoader`` is of no use, without importing that package."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from lightning_collguard.compat.patches import Undo, wrap
from lightning_collguard.resume.loaders.adapter import is_stateful

_PACKAGES_OF_PLAIN_SAMPLERS = ("builtins", "torch", "torchdata", "lightning", "lightning_fabric", "pytorch_lightning")


def is_unchanged(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether ``loader`` is a ``StatefulDataLoader``, and iterates and keeps its state as that class does."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    methods = (getattr(type(loader), name, None) for name in ("__iter__", "_get_iterator", "state_dict"))
    return all(_package_of(method) == "torchdata" for method in methods)


def has_begun_pass(loader: Any) -> bool:
    """Whether its next pass is already decided: by a state that was loaded, or by an early ``state_dict()``."""
    return loader.next_iter_state is not None or bool(loader._initial_iter_for_state_dict)


def forget_loaded_state(loader: object) -> None:
    """Drop a state that the user's own code has loaded, which is rank 0's, and has yet to take effect."""
    if is_unchanged(loader):
        vars(loader)["next_iter_state"] = None


def leave_unopened_loaders_alone() -> Undo:
    """Undo what ``state_dict()`` does to a loader that has not been used: it opens the first pass, with its draws."""

    def around(original: Callable[[Any], object], loader: Any) -> object:
        if loader._iterator is not None:
            return original(loader)
        owners, pending = (loader, *samplers_of(loader)), loader.next_iter_state
        generators: list[Any] = [own for each in owners if (own := getattr(each, "generator", None)) is not None]
        before = [(generator, generator.get_state()) for generator in generators]
        state = original(loader)
        loader._iterator, loader._initial_iter_for_state_dict, loader.next_iter_state = None, False, pending
        for generator, own in before:
            generator.set_state(own)
        return state

    cls = getattr(sys.modules.get("torchdata.stateful_dataloader"), "StatefulDataLoader", None)
    return wrap(cls, "state_dict", around) if cls else lambda: None


def only_counts_indices(loader: DataLoader[Any]) -> bool:
    """Whether a map-style loader's state says no more than how many indices its sampler has given."""
    for sampler in samplers_of(loader):
        iterate = getattr(type(sampler), "__iter__", None)
        may_keep_state = is_stateful(sampler) or not (
            is_library_sampler(sampler) or inspect.isgeneratorfunction(iterate)
        )
        if may_keep_state and _package_of(iterate) != "torchdata":
            return False
    return not is_stateful(loader.dataset)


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
    return _package_of(getattr(type(sampler), "__iter__", None)) in _PACKAGES_OF_PLAIN_SAMPLERS


def lacks_stream_state(loader: object, state: Any) -> bool:
    """Whether ``state`` is that of a loader over a stream that has none. torchdata would replay that stream."""
    with suppress(LookupError, TypeError):
        if is_unchanged(loader):
            first = state["_snapshot"]["_worker_snapshots"]["worker_0"] if "_snapshot" in state else state
            return first["dataset_state"] is None and first["fetcher_state"]["dataset_iter_state"] is None
    return False


def batches_made_again(loader: object, state: Any) -> int:
    """Return how many batches the loader makes and drops to reach ``state``, as with ``snapshot_every_n_steps``."""
    return int(state.get("_steps_since_snapshot", 0)) if is_unchanged(loader) and isinstance(state, dict) else 0


def _package_of(function: object) -> str:
    return str(getattr(function, "__module__", "builtins")).partition(".")[0]
