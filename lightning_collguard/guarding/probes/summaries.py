"""Reduces weights and batches to a few numbers, and reads those from a GPU without waiting for it."""

from __future__ import annotations

import dataclasses
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

Number = Tensor | float
"""A tensor has one element, and may lie on a GPU."""

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SAMPLE = 1024
"""How many elements of each of a batch's tensors are looked at."""
_MAX_LEAVES = 512
_MAX_TENSORS = 32


class Readout:
    """Brings numbers to the host. Only the training thread uses it: another could break a graph's capture."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self._values = [0.0 if isinstance(each, Tensor) else float(each) for each in numbers]
        self._copies: list[tuple[list[int], Tensor]] = []
        self._events: list[torch.cuda.Event] = []
        by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for index, each in enumerate(numbers):
            if isinstance(each, Tensor) and is_readable(each):
                by_device[each.device][index] = each.detach().reshape(()) if each.ndim or each.requires_grad else each
        for device, tensors in by_device.items():
            # With non_blocking, torch copies into pinned memory, and the host does not wait.
            self._copies.append((list(tensors), torch.stack(list(tensors.values())).to("cpu", non_blocking=True)))
            if device.type == "cuda":
                self._events.append(torch.cuda.current_stream(device).record_event())

    def read(self, *, wait: bool = False) -> list[float] | None:
        """Return the numbers. While a GPU has yet to get to them, return ``None``, or else ``wait``."""
        for event in self._events if wait else ():
            event.synchronize()
        if not all(event.query() for event in self._events):
            return None
        for indices, copy in self._copies:
            for index, value in zip(indices, copy.tolist(), strict=True):
                self._values[index] = float(value)
        return self._values


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, in which the guard's kernels must not end up."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_readable(tensor: Tensor) -> bool:
    """Whether ``tensor`` is an ordinary dense one, on a device that can be read without a sync."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_dense and tensor.device.type in ("cpu", "cuda")


def of_weight(tensor: Tensor | None) -> list[Number]:
    """Return the sum of a parameter, that of its first half, and its norm. All are 0 for one that cannot be read."""
    if tensor is None or not is_readable(tensor) or tensor.dtype not in _FLOATS or not tensor.numel():
        return [0.0, 0.0, 0.0]
    values = tensor.detach() if tensor.ndim else tensor.detach().reshape(1)
    dtype = torch.promote_types(values.dtype, torch.float32)
    half = values[: (len(values) + 1) // 2]
    return [values.sum(dtype=dtype), half.sum(dtype=dtype), torch.linalg.vector_norm(values, dtype=dtype)]


def of_batch(batch: object) -> list[Number] | None:
    """Return numbers that are equal for equal batches; ``None`` if a part of it cannot be seen, or it holds no data."""
    numbers: list[Number] = []
    tensors, has_data = 0, False
    for count, leaf in enumerate(_leaves(batch)):
        if count >= _MAX_LEAVES or tensors > _MAX_TENSORS:
            return None
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.flat[:: leaf.size // _SAMPLE | 1].astype(np.float64))
        if isinstance(leaf, Tensor) and is_readable(leaf) and not leaf.is_complex():
            numbers += of_weight(leaf.detach().reshape(-1)[:: leaf.numel() // _SAMPLE | 1].double())
            tensors += 1
            has_data |= leaf.numel() > 1  # a lone number may be only a counter, where the step makes its own data
        elif leaf is None or isinstance(leaf, str | bytes | int | float):
            numbers.append(zlib.crc32(repr(leaf).encode(errors="replace")))
            has_data |= isinstance(leaf, str | bytes)
        else:
            return None
    return numbers if has_data else None


def _leaves(value: object) -> Iterator[object]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(each)
    else:
        yield value
