"""Passes small values between processes through shared memory, with no lock for a frozen process to hold."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import struct
import zlib
from abc import ABC, abstractmethod
from typing import Any

_HEADER = struct.Struct("<II")
"""The length of a slot's content, and its checksum."""
_HOST_SLOT_BYTES = 2**21
"""Only the pages that are written take memory."""


class SharedSlots(ABC):
    """Holds one value in each of its numbered slots. Each slot has one writer, and a checksum exposes a torn read."""

    def __init__(self, slot_bytes: int) -> None:
        self._slot_bytes = slot_bytes

    def write(self, slot: int, data: bytes) -> bool:
        """Replace a slot's content, and return whether it fits. Too much of it leaves the slot empty."""
        fits = len(data) <= self._slot_bytes - _HEADER.size
        data = data if fits else b""
        self._write_at(slot * self._slot_bytes, _HEADER.pack(len(data), zlib.crc32(data)) + data)
        return fits

    def read(self, slot: int) -> bytes:
        """Return a slot's content. It is empty if it has never been written, or a write is half done."""
        start = slot * self._slot_bytes
        for _ in range(3):
            size, checksum = _HEADER.unpack(self._read_at(start, _HEADER.size).ljust(_HEADER.size, b"\0"))
            data = self._read_at(start + _HEADER.size, min(size, self._slot_bytes))
            if zlib.crc32(data) == checksum:
                return data
        return b""

    @abstractmethod
    def _write_at(self, offset: int, data: bytes) -> None: ...

    @abstractmethod
    def _read_at(self, offset: int, size: int) -> bytes: ...


class WorkerSlots(SharedSlots):
    """Shares slots between a process and the loader workers that it starts afterwards, on any platform."""

    def __init__(self, count: int, slot_bytes: int) -> None:
        super().__init__(slot_bytes)
        self._memory: Any = multiprocessing.RawArray(ctypes.c_char, count * slot_bytes)

    def _write_at(self, offset: int, data: bytes) -> None:
        self._memory[offset : offset + len(data)] = data

    def _read_at(self, offset: int, size: int) -> bytes:
        return bytes(self._memory[offset : offset + size])


class HostSlots(SharedSlots):
    """Shares slots between the ranks of a Linux host, in an anonymous file that vanishes with its last process."""

    def __init__(self, descriptor: int, name: str) -> None:
        super().__init__(_HOST_SLOT_BYTES)
        self._descriptor = descriptor
        self.address = f"/proc/{os.getpid()}/fd/{descriptor} {name}"
        """What another process needs for :meth:`open`."""

    @classmethod
    def create(cls) -> HostSlots:
        """Make empty slots. Raises ``OSError``."""
        name = f"collguard-{os.urandom(8).hex()}"
        return cls(os.memfd_create(name), name)

    @classmethod
    def open(cls, address: str) -> HostSlots:
        """Open another process's slots. Raises ``OSError`` if that process has gone, or cannot be seen."""
        path, _, name = address.partition(" ")
        if os.readlink(path) != f"/memfd:{name} (deleted)":  # its pid may have been reused
            raise FileNotFoundError(f"{path} is not {name}")
        return cls(os.open(path, os.O_RDWR), name)

    def __len__(self) -> int:
        """Return the number of slots up to the highest that has been written."""
        return -(-os.fstat(self._descriptor).st_size // self._slot_bytes)

    def close(self) -> None:
        os.close(self._descriptor)

    def _write_at(self, offset: int, data: bytes) -> None:
        os.pwrite(self._descriptor, data, offset)

    def _read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)
