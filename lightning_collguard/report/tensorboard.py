"""Writing to the job's own loggers, or to an event file of the guard's where the job names none."""

from __future__ import annotations

import importlib
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_collguard.utils.classes import is_a
from lightning_collguard.utils.log import warn_on_error


class MetricsWriter:
    """Call this off the training thread, but for ``deliver``. TensorBoard's writer takes events from any thread."""

    def __init__(self, loggers: Sequence[Any] | None, folder: str) -> None:
        """``loggers=None``: write events to ``folder``."""
        self._loggers, self._folder = loggers, folder
        self._own: Any = None
        self._lock = threading.Lock()
        self.undelivered: deque[tuple[Mapping[str, float], int]] = deque(maxlen=16)

    @property
    def shows_pictures(self) -> bool:
        return self._loggers is None or any(map(is_tensorboard, self._loggers))

    def write(
        self,
        step: int,
        texts: Mapping[str, str] | None = None,
        scalars: Mapping[str, float] | None = None,
        images: Mapping[str, Any] | None = None,
    ) -> None:
        if scalars and not all(map(is_tensorboard, self._loggers or ())):
            self.undelivered.append((scalars, step))
        with self._lock:
            for writer in self._writers():
                for tag, text in (texts or {}).items():
                    writer.add_text(f"collguard/{tag}", text, step)
                for tag, value in (scalars or {}).items():
                    writer.add_scalar(tag, value, step)
                for tag, image in (images or {}).items():
                    writer.add_image(f"collguard/{tag}", image, step, dataformats="HWC")
                writer.flush()

    def deliver(self) -> None:
        """Hand scalars to the other loggers, on the training thread: ``CSVLogger`` for one is not safe from another."""
        while self.undelivered:
            scalars, step = self.undelivered.popleft()
            for logger in self._loggers or ():
                with warn_on_error(f"cannot log to {type(logger).__name__}"):
                    if not is_tensorboard(logger):
                        logger.log_metrics(dict(scalars), step)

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


def import_writers(loggers: Sequence[Any] | None) -> None:
    """Call this on the training thread: a loader worker forked during another thread's import can deadlock."""
    if loggers is None or any(map(is_tensorboard, loggers)):
        importlib.import_module("torch.utils.tensorboard")
        importlib.import_module("PIL.Image").preinit()


def is_tensorboard(logger: object) -> bool:
    return is_a(logger, "TensorBoardLogger")
