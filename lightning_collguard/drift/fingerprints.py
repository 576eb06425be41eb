"""Define what each rank tells the leader about the things that should be equal on all ranks."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from msgspec import field

from lightning_collguard._internals.protocol.messages import Message
from lightning_collguard._internals.utils.text import Spans

BATCHES_COMPARED = 3
LEARNING_RATE = "the learning rate"
STEP_COUNT = "the optimizer's step count"
_ROW = struct.Struct("<fffB")


class UpdateRole(IntEnum):
    """What becomes of a parameter in an update."""

    UNTRAINED = 0
    """The parameter is frozen, or belongs to another optimizer."""
    TRAINED = 1
    UNREDUCED = 2
    """The parameter is trained, but was unfrozen or replaced after DDP had chosen the gradients to reduce."""


class Moment(IntEnum):
    """The weights are sampled at these points between two updates, ahead of the check itself."""

    AFTER_UPDATE = 0
    BETWEEN_BATCHES = 1
    """The loop has finished with one batch, and does not have the next yet."""


class Summary(NamedTuple):
    """One parameter in a few numbers."""

    total: float
    half_total: float
    """The sum of the first half. A softmax layer's gradients add up to zero, so ``total`` alone can stay equal."""
    norm: float
    role: int


def pack(summaries: Iterable[Summary]) -> bytes:
    """Return ``summaries`` as bytes, which unlike JSON can hold NaN."""
    return b"".join(_ROW.pack(*each) for each in summaries)


def unpack(data: bytes) -> list[Summary]:
    """Undo :func:`pack`. Malformed data gives no summaries."""
    return [] if len(data) % _ROW.size else [Summary(*row) for row in _ROW.iter_unpack(data)]


def row(data: bytes, index: int) -> bytes:
    """Return the bytes of one of the summaries in ``data``."""
    return data[index * _ROW.size : (index + 1) * _ROW.size]


class Check(Message, frozen=True):
    """An optimizer's weights and settings at one point of training."""

    updates: int
    """How many updates the optimizer had made in this process."""
    at_epoch_end: bool = False
    """The check was taken after an epoch's last update, and not just before the next update."""
    step: int = 0
    """The step as the user counts it."""
    batches: int = 0
    """How many batches had gone into those updates."""
    settings: dict[str, float] = field(default_factory=dict)
    weights: bytes = b""
    """One packed :class:`Summary` for each of the series' parameters."""
    samples: dict[Moment, bytes] = field(default_factory=dict)
    """These are the weights at earlier moments since the last update. A value is empty where it equals ``weights``."""
    after_load: bool = False
    bypassed: bool = False
    """DDP has seen no forward pass with gradients or, under manual optimization, an update had no manual_backward."""


class Series(Message, frozen=True):
    """The latest checks of one optimizer."""

    name: str
    """This name is the same on all ranks that train the same model."""
    members: Spans
    """The ranks whose settings should be equal."""
    part: int = 0
    """Members with the same value hold the same part of the model, so their weights should be equal too."""
    parameters: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    monitored: str = ""
    """The logged key that a Trainer's ``ReduceLROnPlateau`` follows."""
    in_trainer: bool = False
    is_manual: bool = False
    """The Trainer's module has switched automatic optimization off."""
    follows_loss: bool = False
    """The optimizer chooses its step by the loss that its closure returns, as LBFGS does."""
    data_rank: int = 0
    """The rank's place among the data-parallel ranks."""
    batches: tuple[int, ...] = ()
    """Digests of the first batches."""


class SyncedKeys(Message, frozen=True):
    """The keys that ``self.log(..., sync_dist=True)`` has reduced in a Trainer call, up to one reduction."""

    point: str
    """Names that reduction. Ranks that give the same name were in it together."""
    step: int = 0
    recent: tuple[str, ...] = ()
    """The key of each of the last reductions."""
    totals: dict[str, int] = field(default_factory=dict)
    """How often each key has been reduced."""


class Fingerprints(Message, frozen=True):
    """Everything that a rank has to compare. It changes rarely, and is sent only when it has."""

    version: int = 0
    series: tuple[Series, ...] = ()
    keys: tuple[SyncedKeys, ...] = ()
