"""Marks what a rank is doing. Setting a mark takes a few attribute writes, and the sampling thread reads them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import Enum

from lightning_collguard._internals.protocol.messages import FIRST_STEP, START_UP, TRAINING, TimeUse, Timing
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.guarding.probes.time_ledger import TimeLedger
from lightning_collguard.guarding.timeouts import Timeouts
from lightning_collguard.stragglers.step_timer import Section, StepTimer

_MAX_TIMED_PHASES = 64
STEPS_UNTIL_STEADY = 2
"""The step that was under way when the timeouts were extended does not show that the ranks are together again."""

_watched: Activity | None = None


class TaskKind(Enum):
    """Says what a :class:`Task` stands for."""

    PHASE = "phase"
    """A user's ``phase``, or the guard's own slow work, such as a fast-forward."""
    LOADING = "loading"
    SAVING = "saving"
    WAIT = "wait"
    """A wait in one of the guard's own functions, such as a gather. It is named in reports, but not timed."""
    BARRIER = "barrier"
    """A strategy's barrier. It is like ``WAIT``, but leaves alone a timeout that was given to ``new_group``."""


@dataclass(eq=False)
class Task:
    """Describes a named stretch of work. The thread that does the work writes its fields."""

    name: str
    total: float | None = None
    unit: str = ""
    kind: TaskKind = TaskKind.PHASE
    path: str | None = None
    """The checkpoint that is being read or written."""
    done: float = 0
    poll: Callable[[], float] | None = None
    """Returns how much has been done in other processes, such as loader workers."""
    note: str = ""
    """What to tell the user once every rank has finished the task."""
    is_routine: bool = False
    """The task is one of ``Recovery``'s snapshots or saves, which all ranks leave together."""
    between_steps: bool = False
    thread: int = field(default_factory=threading.get_ident)
    started: float = field(default_factory=time.monotonic)

    @property
    def amount(self) -> float:
        """How much of the work is done, in this process or in others."""
        poll = self.poll
        return max(self.done, poll()) if poll else self.done

    @property
    def is_checkpoint(self) -> bool:
        return self.kind in (TaskKind.LOADING, TaskKind.SAVING)

    @property
    def is_wait(self) -> bool:
        return self.kind in (TaskKind.WAIT, TaskKind.BARRIER)

    @property
    def time_use(self) -> TimeUse:
        """What the ledger books the task's time to."""
        if self.kind is TaskKind.PHASE:
            return TimeUse.FAST_FORWARD if self.name.startswith("fast_forward") else TimeUse.PHASES
        return {TaskKind.SAVING: TimeUse.SAVES, TaskKind.LOADING: TimeUse.START_UP}.get(self.kind, TimeUse.WAITING)


@dataclass(frozen=True)
class LastCheckpoint:
    """Names the newest checkpoint that this rank has saved or loaded. With no ``path``, it is the start of training."""

    path: str | None = None
    step: int = 0
    counted: int = 0
    """The checkpoint's step as the guard counts steps.

    It counts each optimizer of a Fabric loop, and ``Recovery`` does not.
    """
    at: float = field(default_factory=time.monotonic)


def current() -> Activity | None:
    """Return this process's marks, or ``None`` while no Trainer or Fabric is guarded."""
    marks = _watched
    return marks if marks is not None and marks.in_session else None


def watched() -> Activity | None:
    """Return this process's marks for as long as the guard watches it, which it also does between Trainer calls."""
    return _watched


def set_watched(activity: Activity | None) -> None:
    """Set what :func:`watched` returns. Only the monitor calls this."""
    global _watched
    _watched = activity


def track(task: Task) -> AbstractContextManager[Task]:
    """Show ``task`` to the guard for the length of a ``with`` block. With no guard this does nothing."""
    activity = _watched
    return activity.doing(task) if activity else nullcontext(task)


