"""This module turns one line of a log, with the lines around it, into an event."""

from __future__ import annotations

import re

from lightning_collguard.diagnosis.known_errors import ErrorPattern, ErrorRole, squeeze
from lightning_collguard.report.console import plain
from lightning_collguard.tools.explain import lines
from lightning_collguard.tools.explain.events import Event, ScannedLog, ScanResult
from lightning_collguard.tools.explain.markers import Marker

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
            line, *following = lines.split(buffer[begin:limit])
            rest = lines.continuation(following)
        else:
            end = LINE_BREAK.search(buffer, at, limit)
            line, rest = buffer[begin : end.start() if end else limit].decode(errors="replace"), []
        if not rest and line in self._harmless_lines:
            return

        text = plain(line)
        rank = lines.rank_of(text)
        self.add_rank(rank)
        self._result.world_size = max(self._result.world_size, lines.world_size(squeeze(text)))
        raised = lines.exception_type(text)
        pattern = lines.known_error(text, rest, is_exception=raised is not None)
        if (
            pattern
            and pattern.role is ErrorRole.HINT
            and not pattern.vague
            and raised
            and not lines.is_launcher_exception(text)
        ):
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
        if kind is None or lines.is_source_code(line) or (pattern is None and lines.is_launcher_exception(line)):
            return

        own, record = squeeze(line), squeeze("".join([line, *rest]))
        candidates = [prefix_rank]
        if kind in _REPORTED_BY_LAUNCHER:
            candidates.insert(0, lines.killed_rank(record, self._lines_above(begin) if "exitcode" in own else []))
        elif rewrapped and prefix_rank is None:
            candidates += map(lines.rank_of, reversed(self._lines_above(begin)[-_PREFIX_LINES:]))
        rank = next((each for each in candidates if each is not None), self._file_rank)

        collective, input_size = lines.timed_out_collective(line, record) if kind == "watchdog" else (None, "")
        if (key := (kind, rank, collective is not None)) in self._recorded:
            return
        may_have_traceback = raised and self._buffer.find(b"File ", max(begin - TRACEBACK_REACH, 0), begin) >= 0
        frames = lines.traceback_above(self._lines_above(begin), prefix_rank) if may_have_traceback else None
        if pattern is None and frames is None and not lines.is_uncaught(line):
            return  # a message that only mentions an exception
        self._recorded.add(key)

        quoted = [line[max(line.find("[rank"), 0) :]]
        if pattern is not None and not pattern.regex.search(own):
            quoted += rest[: lines.MESSAGE_LINES]
        event = Event(
            pattern or lines.error_known_by_traceback(line, kind, frames or []),
            rank,
            self._log.path,
            line=self._line_number(begin),
            text=" ".join(" ".join(quoted).split())[:_MAX_QUOTED_CHARS],
            frame=lines.users_frame(frames or []),
            collective=collective,
            input_size=input_size,
            detail=pattern.detail_in(record) if pattern else "",
        )
        self._keep(event)

    def _lines_above(self, offset: int) -> list[str]:
        return [plain(line) for line in lines.split(self._buffer[max(offset - TRACEBACK_REACH, 0) : offset])]

    def _line_number(self, offset: int) -> int:
        """Count on from the last offset that was asked for, where possible, since events mostly come in order."""
        if offset < self._counted_to:
            self._counted_to = self._counted_lines = 0
        self._counted_lines += self._buffer.count(b"\n", self._counted_to, offset)
        self._counted_to = offset
        return self._lines_before + self._counted_lines + 1
