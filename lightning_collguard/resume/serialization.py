"""Packs plain data, arrays and tensors as compressed JSON, so that reading another rank's state runs no code.

The layout is part of checkpoint format 1: zlib over the JSON of ``[blobs, tree]``. ``blobs`` lists byte strings in
base64. In ``tree``, a value that JSON lacks is ``{kind: content}``, and binary content is an index into ``blobs``.
"""

from __future__ import annotations

import base64
import json
import math
import zlib
from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch

MAX_BYTES = 256 * 2**20
"""The limit on a value's JSON, and on its binary parts together. What is over it is neither packed nor unpacked."""
MAX_DEPTH = 100
"""How deeply containers may nest when packed. Unpacking recurses further than packing, and must not hit the limit."""

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict}
_MIN_WORDS = 65
"""A tuple of this many 32-bit integers, such as the state of Python's generator, is stored as one blob."""
_CHUNK_BYTES = 2**20


class TooLargeError(ValueError):
    """A value is over ``MAX_BYTES``."""

    def __init__(self) -> None:
        super().__init__(f"it is larger than the limit of {MAX_BYTES / 2**20:g} MiB")


def pack(value: object) -> bytes:
    """Return ``value`` as bytes that :func:`unpack` can read.

    Raises:
        TypeError: It holds something that cannot be packed. The message names that, as in "a range".
        TooLargeError: It is over the limit.
    """
    encoder = _Encoder()
    tree = encoder.encode(value, depth=0)
    blobs = [base64.b64encode(blob).decode() for blob in encoder.blobs]
    text = json.dumps([blobs, tree]).encode()
    if len(text) > MAX_BYTES:
        raise TooLargeError
    return zlib.compress(text, 1)


def unpack(data: bytes) -> Any:
    """Return the value that :func:`pack` was given.

    Raises:
        ValueError: The data is damaged, or over the limit. The message completes "it cannot be used: ...".
    """
    try:
        blobs, tree = json.loads(_decompress(data))
        return _Decoder([base64.b64decode(blob) for blob in blobs]).decode(tree)
    except TooLargeError:
        raise
    except (zlib.error, LookupError, TypeError, AttributeError, RuntimeError, ValueError, OverflowError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def _decompress(data: bytes) -> bytearray:
    """Decompress in chunks, and stop as soon as the result is over the limit."""
    decompressor = zlib.decompressobj()
    text = bytearray()
    for start in range(0, len(data), _CHUNK_BYTES):
        pending = data[start : start + _CHUNK_BYTES]
        while not decompressor.eof and (chunk := decompressor.decompress(pending, _CHUNK_BYTES)):
            text += chunk
            if len(text) > MAX_BYTES:
                raise TooLargeError
            pending = decompressor.unconsumed_tail
    if not decompressor.eof:
        raise ValueError("the compressed data is cut short")
    return text


def _holds_only_words(items: tuple[Any, ...]) -> bool:
    """Whether ``items`` is a long tuple of 32-bit integers."""
    return len(items) >= _MIN_WORDS and set(map(type, items)) == {int} and min(items) >= 0 and max(items) < 2**32


class _Encoder:
    """Turns a value into a tree of JSON's types, and collects its binary parts."""

    def __init__(self) -> None:
        self.blobs: dict[bytes, int] = {}
        """Each blob's index. Equal ones are stored once, because generators' states repeat."""
        self._blob_bytes = 0

    def encode(self, value: Any, depth: int) -> object:
        cls = type(value)
        if value is None or cls in (bool, int, float, str):
            return value
        if depth > MAX_DEPTH:
            raise TypeError(f"containers nested more than {MAX_DEPTH} deep")
        if cls is list:
            return [self.encode(item, depth + 1) for item in value]
        if cls is tuple and _holds_only_words(value):
            return {"words": self._add_blob(np.array(value, "<u4").tobytes())}
        if cls in _COLLECTIONS.values():
            return {cls.__name__: self.encode(list(value), depth)}
        if cls in _MAPPINGS.values():
            pairs = [[self.encode(key, depth + 1), self.encode(item, depth + 1)] for key, item in value.items()]
            return {cls.__name__: pairs}
        if cls is deque:
            return {"deque": [self.encode(list(value), depth), value.maxlen]}
        if cls is bytes:
            return {"bytes": self._add_blob(value)}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and not value.dtype.names:
            array = np.asarray(value)  # an empty string scalar has a dtype of size 0, which cannot be read back
            kind = "array" if cls is np.ndarray else "scalar"
            return {kind: [self._add_blob(array.tobytes()), array.dtype.str, list(array.shape)]}
        if cls is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
            flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            blob = self._add_blob(flat.view(torch.uint8).numpy().tobytes())
            return {"tensor": [blob, str(value.dtype).removeprefix("torch."), list(value.shape)]}
        raise TypeError(f"a {cls.__qualname__}")

    def _add_blob(self, data: bytes) -> int:
        self._blob_bytes += len(data)
        if self._blob_bytes > MAX_BYTES:
            raise TooLargeError
        return self.blobs.setdefault(data, len(self.blobs))


class _Decoder:
    """Turns an :class:`_Encoder`'s tree back into the value."""

    def __init__(self, blobs: list[bytes]) -> None:
        self._blobs = blobs
        self._blob_bytes = 0

    def decode(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        ((kind, content),) = tree.items()
        if container := _COLLECTIONS.get(kind) or _MAPPINGS.get(kind):
            return container(self.decode(content))
        if kind == "deque":
            items, maxlen = content
            return deque(self.decode(items), maxlen)
        if kind == "bytes":
            return self._use_blob(content)
        if kind == "words":
            return tuple(np.frombuffer(self._use_blob(content), "<u4").tolist())
        index, dtype, shape = content
        data = bytearray(self._use_blob(index))
        if kind != "tensor":
            array = np.frombuffer(data, dtype).reshape(shape)
            return array if kind == "array" else array[()]
        if not data and math.prod(shape) == 0:  # torch.frombuffer refuses an empty buffer
            return torch.empty(shape, dtype=getattr(torch, dtype))
        return torch.frombuffer(data, dtype=getattr(torch, dtype)).reshape(shape)

    def _use_blob(self, index: int) -> bytes:
        """Return a blob. Each use counts towards the limit, because each becomes a copy."""
        self._blob_bytes += len(self._blobs[index])
        if self._blob_bytes > MAX_BYTES:
            raise TooLargeError
        return self._blobs[index]
