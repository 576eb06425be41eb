"""Send entries to the job's loggers, or to an event file of the guard's where the job names none."""

from __future__ import annotations

import functools
import importlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.secrets import redact_all
from lightning_collguard._internals.utils.threads import all_of, run_in_background
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.report.document import Table
from lightning_collguard.report.loggers.entry import LogEntry
from lightning_collguard.report.loggers.sinks import MlflowSink, Sink, TensorBoardSink, WandbSink

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

_SINKS: dict[str, Any] = {"TensorBoardLogger": TensorBoardSink, "WandbLogger": WandbSink, "MLFlowLogger": MlflowSink}
_MAX_QUEUED = 16


class MetricsWriter:
    """Writes to TensorBoard, wandb and MLflow, each from a thread of its own, and hands scalars to any other logger.

    Args:
        loggers: The job's loggers. With ``None``, events go to ``folder``.
        folder: The folder of the reports.
    """

    def __init__(self, loggers: Sequence[Logger] | None, folder: str) -> None:
        self.undelivered: deque[tuple[Logger, Mapping[str, float], int]] = deque(maxlen=4 * _MAX_QUEUED)
        """Scalars, with their logger and step, that wait for :meth:`deliver`."""
        self._loggers = [(logger, cls(logger) if (cls := _sink_class(logger)) else None) for logger in loggers or ()]
        sinks = [TensorBoardSink(folder)] if loggers is None else [sink for _, sink in self._loggers if sink]
        self._workers: dict[Sink, Worker] = {sink: Worker("logger", max_queued=_MAX_QUEUED) for sink in sinks}

    @property
    def takes_tables(self) -> bool:
        """Return whether tables and images have anywhere to go."""
        return any(map(_is_ready, self._workers))

    def write(self, entry: LogEntry) -> Future[None]:
        """Queue ``entry`` and return at once. The future is done when it, and all that came before, is written."""
        ready = list(filter(_is_ready, self._workers))
        tables = {name: Table(table.columns, redact_all(table.rows)) for name, table in entry.tables.items()}
        entry = replace(entry, texts=redact_all(entry.texts), tables=tables, fatal=redact_all(entry.fatal))
        if entry.scalars:
            others = [logger for logger, sink in self._loggers if sink not in ready]
            self.undelivered.extend((logger, entry.scalars, entry.step) for logger in others)
        return all_of([self._queue(sink, functools.partial(sink.write, entry)) for sink in ready])

    def flush(self) -> Future[None]:
        """Return a future that is done when all that has been queued is written."""
        return all_of([self._queue(sink, lambda: None) for sink in self._workers])

    def before_finish(self, callback: Callable[[], None]) -> None:
        """Have ``callback`` called if a logger ends its run first. Call this again for runs that start later."""
        for sink in self._workers:
            with warn_on_error(f"cannot write to {sink.name}"):
                sink.before_finish(callback)

    def deliver(self) -> None:
        """Hand scalars to the other loggers. Call this on the training thread: ``CSVLogger`` is not thread-safe."""
        rows: dict[tuple[int, int], tuple[Logger, dict[str, float]]] = {}
        while self.undelivered:
            logger, scalars, step = self.undelivered.popleft()
            rows.setdefault((id(logger), step), (logger, {}))[1].update(scalars)
        for (_, step), (logger, row) in rows.items():
            with warn_on_error(f"cannot log to {type(logger).__name__}"):
                logger.log_metrics(row, step)

    def close(self) -> Future[None]:
        """Close the guard's own event file and undo its hooks, after whatever is queued."""
        return all_of([self._queue(sink, sink.close) for sink in self._workers])

    def _queue(self, sink: Sink, job: Callable[[], None]) -> Future[None]:
        return run_in_background(f"cannot write to {sink.name}", job, self._workers[sink])


def import_writers(loggers: Sequence[Logger] | None) -> None:
    """Import what the sinks need, on the training thread: a worker forked during another's import can deadlock."""
    classes = [TensorBoardSink] if loggers is None else list(filter(None, map(_sink_class, loggers)))
    for name in {name for cls in classes for name in cls.IMPORTS}:
        with suppress(ModuleNotFoundError):  # another release has other modules
            importlib.import_module(name)
    if classes:
        importlib.import_module("PIL.Image").preinit()


def is_tensorboard(logger: object) -> bool:
    """Return whether ``logger`` is a ``TensorBoardLogger``, of any of Lightning's packages."""
    return is_a(logger, "TensorBoardLogger")


def _sink_class(logger: object) -> Any:
    return next((cls for name, cls in _SINKS.items() if is_a(logger, name)), None)


def _is_ready(sink: Sink) -> bool:
    """A logger of the same name but another make is not ready, and so gets scalars like any other."""
    try:
        return sink.is_ready
    except AttributeError:
        return False
