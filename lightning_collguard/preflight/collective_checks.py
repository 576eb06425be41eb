"""Timed collectives and sends on the world and on the groups of a mesh."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

BULK = 4 * 2**20
"""Bytes in a timed operation."""


def parse_mesh(text: str) -> dict[str, int]:
    """``2x4``, ``2,4`` or ``dp=2,tp=4``, outermost first. Raises ``ValueError``."""
    mesh: dict[str, int] = {}
    for index, part in enumerate(re.split(r",|(?<=\d)\s*[xX]", text)):
        match = re.fullmatch(r"\s*(?:(\w+)\s*=\s*)?([1-9]\d*)\s*", part)
        if not match or match[1] in (*mesh, "world"):
            raise ValueError(f"--mesh takes sizes such as 2x4 or dp=2,tp=4, with no name twice; got {text!r}")
        mesh[match[1] or f"dimension {index}"] = int(match[2])
    return mesh


def groups_of(mesh: Mapping[str, int], world: int) -> dict[str, list[list[int]]]:
    """The world, and each dimension's groups, laid out as ``init_device_mesh`` does."""
    if mesh and math.prod(mesh.values()) != world:
        raise ValueError(
            f"the mesh {'x'.join(map(str, mesh.values()))} has "
            f"{math.prod(mesh.values())} ranks, and the job has {world}"
        )
    found = {"world": [list(range(world))]}
    for axis, (name, size) in enumerate(mesh.items()):
        if size > 1:
            found[name] = np.moveaxis(np.arange(world).reshape(*mesh.values()), axis, -1).reshape(-1, size).tolist()
    return found


class CollectiveCheck:
    """One rank's part in one dimension's groups. Another thread may read how far it has got."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.doing = "connecting"
        self.seconds: dict[str, float] = {}

    def run(self, layout: list[list[int]], patience: float, connect: Callable[[timedelta], None] | None) -> None:
        """``connect`` makes the world's group. torch's timeout is the longer, since on NCCL it ends the process."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        timeout = timedelta(seconds=10 * patience + 60)
        if connect is not None:
            connect(timeout)
        made = [None] if connect else [dist.new_group(ranks, timeout=timeout) for ranks in layout]
        group, ranks = next(
            (group, ranks) for group, ranks in zip(made, layout, strict=True) if dist.get_rank() in ranks
        )
        for self.doing, operation in self._operations(group, ranks):  # noqa: B020
            operation(1)  # the first of each kind connects
            started = time.perf_counter()
            operation(BULK // 4)
            self.seconds[self.doing] = time.perf_counter() - started

    def _operations(self, group: Any, ranks: list[int]) -> Iterator[tuple[str, Callable[[int], None]]]:
        place, size = ranks.index(dist.get_rank()), len(ranks)

        def filled(value: float, count: int) -> torch.Tensor:
            return torch.full((count,), float(value), device=self._device)

        def expect(tensor: torch.Tensor, value: float) -> None:
            if not bool((tensor == value).all()):
                raise ArithmeticError("it gave a wrong result")

        def all_reduce(count: int) -> None:
            dist.all_reduce(tensor := filled(1, count), group=group)
            expect(tensor, size)

        def broadcast(count: int) -> None:
            dist.broadcast(tensor := filled(place, count), ranks[-1], group=group)
            expect(tensor, size - 1)

        def all_gather(count: int) -> None:
            parts = [filled(-1, -(-count // size)) for _ in ranks]
            dist.all_gather(parts, filled(place, len(parts[0])), group=group)
            expect(torch.stack(parts) - torch.arange(size, device=self._device)[:, None], 0)

        def ring(count: int) -> None:
            received = filled(-1, count)
            send = dist.P2POp(dist.isend, filled(place, count), ranks[(place + 1) % size], group)
            for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, ranks[place - 1], group)]):
                work.wait()
            expect(received, (place - 1) % size)

        yield from (("all_reduce", all_reduce), ("broadcast", broadcast), ("all_gather", all_gather))
        if size > 1:
            yield "send/recv", ring
