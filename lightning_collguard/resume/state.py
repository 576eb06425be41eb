"""What ``ExactResume`` keeps in a checkpoint, and how it is read back for a job that may have changed."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import torch

from lightning_collguard.compat.fit_loop import Counters
from lightning_collguard.resume import serialization
from lightning_collguard.resume.rng import RngStates

T = TypeVar("T")

KEY = "collguard_resume"
FORMAT = 1


@dataclass(frozen=True)
class Position:
    """Where one loader stands in its pass."""

    count: int = 0
    """Batches fetched."""
    pending: bool = False
    """The last of them has been prefetched, and not trained on."""
    ended: bool = False
    length: int | None = None
    batch_size: int | None = None
    workers: int | None = None
    birth: RngStates | None = None
    """Before persistent workers were started, where that was in an earlier pass."""
    opening: RngStates | None = None
    """Before ``iter()``."""
    first: RngStates | None = None
    """Before the first fetch, which is when most samplers shuffle."""
    before: RngStates | None = None
    """Before the last fetch."""
    now: RngStates | None = None
    fingerprint: str | None = None
    """Of the last batch's indices, or for a stream its values."""
    state: bytes | None = None
    """The loader's packed ``state_dict()``, after ``state_at`` batches."""
    state_at: int = 0
    state_is_prior: bool = False
    """The state is that from before the previous pass's last fetch."""


@dataclass(frozen=True)
class ResumeState:
    """Where one rank stands."""

    counters: Counters
    positions: list[Position] = field(default_factory=list)
    draws: RngStates | None = None
    made_in: int | None = None
    """The epoch in which ``train_dataloader()`` was last called."""
    made_with: RngStates | None = None
    cycled: list[bool] = field(default_factory=list)
    """Which loaders of a ``max_size_cycle`` have come to their end once."""
    validation_workers: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    """What plateau schedulers and monitoring callbacks will read before the next batch."""
    unsaved: list[str] = field(default_factory=list)
    """The checkpoint callbacks that have yet to save at this step."""
    flaws: list[str] = field(default_factory=list)

    def borrowed(self) -> ResumeState:
        """For a rank that has no bookmark of its own: the counts, and the draws that decide a shared order."""
        kept = [
            replace(p, before=None, fingerprint=None, state=None, state_at=0, now=_own(p.now)) for p in self.positions
        ]
        kept = [replace(p, birth=_own(p.birth), opening=_own(p.opening), first=_own(p.first)) for p in kept]
        return replace(self, positions=kept, draws=None, made_with=None)


def encode(bookmark: ResumeState) -> bytes:
    try:
        return _pack(bookmark)
    except serialization.TooLargeError as error:
        positions = [replace(position, state=None, state_at=0) for position in bookmark.positions]
        flaws = [*bookmark.flaws, f"the loaders' states could not be kept for each rank: {error}"]
        return _pack(replace(bookmark, positions=positions, flaws=flaws))


def _pack(bookmark: ResumeState) -> bytes:
    parts = {"counters": vars(bookmark.counters), "positions": [vars(position) for position in bookmark.positions]}
    return serialization.pack({**vars(bookmark), **parts})


def entry(by_rank: dict[int, bytes], world: int) -> dict[str, Any]:
    """Only tensors and plain values, so that the checkpoint loads with ``weights_only`` and without this package."""
    ranks = {rank: torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in sorted(by_rank.items())}
    return {"format": FORMAT, "world_size": world, "exact": len(ranks) == world, "ranks": ranks}


@dataclass(frozen=True)
class Stored:
    """A checkpoint's entry."""

    world: int
    ranks: dict[int, Any]

    @classmethod
    def read(cls, content: Any) -> Stored:
        """Raises ``ValueError``, naming the cause."""
        if not isinstance(content, dict) or type(content.get("format")) is not int:
            raise ValueError("it is damaged")
        if content["format"] > FORMAT:
            raise ValueError(f"it has format {content['format']}, from a later lightning_collguard; upgrade to read it")
        if (
            type(content.get("world_size")) is not int
            or not isinstance(content.get("ranks"), dict)
            or not content["ranks"]
        ):
            raise ValueError("it is damaged")
        return cls(content["world_size"], content["ranks"])

    def bookmark(self, rank: int) -> ResumeState:
        try:
            raw = serialization.unpack(self.ranks[rank].cpu().numpy().tobytes())
            parts = {
                "counters": _make(Counters, raw["counters"]),
                "positions": [_make(Position, p) for p in raw["positions"]],
            }
            return _make(ResumeState, {**raw, **parts})
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"it is damaged ({error})") from None


def _make(cls: type[T], raw: dict[str, Any]) -> T:
    return cls(**{each.name: raw[each.name] for each in fields(cls) if each.name in raw})  # type: ignore[arg-type]


def _own(draws: RngStates | None) -> RngStates | None:
    """Without the global generators, which would give every rank the same dropout."""
    return draws and {path: state for path, state in draws.items() if "." in path}
