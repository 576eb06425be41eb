"""Finding and merging the reports that a job's hosts have left."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import fsspec

from lightning_collguard.report import files

_NAMES = ("incident-*.json", "status.json", "stragglers.json")
_FIELDS: dict[str, dict[str, Any]] = {
    "incident": {"kind": str, "culprits": list, "fatal": bool, "summary": str, "advice": str, "groups": list},
    "status": {"updated": (int, float), "groups": list},
    "stragglers": {"stragglers": list},
}


@dataclass
class Reports:
    incidents: list[dict[str, Any]] = field(default_factory=list)
    """Oldest first. Each has the ``path`` that it was read from."""
    status: dict[str, Any] | None = None
    stragglers: dict[str, Any] | None = None
    problems: list[str] = field(default_factory=list)
    """Files that could not be read, and why."""


def gather(places: Sequence[str]) -> Reports:
    """``places``: report files, or folders with them at any depth. Raises ``OSError`` for one that is not there."""
    reports = Reports()
    incidents: dict[object, dict[str, Any]] = {}
    for path in dict.fromkeys(path for place in places for path in _find(place)):
        try:
            content = files.read_json(path)
            kind = _kind_of(path, content)
        except (OSError, ValueError) as error:
            reports.problems.append(str(error))
            continue
        content["path"] = path
        if kind == "incident":  # each host keeps a copy of the one that ended the job
            incidents.setdefault((os.path.basename(path), content["summary"]), content)
        elif (old := getattr(reports, kind)) is None or content.get("updated", 0) > old.get("updated", 0):
            setattr(reports, kind, content)
    reports.incidents = sorted(incidents.values(), key=lambda each: (str(each.get("time")), each["fatal"]))
    return reports


def _find(place: str) -> Iterator[str]:
    remote = files.is_remote(place)
    filesystem, root = fsspec.core.url_to_fs(place) if remote else (fsspec.filesystem("file"), files.absolute(place))
    if not filesystem.exists(root):
        raise FileNotFoundError(f"{place} does not exist")
    if not filesystem.isdir(root):
        yield place
        return
    found = (
        filesystem.find(root)
        if remote
        else (os.path.join(at, name) for at, _, names in os.walk(root) for name in names)
    )
    for path in sorted(found):
        folder, name = os.path.split(path)
        # Other tools write a status.json too.
        ours = (
            name.startswith("incident-")
            or folder == root
            or os.path.basename(folder) == "collguard"
            or _is_ours(path, remote)
        )
        if any(fnmatch.fnmatch(name, pattern) for pattern in _NAMES) and ours:
            yield filesystem.unstrip_protocol(path) if remote else path


def _is_ours(path: str, remote: bool) -> bool:
    return not remote and any(
        os.path.exists(os.path.join(os.path.dirname(path), name)) for name in ("history.json", "stragglers.json")
    )


def _kind_of(path: str, content: dict[str, Any]) -> str:
    for kind, fields in _FIELDS.items():
        if all(isinstance(content.get(name), types) for name, types in fields.items()):
            return kind
    raise ValueError(f"{path} is not a collguard report: it lacks a report's fields")
