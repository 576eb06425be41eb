"""Defines what ``ExactResume`` keeps in a checkpoint, and writes and reads it in format 1."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from lightning_collguard.resume import serialization
from lightning_collguard.resume.counters import Counters, Stage
from lightning_collguard.resume.position import PassDetails
from lightning_collguard.resume.rng import RngStates, reseeded, without_global

KEY = "collguard_resume"
"""The checkpoint's entry."""
FORMAT = 1

# Each table maps a stored key to the field that it fills. Released checkpoints hold these keys, so they never change.
STATE_KEYS = {
    "counters": "counters",
    "positions": "positions",
    "draws": "rng",
    "made_in": "loader_setup_epoch",
    "made_with": "rng_at_loader_setup",
    "cycled": "cycled",
    "validation_workers": "validation_workers_alive",
    "metrics": "metrics",
    "unsaved": "unsaved_checkpointers",
    "flaws": "inexact_reasons",
    "idle": "idle_passes",
    "opening": "opening_passes",
    "working": "working",
    "ended": "at_end",
}
_LATER_KEYS = ("idle", "opening", "working", "ended")
"""The first release lacked these. They are stored only if they say something."""
COUNTER_KEYS = {
    "stage": "stage",
    "epoch": "epoch",
    "batch": "batch",
    "total": "total_batches",
    "logged": "logger_step",
    "last": "is_last_batch",
}
POSITION_KEYS = {
    "count": "fetched",
    "pending": "prefetched",
    "ended": "ended",
    "length": "length",
    "batch_size": "batch_size",
    "workers": "workers",
    "birth": "rng_at_worker_start",
    "opening": "rng_at_iter",
    "first": "rng_at_first_fetch",
    "before": "rng_at_last_fetch",
    "now": "rng_now",
    "fingerprint": "fingerprint",
    "state": "state",
    "state_at": "state_at",
    "state_is_prior": "state_is_from_previous_pass",
    "details": "details",
}
STAGE_VALUES = {
    "epoch": Stage.EPOCH_START,
    "batch": Stage.BATCH,
    "validation": Stage.VALIDATION,
    "validated": Stage.AFTER_VALIDATION,
    "close": Stage.PLATEAU_SCHEDULERS,
}
_STORED_STAGES = {stage: value for value, stage in STAGE_VALUES.items()}


class LoaderShape(NamedTuple):
    """What must stay the same for a count of batches to mean the same samples. ``None``: unknown, or irrelevant."""

    length: int | None
    """The dataset's."""
    batch_size: int | None
    workers: int | None
    """Only for a stream, whose order depends on it."""


@dataclass(frozen=True)
class Position:
    """Where one loader stands in its pass. Each ``rng_`` field holds the generators' states just before that event."""

    fetched: int = 0
    """How many batches the pass has yielded."""
    prefetched: bool = False
    """The last of them was fetched ahead, and has not been trained on."""
    ended: bool = False
    """The pass has raised ``StopIteration``."""
    length: int | None = None
    batch_size: int | None = None
    workers: int | None = None
    rng_at_worker_start: RngStates | None = None
    """Only for persistent workers that were started in an earlier pass."""
    rng_at_iter: RngStates | None = None
    rng_at_first_fetch: RngStates | None = None
    """Most samplers shuffle in the first fetch, not in ``iter()``."""
    rng_at_last_fetch: RngStates | None = None
    rng_now: RngStates | None = None
    """The loader's own generators. The global ones are in :attr:`ResumeState.rng`."""
    fingerprint: str | None = None
    """A digest of the last batch's indices, or for a stream of its values."""
    state: bytes | None = None
    """The loader's packed ``state_dict()``, taken after ``state_at`` batches."""
    state_at: int = 0
    state_is_from_previous_pass: bool = False
    """The state was taken before the previous pass's last fetch, so that fetch must be made again first."""
    details: PassDetails | None = None
    """``None`` in the first release's checkpoints, and where only Lightning's counters are known."""

    @property
    def shape(self) -> LoaderShape:
        return LoaderShape(self.length, self.batch_size, self.workers)

    def without_contents(self) -> Position:
        """Return this position without what holds only for the very batches that the loader gave."""
        details = self.details and self.details.without_contents()
        position = replace(self, rng_at_last_fetch=None, fingerprint=None, details=details)
        state_is_shared = details is not None and details.batches_since_shared_state is not None
        return position if state_is_shared else replace(position, state=None, state_at=0)


