"""Starts to guard a run, and tells the user what is guarded."""

from __future__ import annotations

import functools
import os
import sys
import time

import torch.distributed as dist

from lightning_collguard._internals.compat import terminate
from lightning_collguard._internals.protocol.messages import START_UP
from lightning_collguard._internals.utils.log import log_once, warn_on_error
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.guarding.monitor import monitor
from lightning_collguard.guarding.monitor.monitor import Monitor
from lightning_collguard.guarding.monitor.runtime import Runtime
from lightning_collguard.guarding.monitor.session import Session
from lightning_collguard.report import console, status
from lightning_collguard.report.loggers import writer
from lightning_collguard.timing import LOCAL_POLL

_PATCH = "std::set_terminate"
_UNTIL_NOTICED = 3.0
"""How long gloo's abort waits for the leader to find the mismatch. A ``dead`` verdict then still comes within 5 s."""
_UNTIL_ENDED = 15.0
"""How long it waits in all, once a verdict is on its way."""


def begin(session: Session) -> Monitor | None:
    """Attach ``session`` to the monitor, on the training thread. Return ``None`` if the rank stays unguarded."""
    running = monitor.attach(session)
    if running is not None:
        _delay_gloo_abort(running)
    if running is None or running.runtime.rank != 0:
        return running
    with warn_on_error("cannot write to the loggers"):
        writer.import_writers(session.paths.loggers)
    for logger in session.paths.loggers or ():
        # A CSVLogger that finds reports in its new folder warns that the folder is in use. TensorBoard's writer must
        # not be opened yet, since wandb's `sync_tensorboard` follows only those that are opened after `wandb.init`.
        # One that is opened in a folder that exists deletes the rows there, which `recover` may want to keep.
        with warn_on_error("cannot prepare the logger's folder"):
            if logger.log_dir and not writer.is_tensorboard(logger) and not os.path.exists(logger.log_dir):
                getattr(logger, "experiment", None)
    runtime = running.runtime
    if runtime.world_size > 1:
        limit = status.describe_limit(Policy(session.options), runtime.timeouts.unguarded(), START_UP)
        folder = console.relative_to_cwd(session.paths.report_dir)
        line = f"guarding {runtime.world_size} ranks; stall timeout {limit}; reports in {folder}"
        log_once(line, line)
        for cause in tuple(runtime.timeouts.left_alone):
            log_once(cause, f"note: {cause}")
    return running


def _delay_gloo_abort(running: Monitor) -> None:
    """Keep a rank alive for a few seconds, for its verdict, when gloo aborts it for a size mismatch.

    gloo aborts the rank that receives too much, which is as often as not an innocent one. Dead, it could not say what
    it had called, and rank 0 would take the store with it.
    """
    runtime, patches = running.runtime, running.while_alive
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
