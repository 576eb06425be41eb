"""Writes each rank's ``ResumeState`` into a checkpoint's entry in format 1, and reads it back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch

from lightning_collguard.resume import serialization
from lightning_collguard.resume.position import LoaderShape, LoaderState, Position, StateKind
from lightning_collguard.resume.state import Counters, NextAction, ResumeState

KEY = "collguard_resume"
"""The name of the checkpoint's entry."""
FORMAT = 1
DETAILS_VERSION = 1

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
    "validation_made": "validation_setup",
    "epoch_draws": "rng_at_epoch_start",
}
_LATER_KEYS = ("idle", "opening", "working", "ended", "validation_made", "epoch_draws")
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
    "length": "shape.length",
    "batch_size": "shape.batch_size",
    "workers": "shape.workers",
    "birth": "rng_at_worker_start",
    "opening": "rng_at_iter",
    "first": "rng_at_first_fetch",
    "before": "rng_at_last_fetch",
    "now": "rng_now",
    "fingerprint": "fingerprint",
    "state": "state.value",
    "state_at": "state.batches",
    "state_is_prior": "state.is_from_previous_pass",
}
DETAIL_KEYS = {
    "epoch": "epoch",
    "cycle": "cycle",
    "run_seed": "run_seed",
    "state_kind": "state_kind",
    "first_fingerprints": "first_fingerprints",
    "run_fingerprints": "run_fingerprints",
    "reordered": "reordered",
    "counting": "counting",
    "made": "state.made",
    "carried_in": "workers_rng_at_start",
    "carried_out": "workers_rng_at_end",
    "rng_ahead": "rng_ahead",
    "batches_since_shared_state": "state.trained_since",
    "adapted": "adapted",
}
"""These lie under a position's ``details``, which has a version of its own. The first release lacked it."""
STAGE_VALUES = {
    "epoch": NextAction.EPOCH_START,
    "batch": NextAction.BATCH,
    "validation": NextAction.VALIDATION,
    "validated": NextAction.AFTER_VALIDATION,
    "close": NextAction.PLATEAU_SCHEDULERS,
}
_STORED_STAGES = {stage: value for value, stage in STAGE_VALUES.items()}
_NO_STATE = LoaderState(None, 0)


def encode(state: ResumeState) -> bytes:
    """Return one rank's state as bytes. If it is over the size limit, the loaders' own states are left out."""
    reasons = list(state.inexact_reasons)
    positions = [_with_packed_state(position, reasons) for position in state.positions]
    try:
        return serialization.pack(_to_stored(state, positions, reasons))
    except serialization.TooLargeError as error:
        reasons.append(f"the loaders' states could not be kept for each rank: {error}")
        return serialization.pack(_to_stored(state, [each._replace(state=None) for each in positions], reasons))


def make_entry(encoded_by_rank: Mapping[int, bytes], world_size: int) -> dict[str, object]:
    """Return the checkpoint's entry.

    It holds only tensors and plain values, so that the checkpoint loads with ``weights_only`` and without this package.
    """
    ranks = {
        rank: torch.frombuffer(bytearray(data), dtype=torch.uint8) for rank, data in sorted(encoded_by_rank.items())
    }
    return {"format": FORMAT, "world_size": world_size, "exact": len(ranks) == world_size, "ranks": ranks}


@dataclass(frozen=True)
class StoredStates:
    """Holds a checkpoint's entry as it was read. A rank's state is unpacked only when it is asked for."""

    world_size: int
    ranks: dict[int, torch.Tensor]

    @classmethod
    def read(cls, content: object) -> StoredStates:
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


def _with_packed_state(position: Position, inexact_reasons: list[str]) -> Position:
    """Pack the loader's own state apart, so that one that cannot be packed is all that is lost."""
    if position.state is None:
        return position
    try:
        return position._replace(state=position.state._replace(value=serialization.pack(position.state.value)))
    except TypeError as error:
        problem = f"held {error}, and only plain data, arrays and tensors can be kept for each rank"
    except serialization.TooLargeError as error:
        problem = f"could not be kept for each rank: {error}"
    if position.kind_to_load is StateKind.LOADER:  # a stream is replayed, which is exact
        inexact_reasons.append(f"a loader's state_dict() {problem}")
    return position._replace(state=None)


def _to_stored(state: ResumeState, positions: list[Position], inexact_reasons: list[str]) -> dict[str, object]:
    defaults = _by_key(ResumeState(state.counters), STATE_KEYS)
    stored = {
        key: value
        for key, value in _by_key(state, STATE_KEYS).items()
        if key not in _LATER_KEYS or value != defaults[key]
    }
    stored["counters"] = {**_by_key(state.counters, COUNTER_KEYS), "stage": _STORED_STAGES[state.counters.stage]}
    stored["positions"] = list(map(_position_to_stored, positions))
    stored["flaws"] = inexact_reasons
    return stored


def _position_to_stored(position: Position) -> dict[str, object]:
    position = position._replace(state=position.state or _NO_STATE)
    stored = _by_key(position, POSITION_KEYS)
    if position.state_kind is not None:
        details = {
            key: list(value) if isinstance(value, tuple) else dict(value) if isinstance(value, Mapping) else value
            for key, value in _by_key(position, DETAIL_KEYS).items()
        }
        stored["details"] = {"version": DETAILS_VERSION, **details, "state_kind": position.state_kind.value}
    return stored


def _from_stored(stored: Mapping[str, Any]) -> ResumeState:
    counters = _by_field(stored["counters"], COUNTER_KEYS)
    counters["stage"] = STAGE_VALUES[counters["stage"]]
    fields = _by_field(stored, STATE_KEYS)
    fields["counters"] = Counters(**counters)
    reasons = fields.setdefault("inexact_reasons", [])
    fields["positions"] = [_position_from_stored(position, reasons) for position in stored["positions"]]
    return ResumeState(**fields)


def _position_from_stored(stored: Mapping[str, Any], inexact_reasons: list[str]) -> Position:
    fields = _by_field(stored, POSITION_KEYS)
    if "details" in stored:
        if stored["details"]["version"] > DETAILS_VERSION:
            raise ValueError("it is from a later lightning_collguard; upgrade to read it")
        for name, value in _by_field(stored["details"], DETAIL_KEYS).items():
            fields[name] = tuple(value) if isinstance(value, list) else value
        fields["state_kind"] = StateKind(fields["state_kind"])
    shape, state = LoaderShape(**_pop_part(fields, "shape.")), _NO_STATE._replace(**_pop_part(fields, "state."))
    position = Position(**fields, shape=shape)
    if state.value is None:
        return position
    try:
        return position._replace(state=state._replace(value=serialization.unpack(state.value)))
    except ValueError as error:
        inexact_reasons.append(f"a loader's saved state cannot be used: {error}")
        return position


def _pop_part(fields: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Take the fields whose names begin with ``prefix`` out of ``fields``, and return them without it."""
    return {name.removeprefix(prefix): fields.pop(name) for name in list(fields) if name.startswith(prefix)}


def _by_key(record: object, keys: Mapping[str, str]) -> dict[str, object]:
    return {key: attrgetter(name)(record) for key, name in keys.items()}


def _by_field(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the stored values by field. Unknown keys are ignored, so that later releases can add some."""
    return {name: stored[key] for key, name in keys.items() if key in stored}
