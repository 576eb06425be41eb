"""Keeping a rank alive for its verdict when gloo aborts it for a size mismatch.

gloo aborts the rank that receives too much, which is as often as not an innocent one. Dead, it could not say what it
had called, and rank 0 would take the store with it.
"""

from __future__ import annotations

import functools
import sys
import time

import torch.distributed as dist

from lightning_collguard._internals.compat import terminate
from lightning_collguard.guarding.monitor.monitor import Monitor
from lightning_collguard.guarding.monitor.runtime import Runtime
from lightning_collguard.timing import LOCAL_POLL

_PATCH = "std::set_terminate"
_UNTIL_NOTICED = 3.0
"""How long the abort waits for the leader to find the mismatch. A ``dead`` verdict then still comes within 5 s."""
_UNTIL_ENDED = 15.0
"""How long it waits in all, once a verdict is on its way."""


def delay_abort(monitor: Monitor) -> None:
    """Hold such an abort back for a few seconds, for as long as ``monitor`` lives."""
    runtime, patches = monitor.runtime, monitor.while_alive
    # Not on NCCL, whose watchdog must be able to abort a rank without waiting for the GIL.
    applies = sys.platform == "linux" and dist.get_backend() in ("gloo", "cpu:gloo")
    if runtime.world_size > 1 and _PATCH not in patches.names and applies:
        warning = "cannot delay gloo's abort, so a size mismatch will be reported as a dead rank"
        wait = functools.partial(_await_verdict, runtime)
        patches.add(_PATCH, warning, lambda: terminate.before_abort(wait, terminate.GLOO_MISMATCH))


def _await_verdict(runtime: Runtime) -> None:
    began = runtime.clock()
    while runtime.clock() - began < (_UNTIL_ENDED if runtime.connection.control.incident_pending else _UNTIL_NOTICED):
        time.sleep(LOCAL_POLL)
