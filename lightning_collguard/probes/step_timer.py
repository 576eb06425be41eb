"""Where a rank's steps go: data, compute, garbage collection, other host time and waiting.

Only some steps are sampled. On a GPU the host runs ahead, so its clock says little: there an event goes on the compute
stream at each change of section, and is read steps later. A delay on the host counts as far as it idles the device.
"""

from __future__ import annotations

import base64
import hashlib
import threading
from collections import deque
from enum import IntEnum
from time import perf_counter
from typing import Any

import numpy as np
import torch

from lightning_collguard.diagnosis.stragglers import SECTIONS, Array
from lightning_collguard.probes.backward_gate import BackwardGate
from lightning_collguard.protocol.messages import StepTimes


class Section(IntEnum):
    """What a rank is doing within a step. The values are the columns of a step's times."""

    DATA = 0
    COMPUTE = 1
    GC = 2
    HOST = 3
    WAIT = 4
    OUTSIDE = 5
    """Not in a step: start-up, validation, phases, loads and saves, which are timed by name."""


WINDOW = 96
_WARM_UP = 4
_KEPT = 4096
_MOST_EVENTS = 4096
_SAMPLED = bytes(lot < 32 for lot in hashlib.shake_128(b"steps").digest(4099))


def is_sampled(step: int) -> bool:
    """The same steps on every rank, and in no rhythm that logging or accumulation could share."""
    return step < 100 or bool(_SAMPLED[step % len(_SAMPLED)])


def unpack(step_times: StepTimes) -> Array:
    """Rows of a step's distance from ``step_times.upto``, and its times. Empty for a sheet that is not well formed."""
    try:
        rows = np.frombuffer(base64.b64decode(step_times.rows), "<f4").reshape(-1, 1 + len(SECTIONS))
    except ValueError:
        rows = np.empty((0, 1 + len(SECTIONS)), "<f4")
    return rows[-WINDOW:] if np.isfinite(rows).all() else rows[:0]


class StepTimer:
    """The training thread writes this, and autograd's threads while it waits for them. The watch thread reads."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.gap = BackwardGate()
        self.section = Section.OUTSIDE
        self.awaiting_step = True
        """Some stage other than training is under way."""
        self.aside = 1
        """How many reasons there are to keep time out of the steps: that, and each open phase."""
        self.measuring = False
        """This step is sampled, and nothing keeps time out of it."""
        self._sampling = True
        self.in_step = False
        """A Trainer's step is running, which may fetch batches of its own."""
        self.trusted = False
        """Every kind of wait is being seen."""
        self._begun = self._since = self._collecting = perf_counter()
        self._spent = [0.0] * 6
        self._steps = 0
        self._stepping = 0.0
        self._sums, self._count = [0.0] * len(SECTIONS), 0
        self._rows: deque[tuple[float, ...]] = deque(maxlen=_KEPT)
        self.device: torch.device | None = None
        self.stream: Any = None
        """The compute stream, during a step that is sampled on a device."""
        self._marks: list[tuple[Any, int]] = []
        self._unread: deque[tuple[int, list[tuple[Any, int]], float]] = deque()
        self._spare: list[Any] = []

    def switch(self, section: Section) -> Section:
        """Returns the section that has ended."""
        previous = self.section
        if self.measuring and section != previous:
            self._move(section)
        return previous

    def suspend(self) -> None:
        if not self.aside:
            self._move(Section.OUTSIDE)
        self.aside, self.measuring = self.aside + 1, False

    def unsuspend(self, section: Section = Section.HOST) -> None:
        self.aside = max(self.aside - 1, 0)
        if not self.aside:
            self.measuring = self._sampling
            self._move(section)

    def pause(self) -> None:
        if not self.awaiting_step:
            self.awaiting_step = True
            self.suspend()

    def resume(self) -> None:
        if self.awaiting_step:
            self.awaiting_step = False
            self.unsuspend()

    def on_gc(self, stage: str, info: object) -> None:
        if stage == "start":
            self._collecting = perf_counter()
        elif self.section < Section.WAIT:  # on any thread, since it holds the GIL
            seconds = perf_counter() - self._collecting
            self._spent[Section.GC] += seconds
            self._spent[self.section] -= seconds

    def stepped(self) -> None:
        self._steps += 1
        if self._sampling or self.aside or _SAMPLED[self._steps % len(_SAMPLED)]:
            self._turn()

    def give_up(self) -> None:
        """Stop timing steps, after an error on the device."""
        self.device = self.stream = None
        self.trusted = False

    def catch_up(self) -> None:
        """Read the steps that the device has finished. The host may be dozens of steps ahead of it."""
        while self._unread and self._unread[0][1][-1][0].query():
            self._read(*self._unread.popleft())

    def step_times(self, upto: int | None) -> StepTimes:
        """The last steps before ``upto``, or the last of all."""
        upto = self._steps if upto is None else upto
        rows = [row for row in self._rows.copy() if row[0] < upto][-WINDOW:]
        packed = np.array([(upto - row[0], *row[1:]) for row in rows], "<f4").tobytes()
        means = tuple(seconds / max(self._count, 1) for seconds in self._sums)
        return StepTimes(upto, base64.b64encode(packed).decode(), means, self._stepping, perf_counter() - self._begun)

    def _add(self, step: int, times: list[float]) -> None:
        if step >= _WARM_UP and self.trusted:
            self._rows.append((step, *times))
            self._sums = [total + seconds for total, seconds in zip(self._sums, times, strict=True)]
            self._count += 1

    def _mark(self, section: Section) -> None:
        if torch.cuda.is_current_stream_capturing() or len(self._marks) >= _MOST_EVENTS:
            self.stream, self._marks = None, []
            return
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        self._marks.append((event, section))

    def _move(self, section: Section) -> None:
        now = perf_counter()
        self._spent[self.section] += now - self._since
        self._since, self.section = now, section
        if self.stream is not None:
            self._mark(section)

    def _turn(self) -> None:
        """Close the account of one sampled step, or of a run of others."""
        self.resume()
        self._move(self.section)
        spent, self._spent = self._spent, [0.0] * 6
        self._stepping += sum(spent) - spent[Section.OUTSIDE]
        if self._sampling and self.device is None:
            self._add(self._steps - 1, spent[: Section.OUTSIDE])
        elif self._marks:
            self._unread.append((self._steps - 1, self._marks, spent[Section.GC]))
        self.stream, self._marks = None, []
        self._sampling = is_sampled(self._steps)
        self.measuring = self._sampling and not self.aside
        # Events are read here, since a query from another thread would break a CUDA graph's capture.
        if self.device is not None and not torch.cuda.is_current_stream_capturing():
            self.catch_up()
            if self._sampling and len(self._unread) < 2 * WINDOW:
                self.stream = torch.cuda.current_stream(self.device)
                self._mark(self.section)

    def _read(self, step: int, marks: list[tuple[Any, int]], collecting: float) -> None:
        times = [0.0] * 6
        for (start, section), (end, _) in zip(marks, marks[1:], strict=False):  # noqa: RUF007
            times[section] += start.elapsed_time(end) / 1000
        self._spare += [event for event, _ in marks]
        # The device idled for the collection in whichever section it struck, most likely the longest.
        longest = max((Section.DATA, Section.COMPUTE, Section.HOST), key=times.__getitem__)
        times[Section.GC] = min(collecting, times[longest])
        times[longest] -= times[Section.GC]
        self._add(step, times[: Section.OUTSIDE])
