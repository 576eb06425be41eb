"""Reads and writes files under ``dirpath``, on a local disk or through fsspec."""

from __future__ import annotations

import errno
import io
import json
import os
import posixpath
import shutil
import tempfile
import traceback
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

import fsspec

from lightning_collguard._internals.compat import strategies
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard.report import files

_PIECE_BYTES = 16 * 2**20
_SYNC_BYTES = 256 * 2**20
"""Left to the end, flushing a large file would be one long call that shows no progress."""


class Storage:
    """Works on one filesystem. Unlike most of fsspec's own methods, it never takes a path for a pattern."""

    def __init__(self, dirpath: str) -> None:
        self.dirpath = dirpath.rstrip("/") or "/"
        self.is_remote = locations.is_remote(dirpath)
        self.filesystem: fsspec.AbstractFileSystem = fsspec.core.url_to_fs(dirpath)[0]

    def path(self, *parts: str) -> str:
        return locations.join(self.dirpath, "/".join(parts))

    def names_in(self, path: str) -> set[str]:
        """Return the names in a folder, as they are now; none if it does not exist."""
        self.filesystem.invalidate_cache()
        try:
            return {name.rstrip("/").rpartition("/")[2] for name in self.filesystem.ls(path, detail=False)}
        except FileNotFoundError:
            return set()

    def sizes_under(self, path: str) -> dict[str, int]:
        """Return the size of each file under ``path``, by its path from there. A single file has the empty name."""
        self.filesystem.invalidate_cache()
        root = self.filesystem._strip_protocol(path).rstrip("/")
        return {
            name.removeprefix(root).lstrip("/"): info["size"] if info else self.filesystem.size(name)
            for name, info in self.filesystem.find(root, detail=True).items()
        }

    def remove(self, path: str) -> None:
        """Delete a file or a folder, if it is there."""
        with suppress(FileNotFoundError):
            if not self.is_remote:
                return shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
            for name in self.sizes_under(path):
                self.filesystem.rm_file(locations.join(path, name) if name else path)
            for folder in sorted(self.filesystem.find(path, withdirs=True), reverse=True):  # where there are folders
                self.filesystem.rmdir(folder)
        return None

    def stamp(self, path: str) -> str:
        """Return a text that changes whenever a file under ``path`` does."""
        names = sorted(self.sizes_under(path))
        keys = (self.filesystem.ukey(locations.join(path, name) if name else path) for name in names)
        return f"{zlib.crc32(repr([*keys]).encode()):08x}"

    def move(self, source: str, target: str) -> None:
        """Move a file or a folder, if it is there."""
        for name in self.sizes_under(source):
            old, new = (locations.join(each, name) if name else each for each in (source, target))
            self.make_parent(new)
            self.filesystem.cp_file(old, new) if self.is_remote else shutil.move(old, new)
        self.remove(source)

    def copy_missing(self, source: str, target: str) -> None:
        """Copy the files under ``source`` that ``target`` lacks. That may be on any filesystem. Each appears whole."""
        other = Storage(target)
        for name in self.sizes_under(source):
            old, new = (locations.join(each, name) if name else each for each in (source, target))
            other.make_parent(new)
            if not (self.is_remote or other.is_remote):
                with suppress(OSError):  # a hard link takes no time or space, where it can be made
                    os.link(old, new)
            if not other.filesystem.exists(new):
                partial = new if other.is_remote else f"{new}.tmp"
                with self.filesystem.open(old, "rb") as reader, other.new_file(partial, lambda: None) as writer:
                    shutil.copyfileobj(reader, writer, _PIECE_BYTES)
                if partial != new:
                    os.replace(partial, new)

    def make_parent(self, path: str) -> None:
        """Make the folder for a file. An object store needs none, and may not let us ask for its bucket."""
        with suppress(*([Exception] if self.is_remote else [])):
            self.filesystem.makedirs(posixpath.dirname(path), exist_ok=True)

    def write_bytes(self, path: str, data: bytes) -> None:
        """Write a small file, which appears whole."""
        self.make_parent(path)
        files.write_bytes(path, data)

    def write_json(self, path: str, content: Mapping[str, object]) -> None:
        self.write_bytes(path, json.dumps(content, indent=1).encode() + b"\n")

    @contextmanager
    def new_file(self, path: str, made_progress: Callable[[], None]) -> Iterator[Any]:
        """Give a file to write a checkpoint to. It has a ``checksum`` of what has been written."""
        self.make_parent(path)
        with self.filesystem.open(path, "wb") if self.is_remote else open(path, "wb") as file:
            yield _ReportingFile(file, made_progress, syncs=not self.is_remote)

    def checksum(self, path: str, made_progress: Callable[[], None]) -> int:
        """Return the CRC-32 of a file."""
        total = 0
        with self.filesystem.open(path, "rb") as file:
            while piece := file.read(_PIECE_BYTES):
                total = zlib.crc32(piece, total)
                made_progress()
        return total

    def describe_write_error(self, error: BaseException) -> str:
        """Say why a save has failed. Lightning's ``TorchCheckpointIO``, inside a user's own, writes to TMPDIR first."""
        cause = strategies.describe_error(error)
        frames = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_full and "_atomic_save" in frames and "commit" not in frames:
            return f"the CheckpointIO could not write to the temporary folder {tempfile.gettempdir()}: {cause}"
        return redact(f"{self.dirpath} could not be written: {cause}")


class _ReportingFile:
    """Passes writes on in pieces, and reports each."""

    def __init__(self, file: IO[bytes], made_progress: Callable[[], None], *, syncs: bool) -> None:
        self.checksum = 0
        self.tell = file.tell
        self._file = file
        self._made_progress = made_progress
        self._syncs = syncs
        self._unsynced = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            self.checksum = zlib.crc32(piece, self.checksum)
            self._unsynced += self._file.write(piece)
            if self._syncs and self._unsynced >= _SYNC_BYTES:
                self._unsynced = 0
                self._file.flush()
                os.fsync(self._file.fileno())
            if len(piece) >= io.DEFAULT_BUFFER_SIZE:
                self._made_progress()
        return len(view)

    def flush(self) -> None:
        """Do nothing. torch calls this after each item, and closing the file flushes it."""


def sync(path: str) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some filesystems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
