"""Times a skip and shows its progress: through the guard where there is one, otherwise from this process."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.protocol.messages import Timing
from lightning_collguard._internals.utils.log import log, warn_on_error
from lightning_collguard.guarding.probes import activity
from lightning_collguard.guarding.probes.activity import Task
from lightning_collguard.guarding.probes.rate import RateMeter
from lightning_collguard.report import status
from lightning_collguard.report.terminal import ProgressTable, Terminal

TASK_NAME = "fast_forward"
"""What a skip is called in reports."""

_MAX_LOGGING_RANKS = 4
"""With no guard to merge their messages, only this many ranks log how they skipped."""
_SHOW_AFTER = 1.0
_REFRESH_INTERVAL = 0.25
_JOIN_TIMEOUT = 2.0


@contextmanager
def track_skip(name: str, batches: int) -> Iterator[Task]:
    """Show the block as a task of ``batches`` batches. If it sets the task's ``note``, that is logged afterwards."""
    task = Task(name, batches, "batches")
    if guarded := activity.current():
        with guarded.doing(task):
            yield task
        return
    rank = dist.get_rank() if process_groups.initialized() else 0
    finished = threading.Event()
    display = threading.Thread(target=_display, args=(task, finished), name="collguard-progress", daemon=True)
    if rank == 0:
        display.start()
    try:
        yield task
    finally:
        finished.set()
        if rank == 0:
            display.join(_JOIN_TIMEOUT)
    if task.note and rank < _MAX_LOGGING_RANKS:
        log(status.describe_note(name, {rank: Timing(last=time.monotonic() - task.started, note=task.note)}))


def _display(task: Task, finished: threading.Event) -> None:
    """Keep a progress table on the screen until ``finished``, unless the skip is over almost at once."""
    if finished.wait(_SHOW_AFTER):
        return
    terminal = Terminal()
    rate = RateMeter()
    with warn_on_error("cannot show progress"):
        while not finished.wait(_REFRESH_INTERVAL):
            terminal.show(ProgressTable({0: rate.read(task, time.monotonic())}), time.monotonic())
        terminal.show(None, 0.0)
