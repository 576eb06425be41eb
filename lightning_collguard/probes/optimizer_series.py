"""Taking the fingerprints of one optimizer: its replicated weights, its settings, and the first batches."""

from __future__ import annotations

import math
import struct
import time
import zlib
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from lightning_collguard.compat.replicas import Replicas
from lightning_collguard.probes import summaries
from lightning_collguard.probes.schedule import Schedule
from lightning_collguard.probes.summaries import Readout
from lightning_collguard.protocol import fingerprints
from lightning_collguard.protocol.fingerprints import Check, Series, Summary

_KEPT = 12
_DENSE_EPOCHS = 16
_LARGEST = 3e38
"""Of a float32, in which summaries are sent."""


class OptimizerSeries:
    """Counts an optimizer's updates, and builds its :class:`Series`. Only the training thread uses it.

    Args:
        blank: The series, with no checks yet.
        replicas: What the optimizer shares with other ranks.
        world_size: The number of ranks.
    """

    def __init__(self, blank: Series, replicas: Replicas, world_size: int) -> None:
        self.message = blank
        self.replicas = replicas
        self.updates = 0
        self.updates_before_epoch = 0
        self.batches = 0
        self.is_due = False
        """The next update is to be checked, whatever the schedule says."""
        self.has_loaded = False
        self.schedule = Schedule(world_size)
        self.unread: deque[tuple[Readout, Callable[[list[float]], None]]] = deque(maxlen=_KEPT)
        """Numbers that a GPU may not have computed yet, each with the function that puts them in the message."""
        self._epochs = 0
        self._epoch_schedule = Schedule(world_size, _DENSE_EPOCHS)

    def check_before_update(self, optimizer: object, step: int) -> None:
        """Take a check of the weights with which the gradients are computed."""
        cost = self._check(optimizer, Check(self.updates, step=step, batches=self.batches, after_load=self.has_loaded))
        self.is_due = self.has_loaded = False
        if not self.updates % self.schedule.stride:
            self.schedule.took(self.updates, time.monotonic(), cost)

    def check_at_epoch_end(self, optimizer: object, step: int, *, is_last: bool) -> None:
        """Take a check now, and another before the next update, by when the schedulers have stepped."""
        self._epochs += 1
        self.updates_before_epoch = self.updates
        if is_last or not self._epochs % self._epoch_schedule.stride:
            cost = self._check(optimizer, Check(self.updates, at_epoch_end=True, step=step, batches=self.batches))
            self._epoch_schedule.took(self._epochs, time.monotonic(), 2 * cost)
            self.is_due = True

    def add_batch(self, batch: object) -> None:
        """Add a digest of ``batch``, if all of it can be seen."""

        def finish(values: list[float]) -> None:
            digest = zlib.crc32(struct.pack(f"{len(values)}d", *values))
            self.message = replace(self.message, batches=(*self.message.batches, digest))

        if (numbers := summaries.of_batch(batch)) is not None:
            self.unread.append((Readout(numbers), finish))

    def read(self) -> bool:
        """Put the numbers that have arrived in the message. Return whether there were any."""
        before = self.message
        while self.unread and (values := self.unread[0][0].read()) is not None:
            self.unread.popleft()[1](values)
        return self.message is not before

    def _check(self, optimizer: object, blank: Check) -> float:
        """Start a check, and return the processor time that this took."""
        started, replicas = time.thread_time(), self.replicas
        if any(wrapper.differs_by_design() for wrapper in replicas.wrappers):
            return 0.0
        settings, weights = replicas.settings(optimizer), replicas.weights(optimizer)
        names, roles = list(settings), [role for _, role in weights]
        bypassed = sum(wrapper.is_bypassed() for wrapper in replicas.wrappers) > 0

        def finish(values: list[float]) -> None:
            finite = {name: value for name, value in zip(names, values, strict=False) if math.isfinite(value)}
            sums = (math.inf if abs(value) > _LARGEST else value for value in values[len(names) :])
            packed = fingerprints.pack(Summary(next(sums), next(sums), next(sums), role) for role in roles)
            check = replace(blank, settings=finite, weights=packed, bypassed=bypassed)
            self.message = replace(self.message, checks=(*self.message.checks, check)[-_KEPT:])

        numbers = [*settings.values(), *(number for tensor, _ in weights for number in summaries.of_weight(tensor))]
        self.unread.append((Readout(numbers), finish))
        return time.thread_time() - started
