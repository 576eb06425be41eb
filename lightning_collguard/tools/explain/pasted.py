"""This module puts back the line breaks of a log that was pasted on one line, or quoted as a string.

Each break comes back as a carriage return. That ends a line for the parser, and leaves the lines' numbers as they were.
"""

from __future__ import annotations

import re

_LONG_LINE = re.compile(rb"[^\r\n]{120,}")
_ESCAPED_BREAK = re.compile(rb"(?:\\r)?\\n")
_RANK_PREFIX = rb"(?:\[default\d+\]:)?\[rank\d+\]:|\[default\d+\]:"
_RECORD = (
    rb'Traceback \(most recent|File "[^"]+", line \d'
    rb"|(?<![\w.-])[\w.-]+:\d+:\d+ \[\d+\] "  # NCCL: host, process, thread and device
    rb"|\[[EWIF]\d* |\b[EWI]\d{4} \d\d:\d\d"  # torch's C++ messages, and torchrun's
    rb"|(?<![\w.])(?:ERROR|WARNING):torch|slurmstepd: |srun: "
    rb"|(?<![\w.])(?:\w+\.)*\w*(?P<exception>Error|Exception): "
)
_START = re.compile(rb"(?:(?P<prefix>%b)\s*|(?<!\S)\d{1,6}: +)?(?:%b)|%b" % (_RANK_PREFIX, _RECORD, _RANK_PREFIX))


def restore_line_breaks(text: bytes) -> bytes:
    """Return ``text`` with each line that holds several records split into them."""
    return _LONG_LINE.sub(lambda line: _split(line[0]), text)


def _split(line: bytes) -> bytes:
    if len(_ESCAPED_BREAK.findall(line)) > 1:
        return _ESCAPED_BREAK.sub(b"\r", line).replace(b'\\"', b'"')
    starts = list(_START.finditer(line))
    # One error's message often quotes another's, so only a rank's prefix makes a second one a record of its own.
    records = [start for start in starts if start["prefix"] or not start["exception"]]
    if len(records) < 2 and not (len(starts) > 1 and b'File "' in line):
        return line
    return _START.sub(lambda start: b"\r" + start[0], line)
