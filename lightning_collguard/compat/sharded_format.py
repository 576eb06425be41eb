"""Writes and reads the folder of ``torch.distributed.checkpoint`` with no collective, which torch itself cannot.

Each item is what ``torch.save`` writes, at some offset in a file. ``.metadata`` is a pickled index of the items.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Mapping
from typing import IO, Any

import msgspec
import torch

INDEX_FILE = ".metadata"
REST_FILE = "meta.pt"
"""Where Lightning keeps all but the modules and the optimizers."""


class Item(msgspec.Struct, frozen=True):
    """One chunk of a tensor, or one value of another kind, in one of the folder's files."""

    path: tuple[str | int, ...]
    """The keys that lead to the value in the nested state."""
    file: str
    start: int
    length: int
    dtype: str | None = None
    """``None`` if the value is not a tensor."""
    shape: tuple[int, ...] = ()
    """The whole tensor's."""
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


def flatten(state: Mapping[str, Any]) -> dict[tuple[str | int, ...], Any]:
    """Return the values of a nested state by their paths, split up as this torch splits a state that it loads into."""
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    values, paths = flatten_state_dict(dict(state))
    return {tuple(paths[key]): value for key, value in values.items()}


def unflatten(values: Mapping[tuple[str | int, ...], Any]) -> dict[str, Any]:
    """Undo :func:`flatten`."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict({_key(path): value for path, value in values.items()}, {_key(p): p for p in values})


def write_index(items: Iterable[Item], file: IO[bytes]) -> None:
    """Write ``.metadata`` for items of which no two overlap."""
    from torch.distributed.checkpoint import metadata as types
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    index: Any = types.Metadata({}, planner_data={}, storage_data={})
    for item in items:
        key = _key(item.path)
        index.planner_data[key] = item.path
        offsets = None if item.dtype is None else torch.Size(item.offsets)
        index.storage_data[types.MetadataIndex(key, offsets)] = _StorageInfo(item.file, item.start, item.length)
        if item.dtype is None:
            index.state_dict_metadata[key] = types.BytesStorageMetadata()
            continue
        properties = types.TensorProperties(dtype=getattr(torch, item.dtype))
        tensor = types.TensorStorageMetadata(properties, torch.Size(item.shape), [])
        chunk = types.ChunkStorageMetadata(torch.Size(item.offsets), torch.Size(item.sizes))
        index.state_dict_metadata.setdefault(key, tensor).chunks.append(chunk)
    pickle.dump(index, file)


def _key(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, path))
