"""Keeps a second job out of ``dirpath`` while the first is alive. It needs no lock from the filesystem."""

from __future__ import annotations

import os
import socket
import threading
import time
from contextlib import suppress

import msgspec
import psutil

from lightning_collguard.recovery.checkpoints.folder import CheckpointFolder
from lightning_collguard.recovery.run import record
from lightning_collguard.recovery.run.record import Launch
from lightning_collguard.report import files

_FILE = "claim.json"
_RENEW_SECONDS = 4.0
_STALE_SECONDS = 12.0
_POLL_SECONDS = 0.2
_EXIT_SECONDS = 2.0
"""How long a process on this host gets to finish exiting."""


class _Holder(msgspec.Struct):
    host: str
    namespace: str
    """Two processes can see each other's ids only if this is the same."""
    pid: int
    started: float
    launch: Launch
    format: int = 1
    renewed: float = 0.0
    is_held: bool = False
    """``False`` while the job is looking for other claims."""


class Claim:
    """Holds the folder by a file that rank 0 renews. The file is void if its process dies, or stops renewing it."""

    def __init__(self, folder: CheckpointFolder, attempt: str) -> None:
        self._folder = folder
        self._attempt = attempt
        self._own = _Holder(
            socket.gethostname(), _namespace(), os.getpid(), psutil.Process().create_time(), record.this_launch()
        )
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="collguard-claim", daemon=True)

    def take(self) -> str | None:
        """Claim the folder, or else describe the live job that has it."""
        self._write()
        for attempt in self._folder.attempts_with_work():
            if attempt != self._attempt and (holder := self._find_live_holder(attempt)):
                self._folder.remove(self._folder.work_path(self._attempt))
                return f"process {holder.pid} on {holder.host}"
        self._own.is_held = True
        self._write()
        self._thread.start()
        return None

    def release(self) -> None:
        self._released.set()
        if self._thread.is_alive():
            self._thread.join(_EXIT_SECONDS)

    def _find_live_holder(self, attempt: str) -> _Holder | None:
        began, first = time.monotonic(), self._read(attempt)
        holder = first
        while first is not None and holder is not None:
            waited, is_near = time.monotonic() - began, holder.namespace == self._own.namespace
            if is_near and (holder.pid == os.getpid() or not _is_running(holder)):
                return None
            if not is_near and time.time() - holder.renewed > _STALE_SECONDS:
                return None
            is_alive = waited >= _EXIT_SECONDS if is_near else holder.renewed != first.renewed
            # Of two jobs that start together, one gives way at once, and the other waits for that.
            gives_way = (is_alive and holder.is_held) or (not holder.is_held and attempt < self._attempt and is_near)
            gives_way |= is_alive and attempt < self._attempt
            if gives_way and not record.is_restart_of(holder.launch):
                return holder
            if waited > _STALE_SECONDS:
                return None
            time.sleep(_POLL_SECONDS)
            self._write()
            holder = self._read(attempt)
        return None

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(Exception):  # a save will report what is wrong with the folder
                self._write()
        with suppress(Exception):
            self._folder.remove(self._folder.work_path(self._attempt, _FILE))

    def _write(self) -> None:
        self._own.renewed = time.time()
        self._folder.write_json(self._folder.work_path(self._attempt, _FILE), msgspec.to_builtins(self._own))

    def _read(self, attempt: str) -> _Holder | None:
        self._folder.filesystem.invalidate_cache()
        with suppress(FileNotFoundError, ValueError):
            return msgspec.convert(files.read_json(self._folder.work_path(attempt, _FILE)), _Holder)
        return None


def _namespace() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _is_running(holder: _Holder) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(holder.pid)
        return abs(process.create_time() - holder.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    return False
