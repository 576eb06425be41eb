"""Passing each rank's state to rank 0 through the job's store: no collective, and no wait without a bound.

It makes only calls that return at once, so it can share torch's client. A new connection can take seconds.
"""

from __future__ import annotations

import json
import time
import weakref
from typing import Any

import torch.distributed as dist

from lightning_collguard.compat import launchers, process_groups
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import log

_PART = 4 * 2**20
"""Values over 8 MiB reset the store's connection."""
_MOST_PARTS = 256
_LOSS = "cannot pass loader state between ranks, so checkpoints will resume inexactly"
_uses: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


class Exchange:
    """Every rank makes one at the same point of the program, which gives them the same name for it."""

    def __init__(self, purpose: str, *, alone: bool = False) -> None:
        together = not alone and process_groups.initialized()
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if together else (0, 1)
        self._name = ""
        self._said: set[str] = set()
        if self.world > 1:
            uses = _uses.setdefault(process_groups.world(), {})
            uses[purpose] = uses.get(purpose, 0) + 1
            self._name = f"{launchers.restart_count()}/{purpose}/{uses[purpose]}"

    def collect(self, moment: str, data: bytes, patience: float) -> dict[int, bytes]:
        """On rank 0, the data of the ranks that have come to the same ``moment`` in time; elsewhere, only their own."""
        found = {self.rank: data}
        if self.world > 1 and process_groups.initialized():
            tag, deadline = f"{self._name}/{moment}", time.monotonic() + patience
            # On a thread, because no timeout holds on a store whose host has stopped.
            work = (lambda: self._receive(tag, found, deadline)) if self.rank == 0 else (lambda: self._send(tag, data))
            threads.run_with_timeout(_LOSS, work, patience + 1.0)
        return dict(found)

    def say_once(self, key: str, message: str) -> None:
        """Once for the whole job, from the first rank that has cause."""
        if key in self._said:
            return
        self._said.add(key)
        counts: list[int] = []
        if self.world > 1 and process_groups.initialized():
            threads.run_with_timeout(
                _LOSS,
                lambda: counts.append(process_groups.default_store().add(f"collguard/said/{self._name}/{key}", 1)),
                2.0,
            )
        if counts in ([], [1]):
            log(message)

    def _send(self, tag: str, data: bytes) -> None:
        store, starts = process_groups.default_store(), range(0, len(data), _PART)
        for number, start in enumerate(starts):
            store.set(_key(self.rank, number), data[start : start + _PART])
        store.set(_key(self.rank, "head"), json.dumps([tag, len(starts)]))

    def _receive(self, tag: str, found: dict[int, bytes], deadline: float) -> None:
        store, pause = process_groups.default_store(), 0.001
        while True:
            for rank in [rank for rank in range(self.world) if rank not in found]:
                head: Any = json.loads(store.get(_key(rank, "head"))) if store.check([_key(rank, "head")]) else ["", 0]
                if head[0] == tag and head[1] <= _MOST_PARTS:
                    found[rank] = b"".join(store.get(_key(rank, number)) for number in range(head[1]))
            if len(found) == self.world or time.monotonic() + pause >= deadline:
                return
            time.sleep(pause)
            pause = min(2 * pause, 0.1)


def _key(rank: int, part: object) -> str:
    return f"collguard/resume/{rank}/{part}"
