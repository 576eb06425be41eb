"""Turning a rank's marks, counters and stack into beats and dossiers. Only the watch thread calls this."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import psutil

from lightning_collguard.compat import calls
from lightning_collguard.probes import stacks, workers
from lightning_collguard.probes.activity import Activity, Task, TaskKind
from lightning_collguard.probes.collectives import Collectives
from lightning_collguard.probes.file_io import BulkIO
from lightning_collguard.probes.rate import RateMeter
from lightning_collguard.protocol.messages import TRAINING, Evidence, Failure, Heartbeat, Progress, State, Wait
from lightning_collguard.timeouts import Timeouts
from lightning_collguard.utils.log import warn_on_error

SUSPECT = 0.45
"""A rank whose collectives have not moved for this long looks at what it is doing."""
_THOROUGH = 5.0
_BLINDNESS = 4


class Sampler:
    def __init__(self, rank: int, activity: Activity, timeouts: Timeouts) -> None:
        """Call this on the training thread."""
        now = time.monotonic()
        self._blank = Heartbeat(rank, socket.gethostname(), os.getpid())
        self._activity = activity
        self.collectives = Collectives(timeouts)
        self._io = BulkIO(threading.get_native_id())
        self._gauge = RateMeter()
        self._marks: object = None
        self.progress_at = now
        self._stepped = (0, 0, now)
        """Steps, batches and the time, when the step count last changed."""
        self._longest_step = 0.0
        self._state: State = "running"
        self._last_wait: tuple[Wait, float] | None = None
        self._handling = (0, 0)
        self._blind_for = 0
        self._rss = (0, 0.0)

    def sample(self, now: float, state: State, failure: Failure | None, *, probing: bool) -> Heartbeat:
        """``probing``: some rank waits, so the judge needs to know which collectives this one has entered."""
        activity = self._activity
        tasks = activity.tasks
        stepping = self._follow_steps(now)
        marks = (activity.ticks, sum(task.amount for task in tasks))
        checkpoint = next((task for task in reversed(tasks) if task.is_checkpoint), None)
        moved = self.collectives.moved(now)
        if not stepping:
            with warn_on_error("cannot see file I/O, so it no longer counts as progress"):
                moved |= self._io.advanced((checkpoint.path or "") if checkpoint else None)
        if moved or marks != self._marks or state != self._state:
            self._marks, self.progress_at = marks, now

        ours = [task for task in tasks if task.thread == activity.thread]
        heartbeat = replace(
            self._blank,
            state=state,
            phase=" > ".join(task.name for task in ours[-4:]) or activity.stage,
            step=activity.global_step(),
            steps=activity.steps,
            batches=activity.batches,
            data_exhausted=activity.data_exhausted_at == activity.steps,
            idle_seconds=round(now - self.progress_at, 2),
            rss=self._memory(now),
            resumed=activity.resumed,
            progress=self._progress(tasks, now),
            failure=failure,
        )
        handled = self._handled_exception()
        if not stepping or state != "running":
            self._blind_for += 1
            # A guard that cannot see a wait must not hold its timeout open, so a lasting failure retires it.
            with (
                warn_on_error("cannot see what this rank waits for") if self._blind_for < _BLINDNESS else nullcontext()
            ):
                heartbeat, self._blind_for = self._inspect(heartbeat, now, checkpoint, probing), 0
            if handled is not None and failure is None and (heartbeat.idle_seconds >= SUSPECT or heartbeat.activity):
                heartbeat = replace(heartbeat, failure=stacks.failure_of(handled))
        self._state = state
        return heartbeat

    def evidence(self, request: int, depth: int, wait: Wait | None) -> Evidence:
        """``depth`` 0: stacks. 1: histories too. 2: their call sites too, however long that takes."""
        evidence = Evidence(request)
        with warn_on_error("cannot gather stacks and histories, so reports will lack lines"):
            stack = stacks.walk(calls.innermost_frame(self._activity.thread))
            here = stacks.site(wait.op, stack) if wait else None
            evidence = replace(evidence, stack=tuple(map(stacks.show, stack[:40])), here=here)
            worker, worker_frames = workers.awaited_stack(self._activity.fetching)
            evidence = replace(evidence, worker=worker, worker_frames=worker_frames)
            if depth:
                sites, traces, partial = self.collectives.histories(deep=depth > 1)
                evidence = replace(evidence, sites=sites, traces=traces, partial=partial)
        return evidence

    def _inspect(self, heartbeat: Heartbeat, now: float, checkpoint: Task | None, probing: bool) -> Heartbeat:
        frame = calls.innermost_frame(self._activity.thread)
        stack = stacks.walk(frame)
        quiet, wait = self.collectives.quiet_for(now), None
        if quiet >= SUSPECT or heartbeat.state == "exited":
            thorough = quiet >= _THOROUGH or (probing and quiet >= 2 * SUSPECT) or heartbeat.state == "exited"
            wait = self.collectives.wait(now, self._activity.thread, frame, thorough=thorough)
        doing: Literal["", "loading", "saving", "debugger"] = ""
        if stacks.in_debugger(stack):
            doing = "debugger"
        elif wait is None and (stacks.is_saving(stack) or checkpoint):
            doing = "loading" if checkpoint and checkpoint.kind is TaskKind.LOADING else "saving"
        if heartbeat.state == "failed":
            wait = self._failed_wait(now)
        elif wait is not None:
            self._last_wait = (wait, now)
        shown = heartbeat.failure.frames if heartbeat.failure else stacks.own(stack)
        return replace(heartbeat, wait=wait, frames=shown, activity=doing, entered=self.collectives.entered())

    def _failed_wait(self, now: float) -> Wait:
        # Trainer swallows an error in its broadcast, so the wait seen just before is likelier the one that failed.
        if self._last_wait is None or (self._state != "failed" and now - self._last_wait[1] > 1.0):
            self._last_wait = (self.collectives.failed_wait(), now)
        wait, then = self._last_wait
        return replace(wait, age=wait.age + now - then)

    def _follow_steps(self, now: float) -> bool:
        activity, (steps, _, then) = self._activity, self._stepped
        if activity.steps != steps:
            # The first step, and one after a save or validation, say nothing about steady steps.
            if activity.extended_at < steps and now - then > 1.25 * self._longest_step:
                self._longest_step = now - then
                activity.record(TRAINING, now - then)
            self._stepped = (activity.steps, activity.batches, now)
        return activity.steps != steps

    def _progress(self, tasks: tuple[Task, ...], now: float) -> Progress | None:
        counted = [task for task in tasks if task.kind is TaskKind.PHASE]
        task = next((task for task in reversed(counted) if task.total or task.amount), counted[-1] if counted else None)
        if task is not None:
            return self._gauge.read(task, now)
        steps, batches, then = self._stepped
        fetched = self._activity.batches - batches
        if fetched < 2 or now - then < 1.0 or (steps and self._activity.stage != TRAINING):
            return None
        return Progress("", fetched, None, now - then, self._gauge.rate(steps, then, now, fetched), "batches")

    def _handled_exception(self) -> Any:
        """An exception that the training thread is handling, unless it has gone on training inside the handler."""
        error = calls.handled_exception(self._activity.thread)
        if id(error) != self._handling[0]:
            self._handling = (id(error), self._activity.steps)
        fresh = isinstance(error, Exception) and not isinstance(error, StopIteration)
        return error if fresh and self._handling[1] == self._activity.steps else None

    def _memory(self, now: float) -> int:
        if now >= self._rss[1]:
            self._rss = (psutil.Process().memory_info().rss, now + 1.0)
        return self._rss[0]
