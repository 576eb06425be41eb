"""Writes a rescued state: as one file, or as each rank's shards and an index of them."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any, cast

import torch
from torch import Tensor

from lightning_collguard.compat import sharded_format
from lightning_collguard.compat.sharded_format import Item
from lightning_collguard.recovery.folder import CheckpointFolder
from lightning_collguard.recovery.job import Contents, Job, StateDict
from lightning_collguard.recovery.plan import RefusedError
from lightning_collguard.recovery.tensors import Chunk, HostReader, Shard, is_finite, map_leaves

_WRITE_BYTES = 16 * 2**20
_SYNC_BYTES = 256 * 2**20
"""Left to the end, flushing a large file would be one long call that shows no progress."""


class Writer:
    """Writes one rank's share of a rescue. Every method may block, and calls ``made_progress`` as bytes move."""

    def __init__(
        self, job: Job, folder: CheckpointFolder, reader: HostReader, made_progress: Callable[[], None]
    ) -> None:
        self._job = job
        self._folder = folder
        self._reader = reader
        self._made_progress = made_progress

    def write_file(self, contents: Contents, path: str) -> None:
        """Write a state that is not sharded, or has been put together, as one file."""
        read = self._reading_each_once()
        modules, optimizers = map_leaves((dict(contents.modules), dict(contents.optimizers)), read)
        _check_finite({**modules, **optimizers})
        contents = replace(contents, modules=modules, optimizers=optimizers, values=map_leaves(contents.values, read))
        with self._open(path) as file:
            torch.save(map_leaves(self._job.build_checkpoint(contents), read), file)

    def write_shards(self, state: StateDict, folder: str, rank: int) -> list[Item]:
        """Write ``state`` to this rank's file in ``folder``, a chunk at a time, and return where each lies."""
        name = f"__{rank}_0.distcp"
        items = []
        with self._open(f"{folder}/{name}") as file:

            def write(value: object) -> tuple[int, int]:
                start = file.tell()
                torch.save(value, file)
                return start, file.tell() - start

            for path, value in sharded_format.flatten(state).items():
                if isinstance(value, Tensor):
                    value = Shard(tuple(value.shape), value.dtype, (Chunk((0,) * value.dim(), value),))
                if not isinstance(value, Shard):
                    items.append(Item(path, name, *write(map_leaves(value, self._reader.read))))
                    continue
                for offsets, values in value.chunks:
                    # A copy, since torch.save writes all of the memory that a view lies in.
                    on_host = self._reader.read(values) if values.is_cuda else values.clone()
                    _check_finite(on_host, path)
                    dtype = str(value.dtype).removeprefix("torch.")
                    items.append(Item(path, name, *write(on_host), dtype, value.shape, offsets, tuple(values.shape)))
        return items

    def finish_folder(self, items: Sequence[Item], rest: StateDict, folder: str) -> None:
        """Make a sharded checkpoint of the ranks' files in ``folder``."""
        with self._open(f"{folder}/{sharded_format.REST_FILE}") as file:
            torch.save(map_leaves(rest, self._reader.read), file)
        with self._open(f"{folder}/{sharded_format.INDEX_FILE}") as file:
            sharded_format.write_index(items, file)

    def put_together(self, items: Sequence[Item], folder: str) -> StateDict:
        """Return the whole state whose chunks lie in the ranks' files in ``folder``."""
        whole: dict[tuple[str | int, ...], Any] = {}
        for name in dict.fromkeys(item.file for item in items):
            with self._folder.filesystem.open(f"{folder}/{name}", "rb") as file:
                for item in (item for item in items if item.file == name):
                    file.seek(item.start)
                    value = torch.load(io.BytesIO(file.read(item.length)), weights_only=True)
                    self._made_progress()
                    if item.dtype is None or item.sizes == item.shape:
                        whole[item.path] = value
                        continue
                    if item.path not in whole:
                        whole[item.path] = value.new_empty(item.shape)
                    box = zip(item.offsets, item.sizes, strict=True)
                    whole[item.path][tuple(slice(offset, offset + size) for offset, size in box)] = value
        return sharded_format.unflatten(whole)

    def _reading_each_once(self) -> Callable[[Tensor], Tensor]:
        """Return a function that copies a tensor to the host, so that tied weights stay one tensor."""
        copies: dict[object, Tensor] = {}

        def read(tensor: Tensor) -> Tensor:
            if not tensor.is_cuda or tensor.is_sparse:
                return tensor
            key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if key not in copies:
                copies[key] = self._reader.read(tensor)
                self._made_progress()
            return copies[key]

        return read

    @contextmanager
    def _open(self, path: str) -> Iterator[IO[bytes]]:
        is_remote = self._folder.is_remote
        if not is_remote:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with self._folder.filesystem.open(path, "wb") if is_remote else open(path, "wb") as file:
            yield cast(IO[bytes], _ReportingFile(file, self._made_progress, syncs=not is_remote))


class _ReportingFile:
    """Passes writes on in pieces, and reports each."""

    def __init__(self, file: IO[bytes], made_progress: Callable[[], None], *, syncs: bool) -> None:
        self.tell = file.tell
        self._file = file
        self._made_progress = made_progress
        self._syncs = syncs
        self._unsynced = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _WRITE_BYTES):
            self._unsynced += self._file.write(view[start : start + _WRITE_BYTES])
            if self._syncs and self._unsynced >= _SYNC_BYTES:
                self._unsynced = 0
                self._file.flush()
                os.fsync(self._file.fileno())
            self._made_progress()
        return len(view)

    def flush(self) -> None:
        """Do nothing. torch calls this after each item, and closing the file flushes it."""


def merge(items: Iterable[Item]) -> list[Item]:
    """Return ``items`` without the chunks that an earlier one repeats. Refuse unless they cover every tensor."""
    first: dict[object, Item] = {}
    for item in items:
        first.setdefault((item.path, item.offsets), item)
    missing: dict[tuple[str | int, ...], int] = {}
    for item in first.values():
        missing[item.path] = missing.get(item.path, math.prod(item.shape)) - math.prod(item.sizes)
    if path := next((path for path, count in missing.items() if count), None):
        raise RefusedError(f"the live ranks' shards do not make up all of {_name(path)}")
    return list(first.values())


def _check_finite(value: object, path: tuple[object, ...] = ()) -> None:
    """Refuse a NaN anywhere, and an infinite value in an optimizer. A model may hold one on purpose, in a mask."""
    if isinstance(value, dict):
        for key, item in value.items():
            _check_finite(item, (*path, key))
    elif isinstance(value, Tensor) and not is_finite(value) and ("state" in path or value.isnan().any()):
        raise RefusedError(f"{_name(path)} has values that are not finite")


def _name(path: Sequence[object]) -> str:
    return ".".join(map(str, path))
