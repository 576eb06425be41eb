"""Defines ``ResumeState``: the loop's counters, each loader's position and the generators, for one rank."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from lightning_collguard.resume.position import Position
from lightning_collguard.resume.rng import RngStates, reseeded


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


@dataclass(frozen=True)
class ResumeState:
    """Holds all that one rank needs to go on from a checkpoint."""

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
    validation_setup: dict[str, Any] | None = None
    """The ``epoch`` and the ``rng`` of the last call of ``val_dataloader()``, and Lightning's ``reloaded_in``.

    It is empty if there has been no such call, and ``None`` if that is not known.
    """
    rng_at_epoch_start: list[RngStates] = field(default_factory=list)
    """The global generators and then each loader's own, as ``on_train_epoch_start`` found them."""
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
    """Once training has ended, this holds the ``epoch``, the generators (``rng``) and the ``working`` state."""

    def for_another_rank(self, rank: int) -> ResumeState:
        """Return what a rank with no state of its own can use: the counts, and the generators of a shared order.

        The global generators get a seed of that rank's own, because a copy would give two ranks the same dropout.
        """
        positions = [position.for_another_rank() for position in self.positions]
        at_end = self.at_end and {**self.at_end, "rng": reseeded(self.at_end["rng"], rank)}
        working = {name: value for name, value in self.working.items() if name != "generators"}
        return replace(self, positions=positions, rng=reseeded(self.rng, rank), at_end=at_end, working=working)
