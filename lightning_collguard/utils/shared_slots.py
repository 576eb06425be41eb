"""Numbered slots in memory that the processes of one host share, with no lock for a frozen process to hold."""

from __future__ import annotations

import os
import struct
import zlib

SLOT_BYTES = 2**21
"""Only the pages that are written take memory."""
_HEADER = struct.Struct("<II")
"""The length of a slot's content, and its checksum."""


class SharedSlots:
    """An anonymous file, which vanishes with the last process that has it open. It needs Linux."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor = descriptor
        self.address = f"/proc/{os.getpid()}/fd/{descriptor} {name}"
        """What another process needs for :meth:`open`."""

    @classmethod
    def create(cls) -> SharedSlots:
        """Make empty slots. Raises ``OSError``."""
        name = f"collguard-{os.urandom(8).hex()}"
        return cls(os.memfd_create(name), name)

    @classmethod
    def open(cls, address: str) -> SharedSlots:
        """Open another process's slots. Raises ``OSError`` if that process has gone, or cannot be seen."""
        path, _, name = address.partition(" ")
        if os.readlink(path) != f"/memfd:{name} (deleted)":  # its pid may have been reused
            raise FileNotFoundError(f"{path} is not {name}")
        return cls(os.open(path, os.O_RDWR), name)

    def __len__(self) -> int:
        """Return the number of slots up to the highest that has been written."""
        return -(-os.fstat(self._descriptor).st_size // SLOT_BYTES)

    def write(self, slot: int, data: bytes) -> None:
        """Replace a slot's content. Too much of it leaves the slot empty."""
        data = data if len(data) <= SLOT_BYTES - _HEADER.size else b""
        os.pwrite(self._descriptor, _HEADER.pack(len(data), zlib.crc32(data)) + data, slot * SLOT_BYTES)

    def read(self, slot: int) -> bytes:
        """Return a slot's content. It is empty if it has never been written, or a write is half done."""
        for _ in range(3):
            header = os.pread(self._descriptor, _HEADER.size, slot * SLOT_BYTES)
            size, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
            data = os.pread(self._descriptor, min(size, SLOT_BYTES), slot * SLOT_BYTES + _HEADER.size)
            if zlib.crc32(data) == checksum:
                return data
        return b""

    def close(self) -> None:
        os.close(self._descriptor)
