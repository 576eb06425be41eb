"""Makes each logger go on with the run that the earlier attempts logged to, and log each step once."""

from __future__ import annotations

import math
import re
from abc import ABC
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from lightning_collguard._internals.compat import logger_runs
from lightning_collguard._internals.compat.logger_runs import Latest, Place
from lightning_collguard._internals.compat.patches import mix_into
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.log import log, warn_on_error
from lightning_collguard.recovery.checkpoints.folder import HIDDEN, CheckpointFolder
from lightning_collguard.recovery.run import record
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.report import files

_MARKS = "_collguard_marks"


@dataclass
class _Marks:
    """What one logger's run holds already."""

    earlier: Latest = field(default_factory=dict)
    """The last step and value of each key in the earlier attempts, until this attempt has got past it."""
    latest: Latest = field(default_factory=dict)
    journal: str = ""
    """For a logger whose run cannot be read back: the file in which :attr:`latest` is kept."""
    is_training: bool = False

    def new_among(self, metrics: Mapping[str, Any], step: int, prefix: str) -> dict[str, Any]:
        new = {name: value for name, value in metrics.items() if self._is_new(_key(prefix + name), step, value)}
        if "epoch" in metrics and len(metrics) > 1:  # Lightning adds it to each row
            new.pop("epoch", None)
            return {name: metrics[name] for name in metrics if name in new or (new and name == "epoch")}
        return new

    def write_journal(self) -> None:
        if self.journal:
            with warn_on_error("cannot note what has been logged, so a restart may log some steps twice"):
                files.write_json(self.journal, {"format": 1, "latest": self.latest})

    def _is_new(self, key: str, step: int, value: object) -> bool:
        last_step, last_value = self.earlier.get(key, (-1, 0.0))
        if step > last_step or key.startswith("collguard"):
            self.earlier.pop(key, None)
            return True
        # After training, a test with another result is logged, though its step is the same.
        return step == last_step and not self.is_training and not math.isclose(_number(value), last_value, rel_tol=1e-6)


class _LogsEachStepOnce(ABC):  # noqa: B024
    def log_metrics(self: Any, metrics: Mapping[str, Any], step: int | None = None, *args: Any, **kwargs: Any) -> None:
        marks: _Marks = getattr(self, _MARKS)
        prefix = getattr(self, "_prefix", "") or ""
        new = marks.new_among(metrics, step, prefix) if marks.earlier and step is not None else metrics
        if new or not metrics:
            super().log_metrics(new, step, *args, **kwargs)  # type: ignore[misc]
        if marks.journal and step is not None and (own := [name for name in new if not name.startswith("collguard")]):
            marks.latest = {**marks.latest, **{_key(prefix + name): (int(step), _number(new[name])) for name in own}}
            if not locations.is_remote(marks.journal):
                marks.write_journal()


def adopt(loggers: Sequence[Any], settings: Settings, *, is_writer: bool, needs_checkpoint: bool = False) -> bool:
    """Point the loggers at the recorded run, if it is to be resumed. Return whether any has moved.

    Args:
        loggers: The job's. One that has been through this before is left alone.
        settings: ``Recovery``'s.
        is_writer: This process is rank 0.
        needs_checkpoint: Wait for a later call unless the run has a checkpoint, since nothing else is known of the job.
    """
    has_moved = False
    if all(_MARKS in vars(logger) for logger in loggers):
        return False
    with warn_on_error("cannot go on with the loggers' earlier run"):
        earlier, checkpoints = record.read(CheckpointFolder(settings.dirpath))
        if earlier is None:
            return False
        has_checkpoint = any(each.exists for each in checkpoints) or any(each.stamp for each in earlier.checkpoints)
        is_resumed = settings.resume != "never" and (has_checkpoint or not needs_checkpoint)
        if not (is_resumed or record.is_restart_of(earlier.launch)):
            return False
        for index, logger, place in _paired(loggers, earlier.loggers):
            if place is None or _MARKS in vars(logger):
                continue
            run = logger_runs.of(logger, settings.dirpath)
            has_moved |= run.move_to(place, is_writer=is_writer)
            if is_writer and run.is_at(place):
                journal = _journal(settings.dirpath, index)
                latest = run.reopen(earlier.logs_since) if run.can_be_read else _read_journal(journal)
                marks = _marks_of(logger)
                marks.latest = {_key(name): last for name, last in latest.items()}
                marks.earlier = dict(marks.latest)
    return has_moved


def follow(loggers: Sequence[Any], dirpath: str, earlier: Sequence[Place]) -> list[Place]:
    """Return where each logger writes, on rank 0, and say if that is not where the ``earlier`` attempts wrote."""
    places = []
    for index, logger, before in _paired(loggers, earlier):
        with warn_on_error(f"cannot tell where {type(logger).__name__} logs to, so a restart will start a new run"):
            run = logger_runs.of(logger, dirpath)
            places.append(run.open())
            if not run.can_be_read:
                marks = _marks_of(logger)
                marks.journal = marks.journal or _journal(dirpath, index)
                marks.write_journal()
            if before is not None and not run.is_at(before):
                log(f"note: {type(logger).__name__} logs to another run than before the restart. {run.advice}")
    return places


def rewind(loggers: Sequence[Any], step: int, backups: str) -> None:
    """Have the loggers take ``step`` and the later ones again. What that removes is copied to ``backups``."""
    log_again(loggers)
    for logger in (each for each in loggers if _MARKS in vars(each)):
        with warn_on_error(f"cannot take the later steps out of {type(logger).__name__}'s run"):
            logger_runs.of(logger, "").rewind(step, backups)


def log_again(loggers: Sequence[Any]) -> None:
    """Have the loggers take the steps that they hold already, beside the old values."""
    for logger in loggers:
        if marks := vars(logger).get(_MARKS):
            marks.earlier, marks.latest = {}, {}


def flush(loggers: Sequence[Any]) -> None:
    """Write what the loggers hold back, since a resume from the snapshot that is being taken will not log it again."""
    for logger in loggers:
        with warn_on_error(f"cannot flush {type(logger).__name__}"):
            logger_runs.of(logger, "").flush()
        if (marks := vars(logger).get(_MARKS)) and locations.is_remote(marks.journal):
            marks.write_journal()


def set_training(loggers: Sequence[Any], is_training: bool) -> None:
    """Say whether training is under way. Until it is over, a step that a logger holds is never logged again."""
    for logger in loggers:
        if marks := vars(logger).get(_MARKS):
            marks.is_training = is_training


def _paired(loggers: Sequence[Any], places: Sequence[Place]) -> Iterator[tuple[int, Any, Place | None]]:
    """Yield each logger with its index, and with the first place of its class that no other has got."""
    left = list(places)
    for index, logger in enumerate(loggers):
        place = next((each for each in left if each.get("class") == type(logger).__name__), None)
        if place is not None:
            left.remove(place)
        yield index, logger, place


def _marks_of(logger: Any) -> _Marks:
    marks: _Marks = vars(logger).setdefault(_MARKS, _Marks())
    mix_into(logger, _LogsEachStepOnce)
    return marks


def _journal(dirpath: str, index: int) -> str:
    return locations.join(dirpath, f"{HIDDEN}/logged-{index}.json")


def _read_journal(path: str) -> Latest:
    with suppress(FileNotFoundError, ValueError):
        return {key: (step, value) for key, (step, value) in files.read_json(path)["latest"].items()}
    return {}


def _key(name: str) -> str:
    """Return a metric's name without the punctuation, which some loggers change."""
    return re.sub(r"[\W_]", "", name)


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan
