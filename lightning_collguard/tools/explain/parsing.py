"""Turn one line of a log, with the lines around it, into an event: its rank, its error and its traceback."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lightning_collguard.diagnosis import known_errors
from lightning_collguard.diagnosis.known_errors import ErrorPattern, ErrorRole, squeeze
from lightning_collguard.report.console import plain
from lightning_collguard.tools.explain.events import Collective, Event, Marker, ScannedLog, ScanResult
from lightning_collguard.tools.explain.keywords import keywords_of

LINE_REACH = 1500
"""This many bytes of a line are read on either side of a keyword."""
TRACEBACK_REACH = 24_000
"""This many bytes before an error are searched for its traceback."""
LINE_BREAK = re.compile(rb"[\r\n]")

_MAX_KEPT = 200_000
_MAX_RANKS = 200_000
_MAX_HARMLESS_LINES = 2048
_MAX_QUOTED_CHARS = 400
_PREFIX_LINES = 5
"""A rank's prefix is within this many lines above a rewrapped line."""
_REPORTED_BY_LAUNCHER = ("killed", "crashed", "host-memory", "aborted", "rank-failed")
"""The rank itself cannot print these errors, so the line's own prefix may be another process's."""

_MESSAGE_LINES = 3
"""An exception's message may run over this many further lines."""
_MAX_CONTINUATION_LINES = 12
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
"""This matches the rank in a file's name, such as ``rank3.log`` or torchrun's ``attempt_0/3/stderr.log``."""
_SUMMARY_RANK = re.compile(r"rank\s*: (\d+) \(local_rank")
_EXCEPTION = re.compile(r"(?:^[\s>`]*|[\]):] ?)((?:\w+\.)*(?:\w*(?:Error|Exception)|KeyboardInterrupt))(?::\s|\s*$)")
"""This matches the last line of a traceback, and captures the name of the exception's class."""
_UNCAUGHT = re.compile(r"\[rank\d+\]: (?:\w+\.)*\w*(?:Error|Exception): ")
"""torch's exception hook prints such a line, which counts even with no traceback above it."""
_LAUNCHER_EXCEPTION = re.compile(
    r"ChildFailedError|ProcessRaisedException|ProcessExitedException|SignalException|CalledProcessError"
)
"""A launcher's exception only repeats that a rank has failed."""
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


