"""Writes the folder of ``torch.distributed.checkpoint`` with no collective, which torch itself cannot.

Each item is what ``torch.save`` writes, at some offset in a file. ``.metadata`` is a pickled index of the items.
"""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from enum import EnumMeta
from typing import IO, Any, NamedTuple

import msgspec
import torch

from lightning_collguard._internals.compat.shards import is_dtensor
from lightning_collguard._internals.utils.classes import is_a

INDEX_FILE = ".metadata"
REST_FILE = "meta.pt"
"""Where Lightning keeps all but the modules and the optimizers."""
SHARDS_SUFFIX = ".distcp"
_INDEX_NAMES = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta BytesStorageMetadata "
    "ChunkStorageMetadata TensorStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}
"""The classes and functions that an index refers to, by module."""

Path = tuple[str | int, ...]
"""The keys that lead to a value in a nested state."""


class Shard(NamedTuple):
    """This rank's part of a sharded tensor."""

    shape: tuple[int, ...]
    """The whole tensor's."""
    dtype: torch.dtype
    chunks: list[tuple[tuple[int, ...], torch.Tensor]]
    """The offsets and the values of each box inside the whole tensor."""


Shards = dict[Path, Any]
"""A :class:`Shard` for each sharded tensor. Any other value is whole, and other ranks may have it too."""


class Item(msgspec.Struct, frozen=True):
    """One chunk of a tensor, or one value of another kind, in one of the folder's files."""

    path: Path
    file: str
    start: int
    length: int
    dtype: str | None = None
    """``None`` if the value is not a tensor."""
    shape: tuple[int, ...] = ()
    """The whole tensor's."""
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


def local_shards(state: Mapping[str, Any]) -> Shards:
    """Return this rank's part of a nested state, split up as this torch splits a state that it loads into."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    values, paths = flatten_state_dict(dict(state))
    return {tuple(paths[key]): _to_shard(value) for key, value in values.items()}


@torch.no_grad()  # with which to_local() adds no step of autograd
def _to_shard(value: Any) -> object:
    if type(value) is torch.Tensor:
        return value
    if is_dtensor(value):
        offsets = _offsets(value.shape, value.device_mesh, tuple(value.placements))
        chunks = [] if offsets is None else [(offsets, value.to_local().detach())]
    elif is_a(value, "ShardedTensor"):
        chunks = [(tuple(shard.metadata.shard_offsets), shard.tensor) for shard in value.local_shards()]
    else:
        return value
    return Shard(tuple(value.size()), value.dtype, chunks)


@functools.lru_cache(maxsize=1024)
def _offsets(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...] | None:
    """Return where this rank's chunk of a ``DTensor`` lies; ``None`` if it has none, or a lower rank has it too."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    place = mesh.get_coordinate()
    if place is None or any(index and each.is_replicate() for index, each in zip(place, placements, strict=True)):
        return None
    sizes, offsets = compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(offsets) if math.prod(sizes) or not any(place) else None


def write_shards(shards: Shards, file: IO[bytes], name: str) -> Iterator[Item]:
    """Write ``shards`` to the folder's file ``name``, and yield where each item lies."""

    def write(value: object) -> tuple[int, int]:
        start = file.tell()
        torch.save(value, file)
        return start, file.tell() - start

    for path, value in shards.items():
        if isinstance(value, torch.Tensor):
            value = Shard(tuple(value.shape), value.dtype, [((0,) * value.dim(), value.detach())])
        if not isinstance(value, Shard):
            yield Item(path, name, *write(value))
            continue
        for offsets, chunk in value.chunks:
            # torch.save writes all of the memory that a view lies in.
            where = write(chunk if chunk.nbytes == chunk.untyped_storage().nbytes() else chunk.clone())
            dtype = str(value.dtype).removeprefix("torch.")
            yield Item(path, name, *where, dtype, value.shape, offsets, tuple(chunk.shape))


def write_index(items: Iterable[Item], file: IO[bytes]) -> None:
    """Write ``.metadata``. Of the items that several ranks have written, the first counts."""
    from torch.distributed.checkpoint import metadata as types
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    index: Any = types.Metadata({}, planner_data={}, storage_data={})
    for item in items:
        key = ".".join(map(str, item.path))
        place = types.MetadataIndex(key, None if item.dtype is None else torch.Size(item.offsets))
        if place in index.storage_data:
            continue
        index.planner_data[key] = item.path
        index.storage_data[place] = _StorageInfo(item.file, item.start, item.length)
        if item.dtype is None:
            index.state_dict_metadata[key] = types.BytesStorageMetadata()
            continue
        properties = types.TensorProperties(dtype=getattr(torch, item.dtype))
        tensor = types.TensorStorageMetadata(properties, torch.Size(item.shape), [])
        chunk = types.ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes))
        index.state_dict_metadata.setdefault(key, tensor).chunks.append(chunk)
    for key, entry in index.state_dict_metadata.items():
        if hasattr(entry, "chunks") and sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
            raise ValueError(f"the ranks' shards do not make up {key}")
    pickle.dump(index, file)


class _IndexUnpickler(pickle.Unpickler):
    """Makes only the objects of which an index consists."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # Python 3.11.0 to 3.11.3 pickle an enum's member so
            return _enum_member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_NAMES.get(module, "").split():
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


def _enum_member(cls: object, name: str) -> object:
    if not isinstance(cls, EnumMeta) or name not in cls.__members__:
        raise pickle.UnpicklingError("builtins.getattr")
    return cls[name]


def pickled_items(index_file: IO[bytes]) -> list[tuple[str, int, int]]:
    """Return the file, start and length of each item that is no tensor. torch unpickles those without restriction.

    Raises:
        pickle.UnpicklingError: The index itself holds another object, which the message names.
    """
    index = _IndexUnpickler(index_file).load()
    pickled = {key for key, entry in index.state_dict_metadata.items() if not is_a(entry, "TensorStorageMetadata")}
    places = (where for place, where in index.storage_data.items() if place.fqn in pickled)
    return [(where.relative_path, where.offset, where.length) for where in places]
