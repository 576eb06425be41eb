"""Find the reports that a job's hosts have left in their folders, and merge them."""

from __future__ import annotations

import fnmatch
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

import fsspec

from lightning_collguard._internals.utils import locations
from lightning_collguard.report import files
from lightning_collguard.report.files import Json
from lightning_collguard.report.paths import RUN_RECORD, without_version
from lightning_collguard.report.run import record, summary
from lightning_collguard.report.run.summary import RunSummary


class _ReportKind(Enum):
    INCIDENT = auto()
    STATUS = auto()
    STRAGGLERS = auto()
    ATTEMPT = auto()


_REQUIRED_FIELDS: dict[_ReportKind, dict[str, type | tuple[type, ...]]] = {
    _ReportKind.INCIDENT: {"kind": str, "culprits": list, "fatal": bool, "summary": str, "advice": str, "groups": list},
    _ReportKind.STATUS: {"updated": (int, float), "groups": list},
    _ReportKind.ATTEMPT: {"id": str, "met": (int, float)},
    _ReportKind.STRAGGLERS: {"stragglers": list},
}
"""A report's kind is told by its fields, since the user may have renamed the file."""


@dataclass
class Reports:
    """A job's reports, each with the ``path`` that it was read from."""

    incidents: list[Json] = field(default_factory=list)
    """The incidents, the oldest first."""
    status: Json | None = None
    stragglers: Json | None = None
    problems: list[str] = field(default_factory=list)
    """Files that could not be read, and why."""
    run: RunSummary | None = None
    """The run to which the newest status belongs; failing that, the latest."""
    other_runs: list[RunSummary] = field(default_factory=list)
    """The runs of other jobs that used the same folders, the oldest first."""


def gather(places: Sequence[str]) -> Reports:
    """Read report files, and the reports at any depth in folders. Raises ``OSError`` if a location does not exist.

    For a ``version_N`` folder, the records of attempts are also looked for beside it. For a ``dirpath`` of
    ``Recovery``'s, the reports are those of its run, wherever they are.
    """
    reports = Reports()
    incidents: dict[tuple[str, str], Json] = {}
    paths = [path for location in places for path in _find(location)]
    own_attempts: set[str] = set()
    for dirpath in map(locations.absolute, places):
        with suppress(OSError, ValueError, KeyError):
            run = files.read_json(locations.join(dirpath, RUN_RECORD))
            own_attempts.update(run["attempts"])
            for folder in run["reports"]:
                with suppress(FileNotFoundError):
                    paths += _find(locations.resolve(folder, dirpath))
    attempts = []
    for path in dict.fromkeys([*paths, *_records_beside(paths, places)]):
        try:
            content = files.read_json(path)
            kind = _kind_of(path, content)
            if kind is _ReportKind.ATTEMPT:
                attempts.append(record.parse(path, content))
                continue
        except (OSError, ValueError) as error:
            reports.problems.append(str(error))
            continue
        content["path"] = path
        if kind is _ReportKind.INCIDENT:  # each host keeps a copy of the one that ended the job
            incidents.setdefault((os.path.basename(path), content["summary"]), content)
        elif kind is _ReportKind.STATUS:
            reports.status = _newer(reports.status, content)
        else:
            reports.stragglers = _newer(reports.stragglers, content)
    reports.incidents = sorted(incidents.values(), key=lambda incident: (str(incident.get("time")), incident["fatal"]))
    merged = record.merge(attempts)
    if own := [attempt for attempt in merged if attempt.id in own_attempts]:
        reports.run = summary.summarise(own, time.time())
        others = {attempt.id for attempt in merged} - own_attempts
        reports.incidents = [each for each in reports.incidents if each.get("attempt") not in others]
        return reports
    runs = summary.find_runs(merged, time.time())
    reports.run = _run_of(reports.status, runs)
    reports.other_runs = [run for run in runs if run is not reports.run]
    return reports


def _run_of(status: Json | None, runs: Sequence[RunSummary]) -> RunSummary | None:
    """Return the run that wrote ``status``. A later test of the model replaces its status, and has no record."""
    if status is None:
        return runs[-1] if runs else None
    begun = [run for run in runs if run.started <= status["updated"]]
    return next((run for run in runs if run.has(status.get("attempt"))), begun[-1] if begun else None)


def _records_beside(paths: Sequence[str], places: Sequence[str]) -> Iterator[str]:
    """Yield the records that lie outside the ``version_N`` folders in which a status was found."""
    statuses = (path for path in paths if os.path.basename(path) == "status.json" and path not in places)
    for folder in dict.fromkeys(without_version(os.path.dirname(path)) for path in statuses):
        with suppress(FileNotFoundError):
            yield from _find(locations.join(folder, record.FOLDER))


def _newer(old: Json | None, new: Json) -> Json:
    return new if old is None or new.get("updated", 0) > old.get("updated", 0) else old


def _find(location: str) -> Iterator[str]:
    remote = locations.is_remote(location)
    if remote:
        filesystem, root = fsspec.core.url_to_fs(location)
    else:
        filesystem, root = fsspec.filesystem("file"), locations.absolute(location)
    if not filesystem.exists(root):
        raise FileNotFoundError(f"{location} does not exist")
    if not filesystem.isdir(root):
        yield location
    elif remote:
        for path in sorted(filesystem.find(root)):
            if _is_report(path, root, remote=True):
                yield filesystem.unstrip_protocol(path)
    else:
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
        yield from sorted(path for path in paths if _is_report(path, root, remote=False))


def _is_report(path: str, root: str, *, remote: bool) -> bool:
    folder, name = os.path.split(path)
    if name not in ("status.json", "stragglers.json"):
        is_record = fnmatch.fnmatch(name, record.PATTERN) and (folder == root or folder.endswith(record.FOLDER))
        return is_record or fnmatch.fnmatch(name, "incident-*.json")
    # Other tools write a status.json too, so the folder must look like the guard's.
    if folder == root or os.path.basename(folder) == "collguard":
        return True
    siblings = (os.path.join(folder, sibling) for sibling in ("history.json", "stragglers.json", record.FOLDER))
    return not remote and any(map(os.path.exists, siblings))


def _kind_of(path: str, content: Json) -> _ReportKind:
    for kind, fields in _REQUIRED_FIELDS.items():
        if all(isinstance(content.get(name), types) for name, types in fields.items()):
            return kind
    raise ValueError(f"{path} is not a collguard report: it lacks a report's fields")
