"""Defines ``phase``, with which users name their own slow work and report its progress."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from lightning_collguard.guarding.probes.activity import Task, track


class Phase:
    """Reports the progress of your own work. ``with phase(...)`` yields one."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def advance(self, amount: float = 1) -> None:
        """Report that ``amount`` more of the work is done. Cheap enough for an inner loop, and safe from any thread."""
        if type(amount) is not int or amount < 0:
            amount = _quantity("amount", amount)
        self._task.done += amount


def phase(name: str, *, total: float | None = None) -> AbstractContextManager[Phase]:
    """Name your own slow work and report its progress, so that the other ranks wait for as long as it advances.

    It adds no wait. It extends the timeouts of the ranks that enter it, so enter it on all ranks and work on any. One
    rank alone may enter it at start-up, at an epoch's end and after a save. With no guard it does nothing.

    Args:
        name: Shown in reports, and the key to the phase's history.
        total: How much ``advance()`` will add up to, for an ETA.
    """
    if not isinstance(name, str):
        raise TypeError(f"A phase's name must be a string, got {name!r}.")
    if not name.strip():
        raise ValueError(f"A phase needs a name, got {name!r}.")
    return _phase(name[:100], None if total is None else _quantity("total", total))


@contextmanager
def _phase(name: str, total: float | None) -> Iterator[Phase]:
    with track(Task(name, total)) as task:
        yield Phase(task)


def _quantity(name: str, value: object) -> float:
    number = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
    if not isinstance(number, numbers.Real) or isinstance(number, bool):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}.")
    return float(number)