class LineParser:
    """A line parser parses lines of one file, and adds what they say to a :class:`ScanResult`."""

    def __init__(self, result: ScanResult, path: str) -> None:
        self._result = result
        self._log = ScannedLog(path)
        result.logs.append(self._log)
        self._recorded: set[tuple[str, int | None, bool]] = set()
        """This holds each error since the last marker: its kind, its rank, and whether it names a collective."""
        self._harmless_lines: set[str] = set()
        """These recent lines hold no error, and need not be parsed again."""
        self._file_rank = _number(_PATH_RANK.search(path))
        if self._file_rank is not None:
            result.ranks.add(self._file_rank)
        self.load(b"", lines_before=0)

    def load(self, buffer: bytes, *, lines_before: int) -> None:
        """Move on to another part of the file, which follows ``lines_before`` line feeds."""
        self._buffer = buffer
        self._lines_before = lines_before
        self._counted_to = 0
        self._counted_lines = 0

    def add_marker(self, marker: Marker, at: int) -> None:
        """Record a marker that ends at offset ``at``. Errors may be of another attempt from here on."""
        self._keep(marker._replace(line=self._line_number(at)))
        self._recorded.clear()

    def add_rank(self, rank: int | None) -> None:
        """Record that the log mentions ``rank``."""
        if rank is not None and len(self._result.ranks) < _MAX_RANKS:
            self._result.ranks.add(rank)

    def parse(self, at: int, *, rewrapped: bool = False) -> None:
        """Parse the line around offset ``at``.

        With ``rewrapped``, the lines that follow may be the rest of this one.
        """
        buffer, limit = self._buffer, at + LINE_REACH
        earliest = max(at - LINE_REACH, 0)
        begin = max(buffer.rfind(b"\n", earliest, at) + 1, buffer.rfind(b"\r", earliest, at) + 1, earliest)
        if rewrapped:
            line, *following = _split(buffer[begin:limit])
            rest = _continuation(following)
        else:
            end = LINE_BREAK.search(buffer, at, limit)
            line, rest = buffer[begin : end.start() if end else limit].decode(errors="replace"), []
        if not rest and line in self._harmless_lines:
            return

        text = plain(line)
        rank = _rank_of(text)
        self.add_rank(rank)
        if world_size := _number(_WORLD_SIZE.search(f" {squeeze(text)}")):
            self._result.world_size = max(self._result.world_size, world_size)
        raised = match[1] if (match := _EXCEPTION.search(text)) else None
        pattern = _known_error(text, rest, is_exception=raised is not None)
        is_harmless = pattern is not None and pattern.role is ErrorRole.HINT and not pattern.vague
        if is_harmless and raised and not _LAUNCHER_EXCEPTION.search(text):
            pattern = None  # an exception that quotes a retry is still an exception
        if pattern or raised:
            self._add_event(text, rest, pattern, raised, rank, begin, rewrapped=rewrapped)
        elif not rest:
            self._remember_harmless(line)

    def _remember_harmless(self, line: str) -> None:
        if len(self._harmless_lines) >= _MAX_HARMLESS_LINES:
            self._harmless_lines.clear()
        self._harmless_lines.add(line)

    def _keep(self, item: Event | Marker) -> None:
        if self._result.kept < _MAX_KEPT:
            self._result.kept += 1
            self._log.timeline.append(item)
        else:
            self._result.overflowed.add(self._log.path)

    def _add_event(
        self,
        line: str,
        rest: list[str],
        pattern: ErrorPattern | None,
        raised: str | None,
        prefix_rank: int | None,
        begin: int,
        *,
        rewrapped: bool,
    ) -> None:
        """Record the error in ``line``, which starts at offset ``begin``, unless its rank has had one of that kind."""
        kind = pattern.name if pattern else raised
        if kind is None or _is_source_code(line) or (pattern is None and _LAUNCHER_EXCEPTION.search(line)):
            return

        own, record = squeeze(line), squeeze("".join([line, *rest]))
        candidates = [prefix_rank]
        if kind in _REPORTED_BY_LAUNCHER:
            candidates.insert(0, _killed_rank(record, self._lines_above(begin) if "exitcode" in own else []))
        elif rewrapped and prefix_rank is None:
            candidates += map(_rank_of, reversed(self._lines_above(begin)[-_PREFIX_LINES:]))
        rank = next((each for each in candidates if each is not None), self._file_rank)

        collective, input_size = _timed_out_collective(line, record) if kind == "watchdog" else (None, "")
        if (key := (kind, rank, collective is not None)) in self._recorded:
            return
        may_have_traceback = raised and self._buffer.find(b"File ", max(begin - TRACEBACK_REACH, 0), begin) >= 0
        frames = _traceback_above(self._lines_above(begin), prefix_rank) if may_have_traceback else None
        if pattern is None and frames is None and not _UNCAUGHT.search(line):
            return  # a message that only mentions an exception
        self._recorded.add(key)

        quoted = [line[max(line.find("[rank"), 0) :]]
        if pattern is not None and not pattern.regex.search(own):
            quoted += rest[:_MESSAGE_LINES]
        known = pattern
        if known is None and frames:  # some exceptions are known only by where they were raised
            known = known_errors.find_by_traceback(frames[0].path, frames[0].function, line[line.find(kind) :])
        event = Event(
            known,
            rank,
            self._log.path,
            line=self._line_number(begin),
            text=" ".join(" ".join(quoted).split())[:_MAX_QUOTED_CHARS],
            frame=_users_frame(frames or []),
            collective=collective,
            input_size=input_size,
            detail=pattern.detail_in(record) if pattern else "",
        )
        self._keep(event)

    def _lines_above(self, offset: int) -> list[str]:
        return [plain(line) for line in _split(self._buffer[max(offset - TRACEBACK_REACH, 0) : offset])]

    def _line_number(self, offset: int) -> int:
        """Count on from the last offset that was asked for, where possible, since events mostly come in order."""
        if offset < self._counted_to:
            self._counted_to = self._counted_lines = 0
        self._counted_lines += self._buffer.count(b"\n", self._counted_to, offset)
        self._counted_to = offset
        return self._lines_before + self._counted_lines + 1


