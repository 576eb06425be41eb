"""This module finds the lines that show where one attempt of a job ends and the next begins."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

_PREFIX_BYTES = 120
_LAUNCHER_PID = re.compile(rb"E\d{4} [\d:.]+ (\d+) \S+ $")
_ATTEMPTS_LEFT = re.compile(rb"\d+/\d+ $")
_LOGGER_WORDS = (b"INFO", b"lightning")


class Milestone(Enum):
    """A milestone is a point in an attempt's life. Its value is the regular expression of the line that shows it."""

    LAUNCHED = r"Setting OMP_NUM_THREADS environment variable for each process|GPU available: (?:True|False)"
    RANK_STARTED = r"GLOBAL_RANK: (\d{1,6}), MEMBER: \d+/(\d{1,6})"
    RANKS_MET = r"All distributed processes registered"
    WORKER_FAILED = r"failed \(exitcode: -?\d+\) local_rank"
    LAUNCHER_GAVE_UP = r"raise ChildFailedError"
    CANCELLED = r"CANCELLED AT \S+"
    RESTARTING = r"Starting the command again \(restart (\d+) of|attempts left; will restart worker group"


class Marker(NamedTuple):
    """A marker is a line of a log that shows a milestone."""

    milestone: Milestone
    line: int
    text: str
    label: str
    """The label tells markers of one milestone apart: it is torchrun's process id, a restart's number, or a logger."""
    rank: int = 0
    world_size: int = 0


_REGEXES = {milestone: re.compile(milestone.value.replace(" ", r"\s+").encode()) for milestone in Milestone}


def find_markers(buffer: bytes, start: int, stop: int) -> Iterator[tuple[int, Marker]]:
    """Yield each marker that begins between two offsets, with the offset of its end. Its ``line`` is left at 0."""
    for milestone, regex in _REGEXES.items():
        for match in regex.finditer(buffer, start):
            if match.start() >= stop:
                break
            prefix = re.split(rb"[\r\n]", buffer[max(match.start() - _PREFIX_BYTES, 0) : match.start()])[-1]
            text = " ".join((prefix + match[0]).decode(errors="replace").split())
            numbers = map(int, match.groups()) if milestone is Milestone.RANK_STARTED else ()
            yield match.end(), Marker(milestone, 0, text, _label(milestone, prefix, match).decode(), *numbers)


def _label(milestone: Milestone, prefix: bytes, match: re.Match[bytes]) -> bytes:
    if milestone is Milestone.RANK_STARTED:
        # A script that configures logging prints Lightning's lines a second time, with a level or a logger's name.
        return b" ".join(word for word in _LOGGER_WORDS if word in prefix)
    if milestone is Milestone.WORKER_FAILED:
        return pid[1] if (pid := _LAUNCHER_PID.search(prefix)) else b""
    if milestone is Milestone.RESTARTING:
        return left[0] if (left := _ATTEMPTS_LEFT.search(prefix)) else match[1] or b""
    return b""
