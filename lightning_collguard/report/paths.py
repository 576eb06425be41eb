"""Choose where a job's reports go."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.options import Options

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

RUN_RECORD = ".collguard/run.json"
"""The path of the run's record inside a ``dirpath``. Among other things, it lists the folders of the run's reports."""
_VERSION = re.compile(r"[/\\]version_\d+(?=[/\\]|$)")


@dataclass(frozen=True)
class ReportPaths:
    """The folder of the reports, the history's file, and the loggers."""

    report_dir: str
    history: str
    """The path of ``history.json``. It lies outside any ``version_N`` folder, since a restart gets a new one."""
    loggers: Sequence[Logger] | None = None
    """``None``: the job's loggers cannot be seen, so TensorBoard events go to ``report_dir``."""

    @classmethod
    def find(cls, options: Options, loggers: Sequence[Logger] | None, root: str = ".") -> ReportPaths:
        """Use ``report_dir``, or the first logger's folder, or ``root``. ``trainer.log_dir`` would be a collective."""
        folder = options.report_dir
        if folder is None:
            # MLflow takes every folder in its `save_dir` for an experiment.
            logger = next((each for each in loggers or () if not is_a(each, "MLFlowLogger")), None)
            log_dir = getattr(logger, "log_dir", None) or getattr(logger, "save_dir", None) or root
            folder = locations.join(os.fspath(log_dir), "collguard")
        folder = locations.absolute(folder)
        return cls(folder, locations.join(without_version(folder), "history.json"), loggers)


def without_version(folder: str) -> str:
    """Return ``folder`` without any ``version_N``, which gives a place that a restart does not move."""
    return _VERSION.sub("", folder)
