"""Keeps a snapshot in memory that other ranks of the host can read, even after its owner has been killed."""

from __future__ import annotations

import ctypes
import mmap
import os
import pickle
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_collguard.recovery.checkpoints.folder import Facts
from lightning_collguard.recovery.snapshots import packing
from lightning_collguard.recovery.snapshots.ordinary_save import SavedState
from lightning_collguard.recovery.snapshots.packing import Packed

_HEADER = struct.Struct("<qqq")
"""The snapshot's number, which is 0 while there is no whole one; and the start and length of its description."""
_DATA_START = mmap.PAGESIZE
_ROOM_TO_GROW = 256 * 1024


class Label(NamedTuple):
    """Holds what all ranks' parts of a snapshot have in common."""

    number: int
    """Counts the attempt's snapshots from 1."""
    step: int
    is_sharded: bool
    """Every rank has a part. Otherwise rank 0 has it all."""
    is_small: bool
    """Each rank's part is small enough for two buffers, so that snapshots go on while one is being written."""
    facts: Facts


@dataclass(frozen=True)
class Snapshot:
    """Gives access to one rank's part of a snapshot."""

    label: Label
    read: Callable[[], SavedState]
    is_intact: Callable[[], bool]
    """Says whether the buffer still holds it. Ask once the state has been written."""


def new_memory_file(name: str) -> int:
    """Return the descriptor of a file in memory that has no path, and goes with the last process that has it open."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)  # conda's Pythons lack os.memfd_create
    if create is not None and (descriptor := create(name.encode(), 1)) >= 0:  # 1: closed by exec
        return int(descriptor)
    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


class Buffer:
    """Holds one snapshot in shared memory.

    Only its owner's training thread changes it. Any thread of any rank on the host may call :meth:`snapshot`.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory: mmap.mmap | None = None
        """The owner's mapping."""
        self._storage = torch.UntypedStorage(0)
        self._is_pinned = False

    @property
    def number(self) -> int:
        """The number of the snapshot that it holds; 0 if it holds none."""
        header = os.pread(self.descriptor, _HEADER.size, 0)
        return int(_HEADER.unpack(header)[0]) if header else 0

    def has_room(self, size: int) -> bool:
        return _DATA_START + size <= self._storage.nbytes()

    def grow(self, size: int, device: torch.device) -> None:
        """Make room for ``size`` bytes, and keep what it holds. Raises ``OSError`` if the memory is refused."""
        size += _DATA_START + _ROOM_TO_GROW
        size += -size % mmap.PAGESIZE
        os.ftruncate(self.descriptor, size)
        memory = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self._unpin()
        self._memory, self._storage = memory, torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        if device.type == "cuda":
            self._is_pinned = not int(torch.cuda.cudart().cudaHostRegister(self._storage.data_ptr(), size, 1))
            if not self._is_pinned:  # copies are then slower
                with suppress(RuntimeError):  # the next kernel's launch reports that error, so it had better be ours
                    torch.zeros(1, device=device).add_(1)

    def fill(self, label: Label, packed: Packed) -> None:
        """Copy a state in, and wait for the copy. A fault before that is over leaves the buffer marked as empty."""
        assert self._memory is not None
        description = pickle.dumps((label, packed.layout))
        start = _DATA_START + packed.size
        self.clear()
        for source, (offset, length) in zip(packed.storages, packed.layout.spans, strict=True):
            target = self._storage[_DATA_START + offset : _DATA_START + offset + length]
            target.copy_(source, non_blocking=source.is_cuda)
        self._memory[start : start + len(description)] = description
        for device in {source.device for source in packed.storages if source.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        _HEADER.pack_into(self._memory, 0, 0, start, len(description))
        struct.pack_into("<q", self._memory, 0, label.number)

    def clear(self) -> None:
        if self._memory is not None:
            struct.pack_into("<q", self._memory, 0, 0)

    def snapshot(self) -> Snapshot | None:
        """Return the snapshot that it holds. This touches no device."""
        if not self.number:
            return None
        memory = self._memory or mmap.mmap(self.descriptor, 0)
        number, start, length = _HEADER.unpack_from(memory)
        description = memory[start : start + length]
        if not number or self.number != number:
            return None
        label, layout = pickle.loads(description)
        return Snapshot(label, lambda: packing.unpack(layout, memory, _DATA_START), lambda: self.number == number)

    def release(self) -> None:
        """Give the memory back now, although other ranks and forked loader workers still have the file open."""
        self.clear()
        self._unpin()
        memory, self._memory, self._storage = self._memory, None, torch.UntypedStorage(0)
        if memory is not None and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):
                memory.madvise(mmap.MADV_REMOVE)

    def _unpin(self) -> None:
        if self._is_pinned:
            self._is_pinned = False
            torch.cuda.cudart().cudaHostUnregister(self._storage.data_ptr())


def size_of(packed: Packed) -> int:
    """Return at least the bytes that :meth:`Buffer.fill` needs."""
    return packed.size + len(packed.layout.pickled) + 160 * len(packed.layout.views) + _ROOM_TO_GROW // 4
