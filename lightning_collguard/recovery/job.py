"""What the supervisor needs to know of a training loop, be it a Trainer's or one written with Fabric."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch.distributed as dist
from torch.nn import Module
from torch.optim import Optimizer

from lightning_collguard.compat import process_groups
from lightning_collguard.monitor.session import is_parallel

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

    from lightning_collguard.monitor.session import AnyStrategy

StateDict = dict[str, Any]


class Place(NamedTuple):
    """Where a loop stood at a boundary."""

    step: int
    position: Callable[[], bytes]
    """Returns this rank's place in its data, and its generators. Any thread may call it, at any later time."""
    counters: Any = None
    """Whatever else the job wants back in :meth:`Job.build_checkpoint`."""


@dataclass(frozen=True)
class Contents:
    """The parts of a rescued checkpoint. Modules and optimizers have the names that the job gave them."""

    place: Place
    modules: Mapping[str, StateDict]
    optimizers: Mapping[str, StateDict]
    values: Mapping[str, Any]
    """What each of :meth:`Job.sources` gave at the boundary."""
    scaler: StateDict
    """The state of the gradient scaler; empty without one."""
    positions: Mapping[int, bytes]
    """By rank. A rank that took no part in the rescue is missing."""


class Job(Protocol):
    """A training loop. Unless a method says otherwise, it may be called from any thread, and calls no collective."""

    @property
    def strategy(self) -> AnyStrategy: ...

    @property
    def loggers(self) -> Sequence[Logger]: ...

    @property
    def step(self) -> int:
        """The number of steps since training began."""

    @property
    def is_validating(self) -> bool: ...

    def describe_batch(self) -> str:
        """Name the batch that is being trained on, as in ``batch 17 of epoch 2``."""

    def modules(self) -> Mapping[str, Module]: ...

    def wrapped_modules(self) -> Sequence[Module]:
        """Return the modules as the strategy has wrapped them."""

    def optimizers(self) -> Mapping[str, Optimizer]: ...

    def module_state(self, module: Module) -> StateDict:
        """Return the state dict of a module that is not sharded, as an ordinary checkpoint has it."""

    def sources(self) -> Mapping[str, Callable[[], object]]:
        """Return a function for each other part of the state, such as a scheduler, by a name that users know."""

    def place_after_update(self, *, all_optimizers: bool) -> Place | None:
        """Return the next boundary's place, in a step that has made an update; ``None`` if more of them may follow.

        Args:
            all_optimizers: Each optimizer has made one.
        """

    def place_after_batch(self) -> Place:
        """Return the place that the next boundary will have, if the step draws no more random numbers."""

    def sources_due(self) -> set[str]:
        """Return the sources that are known to change between this step's updates and its end."""

    def save(self, path: str) -> None:
        """Save an ordinary checkpoint. Every rank calls this, on the training thread. It ends with a barrier."""

    def build_checkpoint(self, contents: Contents) -> StateDict:
        """Return the checkpoint as a single file holds it."""

    def take_sharded_part(self, checkpoint: StateDict) -> StateDict:
        """Remove modules and optimizers from ``checkpoint``, and return them under a sharded checkpoint's keys."""


class Ranks:
    """The job's ranks, and the two collectives that starting and saving need."""

    def __init__(self, strategy: AnyStrategy) -> None:
        together = is_parallel(strategy) and process_groups.initialized()
        self.rank = dist.get_rank() if together else 0
        self.size = dist.get_world_size() if together else 1

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's ``value``, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any, source: int) -> Any:
        """Return the ``value`` of rank ``source``."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, source)
        return values[0]
