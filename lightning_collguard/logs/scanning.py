"""Find the few lines of a log that matter, by searching its bytes for keywords. Only those lines are parsed."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lightning_collguard.logs.events import ScanResult
from lightning_collguard.logs.floods import FloodFilter, line_without_digits
from lightning_collguard.logs.parsing import LINE_BREAK, LINE_REACH, TRACEBACK_REACH, LineParser
from lightning_collguard.logs.pasted import restore_line_breaks

# Every known error, and every line that gives the world size, must hold one of these. Some lack their first letter,
# to match it in either case.
_KEYWORDS = (
    b"rror|xception|Interrupt|imeout|imed out|NCCL WARN|ailed|Kill|-kill|_kill|OOM|exitcode|erminated|SIGTERM|by peer|"
    b"DUE TO|CANCELLED|n fault|Xid|f memory|d memory|f Memory|called by all|collguard:|"
    b"death signal|SIGHUP|SIGABRT|got stuck|etrying|open files|GPU is lost|truncated|Cuda failure|"
    b"checked in|rank count|peer access|dump signal|by watchdog|CUDA driver|is too old|"
    b"Duplicate GPU|no socket|MEMBER|Starting with|orld_size|nranks"
).split(b"|")
_BYTE_PAIRS = {
    keyword: [np.frombuffer(keyword[skip:], "<u2", (len(keyword) - skip) // 2) for skip in (0, 1)]
    for keyword in _KEYWORDS
}
"""Each keyword as 16-bit numbers: once for when it starts at an even offset, and once for an odd one."""

_SMALL_LOG = 256 * 1024
"""A log of up to this many bytes may have been pasted, which can split a keyword, so its every line is parsed."""
_HELD_BACK = 2 * LINE_REACH
"""The bytes at the end of a buffer that wait for the next chunk, in which their lines may go on."""

_FLOOD_LINES = 1000
"""After this many lines in a row that hold a keyword and add nothing, the rest of the buffer counts as a flood."""
_LONG_FLOOD_BUFFERS = 20
_LONG_FLOOD_LINES = 6
"""Replaces ``_FLOOD_LINES`` once ``_LONG_FLOOD_BUFFERS`` buffers in a row have been floods."""
_OVERLONG_LINE_COST = 100
"""An overlong line counts as this many, since it is slow to parse."""


class Scanner:
    """Scans one file in bounded memory, and adds its events to ``result``."""

    def __init__(self, result: ScanResult, path: str) -> None:
        self._result = result
        self._parser = LineParser(result, path)
        self._flood_filter = FloodFilter()
        self._floods_in_a_row = 0

    def scan(self, chunks: Iterable[bytes]) -> None:
        """Scan the file's content."""
        buffer = b""
        start = 0  # the buffer before this offset has been scanned, and is kept for its tracebacks
        dropped_lines = 0
        for chunk in chunks:
            stop = len(buffer) - _HELD_BACK
            if stop > start:
                self._parser.load(buffer, lines_before=dropped_lines)
                self._scan_for_keywords(buffer, start, stop)
                dropped = max(stop - TRACEBACK_REACH, 0)
                dropped_lines += buffer.count(b"\n", 0, dropped)
                buffer, start = buffer[dropped:], stop - dropped
            buffer += chunk
        if start == 0 and len(buffer) <= _SMALL_LOG:
            self._scan_every_line(restore_line_breaks(buffer))
        else:
            self._parser.load(buffer, lines_before=dropped_lines)
            self._scan_for_keywords(buffer, start, len(buffer))
        self._result.lines += dropped_lines + buffer.count(b"\n")

    def _scan_every_line(self, buffer: bytes) -> None:
        self._parser.load(buffer, lines_before=0)
        starts = [0, *(match.end() for match in LINE_BREAK.finditer(buffer))]
        for start, end in zip(starts, [*starts[1:], len(buffer)], strict=True):
            for offset in range(start, end, LINE_REACH):  # a long line takes several looks
                self._parser.parse(offset, rewrapped=True)

    def _scan_for_keywords(self, buffer: bytes, start: int, stop: int) -> None:
        events = self._result.events
        events_before = len(events)
        flooded = []
        for keyword in _possible_keywords(buffer):
            flood_at = self._parse_lines_with(keyword, buffer, start, stop)
            if flood_at is not None:
                flooded.append(keyword)
                self._remember_repeated_line(buffer, flood_at)
        self._floods_in_a_row = self._floods_in_a_row + 1 if flooded else 0
        if flooded:
            for offset in self._flood_filter.unusual_lines(buffer, start, stop, flooded):
                self._parser.parse(offset)
        if len(events) > events_before:
            # They were found keyword by keyword. Put them in the order of their lines.
            for key in sorted(list(events)[events_before:], key=lambda key: events[key].line):
                events[key] = events.pop(key)

    def _parse_lines_with(self, keyword: bytes, buffer: bytes, start: int, stop: int) -> int | None:
        """Parse the lines that hold ``keyword``. If they turn out to be a flood, stop, and return the next's offset."""
        limit = _FLOOD_LINES if self._floods_in_a_row < _LONG_FLOOD_BUFFERS else _LONG_FLOOD_LINES
        search_end = stop + len(keyword) - 1
        useless_lines = 0
        while (at := buffer.find(keyword, start, search_end)) >= 0:
            if useless_lines >= limit:
                return at
            line_end = LINE_BREAK.search(buffer, at, at + LINE_REACH)
            if self._parser.parse(at):
                useless_lines = 0
            else:
                useless_lines += 1 if line_end else _OVERLONG_LINE_COST
            start = line_end.end() if line_end else at + LINE_REACH
        return None

    def _remember_repeated_line(self, buffer: bytes, at: int) -> None:
        line = line_without_digits(buffer, at)
        if line is not None and line not in self._flood_filter.repeated and not self._parser.parse(at):
            self._flood_filter.repeated.append(line)


def _possible_keywords(buffer: bytes) -> list[bytes]:
    """Return the keywords all of whose pairs of bytes occur in ``buffer``.

    Noting the pairs takes one pass over the buffer. It rules out most keywords, each of which would take another.
    """
    present = np.zeros(1 << 16, bool)
    present[np.frombuffer(buffer, "<u2", len(buffer) // 2)] = True
    return [keyword for keyword, both in _BYTE_PAIRS.items() if any(present[pairs].all() for pairs in both)]
