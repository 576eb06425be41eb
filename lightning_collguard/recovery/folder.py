"""The checkpoints in ``dirpath``: naming them, making each appear whole or not at all, finding and pruning them.

Each has a manifest in ``.collguard/``, which marks it as ``Recovery``'s own and gives the sizes of its files.
"""

from __future__ import annotations

import os
import re
import secrets
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum

import fsspec

from lightning_collguard.report import files

FORMAT = 1
HIDDEN = ".collguard"
_NAME = re.compile(r"step-(\d{8,})-(periodic|stop|rescue|final|manual)(?:-v(\d+))?\.ckpt")
_WORK = "work-"
_SHARDED_FILES = {".metadata", "meta.pt"}


class Kind(str, Enum):
    """Why a checkpoint was written. The value is part of its name."""

    PERIODIC = "periodic"
    STOP = "stop"
    RESCUE = "rescue"
    FINAL = "final"
    MANUAL = "manual"


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint in the folder, whole or not."""

    name: str
    step: int
    kind: Kind
    number: int = 0
    """Counts the folder's checkpoints, which orders those of one step."""
    identity: str = ""
    """Equal on two disks only if their checkpoints hold the same state."""
    stopped_early: bool = False
    """Training was ended by ``should_stop``, which a checkpoint does not remember."""
    gradient_orders: list[list[int]] = field(default_factory=list)
    """For each DDP model, the order in which its parameters get their gradients."""
    is_own: bool = False
    """It has a manifest. Only then is it ever pruned."""
    is_folder: bool = False
    exists: bool = False
    """Its writing was finished."""
    damage: str | None = None

    @property
    def is_whole(self) -> bool:
        return self.exists and self.damage is None

    @property
    def order(self) -> tuple[int, int]:
        return (self.step, self.number)


