"""Holds the options and the paths of one Trainer call, or of one Fabric."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_collguard._internals.compat import launchers
from lightning_collguard._internals.utils.threads import run_with_timeout
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.guarding.preflight import host_info
from lightning_collguard.options import Options
from lightning_collguard.report.paths import ReportPaths

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger
    from lightning.fabric.strategies import Strategy as FabricStrategy
    from lightning.pytorch.strategies import Strategy as TrainerStrategy

    AnyStrategy = FabricStrategy | TrainerStrategy

_HOST_INFO_TIMEOUT = 0.5
"""Resolving the host's name may block."""


@dataclass(frozen=True, eq=False)
class Session:
    """Describes a run that the monitor guards. Sessions can nest, and the latest one sets the options."""

    options: Options
    paths: ReportPaths
    strategy_timeout: float
    strategy: Callable[[], AnyStrategy | None]
    """A weak reference."""
    loggers: Callable[[], Sequence[Logger]] = tuple
    """Returns the user's loggers, which are finalised if the job is ended."""
    host_info: HostInfo | None = None
    is_trainer: bool = False
    new_run: bool = True
    """``False`` for a save after ``fit`` has returned."""

    @classmethod
    def of(
        cls, strategy: AnyStrategy, options: Options, paths: ReportPaths, loggers: Callable[[], Sequence[Logger]]
    ) -> Session:
        """Return the session for a strategy whose ranks have met."""
        warning = "cannot make the start-up checks"
        info = run_with_timeout(warning, lambda: host_info.of_strategy(strategy), _HOST_INFO_TIMEOUT)
        timeout = launchers.strategy_timeout(strategy)
        return cls(options, paths, timeout, weakref.ref(strategy), loggers, info, belongs_to_trainer(strategy))


def is_parallel(strategy: object) -> bool:
    """Whether ``strategy`` has other ranks. A single-device Trainer may run on one rank of a larger job."""
    return hasattr(strategy, "cluster_environment")


def belongs_to_trainer(strategy: object) -> bool:
    """Whether ``strategy`` is a Trainer's, and not Fabric's."""
    return hasattr(strategy, "lightning_module")
