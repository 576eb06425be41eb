"""Recognising a batch again from a few of its values."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

_VALUES, _PARTS, _DEPTH = 24, 4, 3


def sample_values(batch: Any, depth: int = _DEPTH) -> Any:
    """Microseconds, whatever the batch's size. Taken as it is fetched, since a step may change it in place."""
    if isinstance(batch, torch.Tensor):
        if type(batch) is not torch.Tensor or not batch.is_cpu or batch.layout != torch.strided or batch.is_nested:
            return None
        flat = batch.detach().view(-1) if batch.is_contiguous() else batch.detach()[(0,) * (batch.ndim - 1)]
        return tuple(batch.shape), flat[:: len(flat) // _VALUES + 1].tolist()
    if isinstance(batch, np.ndarray | np.generic):
        return None if batch.dtype.hasobject else batch.flat[:: batch.size // _VALUES + 1].tolist()
    if isinstance(batch, str | bytes):
        return batch[:200]
    if isinstance(batch, int | float):
        return batch
    if depth and isinstance(batch, Mapping | list | tuple):
        return [
            sample_values(part, depth - 1)
            for part in islice(batch.values() if isinstance(batch, Mapping) else batch, _PARTS)
        ]
    return None


def digest(seen: Any) -> str:
    return hashlib.blake2s(repr(seen).encode(errors="replace"), digest_size=8).hexdigest()
