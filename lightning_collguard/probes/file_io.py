"""Telling bulk file I/O, which is progress, from log lines, which are not."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

import psutil

_BULK = 256 * 1024
_CHECKPOINT_BULK = 4096
# Bytes per system call. Buffered text is written in blocks of 8 KiB at most.
_READ_BLOCK, _WRITE_BLOCK, _CHECKPOINT_BLOCK = 2048, 9000, 1024


class BulkIO:
    """Watches the thread with native id ``thread``; during a load or save, the checkpoint's files as well."""

    def __init__(self, thread: int) -> None:
        self._path = f"/proc/self/task/{thread}/io"
        self._counters: dict[str, int] = {}
        self._files: dict[str, tuple[int, int]] = {}
        self._moved = 0

    def advanced(self, checkpoint: str | None) -> bool:
        """Whether enough data has moved since this last returned ``True``. ``checkpoint``: the path in use."""
        old, new = self._counters, self._read_counters()
        self._counters = new
        change = {name: new[name] - old.get(name, new[name]) for name in new}.get
        read, written = change("rchar", 0), change("wchar", 0) - change("console", 0)
        if read >= change("syscr", 0) * (_READ_BLOCK if checkpoint is None else _CHECKPOINT_BLOCK):
            self._moved += read
        if written >= change("syscw", 0) * (_WRITE_BLOCK if checkpoint is None else _CHECKPOINT_BLOCK):
            self._moved += written
        if change("syscw", 0) == 0 and change("write_bytes", 0) >= _BULK:
            self._moved += _BULK  # wchar stands still until a long write returns
        if checkpoint is not None and (self._file_moved(checkpoint) or change("storage", 0) >= _BULK):
            self._moved += _BULK
        if self._moved < (_BULK if checkpoint is None else _CHECKPOINT_BULK):
            return False
        self._moved = 0
        return True

    def _read_counters(self) -> dict[str, int]:
        counters = {"console": sum(_console_sizes().values())}
        with suppress(OSError), open(self._path) as file:
            counters.update((name, int(value)) for name, _, value in (line.partition(":") for line in file))
        with suppress(psutil.Error, AttributeError, OSError):  # any thread's, and mapped files'; not on macOS
            process = psutil.Process().io_counters()
            counters["storage"] = process.read_bytes + process.write_bytes - counters["console"]
        return counters

    def _file_moved(self, checkpoint: str) -> bool:
        old, self._files = self._files, {}
        folder, name = os.path.split(os.path.realpath(checkpoint))
        with suppress(psutil.Error, OSError):
            for file in psutil.Process().open_files():
                if file.path.startswith(folder) and name in file.path[len(folder) :]:
                    self._files[file.path] = (getattr(file, "position", 0), os.stat(file.path).st_size)
        with suppress(OSError):
            self._files[checkpoint] = (0, os.stat(checkpoint).st_size)
        return any(old.get(path, state) != state for path, state in self._files.items())


def _console_sizes() -> dict[int, int]:
    sizes = {}
    for descriptor in (1, 2):
        with suppress(OSError):
            found = os.fstat(descriptor)
            if stat.S_ISREG(found.st_mode):
                sizes[found.st_ino] = found.st_size
    return sizes
