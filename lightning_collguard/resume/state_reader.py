"""Copies a loader's ``state_dict()`` before each fetch, or less often if that is slow."""

from __future__ import annotations

import time
from copy import deepcopy
from typing import Any

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.resume.position import LoaderState, StateKind
from lightning_collguard.resume.workers.pass_hooks import ROOT, PassHooks

# A state_dict() that is this slow this many times in a row is called only now and then, and a resume replays the rest.
_SLOW_SECONDS = 0.001
_SLOW_IN_A_ROW = 3
_SHARE_OF_TIME = 0.02


class StateReader:
    """Reads one loader's states. Only the thread that iterates over the loader may call it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._has_failed = False
        self._slow_in_a_row = 0
        self._next_slow_one_at = 0.0

    def read(self, kind: StateKind, hooks: PassHooks, batches: int, *, is_needed: bool) -> LoaderState | None:
        """Return the state after ``batches`` batches; ``None`` if it cannot be had, or is not worth the time."""
        may_wait = self._slow_in_a_row >= _SLOW_IN_A_ROW and batches >= 2 and not is_needed
        if self._has_failed or (may_wait and time.monotonic() < self._next_slow_one_at):
            return None
        with warn_on_error("cannot read a loader's state_dict(), so a resume will replay that loader"):
            started = time.thread_time()
            state = self._of_loader(hooks, batches) if kind is StateKind.LOADER else self._of_stream(hooks, batches)
            seconds = time.thread_time() - started
            self._slow_in_a_row = self._slow_in_a_row + 1 if seconds > _SLOW_SECONDS else 0
            self._next_slow_one_at = time.monotonic() + seconds / _SHARE_OF_TIME
            return state
        self._has_failed = True
        return None

    def _of_loader(self, hooks: PassHooks, batches: int) -> LoaderState:
        made = {path: pool.made() for path, pool in hooks.pools.items()}
        return LoaderState(deepcopy(self._loader.state_dict()), batches, made)

    def _of_stream(self, hooks: PassHooks, batches: int) -> LoaderState | None:
        if not batches:  # the stream still shows where its previous pass ended
            return None
        if not self._loader.num_workers:
            return LoaderState([(batches, self._loader.dataset.state_dict())], batches)
        states = hooks.pools[ROOT].stream_states(batches) if ROOT in hooks.pools else None
        return None if states is None else LoaderState(states, batches)
