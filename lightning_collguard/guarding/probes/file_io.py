"""Tells file I/O that is progress from I/O that is not. It asks for files' sizes, so it may block.

I/O is progress when the thread that the job waits for moves data in bulk, and that data is new. Log lines are not bulk.
A file that is read or written over and over is not new: each file's bytes count for two passes over it.
"""

from __future__ import annotations

import io
import os
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from lightning_collguard._internals.compat.frames import variables
from lightning_collguard.guarding.probes import open_files, sockets, stacks
from lightning_collguard.guarding.probes.open_files import FileUse
from lightning_collguard.guarding.probes.other_threads import ThreadView

_BULK = 256 * 1024
_CHECKPOINT_BULK = 4096
# Bytes per system call, below which I/O is taken for text. Buffered text is written in blocks of 8 KiB at most.
_READ_BLOCK = 2048
_WRITE_BLOCK = 9000
_CHECKPOINT_BLOCK = 1024
_PASSES = 2
"""A checksum and a load, or a write and a copy, are two passes."""
_LOOKS_UNTIL_LISTENING = 2
_MAX_FILES = 4096


@dataclass
class Traffic:
    """Counts the bytes that some threads have moved in bulk between two looks."""

    read: int = 0
    written: int = 0
    from_storage: int = 0
    """Read from the disk or the server, and not from the page cache. This includes mapped files."""


