"""Keeping a rank alive for its verdict when gloo aborts it for a size mismatch.

gloo aborts the rank that receives too much, which is as often as not an innocent one. Dead, it could not say what it
had called, and rank 0 would take the store with it.
"""

from __future__ import annotations

import time

from lightning_collguard.compat import gloo_abort
from lightning_collguard.monitor.monitor import Monitor
from lightning_collguard.monitor.runtime import Runtime
from lightning_collguard.timing import LOCAL_POLL

_PATCH = "std::set_terminate"
_UNTIL_NOTICED = 3.0
"""How long the abort waits for the leader to find the mismatch. A ``dead`` verdict then still comes within 5 s."""
_UNTIL_ENDED = 15.0
"""How long it waits in all, once a verdict is on its way."""


def delay_abort(monitor: Monitor) -> None:
    """Hold such an abort back for a few seconds, for as long as ``monitor`` lives."""
    runtime, patches = monitor.runtime, monitor.while_alive
    if runtime.world_size > 1 and _PATCH not in patches.names and gloo_abort.applies():
        warning = "cannot delay gloo's abort, so a size mismatch will be reported as a dead rank"
        patches.add(_PATCH, warning, lambda: gloo_abort.before_abort(lambda: _await_verdict(runtime)))


def _await_verdict(runtime: Runtime) -> None:
    began = runtime.clock()
    while runtime.clock() - began < (_UNTIL_ENDED if runtime.connection.control.incident_pending else _UNTIL_NOTICED):
        time.sleep(LOCAL_POLL)
