"""Timing a skip and showing it: through the guard where there is one, else from this process."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from lightning_collguard.compat import process_groups
from lightning_collguard.probes import activity
from lightning_collguard.probes.activity import Task
from lightning_collguard.probes.rate import RateMeter
from lightning_collguard.protocol.messages import Timing
from lightning_collguard.report import status
from lightning_collguard.report.terminal import ProgressTable, Terminal
from lightning_collguard.utils.log import log, warn_on_error

_MOST_SPEAKERS = 4


@contextmanager
def skipping(name: str, batches: int) -> Iterator[Task]:
    """Set the task's ``note`` to have it reported."""
    task = Task(name, batches, "batches")
    if marks := activity.current():
        with marks.doing(task):
            yield task
        return
    rank = dist.get_rank() if process_groups.initialized() else 0
    over = threading.Event()
    display = threading.Thread(target=_display, args=(task, over), name="collguard-progress", daemon=True)
    if rank == 0:
        display.start()
    try:
        yield task
    finally:
        over.set()
        if rank == 0:
            display.join(2.0)
    if task.note and rank < _MOST_SPEAKERS:
        log(status.describe_note(name, {rank: Timing(last=time.monotonic() - task.started, note=task.note)}))


def _display(task: Task, over: threading.Event) -> None:
    if over.wait(1.0):
        return
    terminal, gauge = Terminal(), RateMeter()
    with warn_on_error("cannot show progress"):
        while not over.wait(0.25):
            terminal.show(ProgressTable({0: gauge.read(task, time.monotonic())}), time.monotonic())
        terminal.show(None, 0.0)
