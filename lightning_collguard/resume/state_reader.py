"""Decides whose ``state_dict()`` a pass can be resumed from, and takes snapshots of it as the pass goes on."""

from __future__ import annotations

import pickle
import time
from copy import deepcopy
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from lightning_collguard.resume import serialization
from lightning_collguard.resume.loaders import adapter, hf_datasets, torch_loader, torchdata
from lightning_collguard.resume.position import StateKind
from lightning_collguard.resume.workers.pass_hooks import ROOT, PassHooks
from lightning_collguard.utils.log import warn_on_error

# A state_dict() that is this slow this many times in a row is called only now and then, and a resume replays the rest.
_SLOW_SECONDS = 0.001
_SLOW_IN_A_ROW = 3
_SHARE_OF_TIME = 0.02


class StateSnapshot(NamedTuple):
    """A copy of a ``state_dict()``, taken when the pass had yielded ``batches`` batches."""

    batches: int
    state: object
    """For a Hugging Face stream, a list with each worker's count of batches and its state, which may be pickled."""
    made: dict[str, list[int]]
    """As in ``PassDetails``."""


def acts_plain(loader: object) -> bool:
    """Whether the loader's next pass can be skipped into as that of a plain ``DataLoader`` can."""
    if torchdata.is_unchanged(loader):
        return not torchdata.has_begun_pass(loader)
    return torch_loader.is_plain(loader) and not adapter.is_stateful(loader)


def kind_for(loader: Any) -> StateKind:
    """Return whose state is both exact and of use for the loader's next pass."""
    if acts_plain(loader):
        if hf_datasets.is_stream(loader.dataset):
            return StateKind.STREAM if hf_datasets.has_exact_state(loader.dataset) else StateKind.NONE
        # torchdata's state lacks the order of a sampler that Lightning has wrapped, and restoring it is no faster.
        if not isinstance(loader.dataset, IterableDataset) and torchdata.only_counts_indices(loader):
            return StateKind.NONE
    return StateKind.LOADER if adapter.is_stateful(loader) else StateKind.NONE


def pack(snapshot: StateSnapshot, kind: StateKind) -> tuple[bytes | None, str | None]:
    """Return the packed state, or the reason why it cannot be packed."""
    state: Any = snapshot.state
    if state is None:
        return None, None
    if kind is StateKind.STREAM:
        state = [(made, pickle.loads(own) if isinstance(own, bytes) else own) for made, own in state]
    try:
        return serialization.pack(state), None
    except TypeError as error:
        reason = f"held {error}, and only plain data, arrays and tensors can be kept for each rank"
    except serialization.TooLargeError as error:
        reason = f"could not be kept for each rank: {error}"
    return None, f"a loader's state_dict() {reason}" if kind is StateKind.LOADER else None


class Snapshots:
    """Takes one loader's snapshots. Only the thread that iterates over the loader may call it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._has_failed = False
        self._slow_in_a_row = 0
        self._next_slow_one_at = 0.0

    def take(self, kind: StateKind, hooks: PassHooks, batches: int, *, is_needed: bool) -> StateSnapshot | None:
        """Return the state after ``batches`` batches; ``None`` if it cannot be had, or is not worth the time."""
        may_wait = self._slow_in_a_row >= _SLOW_IN_A_ROW and batches >= 2 and not is_needed
        if self._has_failed or (may_wait and time.monotonic() < self._next_slow_one_at):
            return None
        with warn_on_error("cannot read a loader's state_dict(), so a resume will replay that loader"):
            started = time.thread_time()
            snapshot = self._of_loader(hooks, batches) if kind is StateKind.LOADER else self._of_stream(hooks, batches)
            seconds = time.thread_time() - started
            self._slow_in_a_row = self._slow_in_a_row + 1 if seconds > _SLOW_SECONDS else 0
            self._next_slow_one_at = time.monotonic() + seconds / _SHARE_OF_TIME
            return snapshot
        self._has_failed = True
        return None

    def _of_loader(self, hooks: PassHooks, batches: int) -> StateSnapshot:
        made = {path: pool.made() for path, pool in hooks.pools.items()}
        return StateSnapshot(batches, deepcopy(self._loader.state_dict()), made)

    def _of_stream(self, hooks: PassHooks, batches: int) -> StateSnapshot | None:
        if not batches:  # the stream still shows where its previous pass ended
            return StateSnapshot(0, None, {})
        if not self._loader.num_workers:
            return StateSnapshot(batches, [(batches, self._loader.dataset.state_dict())], {})
        states = hooks.pools[ROOT].stream_states(batches) if ROOT in hooks.pools else None
        return None if states is None else StateSnapshot(batches, states, {})