class CheckpointFolder:
    """A local folder or a URL. Every method may block, and raises ``OSError`` when the filesystem does."""

    def __init__(self, dirpath: str) -> None:
        self.dirpath = dirpath
        self.is_remote = files.is_remote(dirpath)
        self.filesystem: fsspec.AbstractFileSystem = fsspec.core.url_to_fs(dirpath)[0]

    def path(self, *parts: str) -> str:
        return files.join(self.dirpath, "/".join(parts))

    def work_path(self, run: str, *parts: str) -> str:
        """Return a path for a passing file of the attempt ``run``. The next start deletes these."""
        return self.path(HIDDEN, _WORK + run, *parts)

    def names_in(self, path: str) -> set[str]:
        """Return the names in a folder, as they are now; none if it does not exist."""
        self.filesystem.invalidate_cache()
        try:
            return {name.rstrip("/").rpartition("/")[2] for name in self.filesystem.ls(path, detail=False)}
        except FileNotFoundError:
            return set()

    def clear_work(self, *, but: str) -> None:
        """Delete what earlier attempts left unfinished."""
        for name in self.names_in(self.path(HIDDEN)):
            if name.startswith(_WORK) and name != _WORK + but:
                self.remove(self.path(HIDDEN, name))

    def remove(self, path: str) -> None:
        """Delete a file or a folder, if it is there."""
        with suppress(FileNotFoundError):
            self.filesystem.rm(path, recursive=True)

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, the newest first.

        Raises:
            NewerFormatError: A later release has written here.
        """
        present = self.names_in(self.dirpath)
        claimed = {name.removesuffix(".json") for name in self.names_in(self.path(HIDDEN))}
        matches = filter(None, map(_NAME.fullmatch, present | claimed))
        found = [self._inspect(match, match[0] in present, match[0] in claimed) for match in matches]
        return sorted(found, key=lambda checkpoint: checkpoint.order, reverse=True)

    def claim(
        self,
        step: int,
        kind: Kind,
        *,
        identity: str = "",
        stopped_early: bool = False,
        gradient_orders: Iterable[list[int]] = (),
    ) -> Checkpoint:
        """Choose a free name for a new checkpoint, and mark it as one that is being written."""
        existing = self.checkpoints()
        taken = {checkpoint.name for checkpoint in existing}
        stem = f"step-{step:08d}-{kind.value}"
        names = [f"{stem}.ckpt", *(f"{stem}-v{version}.ckpt" for version in range(1, len(taken) + 1))]
        checkpoint = Checkpoint(
            name=next(name for name in names if name not in taken),
            step=step,
            kind=kind,
            number=1 + max((checkpoint.number for checkpoint in existing), default=0),
            identity=identity or secrets.token_hex(8),
            stopped_early=stopped_early,
            gradient_orders=list(gradient_orders),
        )
        self._write_manifest(checkpoint, None)
        return checkpoint

    def partial_path(self, run: str, name: str) -> str:
        """Return where to write a checkpoint. An object store cannot rename, so there it is the final place."""
        return self.path(name) if self.is_remote else self.work_path(run, name.removesuffix(".ckpt") + ".partial")

    def commit(self, run: str, checkpoint: Checkpoint) -> None:
        """Make a checkpoint that has been written to its :meth:`partial_path` count."""
        partial = self.partial_path(run, checkpoint.name)
        sizes = self._sizes(partial)
        if not sizes:
            raise FileNotFoundError(f"the strategy wrote nothing to {partial}")
        if not self.is_remote:
            for name in sizes:
                _sync(os.path.join(partial, name) if name else partial)
        self._write_manifest(checkpoint, sizes)
        if not self.is_remote:
            os.replace(partial, self.path(checkpoint.name))
            _sync(self.dirpath)

    def abandon(self, run: str, checkpoint: Checkpoint) -> None:
        """Delete a checkpoint that could not be finished, as far as that is possible."""
        with suppress(OSError):
            self.remove(self.partial_path(run, checkpoint.name))
            self.remove(self._manifest_path(checkpoint.name))

    def prune(self, run: str, keep: int) -> None:
        """Delete the checkpoints that :func:`outdated` names."""
        for checkpoint in outdated(self.checkpoints(), keep):
            path = self.path(checkpoint.name)
            if checkpoint.is_folder and not self.is_remote:  # so that no half-deleted folder has a checkpoint's name
                os.replace(path, path := self.partial_path(run, checkpoint.name))
            self.remove(path)
            self.remove(self._manifest_path(checkpoint.name))

    def _manifest_path(self, name: str) -> str:
        return self.path(HIDDEN, f"{name}.json")

    def _write_manifest(self, checkpoint: Checkpoint, sizes: dict[str, int] | None) -> None:
        manifest = {
            "format": FORMAT,
            "number": checkpoint.number,
            "identity": checkpoint.identity,
            "stopped_early": checkpoint.stopped_early,
            "gradient_orders": checkpoint.gradient_orders,
            "files": sizes,
        }
        files.write_json(self._manifest_path(checkpoint.name), manifest)

    def _inspect(self, name: re.Match[str], is_present: bool, is_claimed: bool) -> Checkpoint:
        manifest: files.Json = {}
        try:
            manifest = files.read_json(self._manifest_path(name[0])) if is_claimed else {}
        except files.NewerFormatError:
            raise
        except (FileNotFoundError, ValueError):
            pass  # a crash of the host can leave it empty; the checkpoint is then judged by itself
        sizes = self._sizes(self.path(name[0])) if is_present else {}
        expected = manifest.get("files")
        exists = is_present and (not manifest or expected is not None)
        return Checkpoint(
            name=name[0],
            step=int(name[1]),
            kind=Kind(name[2]),
            number=manifest.get("number", int(name[3] or 0)),
            identity=manifest.get("identity", ""),
            stopped_early=manifest.get("stopped_early", False),
            gradient_orders=manifest.get("gradient_orders", []),
            is_own=is_claimed,
            is_folder=is_present and "" not in sizes,
            exists=exists,
            damage=self._find_damage(self.path(name[0]), sizes, expected) if exists else None,
        )

    def _find_damage(self, path: str, sizes: dict[str, int], expected: dict[str, int] | None) -> str | None:
        for name, size in (expected or {}).items():
            if name not in sizes:
                return f"its file {name} is missing"
            if sizes[name] != size:
                return f"{f'its file {name}' if name else 'it'} has {sizes[name]:,} bytes, and had {size:,}"
        if "" not in sizes:
            return None if expected or sizes.keys() >= _SHARDED_FILES else "it lacks a sharded checkpoint's index"
        with self.filesystem.open(path, "rb") as file:
            return None if zipfile.is_zipfile(file) else "it is cut off, or is not what torch.save writes"

    def _sizes(self, path: str) -> dict[str, int]:
        """Return the size of each file under ``path``, by its path from there. A single file has the empty name."""
        self.filesystem.invalidate_cache()
        root = fsspec.core.url_to_fs(path)[1].rstrip("/")
        found = self.filesystem.find(root, detail=True)
        return {
            name.removeprefix(root).lstrip("/"): info["size"] if info else self.filesystem.size(name)
            for name, info in found.items()
        }


def outdated(checkpoints: list[Checkpoint], keep: int) -> list[Checkpoint]:
    """Return what may be deleted of ``checkpoints``, which are ordered from the newest.

    That is what ``Recovery`` wrote before the ``keep`` newest whole ones, or never finished. Of one step only the
    newest counts. A rescue takes the place of no ordinary save, and the newest ordinary save always stays.
    """
    whole = [checkpoint for checkpoint in checkpoints if checkpoint.is_whole]
    if not whole:
        return []
    rescued = whole[0].kind is Kind.RESCUE
    newest_of_step = {checkpoint.step: checkpoint for checkpoint in reversed(whole)}
    kept = [checkpoint for checkpoint in whole if newest_of_step[checkpoint.step] is checkpoint][:keep]
    return [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.is_own and checkpoint not in kept
        if not checkpoint.exists or checkpoint.order < kept[-1].order or checkpoint.is_whole
        if not (rescued and checkpoint.exists and checkpoint.kind is not Kind.RESCUE)
    ]


def _sync(path: str) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
