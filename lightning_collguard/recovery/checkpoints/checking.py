"""Checks a checkpoint before it is loaded: whether it is damaged, and whether it is safe to unpickle."""

from __future__ import annotations

import grp
import io
import os
import pickle
import pwd
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO

import torch

from lightning_collguard.recovery.checkpoints import sharded_format
from lightning_collguard.recovery.checkpoints.folder import Checkpoint, CheckpointFolder, file_in

_PIECE_BYTES = 16 * 2**20


def find_damage(
    folder: CheckpointFolder, checkpoint: Checkpoint, name: str, made_progress: Callable[[], None]
) -> str | None:
    """Read one of the checkpoint's files, and say what is wrong with it. Without a checksum, go by those in the zip."""
    path, subject = file_in(folder.path(checkpoint.name), name), f"its file {name}" if name else "it"
    if name in checkpoint.checksums:
        is_same = folder.checksum(path, made_progress) == checkpoint.checksums[name]
        return None if is_same else f"{subject} does not match its checksum"
    with folder.filesystem.open(path, "rb") as file:
        if name.endswith(sharded_format.SHARDS_SUFFIX) or file.read(2) != b"PK":
            return None  # loading it will tell
        try:
            with zipfile.ZipFile(file) as archive:
                for member in (each for each in archive.infolist() if each.CRC):  # torch can be told to leave them out
                    with archive.open(member) as content:
                        while content.read(_PIECE_BYTES):
                            made_progress()
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError) as error:
            return f"{subject} is cut off or changed ({error})"
    return None


def why_not_trusted(folder: CheckpointFolder, checkpoint: Checkpoint) -> str | None:
    """Say how someone else could have written the checkpoint; ``None`` if only this user could have."""
    if folder.is_remote:
        return "it is not on a local disk"
    for name in checkpoint.sizes:
        status = os.stat(file_in(folder.path(checkpoint.name), name))
        if status.st_uid != os.geteuid():
            return "it belongs to another user"
        if status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_private_group(status.st_gid)):
            return "other users can write to it"
    return None


def _is_private_group(group_id: int) -> bool:
    """Whether this is the group that many systems make for each user alone, and give a umask of 002."""
    with suppress(KeyError):
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid()).pw_name
        return group.gr_name == user and set(group.gr_mem) <= {user}
    return False


def find_unsafe(folder: CheckpointFolder, checkpoint: Checkpoint, *, has_plugin: bool) -> str | None:
    """Say what in the checkpoint could run code when it is loaded.

    Passing ``weights_only=True`` on is not enough: the sharding strategies and older Lightnings ignore it.

    Raises:
        ValueError: A file is not what ``torch.save`` writes, and the user has no ``CheckpointIO`` that explains that.
    """
    path = folder.path(checkpoint.name)
    for name in checkpoint.sizes:
        if name.endswith(sharded_format.SHARDS_SUFFIX):
            continue
        with folder.filesystem.open(file_in(path, name), "rb") as file:
            try:
                if name == sharded_format.INDEX_FILE:
                    found = _unsafe_in(_items_of(folder, path, file))
                elif file.read(2) == b"PK":
                    file.seek(0)
                    found = _unsafe_in([file])
                elif has_plugin or checkpoint.is_folder:
                    return "it is in a format whose contents cannot be checked"
                else:
                    raise ValueError("it is not what torch.save writes")
            except pickle.UnpicklingError as error:
                found = [str(error)]
        if found:
            return f"it holds objects other than tensors and plain values ({', '.join(found[:5])})"
    return None


def _items_of(folder: CheckpointFolder, path: str, index: IO[bytes]) -> Iterable[IO[bytes]]:
    for name, start, length in sharded_format.pickled_items(index):
        yield io.BytesIO(folder.filesystem.cat_file(file_in(path, name), start, start + length))


def _unsafe_in(saved: Iterable[IO[bytes]]) -> list[str]:
    return sorted({name for file in saved for name in torch.serialization.get_unsafe_globals_in_checkpoint(file)})
