"""What a rank says about itself. Marking is a few attribute writes; the watch thread does the reading."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_collguard.probes.step_timer import ASIDE, HOST, Timeline
from lightning_collguard.protocol.messages import START_UP, TRAINING, Timing
from lightning_collguard.utils.log import survive

_MOST_PHASES = 64


@dataclass(eq=False)
class Task:
    """A named stretch of work. The thread that does the work writes it."""

    name: str
    total: float | None = None
    unit: str = ""
    kind: Literal["phase", "loading", "saving", "wait"] = "phase"
    """A ``wait`` is named in reports, but has no history."""
    path: str | None = None
    """The checkpoint that is being read or written."""
    done: float = 0
    poll: Callable[[], float] | None = None
    """Reads how much has been done in other processes."""
    note: str = ""
    between_steps: bool = False
    thread: int = field(default_factory=threading.get_ident)
    started: float = field(default_factory=time.monotonic)

    @property
    def amount(self) -> float:
        poll = self.poll
        return max(self.done, poll()) if poll else self.done


class Activity:
    """The training thread writes every field; ``tasks`` and ``timings`` take writes from any thread, under the lock."""

    def __init__(self, open_timeouts: Callable[[], None] = lambda: None) -> None:
        self.thread = threading.get_ident()
        self.timeline = Timeline()
        self.stage = START_UP
        self.ticks = 0
        """Rises with every kind of progress that is marked."""
        self.steps = 0
        """Steps that this process has completed."""
        self.step: Callable[[], int] = lambda: self.steps
        """Gives the step as the user counts it, on any thread."""
        self.batches = 0
        self.spent_at = -1
        self.opened_at = 0
        self.resumed: str | None = None
        self.fetching: Any = None
        """The loader iterator that the training thread is in."""
        self.tasks: tuple[Task, ...] = ()
        self.timings: dict[str, Timing] = {}
        self.announce: Callable[[], None] = lambda: None
        """Asks for a beat now."""
        self.hush: Callable[[], None] = lambda: None
        """Takes the live table off the screen."""
        self._open_timeouts = open_timeouts
        self._lock = threading.RLock()  # Lightning saves from inside a signal handler when SLURM requeues

    @property
    def settled(self) -> bool:
        # The step that was under way when the timeouts opened does not count.
        return self.steps >= self.opened_at + 2 and not self.tasks and self.stage == TRAINING

    def expect_skew(self) -> None:
        """Open the timeouts, until every rank has completed another step."""
        self.opened_at = self.steps
        self._open_timeouts()

    def enter(self, stage: str) -> None:
        """Begin a stage other than training."""
        self.stage = stage
        self.timeline.pause()
        self.expect_skew()

    def begin_step(self) -> None:
        self.ticks += 1
        if self.stage != TRAINING:
            self.stage = "first step" if self.stage in (START_UP, "first step") or not self.steps else TRAINING
            self.timeline.resume()

    def count_from(self, step: int) -> None:
        """The user's count stands at ``step``, and rises with each further one."""
        offset = step - self.steps
        self.step = lambda: self.steps + offset

    def stepped(self) -> None:
        self.stage = TRAINING
        self.steps += 1
        self.ticks += 1
        try:
            self.timeline.stepped()
        except Exception:
            with survive("cannot time steps on the device, so stragglers will go unreported"):
                self.timeline.device = self.timeline.stream = None
                self.timeline.trusted = False
                raise
        if self.steps == 1:
            self.announce()

    def ran_out(self) -> None:
        self.spent_at = self.steps
        self.expect_skew()

    @contextmanager
    def doing(self, task: Task) -> Iterator[Task]:
        task.between_steps = task.kind == "phase" and self.stage == TRAINING
        with self._lock:
            self.tasks = (*self.tasks, task)
        self.expect_skew()
        section, aside = self.timeline.section, task.kind != "wait" and task.thread == self.thread
        if aside:
            self.timeline.step_aside()
        try:
            yield task
            if task.kind != "wait":
                self.record(task.name, time.monotonic() - task.started, task.between_steps, task.note)
        finally:
            if aside:
                self.timeline.step_back(HOST if section == ASIDE else section)
            self.hush()
            self.opened_at = self.steps
            if task.done or task.kind in ("loading", "saving"):
                self.ticks += 1
            with self._lock:
                self.tasks = tuple(other for other in self.tasks if other is not task)

    def record(self, name: str, seconds: float, between_steps: bool = False, note: str = "") -> None:
        with self._lock:
            old = self.timings.get(name, Timing())
            new = Timing(old.count + 1, old.total + seconds, max(old.longest, seconds), seconds, between_steps, note)
            timings = {**self.timings, name: new}
            if len(timings) > _MOST_PHASES:  # names that hold a counter would otherwise grow without end
                del timings[min(timings, key=lambda key: timings[key].total)]
            self.timings = timings