class FileAccounts:
    """Works out how much of some traffic was new, from the files that were in use. It does no I/O itself."""

    def __init__(self) -> None:
        self.repeating = False
        """At the last look, a file was in use whose passes were used up."""
        self._spent: dict[tuple[str, bool], int] = {}
        self._last: dict[tuple[str, bool], FileUse] = {}

    def new_bytes(
        self, traffic: Traffic, still_open: Sequence[FileUse], opened: Sequence[FileUse], checkpoint: str | None
    ) -> dict[str, int]:
        """Return the new bytes by path.

        Args:
            traffic: What the watched threads moved.
            still_open: The files that any thread has open.
            opened: The files that the watched threads have opened since the last look.
            checkpoint: The real path of the load or save that is under way. Its files count whoever moves them.
        """
        previous, self._last = self._last, {(use.path, use.writing): use for use in still_open}
        advances = {key: _advance(previous.get(key), use) for key, use in self._last.items()}
        own = {(use.path, use.writing): use for use in opened}
        in_use = {**{key: self._last[key] for key, advance in advances.items() if advance}, **own}
        counts = {writing: sum(key[1] == writing for key in in_use) for writing in (False, True)}
        found, self.repeating = {}, False
        for key, use in in_use.items():
            share = (traffic.written if use.writing else traffic.read) // counts[use.writing]
            advance = advances.get(key, 0)
            if checkpoint is not None and _belongs_to(use.path, checkpoint):
                share = credit = max(share, advance)
            else:  # a file that has moved far less than the threads did is some other thread's
                credit = share if key in own or 4 * advance >= share else 0
            left = _PASSES * (use.size or 0) - self._spent.get(key, 0)
            self._spent[key] = self._spent.get(key, 0) + share
            self.repeating |= share > 0 and left <= 0
            if min(credit, left) > 0:
                found[use.path] = min(credit, left)
        if len(self._spent) > _MAX_FILES:
            self._spent = dict(list(self._spent.items())[-_MAX_FILES // 2 :])
        return found


class IoProbe:
    """Says whether given threads are getting somewhere with files, local or remote. One thread at a time uses it.

    Make a new one after any other kind of progress, so that the next save to the same path is new again.
    """

    def __init__(self) -> None:
        self._counters: dict[int, dict[str, int]] = {}
        self._local = FileAccounts()
        self._remote = FileAccounts()
        self._sockets = sockets.SocketTraffic()
        self._unconfirmed: dict[str, int] = {}
        self._seen: set[str] = set()
        self._unexplained_looks = 0
        self._moved = 0

    def advanced(self, threads: Collection[ThreadView], checkpoint: str | None) -> bool:
        """Whether enough new data has moved since this last returned ``True``.

        Args:
            threads: The threads that the job is waiting for.
            checkpoint: The path of the load or save that is under way; "" if it has one that is not known.
        """
        traffic = self._traffic(threads, in_checkpoint=checkpoint is not None)
        self._moved += self._local_bytes(threads, traffic, checkpoint) + self._remote_bytes(threads, checkpoint)
        if self._moved < (_BULK if checkpoint is None else _CHECKPOINT_BULK):
            return False
        self._moved = self._unexplained_looks = 0
        return True

    def _local_bytes(self, threads: Collection[ThreadView], traffic: Traffic, checkpoint: str | None) -> int:
        # A file that is new at one look counts at the next, if it is still there: a loop that rewrites one file may do
        # so through temporary names.
        moved = sum(count for path, count in self._unconfirmed.items() if os.path.exists(path))
        self._unconfirmed = {}
        opened = list(open_files.recently_opened({thread.ident for thread in threads}))
        if checkpoint is None and traffic == Traffic():
            return moved
        if any(map(_is_importing, threads)):
            return moved + traffic.read
        path = os.path.realpath(checkpoint) if checkpoint and "://" not in checkpoint else None
        still_open = [*(open_files.of_checkpoint(path) if path else ()), *open_files.open_now()]
        regular = [use for use in still_open if use.size is not None]
        found = self._local.new_bytes(traffic, regular, opened, path)
        self._unconfirmed = {name: count for name, count in found.items() if name not in self._seen}
        moved += sum(count for name, count in found.items() if name in self._seen)
        self._seen = {use.path for use in regular}
        if found or self._local.repeating:
            return moved
        if traffic.read + traffic.written >= _CHECKPOINT_BULK:
            self._unexplained_looks += 1
            if self._unexplained_looks >= _LOOKS_UNTIL_LISTENING:
                open_files.listen_for_opens()
        # A checkpoint can pass through a pipe or a device, which has no size to go by.
        streams = {use.path for use in still_open if use.size is None and checkpoint is not None}
        piped = streams and any(name in streams for thread in threads for name in _streams_of(thread))
        return moved + (traffic.read + traffic.written if piped else traffic.from_storage)

    def _remote_bytes(self, threads: Collection[ThreadView], checkpoint: str | None) -> int:
        frames = [thread.frame for thread in threads]
        remote = filter(None, map(sockets.remote_file, frames))
        files = [FileUse(f"remote:{os.sep}{path}", False, position, size) for path, position, size in remote]
        if checkpoint is None and not files:
            return 0
        moved = self._sockets.moved(frames, remote_path="://" in (checkpoint or ""))
        if not files:
            return moved
        return sum(self._remote.new_bytes(Traffic(read=moved), files, files, "remote:").values())

    def _traffic(self, threads: Collection[ThreadView], *, in_checkpoint: bool) -> Traffic:
        previous, self._counters = self._counters, {thread.ident: _io_counters(thread.native_id) for thread in threads}
        traffic = Traffic()
        for ident, counters in self._counters.items():
            change = {name: value - previous.get(ident, counters).get(name, value) for name, value in counters.items()}
            read, reads, written, writes = (change.get(name, 0) for name in ("rchar", "syscr", "wchar", "syscw"))
            if read >= reads * (_CHECKPOINT_BLOCK if in_checkpoint else _READ_BLOCK):
                traffic.read += read
            if not writes:
                traffic.written += change.get("write_bytes", 0)  # wchar stands still until a long write returns
            elif written >= writes * (_CHECKPOINT_BLOCK if in_checkpoint else _WRITE_BLOCK):
                traffic.written += written
            traffic.from_storage += change.get("read_bytes", 0)
        return traffic


def _advance(before: FileUse | None, now: FileUse) -> int:
    """Return how far a file has moved between two looks. During one long write, only its size does."""
    if before is None:
        return 0
    return max(abs(now.position - before.position), (now.size or 0) - (before.size or 0) if now.writing else 0)


def _belongs_to(path: str, checkpoint: str) -> bool:
    """Whether ``path`` is the checkpoint, is inside it, or is the checkpoint with a further suffix, like ``.part``."""
    return checkpoint in (path, os.path.splitext(path)[0]) or path.startswith(checkpoint + os.sep)


def _streams_of(thread: ThreadView) -> Iterator[str]:
    """Yield the names of the files, and of child processes' pipes, that are in the variables of the thread's frames."""
    for frame in stacks.outwards(thread.frame):
        for value in list(variables(frame).values()):
            for stream in (value.stdin, value.stdout) if type(value) is subprocess.Popen else (value,):
                if type(stream) in (io.FileIO, io.BufferedReader, io.BufferedWriter):
                    with suppress(OSError, ValueError):
                        yield os.readlink(f"/proc/self/fd/{stream.fileno()}")  # type: ignore[union-attr]


def _is_importing(thread: ThreadView) -> bool:
    """Whether the thread is importing a module, which reads each file once."""
    return any(frame.f_code.co_name == "_find_and_load" for frame in stacks.outwards(thread.frame))


def _io_counters(native_id: int) -> dict[str, int]:
    with suppress(OSError), open(f"/proc/self/task/{native_id}/io") as file:
        return {name: int(value) for name, _, value in (line.partition(":") for line in file)}
    return {}
