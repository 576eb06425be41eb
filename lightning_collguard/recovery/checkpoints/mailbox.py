"""A folder through which the ranks talk while they write a snapshot, since the store may have gone with rank 0."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from lightning_collguard._internals.utils import locations
from lightning_collguard.recovery.checkpoints.folder import CheckpointFolder
from lightning_collguard.timing import LOCAL_POLL

T = TypeVar("T")

_SIGNS_PER_PATIENCE = 12
_SLOWEST_POLL = 0.2


class Mailbox:
    """Each message is a file, which appears whole. Any new file counts as a sign that some rank is at work.

    Args:
        folder: The checkpoints' folder.
        path: The mailbox, inside that.
        patience: How long a wait goes on without a sign.
        on_progress: Called whenever this rank or another shows progress.
    """

    def __init__(self, folder: CheckpointFolder, path: str, patience: float, on_progress: Callable[[], None]) -> None:
        self.path = path
        self.patience = patience
        """Another thread may lower this, to end a wait."""
        self.names: set[str] = set()
        """The messages that were there at the last look."""
        self._folder = folder
        self._on_progress = on_progress
        self._signed_at = self._progress_at = time.monotonic()

    def post(self, name: str, message: object) -> None:
        self._folder.write_bytes(locations.join(self.path, name), msgspec.msgpack.encode(message))

    def read(self, name: str, kind: type[T]) -> T:
        """Return a message that has been seen. On some remote filesystems a file appears before its content does."""
        path, deadline = locations.join(self.path, name), time.monotonic() + self.patience
        while not (content := self._folder.filesystem.cat_file(path)) and time.monotonic() < deadline:
            time.sleep(LOCAL_POLL)
        return msgspec.msgpack.decode(content, type=kind)

    def made_progress(self) -> None:
        """Say that this rank is at work. The others hear of it several times within their patience."""
        now = self._progress_at = time.monotonic()
        self._on_progress()
        if now - self._signed_at >= max(self.patience / _SIGNS_PER_PATIENCE, _SLOWEST_POLL):
            self._signed_at = now
            with suppress(Exception):  # a full disk is reported by the write that matters
                self.post(f"working-{os.urandom(4).hex()}", None)

    def look(self) -> set[str]:
        """Return the messages that are there now."""
        names = {name for name in self._folder.names_in(self.path) if not name.startswith(".")}
        if names - self.names:
            self._progress_at = time.monotonic()
            self._on_progress()
        self.names = names
        return names

    def wait(self, condition: Callable[[set[str]], object]) -> bool:
        """Look until ``condition`` holds for the messages, or the patience has run out. Return whether it holds."""
        pause, self._progress_at = LOCAL_POLL / 4, time.monotonic()
        while not condition(self.look()):
            if time.monotonic() - self._progress_at >= self.patience:
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, _SLOWEST_POLL)
        return True
