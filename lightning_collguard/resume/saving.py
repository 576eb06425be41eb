"""Brings the ranks' resume states together for a checkpoint."""

from __future__ import annotations

import sys
import traceback

from lightning_collguard._internals.store.gather import StoreGather
from lightning_collguard._internals.utils.text import duration, name_ranks
from lightning_collguard.resume import stored
from lightning_collguard.resume.state import ResumeState

MAX_GATHER_SECONDS = 10.0


def is_called_from(function: str, module: str = "") -> bool:
    """Whether ``function``, of a module whose name ends with ``module``, is among this thread's callers.

    Lightning does not tell a save hook who asked for the save, and wrapping its methods would take lasting patches.
    """
    return any(
        frame.f_code.co_name == function and frame.f_globals.get("__name__", "").endswith(module)
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def gather_entry(
    gather: StoreGather, series: str, moment: str, own_state: ResumeState, timeout: float, when: str
) -> dict[str, object]:
    """Return the checkpoint's entry. On rank 0 it holds the state of every rank that joins the save in time.

    ``series``, ``moment`` and ``timeout`` are those of :meth:`StoreGather.collect`. ``when`` completes "the save ...".
    """
    received = gather.collect(series, moment, stored.encode(own_state), timeout)
    missing = [rank for rank in range(gather.world_size) if rank not in received]
    if gather.rank == 0 and missing:
        gather.log_once(
            "late",
            f"warning: {name_ranks(missing)} did not join the save {when} within {duration(timeout)}. "
            "The save goes ahead, but a resume from it will not be exact.",
        )
    return stored.make_entry(received, gather.world_size)
