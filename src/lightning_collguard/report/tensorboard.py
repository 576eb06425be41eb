"""Writing to the job's own loggers, or to an event file of the guard's where the job names none."""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence
from typing import Any


class Dashboard:
    """Call this off the training thread. TensorBoard's writer takes events from any thread."""

    def __init__(self, loggers: Sequence[Any] | None, folder: str) -> None:
        """``loggers=None``: write events to ``folder``."""
        self._loggers, self._folder = loggers, folder
        self._own: Any = None
        self._lock = threading.Lock()

    def text(self, tag: str, markdown: str, step: int) -> None:
        with self._lock:
            for writer in self._writers():
                writer.add_text(f"collguard/{tag}", markdown, step)
                writer.flush()

    def close(self) -> None:
        with self._lock:
            if self._own is not None:
                self._own.close()
                self._own = None

    def _writers(self) -> list[Any]:
        if self._loggers is not None:
            return [logger.experiment for logger in self._loggers if is_tensorboard(logger)]
        if self._own is None:
            from torch.utils.tensorboard import SummaryWriter

            self._own = SummaryWriter(self._folder)
        return [self._own]


def is_tensorboard(logger: object) -> bool:
    return any(cls.__name__ == "TensorBoardLogger" for cls in type(logger).__mro__)


def verbatim(text: str) -> str:
    """Markdown that shows ``text`` as it is."""
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|\r|\n", text))
