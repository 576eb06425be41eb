"""Define the record of one attempt, as it is stored in ``attempts/``. docs/files.md describes the fields.

Each rank that leads an attempt, or gives its verdict, keeps a file of its own current. No file has two writers, and
none is read in order to be written, so a kill at any instant costs only the last update.
"""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Annotated

import fsspec
import msgspec
from msgspec.structs import replace

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard._internals.utils import locations
from lightning_collguard.report import files

FOLDER = "attempts"
PATTERN = "attempt-*.json"
_MAX_FILES_READ_BY_A_JOB = 2000

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Stretch = tuple[str, Seconds, Seconds]
"""What a stretch of time was, its start and its end."""

SLOW = "slow"
"""A timeline gives this name to a stretch in which the rank was named as a straggler."""


class PlainEnding(str, Enum):
    """How an attempt ends with no verdict. With one, the record holds the verdict's kind."""

    FINISHED = "finished"
    STOPPED = "stopped"
    """``Recovery`` stopped it in order."""
    INTERRUPTED = "interrupted"
    ERROR = "error"
    KILLED = "killed"
    """The attempt's record breaks off. Only a reader concludes this, and ``RUNNING``."""
    RUNNING = "running"


class Ending(msgspec.Struct, frozen=True):
    """How an attempt ended."""

    how: str
    detail: str = ""
    culprits: tuple[Count, ...] = ()
    hosts: tuple[str, ...] = ()
    """The hosts on which the culprits ran."""
    incident: str | None = None
    """The file name of the verdict."""


class RecordedStraggler(msgspec.Struct, frozen=True):
    """A rank that was slow for at least half of an attempt."""

    rank: Count
    host: str
    cause: str


class Row(msgspec.Struct, frozen=True):
    """One rank in the timeline. It trained whenever no stretch says otherwise."""

    rank: Count
    host: str
    stretches: tuple[Stretch, ...] = ()


class AttemptRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One start of the job's processes. Times count from ``met``, when the ranks met, on the writer's own clock."""

    format: int = files.FORMAT
    id: str
    writer: Count = 0
    met: Seconds
    """The time at which the ranks met, in seconds since 1970."""
    before: Seconds = 0.0
    """The seconds from the start of the process until the ranks met."""
    seconds: Seconds
    """The seconds from when the ranks met until the record was last updated."""
    silent_after: Seconds = 0.0
    """If the record is not updated for this long, and has no ending, the job has been killed."""
    command: str = ""
    """A digest of the command line."""
    folder: str = ""
    world_size: Count = 1
    hosts: tuple[str, ...] = ()
    first_step: Count | None = None
    last_step: Count | None = None
    saved_step: Count | None = None
    resumed: bool = False
    stepping: tuple[Seconds, Seconds] = (0.0, 0.0)
    """When the first step began, and when the last ended."""
    spent: dict[str, Seconds] = {}
    """The seconds spent on each of the values of ``TimeUse``. Training is the rest of ``seconds``."""
    saves: Count = 0
    ending: Ending | None = None
    stragglers: tuple[RecordedStraggler, ...] = ()
    standstills: tuple[Stretch, ...] = ()
    rows: tuple[Row, ...] = ()

    @property
    def updated(self) -> float:
        return self.met + self.seconds


def folder_beside(history: str) -> str:
    """Return the folder of the records, given the path of ``history.json``, which no restart moves."""
    return locations.join(os.path.dirname(history), FOLDER)


def write(folder: str, attempt: AttemptRecord) -> None:
    """Replace the writer's file of this attempt. This may block."""
    files.write_bytes(_path(folder, attempt), codec.encode(attempt))


def remove(folder: str, attempt: AttemptRecord) -> None:
    """Delete the writer's file of this attempt. This may block."""
    files.remove(_path(folder, attempt))


def parse(path: str, content: files.Json) -> AttemptRecord:
    """Check the content of the file at ``path``. Raises ``ValueError``."""
    try:
        return msgspec.convert(content, AttemptRecord)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged ({error})") from None


def read_folder(folder: str) -> list[AttemptRecord]:
    """Return the newest attempts in ``folder``, leaving out files that cannot be read. This may block."""
    if locations.is_remote(folder):
        filesystem, key = fsspec.core.url_to_fs(folder)
        names = map(os.path.basename, filesystem.ls(key, detail=False) if filesystem.exists(key) else ())
    else:
        names = map(str, os.listdir(folder) if os.path.isdir(folder) else ())
    parts = []
    for name in sorted(fnmatch.filter(names, PATTERN))[-_MAX_FILES_READ_BY_A_JOB:]:
        path = locations.join(folder, name)
        with suppress(OSError, ValueError):  # `collguard show` names it
            parts.append(parse(path, files.read_json(path)))
    return merge(parts)


def merge(parts: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """Join the files that several ranks wrote of the same attempt. Return the attempts, oldest first."""
    by_id: dict[str, list[AttemptRecord]] = {}
    for part in parts:
        by_id.setdefault(part.id, []).append(part)
    return sorted(map(_merge_one, by_id.values()), key=lambda attempt: attempt.met)


def _path(folder: str, attempt: AttemptRecord) -> str:
    return locations.join(folder, f"attempt-{attempt.id}-rank-{attempt.writer}.json")


def _merge_one(parts: Sequence[AttemptRecord]) -> AttemptRecord:
    """A rank that took over, or judged alone, knows the end. The first leader knows more of what came before."""
    parts = sorted(parts, key=lambda part: part.seconds)
    first, last = min(parts, key=lambda part: part.writer), parts[-1]
    spent = {use: max(part.spent.get(use, 0.0) for part in parts) for each in parts for use in each.spent}
    if first.first_step is not None:  # a rank that judged alone took its wait for the others' resume for start-up
        spent[TimeUse.START_UP.value] = first.spent.get(TimeUse.START_UP.value, 0.0)
    endings = [part.ending for part in parts if part.ending]
    rows = sorted((row for part in parts for row in part.rows), key=lambda row: len(row.stretches))
    trained = max(parts, key=lambda part: part.last_step or 0)
    return replace(
        first,
        seconds=last.seconds,
        silent_after=last.silent_after,
        hosts=tuple(dict.fromkeys(host for part in parts for host in part.hosts)),
        first_step=trained.first_step,
        last_step=trained.last_step,
        saved_step=last.saved_step,
        stepping=trained.stepping,
        spent=spent,
        saves=max(part.saves for part in parts),
        ending=max(reversed(endings), key=lambda end: (bool(end.incident), bool(end.culprits)), default=None),
        stragglers=max((part.stragglers for part in parts), key=len),
        standstills=tuple(dict.fromkeys(stretch for part in parts for stretch in part.standstills)),
        rows=tuple({row.rank: row for row in rows}.values()),
    )
