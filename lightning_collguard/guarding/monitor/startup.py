"""Starting to guard a run, and telling the user what is guarded."""

from __future__ import annotations

import os

from lightning_collguard._internals.protocol.messages import START_UP
from lightning_collguard._internals.utils.log import log_once, warn_on_error
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.guarding.monitor import monitor, size_mismatch
from lightning_collguard.guarding.monitor.monitor import Monitor
from lightning_collguard.guarding.monitor.session import Session
from lightning_collguard.report import console, status
from lightning_collguard.report.loggers import writer


def begin(session: Session) -> Monitor | None:
    """Attach ``session`` to the monitor, on the training thread. Return ``None`` if the rank stays unguarded."""
    running = monitor.attach(session)
    if running is not None:
        size_mismatch.delay_abort(running)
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
