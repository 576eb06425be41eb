"""Builds a rank's heartbeat from its marks, its counters and its stack."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from contextlib import nullcontext

import psutil
from msgspec.structs import replace

from lightning_collguard._internals.compat import calls
from lightning_collguard._internals.protocol.messages import (
    TRAINING,
    ErrorFate,
    Failure,
    Heartbeat,
    Occupation,
    Progress,
    RankState,
    Wait,
)
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.guarding.probes import collectives, other_threads, stacks
from lightning_collguard.guarding.probes.activity import Activity, Task, TaskKind
from lightning_collguard.guarding.probes.collectives import CollectiveProbe
from lightning_collguard.guarding.probes.file_io import IoProbe
from lightning_collguard.guarding.probes.rate import RateMeter
from lightning_collguard.guarding.probes.waits import WaitProbe
from lightning_collguard.guarding.timeouts import Timeouts
from lightning_collguard.timing import SUSPICION

_THOROUGH_AFTER = 5.0
"""A rank whose collectives have not moved for this long reads the recorder, even with no sign of a wait."""
_MAX_FAILED_LOOKS = 3
_MEMORY_EVERY = 1.0
_LONGEST_ALLOWANCE = 10.0


class Sampler:
    """Samples one rank. Only the sampling thread calls it, once it has been made."""

    def __init__(self, rank: int, activity: Activity, timeouts: Timeouts) -> None:
        now = time.monotonic()
        self.waits = WaitProbe(timeouts)
        self._blank = Heartbeat(rank, socket.gethostname(), os.getpid())
        self._activity = activity
        self._progress = ProgressProbe(activity, self.waits.collectives)
        self._rate = RateMeter()
        self._state = RankState.RUNNING
        self._state_changed_at = now
        self._last_step = (0, 0, now)
        """The steps, the batches and the time, when the step count last changed."""
        self._longest_step = 0.0
        self._last_wait: tuple[Wait, float] | None = None
        self._failed_wait: tuple[Wait, float] | None = None
        self._handled = (0, 0)
        """The id of the exception that the training thread was handling, and the step count when that began."""
        self._failed_looks = 0
        self._rss = 0
        self._rss_due = 0.0

    @property
    def progress_at(self) -> float:
        """When the rank last made progress."""
        return self._progress.last_at

    def sample(self, now: float, state: RankState, failure: Failure | None, *, someone_waits: bool) -> Heartbeat:
        """Return the rank's heartbeat. Raises if the rank's wait cannot be seen, several times in a row.

        With ``someone_waits``, the leader needs to know which collectives this rank has entered.
        """
        activity = self._activity
        tasks = activity.tasks
        stepping = self._follow_steps(now)
        self._progress.poll(now, tasks)
        if state is not self._state:
            self._state = state
            self._state_changed_at = now
            self._failed_wait = self._find_failed_wait(now) if state is RankState.FAILED else None
        own_tasks = [task for task in tasks if task.thread == activity.thread]
        heartbeat = replace(
            self._blank,
            state=state,
            phase=" > ".join(task.name for task in own_tasks[-4:]) or activity.stage,
            step=activity.global_step(),
            steps=activity.steps,
            earlier_steps=activity.earlier_steps,
            batches=activity.batches - activity.earlier_batches,
            data_exhausted=activity.data_exhausted_at == activity.steps,
            idle_seconds=round(max(now - max(self.progress_at, self._state_changed_at), 0.0), 2),
            steady=activity.steady,
            rss=self._memory(now),
            resumed=activity.resumed,
            progress=self._current_work(tasks, now),
            failure=failure,
        )
        handled = self._handled_exception()
        if stepping and state is RankState.RUNNING:
            return heartbeat
        self._failed_looks += 1
        # A guard that cannot see a wait must not keep its timeout extended, so a lasting failure is not swallowed.
        lasting = self._failed_looks > _MAX_FAILED_LOOKS
        with nullcontext() if lasting else warn_on_error("cannot see what this rank waits for"):
            heartbeat = self._inspect(heartbeat, now, own_tasks, someone_waits=someone_waits)
            self._failed_looks = 0
        stuck = heartbeat.idle_seconds >= SUSPICION or heartbeat.occupation is not Occupation.OTHER
        if handled is not None and failure is None and stuck:
            heartbeat = replace(heartbeat, failure=stacks.failure_of(handled, with_source=False))
        return heartbeat

    def _inspect(self, heartbeat: Heartbeat, now: float, tasks: Sequence[Task], *, someone_waits: bool) -> Heartbeat:
        """Add what a rank that is not completing steps is doing."""
        thread, failure = self._activity.thread, heartbeat.failure
        frame = calls.innermost_frame(thread)
        stack = stacks.walk(frame)
        quiet = now - self.waits.collectives.moved_at
        exited = heartbeat.state is RankState.EXITED
        wait = None
        if quiet >= SUSPICION or exited:
            thorough = exited or quiet >= (2 * SUSPICION if someone_waits else _THOROUGH_AFTER)
            wait = self.waits.find(now, thread, frame, thorough=thorough)
            if wait is not None:
                self._last_wait = (wait, now)
        threads = other_threads.program_threads()
        checkpoint = next((task for task in reversed(tasks) if task.is_checkpoint), None)
        occupation = Occupation.OTHER
        if stacks.in_debugger(stack):
            occupation = Occupation.DEBUGGER
        elif wait is None or wait.error_after is not None:
            self._progress.look_at_files(checkpoint)
            if checkpoint and checkpoint.kind is TaskKind.LOADING:
                occupation = Occupation.LOADING
            elif wait is None and (checkpoint or (thread in threads and threads[thread].is_saving)):
                occupation = Occupation.SAVING

        state = heartbeat.state
        if self._failed_wait is not None:
            failed, then = self._failed_wait
            if failed.error_after is None or (failure and failure.fate is ErrorFate.UNCAUGHT):
                wait = replace(failed, age=failed.age + now - then)
            else:  # the program chose this timeout, so it may well go on
                state = RankState.RUNNING
        at_error = failure is not None and failure.fate is not ErrorFate.CAUGHT and state is not RankState.RUNNING
        return replace(
            heartbeat,
            state=state,
            wait=wait,
            frames=failure.frames if failure and at_error else stacks.user_frames(stack),
            occupation=occupation,
            entered=self.waits.collectives.entered(collectives.live_backends()),
            other_threads=bool(threads.keys() - {thread}),
        )

    def _find_failed_wait(self, now: float) -> tuple[Wait, float]:
        # Trainer swallows an error in its broadcast, so a wait seen just before is likelier the one that failed.
        if self._last_wait is not None and now - self._last_wait[1] <= 1.0:
            return self._last_wait
        return self.waits.failed_wait(self._activity.thread), now

    def _follow_steps(self, now: float) -> bool:
        """Return whether a step has been completed since the last sample, and note the longest that one took."""
        activity = self._activity
        if activity.steps == self._last_step[0]:
            return False
        if (longest := activity.longest_step) > 1.25 * self._longest_step:
            self._longest_step = longest
            activity.record(TRAINING, longest)
        self._last_step = (activity.steps, activity.batches, now)
        return True

    def _current_work(self, tasks: Sequence[Task], now: float) -> Progress | None:
        """Return how far the innermost phase has got; failing that, a loop that fetches batches without stepping."""
        phases = [task for task in tasks if task.kind is TaskKind.PHASE]
        if phases:
            return self._rate.read(next((t for t in reversed(phases) if t.total or t.amount), phases[-1]), now)
        steps, batches, then = self._last_step
        fetched = self._activity.batches - batches
        if fetched < 2 or now - then < 1.0 or (steps and self._activity.stage != TRAINING):
            return None
        return Progress("", fetched, None, now - then, self._rate.rate(steps, then, now, fetched), "batches")

    def _handled_exception(self) -> Exception | None:
        """Return the exception that the training thread is handling, unless it has trained on inside the handler."""
        error = calls.handled_exception(self._activity.thread)
        if id(error) != self._handled[0]:
            self._handled = (id(error), self._activity.steps)
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            return error if self._handled[1] == self._activity.steps else None
        return None

    def _memory(self, now: float) -> int:
        if now >= self._rss_due:
            self._rss_due = now + _MEMORY_EVERY
            with warn_on_error("cannot read this rank's memory use"):
                self._rss = psutil.Process().memory_info().rss
        return self._rss


class ProgressProbe:
    """Keeps the time of a rank's last progress. The sampling thread uses it.

    File I/O is looked at on a thread of its own, because that blocks on a dead mount. A look that never returns is no
    progress, and heartbeats go on.
    """

    def __init__(self, activity: Activity, collectives: CollectiveProbe) -> None:
        self._activity = activity
        self._collectives = collectives
        self._marks: object = None
        self._marked_at = self._io_at = time.monotonic()
        self._step_seconds = 0.0
        self._io = IoProbe()
        self._io_worker = Worker("files")

    @property
    def last_at(self) -> float:
        """When the rank last made progress."""
        return max(self._marked_at, self._collectives.moved_at, self._io_at)

    def poll(self, now: float, tasks: Sequence[Task]) -> None:
        """Look at the marks and the collectives' counters."""
        marks = (self._activity.ticks, sum(task.amount for task in tasks))
        if marks != self._marks:
            self._marks = marks
            self._step_seconds = min(now - self._marked_at, _LONGEST_ALLOWANCE)
            self._marked_at = now
            self._io = IoProbe()
        # Asking which thread moved a group costs a dump, which a step of the usual length should not pay for.
        self._collectives.poll(now, self._activity.thread, self._marked_at + self._step_seconds)

    def look_at_files(self, checkpoint: Task | None) -> None:
        """Begin a look at the training thread's I/O, during ``checkpoint`` if there is one. This returns at once."""
        if not self._io_worker.busy:
            warning = "cannot see file I/O, so it no longer counts as progress"
            run_in_background(warning, lambda: self._look(self._io, checkpoint), self._io_worker)

    def _look(self, probe: IoProbe, checkpoint: Task | None) -> None:
        threads = other_threads.program_threads()
        training = threads.get(self._activity.thread)
        if training is None:
            return
        # Another thread's I/O counts only if it is writing a checkpoint, and the training thread may be waiting for it.
        helped = checkpoint is not None or training.waits_for_a_thread
        savers = [thread for thread in threads.values() if helped and thread is not training and thread.is_saving]
        path = (checkpoint.path or "") if checkpoint else "" if savers else None
        if probe.advanced([training, *savers], path):
            self._io_at = time.monotonic()
