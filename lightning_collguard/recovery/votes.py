"""Lets the ranks decide something together through the job's store, with no collective and no unbounded wait."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec
import torch.distributed as dist

from lightning_collguard._internals.store.client import key
from lightning_collguard.timing import Intervals

V = TypeVar("V")

_ABANDONED = "null"
_FIRST_PAUSE = 5e-5


class Votes:
    """Casts one rank's votes on one series of questions. One thread at a time uses it.

    Args:
        series: The same on each rank, and new in each attempt.
        size: The number of ranks.
    """

    def __init__(self, series: str, size: int) -> None:
        self._series = series
        self._size = size
        self._last_decided: str | None = None

    def key(self, *parts: object) -> str:
        return key("recovery", self._series, *parts)

    def decide(
        self,
        store: dist.Store,
        question: str,
        vote: V,
        combine: Callable[[Sequence[V]], V],
        gives_up: Callable[[], bool],
    ) -> V | None:
        """Post ``vote``, and return all ranks' votes combined; ``None`` if some rank has given up waiting for them.

        Every rank that votes gets the same answer, however late it comes.
        """
        votes, count, result = (self.key(question, part) for part in ("votes", "count", "result"))
        store.append(votes, msgspec.json.encode(vote).decode() + "\n")  # type: ignore[attr-defined]
        if store.add(count, 1) == self._size:
            combined = combine(msgspec.json.Decoder(type(vote)).decode_lines(store.get(votes)))
            store.compare_set(result, "", msgspec.json.encode(combined).decode())
            for name in filter(None, (votes, count, self._last_decided)):  # every rank has read the last result by now
                store.delete_key(name)
        started = time.monotonic()
        while not store.check([result]):
            if gives_up():
                store.compare_set(result, "", _ABANDONED)
            time.sleep(min(_FIRST_PAUSE + (time.monotonic() - started) / 8, Intervals(self._size).quick))
        answer = store.get(result)
        if answer == _ABANDONED.encode():
            return None
        self._last_decided = result
        return msgspec.json.decode(answer, type=type(vote))
