"""This module picks ranks, world sizes, errors and tracebacks out of the lines of a log, with pure functions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_collguard.diagnosis import known_errors
from lightning_collguard.diagnosis.known_errors import ErrorPattern, ErrorRole
from lightning_collguard.report.console import plain
from lightning_collguard.tools.explain.events import Collective
from lightning_collguard.tools.explain.keywords import keywords_of

MESSAGE_LINES = 3
"""An exception's message may run over this many further lines."""
MAX_CONTINUATION_LINES = 12
"""One record may have been rewrapped into this many further lines."""
_LAUNCHER_SUMMARY_LINES = 3
"""In torchrun's summary, a rank is named within this many lines above its exit code."""
_FRAME_LINES = 8
"""A traceback's last frame is within this many lines above its exception."""

_LINE_BREAK = re.compile(r"\r*\n|\r")
_TORCH_RANK = re.compile(r"\[rank:? ?(\d{1,6})\]")
_OTHER_RANK = re.compile(
    r"^\s*(\d{1,6}): "  # srun --label
    r"|\[(?:Rank|RANK) (\d{1,6})\]|default_pg\) Rank (\d{1,6})\]"  # torch's C++ messages
    r"|\[default(\d{1,3})\]:"  # torchrun --tee
    r"|^\[\d+,(\d{1,6})\]<std"  # mpirun --tag-output
)
_PATH_RANK = re.compile(r"rank[-_.]?(\d{1,6})(?!\d)[^/\\]*$|attempt_\d+[/\\](\d{1,3})[/\\]", re.IGNORECASE)
_SUMMARY_RANK = re.compile(r"rank\s*: (\d+) \(local_rank")
_EXCEPTION = re.compile(r"(?:^[\s>`]*|[\]):] ?)((?:\w+\.)*(?:\w*(?:Error|Exception)|KeyboardInterrupt))(?::\s|\s*$)")
_UNCAUGHT = re.compile(r"\[rank\d+\]: (?:\w+\.)*\w*(?:Error|Exception): ")
_LAUNCHER_EXCEPTION = re.compile(
    r"ChildFailedError|ProcessRaisedException|ProcessExitedException|SignalException|CalledProcessError"
)
_RAISE_STATEMENT = re.compile(r"^\W*raise |: +raise ")
_RECORD_START = re.compile(
    r"\s*$|\[(default|[EWI][\d ]|\d{4}-\d\d-)|Traceback|\s+File |\S+:\d+:\d+ |[EWI]\d{4} |\d+: "
    r"|slurmstepd\b|srun: |collguard: |Initializing distributed"
)
_RECORD_PREFIX = re.compile(r"\[rank:? ?\d+\]|\b[EWI]\d{4} \d\d:")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_LIBRARY_PATH = re.compile(r"-packages[/\\]|lib[/\\]python\d|<frozen|lightning_collguard[/\\]")
_GROUP_ID = re.compile(r"PG ?ID ?(\d+)|\[PG (\d+) Rank")

# These three are for text without white space.
_KILLED_RANK = re.compile(r"local_rank:(\d+)|process(\d+)terminated|task(\d+):")
_WORLD_SIZE = re.compile(
    r"MEMBER:\d+/(\d{1,6})|Startingwith(\d{1,6})processes|\d+/(\d{1,6})clientsjoined"
    r"|[^_]world_size[=:](\d{1,6})|nranks(\d{1,6})"
)
_COLLECTIVE = re.compile(r"SeqNum=(\d+),OpType=(\w+)(?:,NumelIn=(\d+))?")

KEYWORDS = (
    *("Error", "Exception", "KeyboardInterrupt", "MEMBER:", "Startingwith", "clientsjoined", "world_size"),
    *(f"nranks{digit}" for digit in range(1, 10)),  # not "nranks=", which NCCL can log for every collective
)
"""Without its spaces, every line with an exception or a world size holds one of these."""

_TABLE_KEYWORDS = [
    (keyword, index) for index, known in enumerate(known_errors.PATTERNS) for keyword in keywords_of(known.pattern)
]


class Frame(NamedTuple):
    """A frame is one entry of a Python traceback."""

    path: str
    line: str
    function: str


def split(data: bytes) -> list[str]:
    """Decode ``data`` into lines. A lone carriage return ends a line too."""
    text = data.decode(errors="replace").rstrip("\r\n")
    return _LINE_BREAK.split(text) if "\r" in text else text.split("\n")  # the second is many times quicker


def continuation(following: Iterable[str]) -> list[str]:
    """Return the first of the ``following`` lines, up to one that starts a log record of its own."""
    rest: list[str] = []
    for line in map(plain, following):
        if len(rest) == MAX_CONTINUATION_LINES or _RECORD_START.match(line) or _RECORD_PREFIX.search(line):
            break
        rest.append(line)
    return rest


