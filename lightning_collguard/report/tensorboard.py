"""Writing to the job's own loggers, or to an event file of the guard's where the job names none."""

from __future__ import annotations

import importlib
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, cast

from lightning_collguard.utils.classes import is_a
from lightning_collguard.utils.log import warn_on_error
from lightning_collguard.utils.threads import run_in_background
from lightning_collguard.utils.worker import Worker

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger, TensorBoardLogger
    from numpy.typing import ArrayLike
    from torch.utils.tensorboard import SummaryWriter

_WARNING = "cannot write to TensorBoard"


class MetricsWriter:
    """Sends text, scalars and images to TensorBoard from a thread of its own, and scalars to any other logger.

    Args:
        loggers: The job's loggers. With ``None``, events go to ``folder``.
        folder: The folder of the reports.
    """

    def __init__(self, loggers: Sequence[Logger] | None, folder: str) -> None:
        self.undelivered: deque[tuple[Mapping[str, float], int]] = deque(maxlen=16)
        """Scalars, with their step, that wait for :meth:`deliver`."""
        self._loggers = loggers
        self._folder = folder
        self._own: SummaryWriter | None = None
        self._worker = Worker("tensorboard", max_queued=16)

    @property
    def shows_pictures(self) -> bool:
        """Whether text and images have anywhere to go."""
        return self._loggers is None or any(map(is_tensorboard, self._loggers))

    def write(
        self,
        step: int,
        texts: Mapping[str, str] | None = None,
        scalars: Mapping[str, float] | None = None,
        images: Mapping[str, ArrayLike] | None = None,
    ) -> Future[None]:
        """Queue values for writing, and return at once."""
        if scalars and not all(map(is_tensorboard, self._loggers or ())):
            self.undelivered.append((scalars, step))

        def write_now() -> None:
            for writer in self._writers():
                for tag, text in (texts or {}).items():
                    writer.add_text(f"collguard/{tag}", text, step)
                for tag, value in (scalars or {}).items():
                    writer.add_scalar(tag, value, step)
                for tag, image in (images or {}).items():
                    writer.add_image(f"collguard/{tag}", image, step, dataformats="HWC")
                writer.flush()

        return run_in_background(_WARNING, write_now, self._worker)

    def deliver(self) -> None:
        """Hand scalars to the other loggers. Call this on the training thread: ``CSVLogger`` is not thread-safe."""
        while self.undelivered:
            scalars, step = self.undelivered.popleft()
            for logger in self._loggers or ():
                with warn_on_error(f"cannot log to {type(logger).__name__}"):
                    if not is_tensorboard(logger):
                        logger.log_metrics(dict(scalars), step)

    def close(self) -> Future[None]:
        """Close the guard's own event file, after whatever is queued."""

        def close_now() -> None:
            if self._own is not None:
                self._own.close()
                self._own = None

        return run_in_background(_WARNING, close_now, self._worker)

    def _writers(self) -> list[SummaryWriter]:
        if self._loggers is not None:
            return [cast("TensorBoardLogger", each).experiment for each in self._loggers if is_tensorboard(each)]
        if self._own is None:
            from torch.utils.tensorboard import SummaryWriter

            self._own = SummaryWriter(self._folder)
        return [self._own]


def import_writers(loggers: Sequence[Logger] | None) -> None:
    """Import TensorBoard now, on the training thread: a worker forked during another thread's import can deadlock."""
    if loggers is None or any(map(is_tensorboard, loggers)):
        importlib.import_module("torch.utils.tensorboard")
        importlib.import_module("PIL.Image").preinit()


def is_tensorboard(logger: object) -> bool:
    """Whether ``logger`` is a ``TensorBoardLogger``, of any of Lightning's packages."""
    return is_a(logger, "TensorBoardLogger")
