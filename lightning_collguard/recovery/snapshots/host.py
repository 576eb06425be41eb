"""Shares the snapshot buffers and a lock among the ranks of a host, and says how much memory those may take."""

from __future__ import annotations

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path

import psutil

from lightning_collguard.guarding.probes.processes import host_key
from lightning_collguard.recovery.job import Ranks
from lightning_collguard.recovery.snapshots.buffers import Buffer, new_memory_file

SHARE_OF_LIMIT = 0.25
_SHARE_OF_FREE = 0.5
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_TIME = struct.Struct("<d")


class LockReason(IntEnum):
    """Why a rank locks its host's snapshots. A rescue on another rank waits for both of the others."""

    COPY = 0
    WRITE = 1
    RESCUE = 2


class Host:
    """Opens the snapshot buffers of all ranks on this host.

    Every rank makes one at the same point, which is a collective.
    """

    def __init__(self, ranks: Ranks, attempt: str) -> None:
        name = f"collguard-{attempt}"
        own = [new_memory_file(name) for _ in range(3)]
        key = host_key()
        files = {ranks.rank: own}
        self._pids: list[int] = []
        for rank, (other_key, pid, descriptors) in enumerate(ranks.gather((key, os.getpid(), own))):
            paths = [f"/proc/{pid}/fd/{descriptor}" for descriptor in descriptors]
            with suppress(OSError):  # without /proc, each rank can rescue only its own part
                if rank != ranks.rank and other_key == key and all(name in os.readlink(path) for path in paths):
                    files[rank] = [os.open(path, os.O_RDWR) for path in paths]
                    self._pids.append(pid)
        self.buffers = {rank: [Buffer(descriptor) for descriptor in files[rank][1:]] for rank in sorted(files)}
        """Each rank's two. It uses the second only for a small state."""
        self.own_buffers = self.buffers[ranks.rank]
        self._descriptors = [descriptor for each in files.values() for descriptor in each]
        self._lock_file = files[min(files)][0]

    @contextmanager
    def try_lock(self, use: LockReason) -> Iterator[bool]:
        """Take the lock if that needs no wait, and give whether it was taken. A rank that dies lets go of it."""
        start, length, mode = (0, 2, fcntl.LOCK_EX) if use is LockReason.RESCUE else (int(use), 1, fcntl.LOCK_SH)
        try:
            fcntl.lockf(self._lock_file, mode | fcntl.LOCK_NB, length, start)
        except (BlockingIOError, PermissionError):
            yield False
            return
        try:
            yield True
        finally:
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN, length, start)

    def has_frozen_rank(self) -> bool:
        """Whether another rank of this host has been stopped, as by SIGSTOP."""
        for pid in self._pids:
            with suppress(psutil.Error):
                if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
                    return True
        return False

    def note_progress(self) -> None:
        """Tell the host's ranks that a write has advanced."""
        os.pwrite(self._lock_file, _TIME.pack(time.monotonic()), 0)

    @property
    def progress_at(self) -> float:
        """When a write on this host last advanced, as ``time.monotonic()`` counts."""
        data = os.pread(self._lock_file, _TIME.size, 0)
        return float(_TIME.unpack(data)[0]) if data else 0.0

    def close(self) -> None:
        """Give this rank's memory back, and close the files. No thread may use the buffers afterwards."""
        for buffer in self.own_buffers:
            buffer.release()
        while self._descriptors:
            os.close(self._descriptors.pop())


def memory_for_snapshots() -> tuple[int, int]:
    """Return how many bytes the snapshots of this host may take, and how many the job may use in all."""
    memory = psutil.virtual_memory()
    limit, free = memory.total, memory.available
    for cgroup_limit, used in _cgroup_limits():
        limit, free = min(limit, cgroup_limit), min(free, cgroup_limit - used)
    return int(min(SHARE_OF_LIMIT * limit, _SHARE_OF_FREE * free)), limit


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit of each cgroup that this process is in, and the memory in use there that is no cache."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            limit_file = "memory.limit_in_bytes" if controllers else "memory.max"
            counters = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")
            # In a container the path may be the host's, and the container's own cgroup is then the root.
            for group in (Path(path), *Path(path).parents):
                folder = _CGROUPS / controllers / group.relative_to("/")
                with suppress(OSError, ValueError):  # no such folder, or the limit is "max"
                    limit = int((folder / limit_file).read_text())
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield limit, sum(int(counts.get(name, 0)) for name in counters)