def rank_of(line: str) -> int | None:
    """Return the rank in the line's prefix. The last one counts, since another rank's unfinished line may lead."""
    prefixes = _TORCH_RANK.findall(line)
    return int(prefixes[-1]) if prefixes else _number(_OTHER_RANK.search(line))


def rank_of_path(path: str) -> int | None:
    """Return the rank in a file's name, such as ``rank3.log`` or torchrun's ``attempt_0/3/stderr.log``."""
    return _number(_PATH_RANK.search(path))


def killed_rank(squeezed: str, earlier: Sequence[str]) -> int | None:
    """Return the rank whose death a launcher reports. It is named in that record, or in the lines just before."""
    matches = [_KILLED_RANK.search(squeezed), *map(_SUMMARY_RANK.search, reversed(earlier[-_LAUNCHER_SUMMARY_LINES:]))]
    return _number(next(filter(None, matches), None))


def world_size(squeezed: str) -> int:
    """Return the number of ranks that a line states, or 0."""
    return _number(_WORLD_SIZE.search(f" {squeezed}")) or 0


def exception_type(line: str) -> str | None:
    """Return the class's name, if the line reads like the last line of a traceback."""
    match = _EXCEPTION.search(line)
    return match[1] if match else None


def is_uncaught(line: str) -> bool:
    """Return whether torch's exception hook printed this error, which then counts with no traceback above it."""
    return bool(_UNCAUGHT.search(line))


def is_launcher_exception(line: str) -> bool:
    """Return whether the line is about a launcher's exception, which only repeats that a rank has failed."""
    return bool(_LAUNCHER_EXCEPTION.search(line))


def is_source_code(line: str) -> bool:
    """Return whether the line is a traceback's frame or ``raise`` statement, which may quote an error's message."""
    return 'File "' in line or bool(_RAISE_STATEMENT.search(line))


def known_error(line: str, rest: Sequence[str], *, is_exception: bool) -> ErrorPattern | None:
    """Return the known error that starts in ``line``, and may go on in the ``rest`` of its record.

    For an exception, one that starts in the next few lines of the message also counts.
    """
    own_length = len(known_errors.squeeze(line))
    message_length = own_length + len(known_errors.squeeze("".join(rest[:MESSAGE_LINES])))
    record = known_errors.squeeze("".join([line, *rest]))
    in_message = None
    # Looking for the keywords first is many times quicker than trying every regular expression.
    for index in sorted({index for keyword, index in _TABLE_KEYWORDS if keyword in record}):
        known = known_errors.PATTERNS[index]
        if match := known.search(record):
            if match.start() < own_length:
                return known
            if (
                is_exception
                and in_message is None
                and match.start() < message_length
                and known.role is not ErrorRole.HINT
            ):
                in_message = known
    return in_message


def error_known_by_traceback(line: str, raised: str, frames: Sequence[Frame]) -> ErrorPattern | None:
    """Return the known error that the exception ``raised`` in ``line`` stands for, given where it was raised."""
    if not frames:
        return None
    return known_errors.find_by_traceback(frames[0].path, frames[0].function, line[line.find(raised) :])


def timed_out_collective(line: str, squeezed: str) -> tuple[Collective | None, str]:
    """Return the collective in a message of NCCL's watchdog, and its input's size.

    Only the default group's count, because the sequence numbers of different groups cannot be compared.
    """
    match = _COLLECTIVE.search(squeezed)
    if match is None or _number(_GROUP_ID.search(line)):
        return None, ""
    return Collective(int(match[1]), match[2]), match[3] or ""


def traceback_above(earlier: Sequence[str], rank: int | None) -> list[Frame] | None:
    """Return the frames of the traceback that ends the ``earlier`` lines, innermost first.

    ``None`` if they end in no traceback of that rank, or in one that Python printed and ignored.
    """
    own = [line for line in earlier if rank is None or rank_of(line) in (rank, None)]
    if not any("File " in line for line in own[-_FRAME_LINES:]):
        return None
    start = max((index for index, line in enumerate(own) if "Traceback (most recent" in line), default=0)
    if start and "Exception ignored" in own[start - 1]:
        return None
    return [Frame(*parts) for parts in reversed(_FRAME.findall("\n".join(own[start:])))]


def users_frame(frames: Sequence[Frame]) -> str | None:
    """Describe the innermost frame that is outside any library, or else the innermost of all."""
    if not frames:
        return None
    frame = next((frame for frame in frames if not _LIBRARY_PATH.search(frame.path)), frames[0])
    return f"{frame.path}:{frame.line} in {frame.function}"


def _number(match: re.Match[str] | None) -> int | None:
    """Return the number that one of the pattern's alternatives has captured."""
    if match is None:
        return None
    return next((int(group) for group in match.groups() if group), None)
