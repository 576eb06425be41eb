"""This module goes through one log in bounded memory, and hands the lines that may matter to the parser."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache

from lightning_collguard.diagnosis.known_errors import PATTERNS
from lightning_collguard.tools.explain.events import Marker, Milestone, ScanResult, find_markers
from lightning_collguard.tools.explain.keywords import KeywordSearch, keywords_of
from lightning_collguard.tools.explain.parsing import KEYWORDS, LINE_BREAK, LINE_REACH, TRACEBACK_REACH, LineParser

_SMALL_LOG = 256 * 1024
"""A log of up to this many bytes may have been pasted, which can split a keyword, so its every line is parsed."""
_HELD_BACK = 2 * LINE_REACH
"""This many bytes at the end of a buffer wait for the next chunk, in which their lines may go on."""
_RANK_PREFIX = re.compile(rb"\[rank(\d{1,6})\]")

_LONG_LINE = re.compile(rb"[^\r\n]{120,}")
_ESCAPED_BREAK = re.compile(rb"(?:\\r)?\\n")
_RECORD_PREFIX = rb"(?:\[default\d+\]:)?\[rank\d+\]:|\[default\d+\]:"
_RECORD = (
    rb'Traceback \(most recent|File "[^"]+", line \d'
    rb"|(?<![\w.-])[\w.-]+:\d+:\d+ \[\d+\] "  # NCCL: host, process, thread and device
    rb"|\[[EWIF]\d* |\b[EWI]\d{4} \d\d:\d\d"  # torch's C++ messages, and torchrun's
    rb"|(?<![\w.])(?:ERROR|WARNING):torch|slurmstepd: |srun: "
    rb"|(?<![\w.])(?:\w+\.)*\w*(?P<exception>Error|Exception): "
)
_START = re.compile(rb"(?:(?P<prefix>%b)\s*|(?<!\S)\d{1,6}: +)?(?:%b)|%b" % (_RECORD_PREFIX, _RECORD, _RECORD_PREFIX))


class Scanner:
    """A scanner reads one file, and adds what it finds to ``result``."""

    def __init__(self, result: ScanResult, path: str) -> None:
        self._result = result
        self._parser = LineParser(result, path)

    def scan(self, chunks: Iterable[bytes]) -> None:
        """Scan the file's content."""
        buffer = b""
        start = 0  # the buffer before this offset has been scanned, and is kept for its tracebacks
        dropped_lines = 0
        for chunk in chunks:
            stop = len(buffer) - _HELD_BACK
            if stop > start and len(buffer) > _SMALL_LOG:
                self._scan_for_keywords(buffer, start, stop, dropped_lines)
                dropped = max(stop - TRACEBACK_REACH, 0)
                dropped_lines += buffer.count(b"\n", 0, dropped)
                buffer, start = buffer[dropped:], stop - dropped
            buffer += chunk
        if start == 0 and len(buffer) <= _SMALL_LOG:
            self._scan_every_line(_restore_line_breaks(buffer))
        else:
            self._scan_for_keywords(buffer, start, len(buffer), dropped_lines)
        self._result.lines += dropped_lines + buffer.count(b"\n")

    def _scan_every_line(self, buffer: bytes) -> None:
        self._parser.load(buffer, lines_before=0)
        starts = [0, *(match.end() for match in LINE_BREAK.finditer(buffer))]
        offsets = [
            offset
            for start, end in zip(starts, [*starts[1:], len(buffer)], strict=True)
            for offset in range(start, end, LINE_REACH)  # a long line takes several looks
        ]
        self._parse_in_order(offsets, find_markers(buffer, 0, len(buffer)), rewrapped=True)

    def _scan_for_keywords(self, buffer: bytes, start: int, stop: int, lines_before: int) -> None:
        for rank in set(_RANK_PREFIX.findall(buffer, start)):
            self._parser.add_rank(int(rank))
        offsets = _keyword_search().offsets(buffer)
        if len(offsets):
            self._parser.load(buffer, lines_before=lines_before)
            in_range = map(int, offsets[(start <= offsets) & (offsets < stop)])
            self._parse_in_order(_one_per_line(buffer, in_range), find_markers(buffer, start, stop), rewrapped=False)

    def _parse_in_order(
        self, offsets: Iterable[int], markers: Iterable[tuple[int, Marker]], *, rewrapped: bool
    ) -> None:
        for offset, marker in sorted([*((offset, None) for offset in offsets), *markers], key=lambda each: each[0]):
            if marker:
                self._parser.add_marker(marker, offset)
            else:
                self._parser.parse(offset, rewrapped=rewrapped)


@cache
def _keyword_search() -> KeywordSearch:
    """Return a search that finds every known error, exception, world size and marker."""
    patterns = [*(known.pattern for known in PATTERNS), *(milestone.value for milestone in Milestone)]
    return KeywordSearch([*KEYWORDS, *(keyword for pattern in patterns for keyword in keywords_of(pattern))])


def _one_per_line(buffer: bytes, offsets: Iterable[int]) -> Iterator[int]:
    """Yield the first of the offsets in each line. In a long line, yield enough that the parser sees them all."""
    covered_to = 0
    for offset in offsets:
        if offset >= covered_to:
            yield offset
            line_end = LINE_BREAK.search(buffer, offset, offset + LINE_REACH // 2)
            covered_to = line_end.start() if line_end else offset + LINE_REACH // 2


def _restore_line_breaks(text: bytes) -> bytes:
    """Put back the line breaks of a log that was pasted on one line, or quoted as a string.

    Each comes back as a carriage return. That ends a line for the parser, and leaves the lines' numbers as they were.
    """
    return _LONG_LINE.sub(lambda line: _split_into_records(line[0]), text)


def _split_into_records(line: bytes) -> bytes:
    if len(_ESCAPED_BREAK.findall(line)) > 1:
        return _ESCAPED_BREAK.sub(b"\r", line).replace(b'\\"', b'"')
    starts = list(_START.finditer(line))
    # One error's message often quotes another's, so only a rank's prefix makes a second one a record of its own.
    records = [start for start in starts if start["prefix"] or not start["exception"]]
    if len(records) < 2 and not (len(starts) > 1 and b'File "' in line):
        return line
    return _START.sub(lambda start: b"\r" + start[0], line)
