"""What both entrances do as a guarded run begins and fails."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_collguard.compat import launchers, limitations
from lightning_collguard.diagnosis import errors
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.monitor import monitor
from lightning_collguard.monitor.monitor import Monitor, Session
from lightning_collguard.options import Options
from lightning_collguard.preflight import host_info
from lightning_collguard.protocol.messages import START_UP
from lightning_collguard.report import console, status, tensorboard
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import log_once, warn_on_error


def is_parallel(strategy: object) -> bool:
    """A single-device Trainer may run on one rank of a larger job, which must not involve that job's other ranks."""
    return hasattr(strategy, "cluster_environment")


def lease_for(strategy: object, options: Options, places: ReportPaths) -> Session:
    found: list[HostInfo] = []
    # Resolving the host's name may block.
    threads.run_with_timeout(
        "cannot make the start-up checks", lambda: found.append(host_info.of_strategy(strategy)), 0.5
    )
    return Session(
        options, places, launchers.strategy_timeout(strategy), weakref.ref(strategy), next(iter(found), None)
    )


def begin(lease: Session) -> Monitor | None:
    guard = monitor.attach(lease)
    if guard is not None and guard.rank == 0:
        with warn_on_error("cannot write to TensorBoard"):
            tensorboard.import_writers(lease.places.loggers)
        for logger in lease.places.loggers or ():
            with warn_on_error("cannot prepare the logger's folder"):
                if getattr(logger, "log_dir", None):
                    _ = logger.experiment  # a logger that finds reports in its new folder warns that it is in use
        if guard.world > 1:
            limit = status.describe_limit(Policy(lease.options), guard.timeouts.unguarded(""), START_UP)
            line = (
                f"guarding {guard.world} ranks; stall timeout {limit}; reports "
                f"in {console.near(lease.places.report_dir)}"
            )
            log_once(line, line)
            with warn_on_error("cannot tell what this torch lacks"):
                for shortfall in limitations.of_world():
                    log_once(shortfall, f"note: {shortfall}")
    return guard


@contextmanager
def reporting_errors(guard: Monitor, *, collective_only: bool = False) -> Iterator[None]:
    """Tell the other ranks of an error that leaves the block."""
    try:
        yield
    except BaseException as error:
        if not collective_only or errors.is_from_collective(error):
            with warn_on_error("cannot tell the other ranks of this error"):
                guard.fail(error)
        raise
