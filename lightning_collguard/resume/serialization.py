"""Plain data, arrays and tensors as compressed JSON, so that reading another rank's state runs no code."""

from __future__ import annotations

import base64
import json
import zlib
from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch

_LISTS = {cls.__name__: cls for cls in (tuple, set, frozenset)}
_DICTS = {cls.__name__: cls for cls in (dict, OrderedDict)}
_LONG = 64


def pack(value: object) -> bytes:
    """Raises ``TypeError``, naming the type, for what cannot be packed."""
    blobs: dict[bytes, int] = {}  # generators' states repeat
    tree = _flatten(value, blobs)
    return zlib.compress(json.dumps([[base64.b64encode(blob).decode() for blob in blobs], tree]).encode(), 1)


def unpack(data: bytes) -> Any:
    """Raises ``ValueError`` for damaged data."""
    try:
        blobs, tree = json.loads(zlib.decompress(data))
        return _build(tree, [base64.b64decode(blob) for blob in blobs])
    except (zlib.error, LookupError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def _flatten(value: Any, blobs: dict[bytes, int]) -> Any:
    def blob(data: bytes) -> int:
        return blobs.setdefault(data, len(blobs))

    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls is list:
        return [_flatten(item, blobs) for item in value]
    if cls is tuple and len(value) > _LONG and all(type(item) is int and 0 <= item < 2**32 for item in value):
        return {"words": blob(np.array(value, "<u4").tobytes())}
    if cls in _LISTS.values():
        return {cls.__name__: _flatten(list(value), blobs)}
    if cls in _DICTS.values():
        return {cls.__name__: [[_flatten(key, blobs), _flatten(item, blobs)] for key, item in value.items()]}
    if cls is deque:
        return {"deque": [_flatten(list(value), blobs), value.maxlen]}
    if cls is bytes:
        return {"bytes": blob(value)}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not value.dtype.names:
        return {"array" if cls is np.ndarray else "scalar": [blob(value.tobytes()), value.dtype.str, list(value.shape)]}
    if cls is torch.Tensor and value.layout == torch.strided:
        data = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return {"tensor": [blob(data.numpy().tobytes()), str(value.dtype).removeprefix("torch."), list(value.shape)]}
    raise TypeError(f"a {cls.__qualname__}")


def _build(tree: Any, blobs: list[bytes]) -> Any:
    if isinstance(tree, list):
        return [_build(item, blobs) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in _LISTS or kind in _DICTS:
        return {**_LISTS, **_DICTS}[kind](_build(content, blobs))
    if kind == "deque":
        return deque(_build(content[0], blobs), content[1])
    if kind == "bytes":
        return blobs[content]
    if kind == "words":
        return tuple(np.frombuffer(blobs[content], "<u4").tolist())
    data, dtype, shape = bytearray(blobs[content[0]]), content[1], content[2]
    if kind == "tensor":
        dtype = getattr(torch, dtype)
        return torch.frombuffer(data, dtype=dtype).reshape(shape) if data else torch.empty(shape, dtype=dtype)
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if kind == "array" else array[()]
