"""Recognises a batch again from a few of its values, to notice when a loader's order has changed.

Digests are stored in checkpoints, so which values are sampled is part of the format.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from itertools import islice

import numpy as np
import torch

_MAX_VALUES = 24
_MAX_CHARACTERS = 200
_MAX_PARTS = 4
_MAX_DEPTH = 3


def sample_values(batch: object, depth: int = _MAX_DEPTH, *, objects: bool = True) -> object:
    """Return a few evenly spaced values of ``batch`` as plain data, in microseconds whatever its size.

    Call it as the batch is fetched, since a step may change the batch in place. ``objects=False`` leaves out the
    attributes of other objects, such as dataclasses, as checkpoints of the first release did.
    """
    if isinstance(batch, torch.Tensor):
        return _sample_tensor(batch)
    if isinstance(batch, np.ndarray | np.generic):
        return None if batch.dtype.hasobject else batch.flat[:: batch.size // _MAX_VALUES + 1].tolist()
    if isinstance(batch, str | bytes):
        return batch[:_MAX_CHARACTERS]
    if isinstance(batch, int | float):
        return batch
    if depth and isinstance(batch, Mapping | list | tuple):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return [sample_values(part, depth - 1, objects=objects) for part in islice(parts, _MAX_PARTS)]
    if depth and objects and batch is not None:
        return sample_values(_public_attributes(batch), depth) or None
    return None


def of(values: object) -> str | None:
    """Return the fingerprint of what :func:`sample_values` returned; ``None`` if it could read nothing."""
    return None if _is_blank(values) else digest(values)


def digest(values: object) -> str:
    """Return a short hash of ``values``."""
    return hashlib.blake2s(repr(values).encode(errors="replace"), digest_size=8).hexdigest()


def _is_blank(values: object) -> bool:
    return values is None or (isinstance(values, list) and all(map(_is_blank, values)))


def _public_attributes(batch: object) -> list[object]:
    """Return an object's first attributes; if it has only private ones, as graph batches do, those."""
    names = [*getattr(batch, "__dict__", ()), *getattr(type(batch), "__slots__", ())]
    public = [name for name in names if not name.startswith("_")]
    return [getattr(batch, name, None) for name in (public or names)[:_MAX_PARTS]]


def _sample_tensor(tensor: torch.Tensor) -> object:
    """Return the shape and some values; ``None`` where reading would wait for a device or need a conversion."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return None
    if tensor.requires_grad:
        tensor = tensor.detach()
    # Flattening a tensor that is not contiguous would copy it, so only its first row is sampled.
    flat = tensor.flatten() if tensor.is_contiguous() else tensor[(0,) * (tensor.ndim - 1)]
    step = flat.numel() // _MAX_VALUES + 1
    return tuple(tensor.shape), (flat if step == 1 else flat[::step]).tolist()
