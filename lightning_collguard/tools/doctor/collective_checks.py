"""Run and time each kind of collective, and a send, in one process group, and check their results."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_collguard.tools.doctor.mesh import Layout

MESSAGE_BYTES = 4 * 2**20
"""The size of a timed operation."""


@dataclass(frozen=True)
class CheckResult:
    """How one rank's :class:`CollectiveCheck` went."""

    doing: str
    """The last operation that it started."""
    seconds: dict[str, float]
    """The duration of each operation that it completed."""
    error: str | None


class CollectiveCheck:
    """One rank's part in checking the groups of one dimension. Every rank must run it.

    ``run`` may hang, so it is called on another thread, and ``result`` says how far it has got.
    """

    def __init__(self, device: torch.device, layout: Layout) -> None:
        self._device = device
        self._layout = layout
        self._doing = "connecting"
        self._seconds: dict[str, float] = {}

    def run(self, timeout: timedelta, init_world: Callable[[timedelta], None] | None = None) -> None:
        """Make the groups with ``timeout``, or the default group with ``init_world``, and time this rank's."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if init_world is not None:
            init_world(timeout)
            groups = [None]
        else:
            groups = [dist.new_group(ranks, timeout=timeout) for ranks in self._layout]  # all ranks make all groups
        own = next(index for index, ranks in enumerate(self._layout) if dist.get_rank() in ranks)
        for name, operation in _Operations(groups[own], self._layout[own], self._device).by_name().items():
            self._doing = name
            operation(1)  # the first operation of each kind sets up connections, which should not be timed
            started = time.perf_counter()
            operation(MESSAGE_BYTES // torch.float32.itemsize)
            self._seconds[name] = time.perf_counter() - started

    def result(self, error: str | None) -> CheckResult:
        """Return what has been done so far, with the ``error`` that ended it."""
        return CheckResult(self._doing, dict(self._seconds), error)


class _Operations:
    """Each method runs one operation on ``count`` floats, and raises ``ArithmeticError`` if the result is wrong."""

    def __init__(self, group: dist.ProcessGroup | None, ranks: list[int], device: torch.device) -> None:
        self._group = group
        self._ranks = ranks
        self._device = device
        self._index = ranks.index(dist.get_rank())
        self._size = len(ranks)

    def by_name(self) -> dict[str, Callable[[int], None]]:
        operations = {"all_reduce": self._all_reduce, "broadcast": self._broadcast, "all_gather": self._all_gather}
        return {**operations, "send/recv": self._send_in_ring} if self._size > 1 else {**operations}

    def _all_reduce(self, count: int) -> None:
        tensor = self._filled(1, count)
        dist.all_reduce(tensor, group=self._group)
        _expect(tensor, self._size)

    def _broadcast(self, count: int) -> None:
        tensor = self._filled(self._index, count)
        dist.broadcast(tensor, self._ranks[-1], group=self._group)
        _expect(tensor, self._size - 1)

    def _all_gather(self, count: int) -> None:
        share = math.ceil(count / self._size)
        parts = [self._filled(-1, share) for _ in self._ranks]
        dist.all_gather(parts, self._filled(self._index, share), group=self._group)
        _expect(torch.stack(parts), torch.arange(self._size, device=self._device)[:, None])

    def _send_in_ring(self, count: int) -> None:
        following, previous = (self._index + 1) % self._size, (self._index - 1) % self._size
        received = self._filled(-1, count)
        send = dist.P2POp(dist.isend, self._filled(self._index, count), self._ranks[following], self._group)
        receive = dist.P2POp(dist.irecv, received, self._ranks[previous], self._group)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        _expect(received, previous)

    def _filled(self, value: float, count: int) -> torch.Tensor:
        return torch.full((count,), float(value), device=self._device)


def _expect(tensor: torch.Tensor, value: float | torch.Tensor) -> None:
    if not bool((tensor == value).all()):
        raise ArithmeticError("it gave a wrong result")
