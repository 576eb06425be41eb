"""Adapts each logger that Lightning ships: finds its run, continues an earlier run, and reads what that holds."""

from __future__ import annotations

import csv
import io
import os
import shutil
import struct
import sys
from abc import ABC
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import fsspec

from lightning_collguard._internals.compat.patches import mix_into, wrap
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.classes import is_a

Place = dict[str, Any]
"""Names a logger's run, in values that JSON has."""
Latest = dict[str, tuple[int, float]]
"""The step and the value that were logged last, by key."""

_LARGEST_SCALAR_EVENT = 4096


class LoggerRun:
    """A logger of any other class. Only the user can make it go on with a run."""

    can_be_read = False
    advice = "For one run, give it the same id or version in each attempt."

    def __init__(self, logger: Any, dirpath: str) -> None:
        self._logger = logger
        self._dirpath = dirpath

    def open(self) -> Place:
        """Return the run's place. This starts the run, if nothing else would give it an id."""
        return {"class": type(self._logger).__name__, **self._place()}

    def is_at(self, place: Place) -> bool:
        return all(place.get(name) == value for name, value in self._place().items())

    def move_to(self, place: Place, *, is_writer: bool) -> bool:
        """Go on with the run at ``place``, unless the user has chosen one. Return whether its folder has changed."""
        return False

    def reopen(self, since: float) -> Latest:
        """Prepare to add to the run, and return what it has got since that time."""
        return {}

    def flush(self) -> None:
        pass

    def rewind(self, step: int, backups: str) -> None:
        pass

    def _place(self) -> Place:
        return {"name": str(self._logger.name), "version": str(self._logger.version)}


class _InVersionFolder(LoggerRun):
    can_be_read = True
    advice = "For one run, leave its version unset, and make the Trainer or call recover() before you use the logger."

    def move_to(self, place: Place, *, is_writer: bool) -> bool:
        logger, root = self._logger, locations.resolve(place["root"], self._dirpath)
        filesystem = fsspec.core.url_to_fs(root)[0]
        version = place["version"] if isinstance(place["version"], str) else f"version_{place['version']}"
        if not self._picks_version() or not filesystem.exists(os.path.join(root, place["name"], version)):
            return False
        if logger._version is not None and self.is_at(place):
            return False
        if logger._experiment is not None:
            logger.finalize("success")
        if self._place()["root"] == place["root"]:
            root = logger._root_dir  # as the user has spelt it, since ModelCheckpoint compares folders as text
        logger._root_dir, logger._name, logger._version = root, place["name"], place["version"]
        logger._fs, logger._experiment = filesystem, None
        if hasattr(logger, "_save_dir"):
            logger._save_dir = root
        return True

    def _picks_version(self) -> bool:
        """Whether the version is not the user's. Once the logger is open, that shows only in its being the next."""
        logger, version = self._logger, self._logger._version
        if version is None or logger._experiment is None or not isinstance(version, int):
            return version is None
        return not version or bool(
            logger._fs.exists(os.path.join(logger._root_dir, logger.name, f"version_{version - 1}"))
        )

    def _place(self) -> Place:
        logger = self._logger
        root = locations.relative(os.path.expandvars(logger._root_dir), self._dirpath)
        return {"root": root, "name": logger.name, "version": logger.version}


class _RewritesAtomically:
    """Makes ``CSVLogger`` replace its file in one step.

    By itself, it empties the file for each new column and writes it again. A kill in between loses every row.
    """

    def _rewrite_with_new_header(self: Any, fieldnames: list[str]) -> None:
        path = self.metrics_file_path
        self.metrics_file_path = shutil.copy(path, f"{path}.tmp")
        try:
            super()._rewrite_with_new_header(fieldnames)  # type: ignore[misc]
            os.replace(self.metrics_file_path, path)
        finally:
            self.metrics_file_path = path


