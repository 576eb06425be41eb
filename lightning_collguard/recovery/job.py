"""Says what the supervisor needs to know of a training loop, be it a Trainer's or one written with Fabric."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.utils.log import log
from lightning_collguard.guarding.monitor.session import is_parallel

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

    from lightning_collguard.guarding.monitor.session import AnyStrategy

KEY = "collguard_recovery"
"""The checkpoint's entry for what an ordinary checkpoint lacks."""
FORMAT = 1

StateDict = dict[str, Any]
WatchHook = Callable[[str], AbstractContextManager[object]]
"""Is entered around each of the user's hooks in a save, with the hook's name."""


class Gradients(Protocol):
    """Knows which gradients a loop that makes its updates by hand has yet to use."""

    def pending_gradients(self) -> tuple[dict[int, Tensor], bool]: ...


class Job(Protocol):
    """Stands for a training loop. Any thread may read its properties."""

    @property
    def updates(self) -> Gradients | None:
        """``None`` under automatic optimization, where no gradient is pending at a safe point."""

    @property
    def strategy(self) -> AnyStrategy: ...

    @property
    def loggers(self) -> Sequence[Logger]: ...

    @property
    def step(self) -> int:
        """The number of steps since training began."""

    @property
    def is_stopping_early(self) -> bool:
        """Whether the run has been told to end for good, before its length. Only the training thread may ask."""

    def describe_batch(self) -> str:
        """Name the batch that is being trained on, as in ``batch 17 of epoch 2``."""

    def modules(self) -> Sequence[Module]:
        """Return the modules, as the strategy has wrapped them."""

    def optimizers(self) -> Sequence[Optimizer]: ...

    def save(self, path: str, extras: StateDict, watch: WatchHook) -> None:
        """Save an ordinary checkpoint, with ``extras`` under :data:`KEY`. Every rank calls this. It has no barrier."""


class Ranks:
    """Gives the two collectives that starting and saving need, and logs messages once for all ranks."""

    def __init__(self, strategy: AnyStrategy) -> None:
        together = is_parallel(strategy) and process_groups.initialized()
        self.rank = dist.get_rank() if together else 0
        self.size = dist.get_world_size() if together else 1
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        """Log ``message`` on rank 0 alone."""
        if self.rank == 0:
            log(message)

    def say_once(self, message: str) -> None:
        """Log ``message`` on rank 0, unless this attempt has done so before."""
        if message not in self._said:
            self._said.add(message)
            self.say(message)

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


def read_entry(checkpoint: StateDict) -> StateDict:
    """Return a checkpoint's entry under :data:`KEY`. Raises ``ValueError`` if a later release has written it."""
    entry: StateDict = checkpoint.get(KEY, {})
    if entry.get("format", FORMAT) > FORMAT:
        raise ValueError("The checkpoint is from a later lightning_collguard; upgrade to read it.")
    return entry
