"""Take the fingerprints of one optimizer: its replicated weights, its settings, and the first batches."""

from __future__ import annotations

import math
import struct
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from lightning_collguard.drift import fingerprints
from lightning_collguard.drift.fingerprints import Check, Moment, Series, Summary, UpdateRole
from lightning_collguard.drift.replicas import Replicas
from lightning_collguard.drift.schedule import Schedule
from lightning_collguard.guarding.probes import summaries
from lightning_collguard.guarding.probes.summaries import Number, Readout

_KEPT = 12
_DENSE_EPOCHS = 16
_LARGEST = 3e38
"""The largest value of a float32, in which summaries are sent."""


class OptimizerSeries:
    """Counts an optimizer's updates, and builds its :class:`Series`. Only the training thread uses it.

    A program may give each rank its own weights for part of a step, as weight noise and SAM do. So a check also holds
    samples of the weights from just after the last update, and from between two batches.

    Args:
        blank: The series, with no checks yet.
        optimizer: The optimizer, which this does not keep alive.
        replicas: What the optimizer shares with other ranks.
        world_size: The number of ranks.
    """

    def __init__(self, blank: Series, optimizer: object, replicas: Replicas, world_size: int) -> None:
        self.message = blank
        self.replicas = replicas
        self.updates = 0
        self.updates_before_epoch = 0
        self.batches = 0
        self.is_due = False
        """The next update is to be checked, whatever the schedule says."""
        self.has_loaded = False
        self.backward_passes = 0
        """A Trainer's strategy had run this many backward passes by this optimizer's last update."""
        self.missed_backward = False
        """An update under manual optimization has had no ``manual_backward`` before it."""
        self.schedule = Schedule(world_size)
        self.unread: deque[tuple[Readout, Callable[[list[float]], None]]] = deque(maxlen=3 * _KEPT)
        """Numbers that a GPU may not have computed yet, each with the function that puts them in the message."""
        self._optimizer = weakref.ref(optimizer)
        self._samples: dict[Moment, bytes] = {}
        """These samples have been read since the update ``_sampled_after``."""
        self._sampled_after = -1
        self._cost = 0.0
        """The samples since the last check took this much processor time."""
        self._wants_samples = False
        """A check has had no samples, so that it shows nothing until a check with samples has followed it."""
        self._checks_epoch_end = False
        self._epochs = 0
        self._epoch_schedule = Schedule(world_size, _DENSE_EPOCHS)

    @property
    def is_sample_due(self) -> bool:
        """Return whether the weights are to be sampled on the way to the next update."""
        return self._wants_samples or not self.updates % self.schedule.stride

    def sample(self, moment: Moment) -> None:
        """Sample the weights for the checks that come before the next update."""
        started, optimizer = time.thread_time(), self._optimizer()
        if optimizer is None or self._differs_by_design():
            return
        if self._sampled_after != self.updates:
            self._sampled_after, self._samples = self.updates, {}
        samples, (numbers, roles) = self._samples, self._summarise(optimizer)
        self.unread.append((Readout(numbers), lambda values: samples.update({moment: _pack(values, roles)})))
        self._cost += time.thread_time() - started

    def check_before_update(self, step: int) -> None:
        """Take a check of the weights as the optimizer finds them."""
        self._wants_samples = self._sampled_after != self.updates or self.has_loaded
        cost = self._check(Check(self.updates, step=step, batches=self.batches, after_load=self.has_loaded))
        self.is_due = self.has_loaded = False
        if not self.updates % self.schedule.stride:
            self.schedule.took(self.updates, time.monotonic(), cost)

    def end_epoch(self, *, is_last: bool) -> bool:
        """Count an epoch whose last batch is done, and return whether its end is to be checked."""
        self._epochs += 1
        self.updates_before_epoch = self.updates
        self._checks_epoch_end = is_last or not self._epochs % self._epoch_schedule.stride
        return self._checks_epoch_end

    def check_at_epoch_end(self, step: int) -> None:
        """Take a check if this epoch gets one, and another before the next update, once schedulers have stepped."""
        if self._checks_epoch_end:
            self._checks_epoch_end = False
            cost = self._check(Check(self.updates, at_epoch_end=True, step=step, batches=self.batches))
            self._epoch_schedule.took(self._epochs, time.monotonic(), 4 * cost)  # with the checks that it brings on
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

    def _check(self, blank: Check) -> float:
        """Start a check, and return the processor time that it and its samples took."""
        started, optimizer = time.thread_time(), self._optimizer()
        cost, self._cost = self._cost, 0.0
        if optimizer is None or self._differs_by_design():
            return cost
        settings, (numbers, roles) = self.replicas.settings(optimizer), self._summarise(optimizer)
        names = list(settings)
        bypassed = sum(wrapper.is_bypassed() for wrapper in self.replicas.wrappers) > 0 or self.missed_backward
        samples = self._samples if self._sampled_after == self.updates else {}

        def finish(values: list[float]) -> None:
            finite = {name: value for name, value in zip(names, values, strict=False) if math.isfinite(value)}
            packed = _pack(values[len(names) :], roles)
            shortened = {moment: b"" if data == packed else data for moment, data in samples.items()}
            check = replace(blank, settings=finite, weights=packed, samples=shortened, bypassed=bypassed)
            self.message = replace(self.message, checks=(*self.message.checks, check)[-_KEPT:])

        self.unread.append((Readout([*settings.values(), *numbers]), finish))
        return cost + time.thread_time() - started

    def _differs_by_design(self) -> bool:
        return any(wrapper.differs_by_design() for wrapper in self.replicas.wrappers)

    def _summarise(self, optimizer: object) -> tuple[list[Number], list[UpdateRole]]:
        """Return three numbers and a role for each of the series' parameters."""
        weights = self.replicas.weights(optimizer)
        numbers = [number for tensor, _ in weights for number in summaries.of_weight(tensor)]
        return numbers, [role for _, role in weights]


def _pack(values: Sequence[float], roles: Sequence[UpdateRole]) -> bytes:
    sums = (math.inf if abs(value) > _LARGEST else value for value in values)
    return fingerprints.pack(Summary(next(sums), next(sums), next(sums), role) for role in roles)
