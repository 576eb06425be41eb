"""Write to a ``TensorBoardLogger``, or to an event file of the guard's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lightning_collguard.report.loggers.entry import LogEntry, Sink

if TYPE_CHECKING:
    from lightning.fabric.loggers import TensorBoardLogger
    from torch.utils.tensorboard import SummaryWriter


class TensorBoardSink(Sink):
    """Takes Markdown, scalars and images.

    Args:
        target: The user's logger, or the folder for an event file.
    """

    name = "TensorBoard"
    IMPORTS = ("torch.utils.tensorboard",)

    def __init__(self, target: TensorBoardLogger | str) -> None:
        self._target = target
        self._own: SummaryWriter | None = None

    def write(self, entry: LogEntry) -> None:
        writer = self._writer()
        for name, text in entry.texts.items():
            writer.add_text(f"collguard/{name}", text, entry.step)
        for tag, value in entry.scalars.items():
            writer.add_scalar(tag, value, entry.step)
        for name, image in entry.images.items():
            writer.add_image(f"collguard/{name}", image, entry.step, dataformats="HWC")
        writer.flush()

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
            self._own = None

    def _writer(self) -> SummaryWriter:
        if not isinstance(self._target, str):
            return self._target.experiment
        if self._own is None:
            from torch.utils.tensorboard import SummaryWriter

            self._own = SummaryWriter(self._target)
        return self._own
