"""Iterates over one pass of a loader, and keeps its ``Position`` up to date with each fetch."""

from __future__ import annotations

import time
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.resume import fingerprint
from lightning_collguard.resume.checks import ResumeCheck
from lightning_collguard.resume.index_skip import SkippingSampler, identify
from lightning_collguard.resume.position import LoaderState, Position, StateKind
from lightning_collguard.resume.rng import RngSources, RngStates
from lightning_collguard.resume.workers.pass_hooks import ROOT, PassHooks

_FIRST_FINGERPRINTS = 3

# A state_dict() that is this slow this many times in a row is called only now and then, and a resume replays the rest.
_SLOW_SECONDS = 0.001
_SLOW_IN_A_ROW = 3
_SHARE_OF_TIME = 0.02


class FetchReader:
    """Reads a loader's generators and state before each fetch. Only the thread that iterates over it may use it."""

    def __init__(self, loader: Any, sources: RngSources) -> None:
        self.sources = sources
        self.global_rng: RngStates | None = None
        """The loop may put the global generators' states here if it has just captured them, to save doing it again."""
        self.is_state_needed = True
        """A resume may have to make the next fetch again, and so needs the state before it, however slow that is."""
        self._loader = loader
        self._has_failed = False
        self._slow_in_a_row = 0
        self._next_slow_one_at = 0.0

    def read_rng(self) -> RngStates:
        """Return the state of every generator."""
        captured, self.global_rng = self.global_rng, None
        return {**captured, **self.sources.capture_own()} if captured else self.sources.capture()

    def read_state(self, kind: StateKind, hooks: PassHooks, batches: int) -> LoaderState | None:
        """Return the state after ``batches`` batches; ``None`` if it cannot be had, or is not worth the time."""
        may_wait = self._slow_in_a_row >= _SLOW_IN_A_ROW and batches >= 2 and not self.is_state_needed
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


class RecordedPass(Iterator[Any]):
    """Yields a pass's batches to the loop, in place of ``iter(loader)``. Only its own methods write its fields.

    Args:
        reader: It is shared by all passes over the loader.
        position: Where the pass stands.
        hooks: The hooks of this pass.
        previous_pass_state: The loader's state before the last fetch of the previous pass.
    """

    def __init__(
        self, reader: FetchReader, position: Position, hooks: PassHooks, previous_pass_state: LoaderState | None = None
    ) -> None:
        self.position = position
        self.latest_attempt = position
        """The position with the generators and the state from before the latest fetch, even if that found the end."""
        self.hooks = hooks
        self.first_fingerprints = list(position.first_fingerprints)
        self._first_attempt = position
        self._previous_pass_state = previous_pass_state
        self._reader = reader
        self._batches: Iterator[Any] = iter(())
        self._sampler: SkippingSampler | None = None
        self._check: ResumeCheck | None = None
        self._put_back: list[object] = []

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as an empty iterator: a spawned worker may be handed a dataset that refers to the Trainer."""
        return (iter, ((),))

    def __next__(self) -> Any:
        if self._put_back:
            return self._put_back.pop()
        before = self.position
        rng, state = self._reader.read_rng(), self.latest_attempt.state
        if before.state_kind and before.state_kind is not StateKind.NONE and not before.ended:
            state = self._reader.read_state(before.state_kind, self.hooks, before.fetched) or state
        attempt = before._replace(rng_at_last_fetch=rng, state=state)
        if not before.fetched:
            attempt = self._first_attempt = attempt._replace(rng_at_first_fetch=rng)
        self.latest_attempt = attempt
        try:
            if self.hooks.in_every_fetch:
                with self.hooks.active():
                    batch = next(self._batches)
            else:
                batch = next(self._batches)
        except StopIteration:
            self.position = before._replace(ended=True)
            raise
        number = before.fetched + 1
        values = identify(batch, number, self._sampler)
        self.position = self.latest_attempt = attempt._replace(fetched=number, fingerprint=None, unhashed=values)
        if number <= _FIRST_FINGERPRINTS and len(self.first_fingerprints) == before.fetched:
            self.first_fingerprints.extend(filter(None, [fingerprint.of(values)]))
        if number == 1:
            self._reader.sources.search()  # a generator function makes its own generators only now
        if self._check is not None:
            self._check.after_fetch(number, self.first_fingerprints)
        return batch

    def completed(self, position: Position) -> Position:
        """Return one of this pass's positions, with its fingerprints and the state that a resume should load."""
        state = position.state
        if not position.fetched:  # the first fetch may have come since, and a resume has to make it as it was made
            position = position._replace(rng_at_first_fetch=self._first_attempt.rng_at_first_fetch)
            state = state or self._first_attempt.state
        # Before a first fetch, many loaders still show the state at which their previous pass ended.
        if (state is None or not state.batches) and self._previous_pass_state is not None:
            state = LoaderState(self._previous_pass_state.value, 0, is_from_previous_pass=True)
        return position._replace(
            state=None if state is None or state.value is None else state,
            fingerprint=position.fingerprint or fingerprint.of(position.unhashed),
            unhashed=None,
            first_fingerprints=tuple(self.first_fingerprints[: position.fetched]),
        )

    def go_on_with(
        self, batches: Iterator[Any], sampler: SkippingSampler | None, check: ResumeCheck | None, put_back: list[object]
    ) -> None:
        """Take the batches after the position from ``batches``.

        Args:
            batches: The loader's iterator.
            sampler: Knows their indices, if they have any.
            check: Hears of each fetch, if the loader has been resumed.
            put_back: Holds the position's own last batch, if that has yet to be yielded. The list is emptied.
        """
        self._batches, self._sampler, self._check, self._put_back = batches, sampler, check, put_back

    def release(self) -> None:
        """Yield nothing more, and let go of the loader's iterator."""
        self._batches = iter(())
        self._put_back = []