class _Csv(_InVersionFolder):
    def open(self) -> Place:
        if "://" not in self._logger.log_dir:
            mix_into(self._logger.experiment, _RewritesAtomically)
        return super().open()

    def reopen(self, since: float) -> Latest:
        logger = self._logger
        writer = next(
            base
            for owner in type(logger).__mro__
            if (base := getattr(sys.modules[owner.__module__], "_ExperimentWriter", None))
        )
        with ExitStack() as undo:
            undo.callback(wrap(writer, "_check_log_dir_exists", lambda *_: None))  # which would delete the rows
            experiment = logger.experiment
        text = self._read()
        if text and not text.endswith("\n"):  # the process was killed as it wrote
            self._write(text := text[: text.rfind("\n") + 1])
        rows = csv.DictReader(io.StringIO(text))
        experiment.metrics_keys = list(rows.fieldnames or ())
        latest: Latest = {}
        for row in rows:
            for name, value in row.items():
                with suppress(ValueError, TypeError):
                    step, number = int(row["step"]), float(value)
                    # The rows have no times, so a key whose step goes back is what shows a rollback.
                    is_users = name not in ("step", "epoch") and not name.startswith("collguard")
                    if is_users and step < latest.get(name, (step,))[0]:
                        latest = {key: last for key, last in latest.items() if last[0] < step}
                    latest[name] = (step, number)
        return latest

    def flush(self) -> None:
        if self._logger._experiment is not None and self._logger._experiment.metrics:
            self._logger.save()

    def rewind(self, step: int, backups: str) -> None:
        header, *rows = list(csv.reader(io.StringIO(text := self._read()))) or [[]]
        if any(int(row[header.index("step")]) >= step for row in rows):
            with fsspec.open(f"{backups}/metrics.csv", "w", newline="") as backup:
                backup.write(text)
            csv.writer(kept := io.StringIO()).writerows(
                [header, *(row for row in rows if int(row[header.index("step")]) < step)]
            )
            self._write(kept.getvalue())

    def _read(self) -> str:
        experiment = self._logger.experiment
        with suppress(FileNotFoundError), experiment._fs.open(experiment.metrics_file_path, "r", newline="") as file:
            return str(file.read())
        return ""

    def _write(self, text: str) -> None:
        experiment = self._logger.experiment
        if not text:  # the logger writes a header only into a new file
            experiment._fs.rm_file(experiment.metrics_file_path)
            return
        with experiment._fs.open(experiment.metrics_file_path, "w", newline="") as file:
            file.write(text)


class _TensorBoard(_InVersionFolder):
    def reopen(self, since: float) -> Latest:
        found: dict[str, tuple[float, int, float]] = {}
        for event in self._events():
            for value in event.summary.value if event.wall_time >= since else ():
                if value.HasField("simple_value") and event.wall_time >= found.get(value.tag, (0,))[0]:
                    found[value.tag] = (event.wall_time, event.step, value.simple_value)
        found.pop("hp_metric", None)
        return {tag: (step, value) for tag, (_, step, value) in found.items()}

    def flush(self) -> None:
        if self._logger._experiment is not None:
            self._logger._experiment.flush()

    def rewind(self, step: int, backups: str) -> None:
        """TensorBoard hides the earlier events from this step on, when it reads that a session has started there."""
        events = _event_module()
        start = events.Event(step=step, session_log=events.SessionLog(status=events.SessionLog.START))
        self._logger.experiment._get_file_writer().add_event(start)

    def _events(self) -> Iterator[Any]:
        filesystem, folder, parse = self._logger._fs, self._logger.log_dir, _event_module().Event.FromString
        names = filesystem.ls(folder, detail=False) if filesystem.exists(folder) else ()
        for name in sorted(each for each in names if "tfevents" in os.path.basename(each)):
            with filesystem.open(name, "rb") as file, suppress(Exception):  # the last record may be cut off
                while header := file.read(12):  # the length and its checksum; the data's checksum follows the data
                    (length,) = struct.unpack("<Q", header[:8])
                    if length <= _LARGEST_SCALAR_EVENT:
                        yield parse(file.read(length + 4)[:length])
                    else:
                        file.seek(length + 4, os.SEEK_CUR)