@dataclass(frozen=True)
class ResumeState:
    """All that one rank needs to go on from a checkpoint."""

    counters: Counters
    positions: list[Position] = field(default_factory=list)
    """One for each training loader."""
    rng: RngStates | None = None
    """The global generators, and the device's."""
    loader_setup_epoch: int | None = None
    """The epoch in which ``train_dataloader()`` was last called."""
    rng_at_loader_setup: RngStates | None = None
    cycled: list[bool] = field(default_factory=list)
    """Which loaders of a ``max_size_cycle`` have come to their end once."""
    validation_workers_alive: bool = False
    """A validation loader's persistent workers have been started."""
    metrics: dict[str, float] = field(default_factory=dict)
    """``callback_metrics``, in the checkpoints that have no :attr:`working`."""
    unsaved_checkpointers: list[str] = field(default_factory=list)
    """The ``state_key`` of each checkpoint callback that has yet to save at this step."""
    inexact_reasons: list[str] = field(default_factory=list)
    """Why a resume from here will not be exact, for the warning that it gives."""
    idle_passes: int = 0
    """How many of a ``ResumableLoader``'s passes trained nothing. ``counters.epoch`` includes them."""
    opening_passes: tuple[int, int] = (0, 0)
    """How many of those came between ``recover`` and the first step: before ``loader.epoch`` was read, and after."""
    working: dict[str, Any] = field(default_factory=dict)
    """Logged values, metrics and so on: see ``WorkingState``."""
    at_end: dict[str, Any] | None = None
    """If training has ended: the ``epoch``, the generators (``rng``) and the ``working`` state as they were then."""

    def for_another_rank(self, rank: int) -> ResumeState:
        """Return what a rank with no state of its own can use: the counts, and the generators of a shared order.

        The global generators get a seed of that rank's own, because a copy would give two ranks the same dropout.
        """
        positions = [
            replace(
                position.without_contents(),
                rng_at_worker_start=without_global(position.rng_at_worker_start),
                rng_at_iter=without_global(position.rng_at_iter),
                rng_at_first_fetch=without_global(position.rng_at_first_fetch),
                rng_now=without_global(position.rng_now),
            )
            for position in self.positions
        ]
        at_end = self.at_end and {**self.at_end, "rng": reseeded(self.at_end["rng"], rank)}
        return replace(self, positions=positions, rng=reseeded(self.rng, rank), at_end=at_end)


def encode(state: ResumeState) -> bytes:
    """Return one rank's state as bytes. If it is over the size limit, the loaders' own states are left out."""
    try:
        return serialization.pack(_to_stored(state))
    except serialization.TooLargeError as error:
        positions = [replace(position, state=None, state_at=0) for position in state.positions]
        reasons = [*state.inexact_reasons, f"the loaders' states could not be kept for each rank: {error}"]
        return serialization.pack(_to_stored(replace(state, positions=positions, inexact_reasons=reasons)))


def make_entry(encoded_by_rank: Mapping[int, bytes], world_size: int) -> dict[str, object]:
    """Return the checkpoint's entry.

    It holds only tensors and plain values, so that the checkpoint loads with ``weights_only`` and without this package.
    """
    ranks = {
        rank: torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in sorted(encoded_by_rank.items())
    }
    return {"format": FORMAT, "world_size": world_size, "exact": len(ranks) == world_size, "ranks": ranks}


@dataclass(frozen=True)
class Entry:
    """A checkpoint's entry, as read. A rank's state is unpacked only when it is asked for."""

    world_size: int
    ranks: dict[int, torch.Tensor]

    @classmethod
    def read(cls, content: object) -> Entry:
        """Check what :func:`make_entry` returned. Raises ``ValueError``, naming the cause, if it cannot be used."""
        if not isinstance(content, dict) or type(content.get("format")) is not int:
            raise ValueError("it is damaged")
        if content["format"] > FORMAT:
            raise ValueError(f"it has format {content['format']}, from a later lightning_collguard; upgrade to read it")
        world_size, ranks = content.get("world_size"), content.get("ranks")
        if type(world_size) is not int or not isinstance(ranks, dict) or not ranks:
            raise ValueError("it is damaged")
        return cls(world_size, ranks)

    def state_of(self, rank: int) -> ResumeState:
        """Return the state that ``rank`` saved. Raises ``ValueError``, naming the cause, if it cannot be used."""
        try:
            return _from_stored(serialization.unpack(self.ranks[rank].cpu().numpy().tobytes()))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"it is damaged ({error})") from None


def _to_stored(state: ResumeState) -> dict[str, object]:
    counters = _by_key(state.counters, COUNTER_KEYS)
    counters["stage"] = _STORED_STAGES[state.counters.stage]
    stored = _by_key(state, STATE_KEYS)
    stored = {
        key: value for key, value in stored.items() if key not in _LATER_KEYS or value not in (0, (0, 0), {}, None)
    }
    stored["counters"] = counters
    stored["positions"] = [_position_to_stored(position) for position in state.positions]
    return stored


def _position_to_stored(position: Position) -> dict[str, object]:
    stored = _by_key(position, POSITION_KEYS)
    if position.details is None:
        del stored["details"]
    else:
        stored["details"] = position.details.to_stored()
    return stored


def _position_from_stored(stored: Mapping[str, Any]) -> Position:
    fields = _by_field(stored, POSITION_KEYS)
    if "details" in fields:
        fields["details"] = PassDetails.from_stored(fields["details"])
    return Position(**fields)


def _from_stored(stored: Mapping[str, Any]) -> ResumeState:
    counters = _by_field(stored["counters"], COUNTER_KEYS)
    counters["stage"] = STAGE_VALUES[counters["stage"]]
    fields = _by_field(stored, STATE_KEYS)
    fields["counters"] = Counters(**counters)
    fields["positions"] = [_position_from_stored(position) for position in stored["positions"]]
    return ResumeState(**fields)


def _by_key(record: object, keys: Mapping[str, str]) -> dict[str, object]:
    return {key: getattr(record, name) for key, name in keys.items()}


def _by_field(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the stored values by field. Unknown keys are ignored, so that later releases can add some."""
    return {name: stored[key] for key, name in keys.items() if key in stored}
