"""Defines ``Position``, the one value that says where a loader stands, from its fetch to a checkpoint and back."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from types import MappingProxyType
from typing import Any, NamedTuple

from lightning_collguard.resume.rng import RngStates, without_global

WorkersRng = Mapping[str, list[RngStates] | None]
"""Maps the path of each ``DataLoader`` with persistent workers to their states, or to ``None`` if those are unknown."""

_EMPTY: Mapping[str, Any] = MappingProxyType({})


class StateKind(Enum):
    """Says whose ``state_dict()`` a pass is resumed from."""

    NONE = "none"
    """No state is used: batches are skipped from the start of the pass."""
    LOADER = "loader"
    STREAM = "stream"
    """The dataset is a Hugging Face stream, which has a state in each process that iterates over it."""


class LoaderShape(NamedTuple):
    """Holds what must stay the same for a count of batches to mean the same samples. ``None`` means unknown."""

    length: int | None = None
    """The length of the dataset."""
    batch_size: int | None = None
    workers: int | None = None
    """A stream's order depends on this, and so does random augmentation. Older checkpoints may lack it."""


class LoaderState(NamedTuple):
    """Holds a copy of a ``state_dict()``, taken when the pass had yielded ``batches`` batches."""

    value: Any
    """The state itself. For a Hugging Face stream, it is a list with each worker's count of batches and its state.

    ``None`` stands for a state that the user has already loaded.
    """
    batches: int
    made: Mapping[str, list[int]] = _EMPTY
    """How many batches each worker had made, prefetched ones included, by the path of its ``DataLoader``."""
    is_from_previous_pass: bool = False
    """It was taken before the previous pass's last fetch, so that fetch must be made again first."""
    trained_since: int | None = None
    """How many batches were trained on after this state, if it fits any number of ranks, as litdata's does."""


class Position(NamedTuple):
    """Says where one loader stands in a pass. It is a tuple because every fetch makes a new one.

    ``Position(fetched=n)`` is enough to skip ``n`` batches. The other fields make the skip exact, fast and checked.
    """

    fetched: int = 0
    """How many batches the pass has yielded."""
    prefetched: bool = False
    """The last of them was fetched ahead, and has not been trained on."""
    ended: bool = False
    """The pass has raised ``StopIteration``."""
    epoch: int = 0
    cycle: int = 0
    """How many passes had begun before this one in its epoch."""
    shape: LoaderShape = LoaderShape()
    adapted: bool = False
    """The position was worked out from another rank's, or for a loader that has changed."""

    # The loader's own state
    state_kind: StateKind | None = None
    """``None`` if only a count is known, and in the first release's checkpoints, which lack the ``DETAIL_KEYS``."""
    state: LoaderState | None = None
    """The state from before the last fetch, or an older one where states are slow to take."""

    # The generators and epoch counters, just before each event that draws from them
    rng_at_worker_start: RngStates | None = None
    """This is set only for persistent workers that were started in an earlier pass."""
    rng_at_iter: RngStates | None = None
    rng_at_first_fetch: RngStates | None = None
    """Most samplers shuffle in the first fetch, not in ``iter()``."""
    rng_at_last_fetch: RngStates | None = None
    rng_ahead: tuple[RngStates, ...] = ()
    """There is one for each fetch that ``even_batches`` had made ahead."""
    rng_now: RngStates | None = None
    """This holds only the loader's own generators. The global generators are in ``ResumeState.rng``."""
    workers_rng_at_start: WorkersRng = _EMPTY
    """The generators and epoch counters that persistent workers had when this pass began."""
    workers_rng_at_end: WorkersRng = _EMPTY
    """The ones that they begin the next pass with, if this one is over."""
    run_seed: int | None = None
    """With ``seed_batches``, the seeds of all batches are derived from this."""

    # What a resume is checked against
    fingerprint: str | None = None
    """A hash of the last batch's indices, or for a stream of its values."""
    unhashed: object = None
    """The indices or values wait here until a checkpoint needs their hash. This field is never stored."""
    first_fingerprints: tuple[str, ...] = ()
    """The fingerprints of this pass's first few batches."""
    run_fingerprints: tuple[str, ...] = ()
    """The fingerprints of the first few batches of the run's first pass."""
    reordered: tuple[str, ...] = ()
    counting: tuple[str, ...] = ()
    """These name two kinds of attribute that may affect the next pass, and are not restored; see ``HiddenState``."""

    @property
    def trained(self) -> int:
        """How many batches the loop is done with."""
        return self.fetched - self.prefetched

    @property
    def has_details(self) -> bool:
        return self.state_kind is not None

    @property
    def kind_to_load(self) -> StateKind:
        """Whose state :attr:`state` is."""
        if self.state is None:
            return StateKind.NONE
        return StateKind.STREAM if self.state_kind is StateKind.STREAM else StateKind.LOADER

    def for_other_batches(self) -> Position:
        """Return this position without what holds only for the very batches that the loader gave."""
        state = self.state
        return self._replace(
            adapted=True,
            state=None if state is None or state.trained_since is None else state._replace(made={}),
            rng_at_last_fetch=None,
            rng_ahead=(),
            workers_rng_at_start=_only_counters(self.workers_rng_at_start),
            workers_rng_at_end=_only_counters(self.workers_rng_at_end),
            fingerprint=None,
            first_fingerprints=(),
            run_fingerprints=(),
        )

    def for_another_rank(self) -> Position:
        """Return what another rank can use: the counts, and the loader's own generators, which give a shared order."""
        return self.for_other_batches()._replace(
            rng_at_worker_start=without_global(self.rng_at_worker_start),
            rng_at_iter=without_global(self.rng_at_iter),
            rng_at_first_fetch=without_global(self.rng_at_first_fetch),
            rng_now=without_global(self.rng_now),
        )


def _only_counters(by_path: WorkersRng) -> WorkersRng:
    """Leave out the generators, which would give two ranks the same random numbers."""

    def counters(states: RngStates) -> RngStates:
        return {path: value for path, value in (without_global(states) or {}).items() if type(value) is int}

    return {path: workers and list(map(counters, workers)) for path, workers in by_path.items()}
