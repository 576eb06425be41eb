"""Defines what a checkpoint holds about a pass beyond the first release's fields. It has a version of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from lightning_collguard.resume.rng import RngStates, without_global

VERSION = 1

Carried = list[RngStates]
"""For each persistent worker of one ``DataLoader``: its epoch counters, and the generators that it has used."""


class StateKind(Enum):
    """Whose ``state_dict()`` a pass is resumed from."""

    NONE = "none"
    """Nobody's: batches are skipped from the start of the pass."""
    LOADER = "loader"
    STREAM = "stream"
    """That of a Hugging Face stream, in each process that iterates over it."""


@dataclass(frozen=True)
class PassDetails:
    """The names of the fields are the stored keys. Each dict has the paths of the loader's ``DataLoader``s as keys."""

    epoch: int = 0
    cycle: int = 0
    """How many passes had begun before this one in its epoch."""
    run_seed: int | None = None
    """With ``seed_batches``: what the seeds of all batches are derived from."""
    state_kind: StateKind = StateKind.NONE
    first_fingerprints: list[str] = field(default_factory=list)
    """Those of the first few batches."""
    run_fingerprints: list[str] = field(default_factory=list)
    """The same for the run's first pass."""
    reordered: list[str] = field(default_factory=list)
    counting: list[str] = field(default_factory=list)
    """Two kinds of attribute that may carry something into the next pass, and are not restored; see ``HiddenState``."""
    made: dict[str, list[int]] = field(default_factory=dict)
    """How many batches each worker had made, prefetched ones included, when the loader's state was taken."""
    carried_in: dict[str, Carried | None] = field(default_factory=dict)
    """What persistent workers brought into the pass; ``None`` if they did not say."""
    carried_out: dict[str, Carried | None] = field(default_factory=dict)
    """What they take into the next one, if this one is over."""
    rng_ahead: list[RngStates] = field(default_factory=list)
    """The generators before each fetch that ``even_batches`` had made ahead."""
    batches_since_shared_state: int | None = None
    """Only for a state that holds for every rank, as litdata's does: how many batches were trained on after it."""
    adapted: bool = False
    """The position was worked out from another rank's, or for a loader that has changed."""

    def without_contents(self) -> PassDetails:
        """Return these details without what holds only for the very batches that the loader gave."""
        return replace(
            self,
            first_fingerprints=[],
            run_fingerprints=[],
            made={},
            carried_in=_only_counters(self.carried_in),
            carried_out=_only_counters(self.carried_out),
            rng_ahead=[],
            adapted=True,
        )

    def to_stored(self) -> dict[str, object]:
        """Return the details as plain data."""
        return {"version": VERSION, **vars(self), "state_kind": self.state_kind.value}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> PassDetails:
        """Read what :meth:`to_stored` returned. Raises ``ValueError`` if a later release wrote it."""
        if stored["version"] > VERSION:
            raise ValueError("it is from a later lightning_collguard; upgrade to read it")
        known = {name: value for name, value in stored.items() if name in cls.__dataclass_fields__}
        return cls(**{**known, "state_kind": StateKind(stored["state_kind"])})


def _only_counters(by_path: Mapping[str, Carried | None]) -> dict[str, Carried | None]:
    """Leave out the generators, which would give two ranks the same random numbers."""

    def counters(states: RngStates) -> RngStates:
        return {path: value for path, value in (without_global(states) or {}).items() if type(value) is int}

    return {path: carried and list(map(counters, carried)) for path, carried in by_path.items()}
