"""Where a rank's steps go: data, compute, garbage collection, other host time and waiting.

On a GPU the host runs ahead, so its clock says little. There some steps are sampled: an event goes on the compute
stream at each change of section, and is read steps later. A delay on the host then counts as far as it idles the device.
"""

from __future__ import annotations

import base64
import hashlib
import threading
from collections import deque
from time import perf_counter
from typing import Any

import numpy as np
import torch

from lightning_collguard.diagnosis.evidence import Sheet
from lightning_collguard.diagnosis.stragglers import SECTIONS, Array

DATA, COMPUTE, GC, HOST, WAIT, ASIDE = range(6)
"""``ASIDE``: start-up, validation, phases, loads and saves, which are timed by name."""

WINDOW = 96
_WARM_UP = 4
_KEPT = 4096
_MOST_EVENTS = 4096
_LOTS = hashlib.shake_128(b"steps").digest(4099)


def is_sampled(step: int) -> bool:
    """The same steps on every rank, and in no rhythm that logging or accumulation could share."""
    return _LOTS[step % len(_LOTS)] < (256 if step < 100 else 32)


def unpack(sheet: Sheet) -> Array:
    """Rows of a step's distance from ``sheet.upto``, and its times. Empty for a sheet that is not well formed."""
    try:
        rows = np.frombuffer(base64.b64decode(sheet.rows), "<f4").reshape(-1, 1 + len(SECTIONS))
    except ValueError:
        rows = np.empty((0, 1 + len(SECTIONS)), "<f4")
    return rows[-WINDOW:] if np.isfinite(rows).all() else rows[:0]


class Timeline:
    """The training thread writes this, and autograd's threads while it waits for them. The watch thread reads sheets."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.section = ASIDE
        self.awaiting_step = True
        """Some stage other than training is under way."""
        self.aside = 1
        """How many reasons there are to keep time out of the steps: that, and each open phase."""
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

    @property
    def measuring(self) -> bool:
        return not self.aside and (self.device is None or self.stream is not None)

    def switch(self, section: int) -> int:
        """Returns the section that has ended."""
        previous = self.section
        if section != previous and not self.aside:
            now = perf_counter()
            self._spent[previous] += now - self._since
            self._since, self.section = now, section
            if self.stream is not None:
                self._mark(section)
        return previous

    def step_aside(self) -> None:
        self.switch(ASIDE)
        self.aside += 1

    def step_back(self, section: int = HOST) -> None:
        self.aside = max(self.aside - 1, 0)
        self.switch(section)

    def pause(self) -> None:
        if not self.awaiting_step:
            self.awaiting_step = True
            self.step_aside()

    def resume(self) -> None:
        if self.awaiting_step:
            self.awaiting_step = False
            self.step_back()

    def on_gc(self, stage: str, info: object) -> None:
        if stage == "start":
            self._collecting = perf_counter()
        elif self.section < WAIT:  # on any thread, since it holds the GIL
            seconds = perf_counter() - self._collecting
            self._spent[GC] += seconds
            self._spent[self.section] -= seconds

    def stepped(self) -> None:
        now, spent = perf_counter(), self._spent
        spent[self.section] += now - self._since
        self._since, self._spent, step = now, [0.0] * 6, self._steps
        self._steps += 1
        self.resume()
        self._stepping += sum(spent) - spent[ASIDE]
        if self.device is None:
            self._add(step, spent[:ASIDE])
        elif self.stream is not None or is_sampled(step + 1):
            self._turn(step, spent[GC])

    def catch_up(self) -> None:
        """Read the steps that the device has finished. The host may be dozens of steps ahead of it."""
        while self._unread and self._unread[0][1][-1][0].query():
            self._read(*self._unread.popleft())

    def sheet(self, upto: int | None) -> Sheet:
        """The last steps before ``upto``, or the last of all."""
        upto = self._steps if upto is None else upto
        rows = [row for row in self._rows.copy() if row[0] < upto][-WINDOW:]
        packed = np.array([(upto - row[0], *row[1:]) for row in rows], "<f4").tobytes()
        means = tuple(seconds / max(self._count, 1) for seconds in self._sums)
        return Sheet(upto, base64.b64encode(packed).decode(), means, self._stepping, perf_counter() - self._begun)

    def _add(self, step: int, times: list[float]) -> None:
        if step >= _WARM_UP and self.trusted:
            self._rows.append((step, *times))
            self._sums = [total + seconds for total, seconds in zip(self._sums, times, strict=True)]
            self._count += 1

    def _mark(self, section: int) -> None:
        if torch.cuda.is_current_stream_capturing() or len(self._marks) >= _MOST_EVENTS:
            self.stream, self._marks = None, []
            return
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        self._marks.append((event, section))

    def _turn(self, step: int, collecting: float) -> None:
        """Events are read here, since a query from another thread would break a CUDA graph's capture."""
        if self.stream is not None:
            self._mark(ASIDE)
            if self._marks:
                self._unread.append((step, self._marks, collecting))
            self.stream, self._marks = None, []
        if torch.cuda.is_current_stream_capturing():
            return
        self.catch_up()
        if is_sampled(step + 1) and len(self._unread) < 2 * WINDOW:
            self.stream = torch.cuda.current_stream(self.device)
            self._mark(self.section)

    def _read(self, step: int, marks: list[tuple[Any, int]], collecting: float) -> None:
        times = [0.0] * 6
        for (start, section), (end, _) in zip(marks, marks[1:], strict=False):  # noqa: RUF007
            times[section] += start.elapsed_time(end) / 1000
        self._spare += [event for event, _ in marks]
        # The device idled for the collection in whichever section it struck, most likely the longest.
        longest = max((DATA, COMPUTE, HOST), key=times.__getitem__)
        times[GC] = min(collecting, times[longest])
        times[longest] -= times[GC]
        self._add(step, times[:ASIDE])