class Activity:
    """Holds one rank's stage, counters and open tasks, and books its time to them.

    The training thread writes every field. ``tasks`` and ``timings`` take writes from any thread, under the lock.
    """

    def __init__(self, timeouts: Timeouts) -> None:
        self.thread = threading.get_ident()
        """The training thread."""
        self.in_session = False
        """Some Trainer call or Fabric is guarded."""
        self.strategy: Callable[[], object] = lambda: None
        """A weak reference to the latest session's strategy. It stays after that session has ended."""
        self.stage = START_UP
        self.ticks = 0
        """This count rises with every kind of progress that is marked."""
        self.longest_step = 0.0
        """The longest time between two steps that nothing has interrupted."""
        self._stepped_at = 0.0
        self.resumed: str | None = None
        """Where this run started from, in words."""
        self.last_checkpoint = LastCheckpoint()
        self.fetching: object = None
        """The loader iterator that the training thread is in."""
        self.tasks: tuple[Task, ...] = ()
        self.timings: dict[str, Timing] = {}
        self.clear_display: Callable[[], None] = lambda: None
        """Takes the live progress table off the screen."""
        self._timeouts = timeouts
        self._lock = threading.RLock()  # Lightning saves from inside a signal handler when SLURM requeues
        self._start_counts()

    def restart_counts(self) -> None:
        """Forget the steps and batches of a run that every rank has left, and open a new ledger."""
        last_step = self.ledger.current_step()
        self.ledger.current_step = lambda: last_step  # that run's record may have yet to be written
        self._start_counts()

    def _start_counts(self) -> None:
        self.step_timer = StepTimer()
        self.steps = 0
        """Steps that this process has completed."""
        self.global_step: Callable[[], int] = lambda: self.steps
        """Returns the step as the user counts it. Any thread may call it."""
        self.batches = 0
        self.earlier_steps = self.earlier_batches = 0
        """How many of ``steps`` and ``batches`` belong to earlier Trainer calls."""
        self.data_exhausted_at = -1
        """The value of ``steps`` when a loader last ran out."""
        self.extended_at = 0
        """The value of ``steps`` when the ranks could last have drifted apart."""
        self.interrupted_at = 0
        """The value of ``steps`` when training was last interrupted by anything but a routine task."""
        self._explicit_until = STEPS_UNTIL_STEADY
        self._checkpoints_since_step: tuple[int, set[tuple[TaskKind, str | None]]] = (0, set())
        self._step_offset = 0
        """What ``global_step`` lacks, where only ``Recovery`` knows from which step a loop has resumed."""
        self.ledger = TimeLedger()
        self.ledger.current_step = lambda: self.global_step() + self._step_offset

    @property
    def steady(self) -> bool:
        """Whether this rank has completed a whole step since its timeouts were last extended."""
        return self.steps >= self.extended_at + STEPS_UNTIL_STEADY and not self.tasks and self.stage == TRAINING

    @property
    def is_between_steady_steps(self) -> bool:
        """Whether nothing but routine tasks has happened since before the last step."""
        return self.steps > self.interrupted_at and self.stage == TRAINING and all(t.is_routine for t in self.tasks)

    def expect_skew(self, *, explicit: bool = False) -> None:
        """Extend the timeouts until every rank has completed another step.

        Args:
            explicit: Include the groups that were made with a timeout of their own.
        """
        self.extended_at = self.interrupted_at = self.steps
        if explicit:
            self._explicit_until = self.steps + STEPS_UNTIL_STEADY
        self._timeouts.extend(explicit=explicit)

    def enter(self, stage: str) -> None:
        """Begin a stage other than training. Start-up counts as a resume, since a hand-written one cannot be seen."""
        self.stage = stage
        self.step_timer.pause()
        self.expect_skew(explicit=stage == START_UP)
        self.ledger.enter(stage)

    def begin_step(self) -> None:
        """Mark the start of a Trainer's step."""
        self.ticks += 1
        if self.stage != TRAINING:
            self.stage = FIRST_STEP if self.stage in (START_UP, FIRST_STEP) or not self.steps else TRAINING
            self.step_timer.resume()

    def count_from(self, step: int) -> None:
        """Say that the user's step count stands at ``step``, and rises with each further step."""
        offset = step - self.steps
        self.global_step = lambda: self.steps + offset

    def begin_call(self) -> None:
        """Mark a point that all ranks of a Trainer call pass together, from which their counts can be compared.

        Only the ranks that heard in time that the last call was over have restarted their counts.
        """
        self.earlier_steps, self.earlier_batches = self.steps, self.batches

    def note_checkpoint(self, path: str | None, step: int | None = None, *, behind: int = 0, age: float = 0.0) -> None:
        """Say that ``path`` holds the state from ``behind`` steps and ``age`` seconds ago.

        ``step`` is what its name calls that step.
        """
        counted = self.global_step() - max(behind, 0)
        self.last_checkpoint = LastCheckpoint(path, counted if step is None else step, counted, time.monotonic() - age)
        if self.steps or self.ledger.spent.saves:
            self.ledger.saved_step = counted + self._step_offset if step is None else step
        else:
            self.ledger.first_step = self.last_checkpoint.step
            self._step_offset = self.last_checkpoint.step - self.global_step()

    def stepped(self) -> None:
        """Mark the end of a step."""
        now = time.monotonic()
        if now - self._stepped_at > self.longest_step and self.steps > self.interrupted_at:
            self.longest_step = now - self._stepped_at
        self._stepped_at = now
        self.stage = TRAINING
        self.steps += 1
        self.ticks += 1
        try:
            self.step_timer.stepped()
        except Exception:
            with warn_on_error("cannot time steps on the device, so stragglers will go unreported"):
                self.step_timer.give_up()
                raise
        if self.steps == self._explicit_until and not self.tasks:
            self._timeouts.restore_explicit()
        self.ledger.stepped()

    def ran_out(self) -> None:
        """Mark the end of a loader's data, after which ranks may drift apart."""
        self.data_exhausted_at = self.steps
        self.expect_skew()

    @contextmanager
    def doing(self, task: Task) -> Iterator[Task]:
        """Show ``task`` for the length of the block, with the timeouts extended."""
        explicit, interrupted_at = task.kind is not TaskKind.BARRIER, self.interrupted_at
        task.between_steps = task.kind is TaskKind.PHASE and self.stage == TRAINING
        with self._lock:
            self.tasks = (*self.tasks, task)
        self.expect_skew(explicit=explicit)
        if is_routine := any(each.is_routine for each in self.tasks):
            self.interrupted_at = interrupted_at
        section = self.step_timer.section
        outside_step = not task.is_wait and task.thread == self.thread
        if outside_step:
            self.step_timer.suspend()
        try:
            with self.ledger.doing(task.time_use) if task.thread == self.thread else nullcontext():
                yield task
            if not task.is_wait:
                self.record(task.name, time.monotonic() - task.started, task.between_steps, task.note)
            if task.is_checkpoint and self._is_new_checkpoint(task):
                self.ticks += 1
        finally:
            if outside_step:
                self.step_timer.unsuspend(Section.HOST if section == Section.OUTSIDE else section)
            self.clear_display()
            self.extended_at = self.steps
            self.interrupted_at = self.interrupted_at if is_routine else self.steps
            if explicit:
                self._explicit_until = self.steps + STEPS_UNTIL_STEADY
            if task.done:
                self.ticks += 1
            with self._lock:
                self.tasks = tuple(other for other in self.tasks if other is not task)

    def record(self, name: str, seconds: float, between_steps: bool = False, note: str = "") -> None:
        """Add one completed run of the phase ``name`` to ``timings``."""
        with self._lock:
            old = self.timings.get(name, Timing())
            new = Timing(old.count + 1, old.total + seconds, max(old.longest, seconds), seconds, between_steps, note)
            timings = {**self.timings, name: new}
            if len(timings) > _MAX_TIMED_PHASES:  # names that hold a counter would otherwise grow without end
                del timings[min(timings, key=lambda key: timings[key].total)]
            self.timings = timings

    def _is_new_checkpoint(self, task: Task) -> bool:
        """Whether a finished load or save is progress. Repeating one with no step in between is not."""
        if task.thread != self.thread:
            return False
        if self._checkpoints_since_step[0] != self.steps:
            self._checkpoints_since_step = (self.steps, set())
        finished = self._checkpoints_since_step[1]
        is_new = (task.kind, task.path) not in finished
        finished.add((task.kind, task.path))
        return is_new
