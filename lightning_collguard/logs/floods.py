"""Skip quickly through a flood: thousands of lines that hold a keyword and say nothing new, such as retry warnings."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from lightning_collguard.logs.parsing import LINE_REACH

_DIGITS = b"0123456789"
_TO_SHAPE = bytes.maketrans(b"123456789\r", b"000000000\n")
"""A line's shape is the line with every digit set to 0. It has the same length, so offsets carry over."""
_MAX_REPEATED_LINES = 4
_MAX_SHAPES = 100_000
_MAX_NEW_SHAPES_PER_BUFFER = 500
_MAX_LINES_PER_SHAPE = 1000


class FloodFilter:
    """Finds the lines of a flood that differ from those before them in more than their digits."""

    def __init__(self) -> None:
        self.repeated: deque[bytes] = deque(maxlen=_MAX_REPEATED_LINES)
        """Lines, without their digits, that have been parsed and said nothing new."""
        self._seen_shapes: set[int] = set()

    def unusual_lines(self, buffer: bytes, start: int, stop: int, keywords: Sequence[bytes]) -> Iterator[int]:
        """Yield the offset of a keyword in each line of a new shape, between offsets ``start`` and ``stop``."""
        # Whole lines only: a part of one would look new, and match every line of the flood.
        begin = buffer.rfind(b"\n", max(start - LINE_REACH, 0), start) + 1 or start
        if self._only_repeats(buffer[begin:], keywords):
            return
        if len(self._seen_shapes) > _MAX_SHAPES:
            self._seen_shapes.clear()
        shapes = b"\n" + buffer[begin : stop + LINE_REACH].translate(_TO_SHAPE) + b"\n"
        new_shapes = 0
        for shape in dict.fromkeys(shapes.split(b"\n")):
            if new_shapes == _MAX_NEW_SHAPES_PER_BUFFER:
                return
            if hash(shape) in self._seen_shapes:
                continue
            self._seen_shapes.add(hash(shape))
            if keyword := next((keyword for keyword in keywords if keyword in shape), None):
                new_shapes += 1
                # Not only the first such line, since the other ranks' lines have the same shape.
                for offset in _offsets_of(b"\n" + shape + b"\n", shapes):
                    yield begin + offset + shape.find(keyword)

    def _only_repeats(self, text: bytes, keywords: Sequence[bytes]) -> bool:
        """Whether all whole lines with a keyword are known repeats. This is much quicker than comparing shapes."""
        if not self.repeated:
            return False
        rest = text.translate(None, _DIGITS)
        for line in self.repeated:
            rest = rest.replace(line, b"")
        whole_lines = rest.rpartition(b"\n")[0]
        return not any(keyword in whole_lines for keyword in keywords)


def line_without_digits(buffer: bytes, at: int) -> bytes | None:
    """Return the line around offset ``at`` with its line feed and without digits; ``None`` if it is overlong."""
    begin = buffer.rfind(b"\n", max(at - LINE_REACH, 0), at)
    end = buffer.find(b"\n", at, at + LINE_REACH)
    return buffer[begin + 1 : end + 1].translate(None, _DIGITS) if begin >= 0 and end >= 0 else None


def _offsets_of(line: bytes, text: bytes) -> Iterator[int]:
    offset = -1
    for _ in range(_MAX_LINES_PER_SHAPE):
        offset = text.find(line, offset + 1)
        if offset < 0:
            return
        yield offset
