"""Measures, copies and moves values that are made only of numbers, strings, arrays, tensors and Python's containers."""

from __future__ import annotations

import math
import zlib
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_ITEM_BYTES = 64
_ARRAY_BYTES = 1024
"""What an item and an array count as beside their data, since each takes time to pack."""
_MAX_DEPTH = 8
_MAX_SUMMARISED = 16
_MAX_SUMMED_BYTES = 64 * 2**20
_SEQUENCES = (list, tuple, set, deque)


def size_of(value: Any, depth: int = 0) -> float:
    """Return about how many bytes ``value`` takes; infinity if it is not plain."""
    kind = type(value)
    if value is None or kind in (bool, int, float):
        return _ITEM_BYTES
    if kind is str:
        return _ITEM_BYTES + len(value)
    if kind is torch.Tensor and value.layout == torch.strided and not (value.is_quantized or value.is_meta):
        return float(_ARRAY_BYTES + value.numel() * value.element_size())
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return float(_ARRAY_BYTES + value.nbytes)
    if depth < _MAX_DEPTH and (kind is dict or kind in _SEQUENCES):
        return _ITEM_BYTES + sum(size_of(item, depth + 1) for item in (value.items() if kind is dict else value))
    return math.inf


def summary(value: Any, depth: int = 0) -> str:
    """Return a short text that most changes to a plain value change too; nothing for any other."""
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str):
        return f"{zlib.crc32(value.encode(errors='replace')):08x}"
    if isinstance(value, list | dict | set | deque):
        items = () if depth or len(value) > _MAX_SUMMARISED else value.values() if isinstance(value, dict) else value
        return f"{len(value)}: {zlib.crc32(repr(sorted(summary(item, 1) for item in items)).encode())}"
    if isinstance(value, torch.Tensor | np.ndarray) and size_of(value) <= _MAX_SUMMED_BYTES:
        with suppress(RuntimeError):  # some dtypes, such as float8, cannot be summed
            return f"{list(value.shape)}: {value.sum().item()}"
    return ""


def copy_of(value: Any) -> Any:
    return _map(value, lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf.copy())


def on_device(value: Any, device: torch.device) -> Any:
    return _map(value, lambda leaf: leaf.to(device) if isinstance(leaf, torch.Tensor) else leaf)


def is_on_cpu(value: Any) -> bool:
    """Whether none of the tensors in ``value`` is on another device."""
    leaves: list[Any] = []
    _map(value, leaves.append)
    return all(getattr(leaf, "is_cpu", True) for leaf in leaves)


def _map(value: Any, change: Any) -> Any:
    """Return ``value`` in new containers, with ``change`` applied to each tensor and array."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return change(value)
    if type(value) is dict:
        return {key: _map(item, change) for key, item in value.items()}
    if type(value) in _SEQUENCES:
        items = [_map(item, change) for item in value]
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return value