class _Wandb(LoggerRun):
    advice = "For one run, leave its id unset, and make the Trainer or call recover() before you use the logger."

    def open(self) -> Place:
        _ = self._logger.experiment
        return super().open()

    def move_to(self, place: Place, *, is_writer: bool) -> bool:
        logger = self._logger
        if self._place() == {"project": place["project"], "id": None} and logger._wandb_init.get("resume") != "never":
            logger._id = logger._wandb_init["id"] = place["id"]
        return False

    def _place(self) -> Place:
        logger = self._logger
        return {"project": logger._wandb_init.get("project"), "id": logger.version or os.environ.get("WANDB_RUN_ID")}


class _Mlflow(LoggerRun):
    can_be_read = True
    advice = _Wandb.advice

    def open(self) -> Place:
        logger = self._logger
        logger.experiment.update_run(logger.run_id, status="RUNNING")
        folder = logger.save_dir and locations.relative(logger.save_dir, self._dirpath)
        return {**super().open(), "folder": folder}

    def move_to(self, place: Place, *, is_writer: bool) -> bool:
        logger = self._logger
        if logger._run_id is None and is_writer:
            is_local = logger.save_dir and place["folder"]
            uri = f"file:{locations.resolve(place['folder'], self._dirpath)}" if is_local else logger._tracking_uri
            with suppress(Exception):  # the run has been deleted, or is on another server
                client = type(logger._mlflow_client)(uri) if is_local else logger._mlflow_client
                if client.get_run(place["id"]).info.lifecycle_stage == "active":
                    logger._tracking_uri, logger._mlflow_client, logger._run_id = uri, client, place["id"]
        return False

    def reopen(self, since: float) -> Latest:
        data = self._logger.experiment.get_run(self._logger.run_id).data
        self._logger._collguard_params = set(data.params)
        mix_into(self._logger, _KeepsFirstParams)
        return {each.key: (each.step, each.value) for each in data._metric_objs if each.timestamp >= 1000 * since}

    def _place(self) -> Place:
        return {"id": self._logger._run_id}


class _KeepsFirstParams(ABC):  # noqa: B024
    """MLflow raises if a run's parameter gets another value, as a path or an object's address may in a restart."""

    def log_hyperparams(self: Any, *args: Any, **kwargs: Any) -> None:
        def without_known(
            log_batch: Callable[..., object], *args: Any, params: Sequence[Any] = (), **kwargs: Any
        ) -> object:
            return log_batch(
                *args, params=[each for each in params if each.key not in self._collguard_params], **kwargs
            )

        with ExitStack() as undo:
            undo.callback(wrap(self._mlflow_client, "log_batch", without_known))
            super().log_hyperparams(*args, **kwargs)  # type: ignore[misc]


_CLASSES = {"CSVLogger": _Csv, "TensorBoardLogger": _TensorBoard, "WandbLogger": _Wandb, "MLFlowLogger": _Mlflow}


def of(logger: object, dirpath: str) -> LoggerRun:
    """Return the logger's run. Local paths in its places are relative to ``dirpath``."""
    return next((cls for name, cls in _CLASSES.items() if is_a(logger, name)), LoggerRun)(logger, dirpath)


@contextmanager
def leaving_versions_open(loggers: Sequence[Any]) -> Iterator[None]:
    """Keep any version that a logger picks in the block, but so that ``recover`` sees that the user has not read it."""
    unset = [each for each in loggers if is_a(each, "CSVLogger", "TensorBoardLogger") and each._version is None]
    yield
    for logger in unset:
        if logger._version is not None:
            logger._get_next_version, logger._version = partial(int, logger._version), None


def _event_module() -> Any:
    try:
        from tensorboard.compat.proto import event_pb2
    except ImportError:
        from tensorboardX.proto import event_pb2  # type: ignore[no-redef]
    return event_pb2