class _Frame(NamedTuple):
    """A frame is one entry of a Python traceback."""

    path: str
    line: str
    function: str


def _split(data: bytes) -> list[str]:
    """Decode ``data`` into lines. A lone carriage return ends a line too."""
    text = data.decode(errors="replace").rstrip("\r\n")
    return _LINE_BREAK.split(text) if "\r" in text else text.split("\n")  # the second is many times quicker


def _continuation(following: Iterable[str]) -> list[str]:
    """Return the first of the ``following`` lines, up to one that starts a log record of its own."""
    rest: list[str] = []
    for line in map(plain, following):
        if len(rest) == _MAX_CONTINUATION_LINES or _RECORD_START.match(line) or _RECORD_PREFIX.search(line):
            break
        rest.append(line)
    return rest


def _rank_of(line: str) -> int | None:
    """Return the rank in the line's prefix. The last one counts, since another rank's unfinished line may lead."""
    prefixes = _TORCH_RANK.findall(line)
    return int(prefixes[-1]) if prefixes else _number(_OTHER_RANK.search(line))


def _killed_rank(squeezed: str, earlier: Sequence[str]) -> int | None:
    """Return the rank whose death a launcher reports. It is named in that record, or in the lines just before."""
    matches = [_KILLED_RANK.search(squeezed), *map(_SUMMARY_RANK.search, reversed(earlier[-_LAUNCHER_SUMMARY_LINES:]))]
    return _number(next(filter(None, matches), None))


def _is_source_code(line: str) -> bool:
    """Return whether the line is a traceback's frame or ``raise`` statement, which may quote an error's message."""
    return 'File "' in line or bool(_RAISE_STATEMENT.search(line))


def _known_error(line: str, rest: Sequence[str], *, is_exception: bool) -> ErrorPattern | None:
    """Return the known error that starts in ``line``, and may go on in the ``rest`` of its record.

    For an exception, one that starts in the next few lines of the message also counts.
    """
    own_length = len(squeeze(line))
    message_length = own_length + len(squeeze("".join(rest[:_MESSAGE_LINES])))
    record = squeeze("".join([line, *rest]))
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


def _timed_out_collective(line: str, squeezed: str) -> tuple[Collective | None, str]:
    """Return the collective in a message of NCCL's watchdog, and its input's size.

    Only the default group's count, because the sequence numbers of different groups cannot be compared.
    """
    match = _COLLECTIVE.search(squeezed)
    if match is None or _number(_GROUP_ID.search(line)):
        return None, ""
    return Collective(int(match[1]), match[2]), match[3] or ""


def _traceback_above(earlier: Sequence[str], rank: int | None) -> list[_Frame] | None:
    """Return the frames of the traceback that ends the ``earlier`` lines, innermost first.

    ``None`` if they end in no traceback of that rank, or in one that Python printed and ignored.
    """
    own = [line for line in earlier if rank is None or _rank_of(line) in (rank, None)]
    if not any("File " in line for line in own[-_FRAME_LINES:]):
        return None
    start = max((index for index, line in enumerate(own) if "Traceback (most recent" in line), default=0)
    if start and "Exception ignored" in own[start - 1]:
        return None
    return [_Frame(*parts) for parts in reversed(_FRAME.findall("\n".join(own[start:])))]


def _users_frame(frames: Sequence[_Frame]) -> str | None:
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
