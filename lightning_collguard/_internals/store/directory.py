"""Provides a store with one file for each key, for jobs whose ranks met through a ``FileStore``."""

from __future__ import annotations

import multiprocessing.util
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import torch.distributed as dist

_in_use: set[Path] = set()


class DirectoryStore:
    """Replaces a value where a ``FileStore`` would append it, so that heartbeats do not fill the disk.

    It needs what a ``FileStore`` needs: a file system that all ranks share, with ``fcntl`` locks.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder

    @classmethod
    def beside(cls, path: str, job_store: dist.Store, key: str, world_size: int) -> DirectoryStore:
        """Open the folder that belongs to the ``FileStore`` at ``path``. The last rank to exit removes it.

        The ranks agree on its name through ``key`` in ``job_store``, so that no earlier job's files are read.
        """
        suffix = job_store.compare_set(key, "", os.urandom(4).hex()).decode()
        store = cls(Path(f"{path}.collguard-{suffix}").absolute())
        if store._folder not in _in_use:
            _in_use.add(store._folder)
            # Not `at_exit`, which may run twice, or in a forked child. Each rank must be counted exactly once.
            multiprocessing.util.Finalize(None, store._leave, (world_size,), exitpriority=0)
        return store

    def set(self, key: str, value: bytes) -> None:
        temporary = self._folder / f".{os.urandom(6).hex()}"
        temporary.write_bytes(value)
        temporary.replace(self._path(key))

    def append(self, key: str, value: bytes) -> None:
        with self._locked():
            if value or not self.check([key]):
                self.set(key, self.get(key) + value)

    def add(self, key: str, amount: int) -> int:
        with self._locked():
            total = int(self.get(key) or 0) + amount
            self.set(key, str(total).encode())
        return total

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        with self._locked():
            if self.get(key) == expected:
                self.set(key, desired)
            return self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(self._path(key).exists() for key in keys)

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return [self.get(key) for key in keys]

    def get(self, key: str) -> bytes:
        for _ in range(3):  # on NFS, a file that another host replaces during the read is "stale"
            with suppress(OSError):
                return self._path(key).read_bytes()
        return b""

    def _path(self, key: str) -> Path:
        return self._folder / quote(key, safe="")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl  # not on Windows

        with open(self._folder / ".lock", "ab") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield

    def _leave(self, world_size: int) -> None:
        with suppress(OSError):
            if self.add("exited", 1) == world_size:
                shutil.rmtree(self._folder)
