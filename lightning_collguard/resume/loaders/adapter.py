"""Defines the questions that a resume asks about a loader, with the answers for one of no known library."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset

from lightning_collguard.resume.loaders import hf_datasets, torch_loader
from lightning_collguard.resume.position import LoaderShape, StateKind


def is_stateful(value: object) -> bool:
    """Whether a loader, sampler or dataset has ``state_dict()`` and ``load_state_dict()``."""
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


class Adapter:
    """Serves torch's ``DataLoader``, and any iterable with or without a ``state_dict()``. It keeps no state itself."""

    shows_loaded_state = False
    """:meth:`batches_in_loaded_state` can see that the user has loaded a state."""
    state_is_alike_on_all_ranks = False
    """Any rank can load the state that rank 0 has saved."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @staticmethod
    def handles(loader: object) -> bool:
        return True

    def iterates_like_torch(self) -> bool:
        """Whether the next pass can be skipped into through the sampler or workers, as a plain ``DataLoader``'s can."""
        return torch_loader.is_plain(self.loader) and not is_stateful(self.loader)

    def state_kind(self) -> StateKind:
        """Return whose ``state_dict()`` is both exact and of use for the loader's next pass."""
        if self.iterates_like_torch():
            dataset = self.loader.dataset
            if hf_datasets.is_stream(dataset):
                return StateKind.STREAM if hf_datasets.has_exact_state(dataset) else StateKind.NONE
            if not isinstance(dataset, IterableDataset) and self._state_only_counts_indices():
                return StateKind.NONE
        return StateKind.LOADER if is_stateful(self.loader) else StateKind.NONE

    def _state_only_counts_indices(self) -> bool:
        """Whether a map-style loader's state says no more than how many indices its sampler has given."""
        return False

    def shape(self) -> LoaderShape:
        """Return as much of the loader's shape as it shows."""
        loader = self.loader
        batch_size = getattr(loader, "batch_size", None)
        if batch_size is None:
            batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        try:
            length = len(getattr(loader, "dataset", loader))
        except Exception:  # Lightning never asks the dataset itself, which may raise anything
            length = None
        workers = getattr(loader, "num_workers", None)
        return LoaderShape(*(value if type(value) is int else None for value in (length, batch_size, workers)))

    def set_epoch(self, epoch: int) -> bool:
        """Tell each part of the loader that counts epochs which one begins. Return whether it has any such part."""
        parts = [self.loader]
        for name in ("sampler", "batch_sampler", "dataset"):
            with suppress(Exception):
                parts.append(getattr(self.loader, name))
        return _call_set_epoch([*parts, self._inner_sampler()], epoch)

    def set_sampler_epoch(self, epoch: int) -> None:
        """Call ``set_epoch`` on the loader's samplers, as Lightning does before each epoch."""
        _call_set_epoch([getattr(self.loader, "sampler", None), self._inner_sampler()], epoch)

    def _inner_sampler(self) -> object:
        return getattr(getattr(self.loader, "batch_sampler", None), "sampler", None)

    # Reading a state_dict()

    def is_worth_loading(self, state: Any) -> bool:
        """Whether loading ``state`` would be better than skipping from the start of the pass."""
        return True

    def batches_made_again(self, state: Any) -> int:
        """Return how many batches the loader makes and drops to reach ``state``."""
        return 0

    def fits_any_world_size(self, state: Any) -> bool:
        """Whether any rank of any number of ranks can go on from ``state``, after :meth:`advance`."""
        return False

    def advance(self, state: Any, batches: int, *, begins_pass: bool) -> object:
        """Return a state that :meth:`fits_any_world_size`, as it would be ``batches`` batches later.

        With ``begins_pass``, the state was taken before the first fetch of the pass that those batches belong to.
        """
        return state

    # Loading one

    def load_state(self, state: Any) -> None:
        self.loader.load_state_dict(state)

    def batches_in_loaded_state(self, claimed: int) -> int | None:
        """Return how far into an epoch the state that was just loaded stands. ``claimed`` is the user's own count.

        ``None`` means that none was loaded, that its epoch is over, or that the loader does not show it.
        """
        return None

    def exhausted_workers(self) -> list[int]:
        """Return the workers that had run out in the state just loaded, if the loader would start them again."""
        return []

    def drop_pending_state(self) -> None:
        """Drop a state that the user's own code has loaded, which is rank 0's, and has yet to take effect."""

    def end_restored_pass(self) -> None:
        """Make the next pass a new epoch, though the pass that was restored may not have been exhausted."""


def _call_set_epoch(parts: list[Any], epoch: int) -> bool:
    """Call ``set_epoch`` once on each distinct part that has it. Return whether any has."""
    distinct = {id(part): part for part in parts if callable(getattr(part, "set_epoch", None))}
    for part in distinct.values():
        part.set_epoch(epoch)
    return bool(distinct)
