"""A folder through which the ranks of a rescue talk, since the job's store may have gone with rank 0."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from lightning_collguard.recovery.folder import CheckpointFolder
from lightning_collguard.report import files
from lightning_collguard.timing import LOCAL_POLL

T = TypeVar("T")

_SIGN_EVERY = 1.0
_SLOWEST_POLL = 0.2


class Mailbox:
    """Each message is a file, which appears whole. Any new file counts as a sign that some rank is at work.

    Args:
        folder: The checkpoints' folder.
        path: The mailbox, inside that.
        rank: This rank.
    """

    def __init__(self, folder: CheckpointFolder, path: str, rank: int) -> None:
        self.names: set[str] = set()
        """The messages that were there at the last look."""
        self.listeners: list[Callable[[], None]] = []
        """Called whenever this rank or another shows progress."""
        self._folder = folder
        self._path = path
        self._rank = rank
        self._signs = 0
        self._signed_at = -math.inf

    def on_progress(self) -> None:
        for listener in self.listeners:
            listener()

    def post(self, name: str, message: object) -> None:
        files.write_bytes(files.join(self._path, name), msgspec.msgpack.encode(message))
        self._signed_at = time.monotonic()
        self.on_progress()

    def read(self, name: str, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self._folder.filesystem.cat_file(files.join(self._path, name)), type=kind)

    def senders(self, topic: str) -> set[int]:
        """Return the ranks that had posted ``<topic>-<rank>`` at the last look."""
        return {int(name.rpartition("-")[2]) for name in self.names if name.rpartition("-")[0] == topic}

    def made_progress(self) -> None:
        """Say that this rank is at work. The others hear of it about once a second."""
        self.on_progress()
        if time.monotonic() - self._signed_at >= _SIGN_EVERY:
            self._signs += 1
            with suppress(OSError):  # a full disk is reported by the write that matters
                self.post(f"working-{self._signs}-{self._rank}", None)

    def wait(self, condition: Callable[[], object], patience: float) -> bool:
        """Look until ``condition`` holds, or no new file has come for ``patience`` seconds. Return whether it holds."""
        deadline = time.monotonic() + patience
        pause = LOCAL_POLL / 4
        while True:
            names = {name for name in self._folder.names_in(self._path) if not name.startswith(".")}
            if names - self.names:
                deadline = time.monotonic() + patience
                self.on_progress()
            self.names = names
            if condition():
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, _SLOWEST_POLL)
