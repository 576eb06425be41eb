"""Adapts torchdata's ``StatefulDataLoader``, whose state is of use only for some datasets and samplers."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeGuard

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from lightning_collguard._internals.compat.patches import Undo, wrap
from lightning_collguard.resume.loaders.adapter import Adapter, is_stateful
from lightning_collguard.resume.loaders.torch_loader import is_library_sampler, package_of, samplers_of


class TorchDataAdapter(Adapter):
    """Serves torchdata's loader, whose ``next_iter_state`` holds a state that was loaded, until the next pass."""

    shows_loaded_state = True

    @staticmethod
    def handles(loader: object) -> bool:
        return hasattr(loader, "next_iter_state")

    def iterates_like_torch(self) -> bool:
        """A state that was loaded, or an early ``state_dict()``, has already decided the next pass."""
        loader: Any = self.loader
        if not is_unchanged(self.loader):
            return False
        return loader.next_iter_state is None and not loader._initial_iter_for_state_dict

    def _state_only_counts_indices(self) -> bool:
        """Such a state lacks the order of a sampler that Lightning has wrapped, and restoring it is no faster."""
        for sampler in samplers_of(self.loader):
            iterate = getattr(type(sampler), "__iter__", None)
            has_plain_iterator = is_library_sampler(sampler) or inspect.isgeneratorfunction(iterate)
            if (is_stateful(sampler) or not has_plain_iterator) and package_of(iterate) != "torchdata":
                return False
        return not is_stateful(self.loader.dataset)

    def is_worth_loading(self, state: Any) -> bool:
        """torchdata would replay a stream that has no state of its own."""
        with suppress(LookupError, TypeError):
            if is_unchanged(self.loader):
                first = state["_snapshot"]["_worker_snapshots"]["worker_0"] if "_snapshot" in state else state
                return first["dataset_state"] is not None or first["fetcher_state"]["dataset_iter_state"] is not None
        return True

    def batches_made_again(self, state: Any) -> int:
        """With ``snapshot_every_n_steps``, it goes on from the workers' latest snapshot."""
        is_known = is_unchanged(self.loader) and isinstance(state, dict)
        return int(state.get("_steps_since_snapshot", 0)) if is_known else 0

    def batches_in_loaded_state(self, claimed: int) -> int | None:
        state = self.loader.next_iter_state
        if not state or state.get("_iterator_finished"):
            return None
        if "_snapshot" in state:  # with workers
            return int(state["_snapshot"]["_snapshot_step"] + state["_steps_since_snapshot"])
        return int(state["_num_yielded"])

    def exhausted_workers(self) -> list[int]:
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            state = self.loader.next_iter_state
            if state and not state["_iterator_finished"]:
                workers = state["_snapshot"]["_worker_snapshots"].values()
                return [worker["worker_id"] for worker in workers if worker["fetcher_state"]["fetcher_ended"]]
        return []

    def drop_pending_state(self) -> None:
        if is_unchanged(self.loader):
            vars(self.loader)["next_iter_state"] = None


def is_unchanged(loader: object) -> TypeGuard[DataLoader[Any]]:
    """Whether ``loader`` is a ``StatefulDataLoader``, and iterates and keeps its state as that class does."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    methods = (getattr(type(loader), name, None) for name in ("__iter__", "_get_iterator", "state_dict"))
    return all(package_of(method) == "torchdata" for method in methods)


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
