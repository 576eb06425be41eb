"""Split the time of this rank's steps into data, compute, garbage collection, other host time and waiting.

Only some steps are sampled. On a GPU the host runs ahead of the device, so the host's clock says little. There, a CUDA
event is recorded on the compute stream at each change of section, and read some steps later. A delay on the host then
counts only as far as it leaves the device idle.
"""

from __future__ import annotations

import base64
import hashlib
import threading
from collections import deque
from enum import IntEnum
from itertools import pairwise
from time import perf_counter

import numpy as np
import torch

from lightning_collguard._internals.protocol.messages import StepTimes
from lightning_collguard.stragglers.scoring import SECTIONS, Array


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
"""How many sampled steps are scored together."""

_SECTION_COUNT = len(Section)
_WARM_UP_STEPS = 4
_ALWAYS_SAMPLED_STEPS = 100
_MAX_ROWS = 4096
_MAX_EVENTS_PER_STEP = 4096
_MAX_UNREAD_STEPS = 2 * WINDOW
_ROW_DTYPE = "<f4"

_SAMPLING_PERIOD = 4099
_DRAWS = hashlib.shake_128(b"steps").digest(_SAMPLING_PERIOD)
_ONE_IN_8, _ONE_IN_32 = (bytes(byte < 256 // n for byte in _DRAWS) for n in (8, 32))
"""Fixed random choices of steps, alike on all ranks. Every eighth could coincide with logging or accumulation."""
_STEPS_UNTIL_SPARSE = 1000
_QUICK_STEP = 0.06
"""Steps shorter than this are sampled less often once the job is steady. In longer ones the cost does not show."""

_Marks = list[tuple[torch.cuda.Event, Section]]
"""The events recorded during one step, each with the section that starts at it."""


def unpack(step_times: StepTimes) -> Array:
    """Decode a rank's rows: how many steps before ``upto`` each was, then its sections. Empty if they are malformed."""
    columns = 1 + len(SECTIONS)
    try:
        rows = np.frombuffer(base64.b64decode(step_times.rows), _ROW_DTYPE).reshape(-1, columns)
    except ValueError:
        return np.empty((0, columns), _ROW_DTYPE)
    return rows[-WINDOW:] if np.isfinite(rows).all() else rows[:0]


class StepTimer:
    """Accumulates the time of each section, as the step hooks switch between them.

    The training thread writes it, and so do autograd's threads while the training thread waits for them. Other threads
    may only call :meth:`step_times`. Most methods run in every step, so an unsampled step does as little as it can.
    """

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        """The training thread."""
        self.section = Section.OUTSIDE
        self.measuring = False
        """This step is sampled, and timing is not suspended. The hooks check this first."""
        self.awaiting_step = True
        """Timing is paused, because a stage other than training is under way."""
        self.in_step = False
        """A Trainer's step is running, which may fetch batches of its own."""
        self.hooks_installed = False
        """The hooks on every kind of wait are in place. Without them, no step's sections are kept."""
        self.device: torch.device | None = None
        """The GPU on which steps are timed; ``None`` to time them on the host."""
        self.stream: torch.cuda.Stream | None = None
        """The compute stream, during a step that is sampled on a GPU."""

        self._suspensions = 1
        """One for ``awaiting_step``, and one for each open phase."""
        self._sampling = True
        self._chosen = _ONE_IN_8
        self._steps = 0
        self._created_at = self._section_started_at = self._gc_started_at = perf_counter()
        self._seconds = [0.0] * _SECTION_COUNT
        """The host's time by section, in this sampled step or this run of unsampled ones."""
        self._seconds_in_steps = 0.0

        self._rows: deque[tuple[float, ...]] = deque(maxlen=_MAX_ROWS)
        """The latest sampled steps: the step's number, and then its seconds by section."""
        self._totals = [0.0] * len(SECTIONS)
        self._row_count = 0

        self._marks: _Marks = []
        self._unread: deque[tuple[int, _Marks, float]] = deque()
        """Steps that the GPU may not have finished: the number, the events, and the seconds of garbage collection."""
        self._spare_events: list[torch.cuda.Event] = []

    def switch(self, section: Section) -> Section:
        """Start ``section``, if this step is being measured. Return the section that was running."""
        previous = self.section
        if self.measuring and section != previous:
            self._enter(section)
        return previous

    def suspend(self) -> None:
        """Leave time out of the steps until the matching :meth:`unsuspend`. Calls may nest."""
        if not self._suspensions:
            self._enter(Section.OUTSIDE)
        self._suspensions += 1
        self.measuring = False

    def unsuspend(self, section: Section = Section.HOST) -> None:
        """End one :meth:`suspend`. If it was the last, go on in ``section``."""
        self._suspensions = max(self._suspensions - 1, 0)
        if not self._suspensions:
            self.measuring = self._sampling
            self._enter(section)

    def pause(self) -> None:
        """Suspend timing until the next training step. Repeated calls do not nest."""
        if not self.awaiting_step:
            self.awaiting_step = True
            self.suspend()

    def resume(self) -> None:
        """End a :meth:`pause`, if there is one."""
        if self.awaiting_step:
            self.awaiting_step = False
            self.unsuspend()

    def on_gc(self, stage: str, info: object) -> None:
        """Move a collection's time out of the section that it interrupted. This is one of ``gc.callbacks``."""
        if stage == "start":
            self._gc_started_at = perf_counter()
        elif self.section < Section.WAIT:  # a collection on any thread counts, since it holds the GIL
            seconds = perf_counter() - self._gc_started_at
            self._seconds[Section.GC] += seconds
            self._seconds[self.section] -= seconds

    def stepped(self) -> None:
        """Count a completed step, and start the next."""
        self._steps += 1
        # Between two unsampled steps there is nothing to do.
        if self._sampling or self._suspensions or self._chosen[self._steps % _SAMPLING_PERIOD]:
            self._end_step()

    def give_up(self) -> None:
        """Stop timing steps, after an error on the device."""
        self.device = self.stream = None
        self.hooks_installed = False

    def catch_up(self) -> None:
        """Read the steps that the GPU has finished, without waiting. The host may be dozens of steps ahead of it."""
        while self._unread:
            _, marks, _ = self._unread[0]
            last_event, _ = marks[-1]
            if not last_event.query():
                return
            self._read_events(*self._unread.popleft())

    def step_times(self, upto: int | None) -> StepTimes:
        """Pack the last window of sampled steps before step ``upto``, or the latest window, with the run's totals."""
        upto = self._steps if upto is None else upto
        rows = [row for row in self._rows.copy() if row[0] < upto][-WINDOW:]
        # Step numbers are sent relative to upto, since a float32 cannot hold large ones exactly.
        packed = np.array([(upto - step, *seconds) for step, *seconds in rows], _ROW_DTYPE).tobytes()
        return StepTimes(
            upto=upto,
            rows=base64.b64encode(packed).decode(),
            means=tuple(seconds / max(self._row_count, 1) for seconds in self._totals),
            stepping=self._seconds_in_steps,
            wall=perf_counter() - self._created_at,
        )

    def _enter(self, section: Section) -> None:
        now = perf_counter()
        self._seconds[self.section] += now - self._section_started_at
        self._section_started_at = now
        self.section = section
        if self.stream is not None:
            self._record_event(section)

    def _end_step(self) -> None:
        """Total up one sampled step, or a run of unsampled ones, and prepare for the next step."""
        self.resume()
        self._enter(self.section)
        seconds = self._seconds
        self._seconds = [0.0] * _SECTION_COUNT
        self._seconds_in_steps += sum(seconds) - seconds[Section.OUTSIDE]
        if self._sampling and self.device is None:
            self._add_row(self._steps - 1, seconds[: Section.OUTSIDE])
        elif self._marks:
            self._unread.append((self._steps - 1, self._marks, seconds[Section.GC]))

        self.stream = None
        self._marks = []
        if self._steps >= _STEPS_UNTIL_SPARSE and self._seconds_in_steps < _QUICK_STEP * self._steps:
            self._chosen = _ONE_IN_32
        self._sampling = self._steps < _ALWAYS_SAMPLED_STEPS or bool(self._chosen[self._steps % _SAMPLING_PERIOD])
        self.measuring = self._sampling and not self._suspensions
        # Events are read on this thread, since a query from another would break a CUDA graph's capture.
        if self.device is not None and not torch.cuda.is_current_stream_capturing():
            self.catch_up()
            if self._sampling and len(self._unread) < _MAX_UNREAD_STEPS:
                self.stream = torch.cuda.current_stream(self.device)
                self._record_event(self.section)

    def _add_row(self, step: int, seconds: list[float]) -> None:
        if step >= _WARM_UP_STEPS and self.hooks_installed:
            self._rows.append((step, *seconds))
            self._totals = [total + more for total, more in zip(self._totals, seconds, strict=True)]
            self._row_count += 1

    def _record_event(self, section: Section) -> None:
        if torch.cuda.is_current_stream_capturing() or len(self._marks) >= _MAX_EVENTS_PER_STEP:
            self.stream = None  # this step goes untimed
            self._marks = []
            return
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        self._marks.append((event, section))

    def _read_events(self, step: int, marks: _Marks, gc_seconds: float) -> None:
        seconds = [0.0] * _SECTION_COUNT
        for (start, section), (end, _) in pairwise(marks):
            seconds[section] += start.elapsed_time(end) / 1000
        self._spare_events += [event for event, _ in marks]
        # The events do not show in which section a collection left the GPU idle. The longest is the likeliest.
        longest = max((Section.DATA, Section.COMPUTE, Section.HOST), key=seconds.__getitem__)
        seconds[Section.GC] = min(gc_seconds, seconds[longest])
        seconds[longest] -= seconds[Section.GC]
        self._add_row(step, seconds[: Section.OUTSIDE])
