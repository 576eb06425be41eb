"""Defines ``ResumeState``: the loop's counters, each loader's position and the generators, for one rank."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from lightning_collguard.resume.counters import Counters
from lightning_collguard.resume.position import Position
from lightning_collguard.resume.rng import RngStates, reseeded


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
