"""Turn one line of a log, with the lines around it, into an event."""

from __future__ import annotations

import re
from dataclasses import replace

from lightning_collguard.diagnosis.known_errors import ErrorPattern, Role, squeeze
from lightning_collguard.logs import lines
from lightning_collguard.logs.events import Event, ScanResult
from lightning_collguard.report.console import plain

LINE_REACH = 1500
"""How many bytes of a line are read on either side of a keyword."""
TRACEBACK_REACH = 24_000
"""How many bytes before an error are searched for its traceback."""
LINE_BREAK = re.compile(rb"[\r\n]")

_MAX_EVENTS = 60_000
_MAX_RANKS = 200_000
_MAX_HARMLESS_LINES = 2048
_MAX_QUOTED_CHARS = 400
_PREFIX_LINES = 5
"""How far above a rewrapped line the rank's prefix may be."""
_REPORTED_BY_LAUNCHER = ("killed", "crashed", "host-memory", "aborted", "rank-failed")
"""Errors that the rank itself cannot print, so that the line's own prefix may be another process's."""


class LineParser:
    """Parses lines of one file, and adds what they say to a :class:`ScanResult`."""

    def __init__(self, result: ScanResult, path: str) -> None:
        self._result = result
        self._path = path
        self._harmless_lines: set[str] = set()
        """Recent lines that hold no error. A line is found once for each keyword in it, but is parsed only once."""
        self._file_rank = lines.rank_of_path(path)
        if self._file_rank is not None:
            result.ranks.add(self._file_rank)
        self.load(b"", lines_before=0)

    def load(self, buffer: bytes, *, lines_before: int) -> None:
        """Move on to another part of the file, which follows ``lines_before`` line feeds."""
        self._buffer = buffer
        self._lines_before = lines_before
        self._counted_to = 0
        self._counted_lines = 0

    def parse(self, at: int, *, rewrapped: bool = False) -> bool:
        """Parse the line around offset ``at``, and return whether it added anything to the result.

        With ``rewrapped``, the lines that follow may be the rest of this one.
        """
        buffer, limit = self._buffer, at + LINE_REACH
        earliest = max(at - LINE_REACH, 0)
        begin = max(buffer.rfind(b"\n", earliest, at) + 1, buffer.rfind(b"\r", earliest, at) + 1, earliest)
        if rewrapped:
            line, *following = lines.split(buffer[begin:limit])
            rest = lines.continuation(following)
        else:
            end = LINE_BREAK.search(buffer, at, limit)
            line, rest = buffer[begin : end.start() if end else limit].decode(errors="replace"), []
        if not rest and line in self._harmless_lines:
            return False

        text = plain(line)
        rank = lines.rank_of(text)
        new_rank = self._add_rank(rank)
        new_size = self._add_world_size(lines.world_size(squeeze(text)))
        raised = lines.exception_type(text)
        pattern = lines.known_error(text, rest, is_exception=raised is not None)
        if pattern and pattern.role is Role.HINT and raised and not lines.is_launcher_exception(text):
            pattern = None  # an exception that quotes a retry is still an exception
        new_event = False
        if pattern or raised:
            new_event = self._add_event(text, rest, pattern, raised, rank, begin, rewrapped=rewrapped)
        elif not rest:
            self._remember_harmless(line)
        return new_rank or new_size or new_event

    def _remember_harmless(self, line: str) -> None:
        if len(self._harmless_lines) >= _MAX_HARMLESS_LINES:
            self._harmless_lines.clear()
        self._harmless_lines.add(line)

    def _add_rank(self, rank: int | None) -> bool:
        ranks = self._result.ranks
        if rank is None or rank in ranks or len(ranks) >= _MAX_RANKS:
            return False
        ranks.add(rank)
        return True

    def _add_world_size(self, size: int) -> bool:
        if size <= self._result.world_size:
            return False
        self._result.world_size = size
        return True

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
    ) -> bool:
        """Record the error in ``line``, which starts at offset ``begin``, unless its rank has had one of that kind."""
        kind = pattern.name if pattern else raised
        if kind is None or lines.is_source_code(line) or (pattern is None and lines.is_launcher_exception(line)):
            return False

        own, record = squeeze(line), squeeze("".join([line, *rest]))
        earlier = self._lines_above(begin) if prefix_rank is None or raised or "exitcode" in own else []
        candidates = [prefix_rank]
        if kind in _REPORTED_BY_LAUNCHER:
            candidates.insert(0, lines.killed_rank(record, earlier))
        elif rewrapped:
            candidates += map(lines.rank_of, reversed(earlier[-_PREFIX_LINES:]))
        rank = next((each for each in candidates if each is not None), self._file_rank)

        events = self._result.events
        collective, input_size = lines.timed_out_collective(line, record) if kind == "watchdog" else (None, "")
        if collective and (known := events.get((kind, rank))) and known.collective is None:
            events[kind, rank] = replace(known, collective=collective, input_size=input_size)
            return True
        if (kind, rank) in events or len(events) >= _MAX_EVENTS:
            return False
        frames = lines.traceback_above(earlier, prefix_rank) if raised else None
        if pattern is None and frames is None and not lines.is_uncaught(line):
            return False  # a message that only mentions an exception

        quoted = [line[max(line.find("[rank"), 0) :]]
        if pattern is not None and not pattern.regex.search(own):
            quoted += rest[: lines.MESSAGE_LINES]
        events[kind, rank] = Event(
            pattern,
            rank,
            self._path,
            line=self._line_number(begin),
            text=" ".join(" ".join(quoted).split())[:_MAX_QUOTED_CHARS],
            frame=lines.users_frame(frames or []),
            collective=collective,
            input_size=input_size,
            detail=pattern.detail_in(record) if pattern else "",
        )
        return True

    def _lines_above(self, offset: int) -> list[str]:
        return [plain(line) for line in lines.split(self._buffer[max(offset - TRACEBACK_REACH, 0) : offset])]

    def _line_number(self, offset: int) -> int:
        """Count on from the last offset that was asked for, where possible, since events mostly come in order."""
        if offset < self._counted_to:
            self._counted_to = self._counted_lines = 0
        self._counted_lines += self._buffer.count(b"\n", self._counted_to, offset)
        self._counted_to = offset
        return self._lines_before + self._counted_lines + 1
