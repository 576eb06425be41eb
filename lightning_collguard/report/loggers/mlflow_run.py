"""Write to the run of an ``MLFlowLogger``."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from PIL import Image

from lightning_collguard.report.loggers.entry import LogEntry, Sink

if TYPE_CHECKING:
    from lightning.pytorch.loggers import MLFlowLogger

_TABLES_TAG = "mlflow.loggedArtifacts"
_MAX_TAG_CHARS = 5000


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
