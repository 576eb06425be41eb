"""Ending this rank, its loader workers, and the neighbours that cannot end themselves."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn

import psutil

from lightning_collguard.probes.processes import LocalRanks
from lightning_collguard.utils import threads

EXIT_CODE = 86
_SWEEP_AFTER = 1.5


def end(
    neighbours: LocalRanks, silent: Collection[int], *, sweep: bool, last: Callable[[], None] = lambda: None
) -> NoReturn:
    """Exit without unwinding: aborting the collective instead would hand the training thread a wrong result.

    One rank of each host sweeps: it stays until its neighbours have gone, and kills those that do not go.
    """
    try:
        threads.run_with_timeout("cannot flush the output", lambda: (sys.stdout.flush(), sys.stderr.flush()), 0.5)
        # First, because a launcher may answer the first exit by killing the sweeper.
        neighbours.kill(silent)
        neighbours.kill_helpers(psutil.Process())
        deadline = time.monotonic() + _SWEEP_AFTER
        while sweep and (left := _remaining(neighbours)):
            if time.monotonic() >= deadline:
                neighbours.kill(left)
                break
            time.sleep(0.02)
        with suppress(Exception):
            last()
    finally:
        os._exit(EXIT_CODE)


def _remaining(neighbours: LocalRanks) -> list[int]:
    gone = {process_status.rank for process_status in neighbours.look(at_all=True) if process_status.status == "gone"}
    return [card.rank for card in neighbours.others() if card.rank not in gone]
