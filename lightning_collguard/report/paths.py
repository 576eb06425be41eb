"""Where a job's reports go."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_collguard.options import Options
from lightning_collguard.report import files

_VERSION = re.compile(r"[/\\]version_\d+(?=[/\\]|$)")


@dataclass(frozen=True)
class ReportPaths:
    report_dir: str
    history: str
    """Outside any ``version_N`` folder, since a restart gets a new one."""
    loggers: Sequence[Any] | None = None
    """``None``: the job's loggers cannot be seen, so TensorBoard events go to ``report_dir``."""

    @classmethod
    def find(cls, options: Options, loggers: Sequence[Any] | None, root: str = ".") -> ReportPaths:
        """Not through ``trainer.log_dir``, which is a collective."""
        folder = options.report_dir
        if folder is None:
            logger = loggers[0] if loggers else None
            log_dir = getattr(logger, "log_dir", None) or getattr(logger, "save_dir", None) or root
            folder = files.join(os.fspath(log_dir), "collguard")
        folder = files.absolute(folder)
        return cls(folder, files.join(_VERSION.sub("", folder), "history.json"), loggers)
