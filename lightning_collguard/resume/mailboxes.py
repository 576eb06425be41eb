"""Passes small values from a loader's workers to their own main process through shared memory, with no lock."""

from __future__ import annotations

import ctypes
import multiprocessing
import pickle
import struct
import zlib
from typing import Any

Label = tuple[int, int]

_HEADER = struct.Struct("qqII")
"""The label, the value's length, and its checksum."""


class Mailboxes:
    """Numbered boxes that hold one labelled value each. Each box has one writer. Make them before the workers start."""

    def __init__(self, count: int, size: int) -> None:
        self._size = size
        self._memory: Any = multiprocessing.RawArray(ctypes.c_char, count * size)

    def write(self, box: int, label: Label, value: object) -> None:
        """Replace what ``box`` holds. A value that is too large for it is replaced by ``None``."""
        data = pickle.dumps(value)
        if _HEADER.size + len(data) > self._size:
            data = pickle.dumps(None)
        message = _HEADER.pack(*label, len(data), zlib.crc32(data)) + data
        self._memory[box * self._size : box * self._size + len(message)] = message

    def read(self, box: int, label: Label) -> bytes | None:
        """Return the pickled value in ``box``; ``None`` if it has another label, or is being written."""
        start = box * self._size + _HEADER.size
        header = self._memory[start - _HEADER.size : start]
        first, second, length, checksum = _HEADER.unpack(header)
        if (first, second) != label or not 0 < length < self._size:
            return None
        data: bytes = self._memory[start : start + length]
        return data if zlib.crc32(data) == checksum and self._memory[start - _HEADER.size : start] == header else None
