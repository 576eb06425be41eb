"""Keeps the ``ModelCheckpoint`` files that a ``fit`` has left the script, and that a later ``fit`` removes.

A script that is run again goes through each finished ``fit``, and may read its best file before it comes to the next.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection

from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.recovery.checkpoints.folder import HIDDEN, file_in
from lightning_collguard.recovery.checkpoints.storage import Storage


class EarlierFiles:
    """Puts a kept file back in its place for as long as a ``ModelCheckpoint``'s state names it. Only rank 0 uses this.

    Args:
        dirpath: That of the Trainer's first ``fit``.
        paths: The files that the callbacks name as this ``fit`` begins, before any checkpoint is loaded.
    """

    def __init__(self, dirpath: str, paths: Collection[str]) -> None:
        self.paths = set(paths)
        self._storage = Storage(dirpath)
        self._folder = self._storage.path(HIDDEN, "earlier-fits")

    def keep(self, path: str) -> None:
        """Keep a copy of a file that is about to be removed, if an earlier ``fit`` has left it."""
        if path in self.paths:
            with warn_on_error(f"cannot keep {path}, so the script will not find it if it is run again"):
                self._storage.remove(self._copy_of(path))
                Storage(path).copy_missing(path, self._copy_of(path))

    def arrange(self, named: Collection[str], *, is_new_run: bool) -> None:
        """Put back the kept files among those ``named`` now, and remove again those that this ``fit`` had removed."""
        with warn_on_error("cannot put back the files of ModelCheckpoint that a later fit has removed"):
            if is_new_run:
                self._storage.remove(self._folder)
            for path in named:
                self._storage.copy_missing(self._copy_of(path), path)
            for path in self.paths.difference(named):
                if (kept := _checksums(self._copy_of(path))) and kept == _checksums(path):
                    Storage(path).remove(path)

    def _copy_of(self, path: str) -> str:
        relative = locations.relative(path, self._storage.dirpath)
        return locations.join(self._folder, hashlib.blake2s(relative.encode(), digest_size=8).hexdigest())


def _checksums(path: str) -> dict[str, int]:
    storage = Storage(path)
    return {name: storage.checksum(file_in(path, name), lambda: None) for name in storage.sizes_under(path)}
