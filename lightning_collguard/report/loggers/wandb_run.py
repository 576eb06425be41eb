"""Write to the run of a ``WandbLogger``."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from PIL import Image

from lightning_collguard.report.loggers.entry import LogEntry, Sink

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger

_MAX_ALERT_TITLE = 64
_MAX_ALERT_TEXT = 4000


class WandbSink(Sink):
    """Takes ``wandb.Table``, ``wandb.Image`` and scalars, and raises an alert for a fatal verdict."""

    name = "wandb"
    IMPORTS = ("wandb.sdk.artifacts._internal_artifact",)

    def __init__(self, logger: WandbLogger) -> None:
        self._logger = logger
        self._on_finish: Callable[[], None] | None = None
        self._pid = os.getpid()
        self._exiting = False

    @property
    def is_ready(self) -> bool:
        return self._run is not None

    def write(self, entry: LogEntry) -> None:
        try:
            self._log(entry)
        except Exception:
            if not self._is_over:  # otherwise the run ended during the call
                raise

    def before_finish(self, callback: Callable[[], None]) -> None:
        """A Fabric program ends its run, with ``wandb.finish()`` or in wandb's exit hook, before the guard ends."""
        if self._on_finish is not None or (run := self._run) is None:
            return
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        self._on_finish = callback
        atexit.register(self._at_exit)  # later than wandb's own, so it runs first
        run._teardown_hooks.append(TeardownHook(self._finishing, TeardownStage.EARLY))

    def close(self) -> None:
        # wandb may be going through its list of hooks on another thread, so the hook stays there, doing nothing.
        self._on_finish = None
        atexit.unregister(self._at_exit)

    def _finishing(self) -> None:
        if (callback := self._on_finish) and os.getpid() == self._pid and not self._exiting:
            callback()

    def _at_exit(self) -> None:
        self._finishing()
        self._exiting = True

    @property
    def _run(self) -> Any:
        """``logger.experiment`` would start a run."""
        return self._logger._experiment

    @property
    def _is_over(self) -> bool:
        return self._exiting or getattr(self._run, "_is_finished", False) is True

    def _log(self, entry: LogEntry) -> None:
        import wandb

        logger, run = self._logger, self._run
        values: dict[str, object] = dict(entry.scalars)
        for name, table in entry.tables.items():
            values[f"collguard/{name}"] = wandb.Table(columns=list(table.columns), data=[*map(list, table.rows)])
        for name, image in entry.images.items():
            values[f"collguard/{name}"] = wandb.Image(Image.fromarray(image))
        if prefix := logger._prefix:
            values = {f"{prefix}{logger.LOGGER_JOIN_CHAR}{key}": value for key, value in values.items()}
        if values:
            if not logger._wandb_init.get("sync_tensorboard"):
                values["trainer/global_step"] = entry.step
            # The values join the user's next row. A row of their own would advance wandb's step, and wandb would then
            # drop what the user logs with `step=`.
            run.log(values, commit=False)
        if entry.fatal:
            headline, explanation = entry.fatal
            run.alert(f"collguard: {headline}"[:_MAX_ALERT_TITLE], explanation[:_MAX_ALERT_TEXT], "ERROR")
