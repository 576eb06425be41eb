"""Deciding when a rank last made progress, from its marks, its collectives and its file I/O."""

from __future__ import annotations

import time
from collections.abc import Sequence

from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.guarding.probes import other_threads
from lightning_collguard.guarding.probes.activity import Activity, Task
from lightning_collguard.guarding.probes.collectives import CollectiveProbe
from lightning_collguard.guarding.probes.file_io import IoProbe

_LONGEST_ALLOWANCE = 10.0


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
