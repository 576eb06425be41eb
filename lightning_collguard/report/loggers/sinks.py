"""Write entries to TensorBoard, wandb and MLflow, each in the forms that it shows natively."""

from __future__ import annotations

import atexit
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from PIL import Image

from lightning_collguard.report.loggers.entry import LogEntry

if TYPE_CHECKING:
    from lightning.fabric.loggers import TensorBoardLogger
    from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
    from torch.utils.tensorboard import SummaryWriter

_MAX_ALERT_TITLE = 64
_MAX_ALERT_TEXT = 4000

_TABLES_TAG = "mlflow.loggedArtifacts"
_MAX_TAG_CHARS = 5000


class Sink(ABC):
    """One logger, which any thread may write to."""

    name: str

    @property
    def is_ready(self) -> bool:
        """Return whether the logger has started its run. The guard's threads never start one."""
        return True

    @abstractmethod
    def write(self, entry: LogEntry) -> None:
        """Log ``entry``. This may block."""

    def before_finish(self, callback: Callable[[], None]) -> None:  # noqa: B027
        """Have ``callback`` called if the logger ends its run while the guard is still at work. Must not block."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever the sink has opened or hooked. This may block."""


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


class MlflowSink(Sink):
    """Takes metrics, and artifacts under ``collguard/``: tables, Markdown and images. A fatal verdict is also a tag."""

    name = "MLflow"
    IMPORTS = ()

    def __init__(self, logger: MLFlowLogger) -> None:
        self._logger = logger
        self._tagged: set[str] = set()

    @property
    def is_ready(self) -> bool:
        return self._logger._initialized

    def write(self, entry: LogEntry) -> None:
        client, run_id = self._logger._mlflow_client, self._logger._run_id
        assert run_id is not None
        if entry.fatal:
            client.set_tag(run_id, "collguard.verdict", ". ".join(entry.fatal)[:_MAX_TAG_CHARS])
        if entry.scalars:
            self._logger.log_metrics(dict(entry.scalars), entry.step)
        # This is the file that `log_table` writes. That needs pandas, and appends to a table that is to be replaced.
        for name, table in entry.tables.items():
            content = {"columns": list(table.columns), "data": [*map(list, table.rows)]}
            client.log_text(run_id, json.dumps(content), f"collguard/{name}.json")
        self._mark_as_tables({f"collguard/{name}.json" for name in entry.tables} - self._tagged)
        for name, text in entry.texts.items():
            client.log_text(run_id, text, f"collguard/{name}.md")
        for name, image in entry.images.items():
            client.log_image(run_id, Image.fromarray(image), f"collguard/{name}.png")

    def _mark_as_tables(self, paths: set[str]) -> None:
        """List artifacts in the tag by which MLflow's pages and ``load_table`` know a table."""
        if paths:
            client, run_id = self._logger._mlflow_client, self._logger._run_id
            listed = json.loads(client.get_run(run_id).data.tags.get(_TABLES_TAG, "[]"))
            new = [{"path": path, "type": "table"} for path in sorted(paths)]
            client.set_tag(run_id, _TABLES_TAG, json.dumps(listed + [each for each in new if each not in listed]))
            self._tagged |= paths
