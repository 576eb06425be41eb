"""Defines the counters that say where a training loop stands."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class NextAction(Enum):
    """Names what the loop does next."""

    EPOCH_START = auto()
    BATCH = auto()
    VALIDATION = auto()
    """A batch has ended, and validation follows if it is due."""
    AFTER_VALIDATION = auto()
    """The rest of a batch's end: plateau schedulers that step with each batch, and the loggers' step."""
    PLATEAU_SCHEDULERS = auto()
    """An epoch has been counted as done, and its plateau schedulers have yet to step."""


@dataclass(slots=True)
class Counters:
    """Says where the loop stands. Never change one: it is not frozen only because every step makes one."""

    stage: NextAction
    epoch: int
    batch: int
    """How many of this epoch's batches are done."""
    total_batches: int
    logger_step: int
    is_last_batch: bool
    """The epoch has no more batches."""

    @property
    def in_epoch(self) -> bool:
        return self.stage not in (NextAction.EPOCH_START, NextAction.PLATEAU_SCHEDULERS)

    @property
    def pass_ended(self) -> bool:
        """Whether the loaders' latest pass will be asked for no more. That of epoch 0 begins before the epoch does."""
        return self.is_last_batch if self.in_epoch else self.epoch > 0
