"""Reads a rank's tensors while its device may hang: as pieces of whole tensors, and by plain copies to the host.

Behind a hung collective, a thread can still copy memory on a stream of its own. It cannot launch a kernel.
"""

from __future__ import annotations

import copy
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_collguard.compat import shards
from lightning_collguard.compat.shards import FlatPiece
from lightning_collguard.recovery.job import StateDict


class Chunk(NamedTuple):
    """A box inside a whole tensor, and its values."""

    offsets: tuple[int, ...]
    values: Tensor


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of a sharded tensor."""

    shape: tuple[int, ...]
    """The whole tensor's."""
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]


class HostReader:
    """Copies tensors to the host. Make it early: a device that hangs may not hand out a new stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def read(self, tensor: Tensor) -> Tensor:
        """Return ``tensor`` on the host. One that is already there is not copied."""
        if not tensor.is_cuda:
            return tensor.detach().cpu()
        with torch.cuda.stream(self._stream):
            return tensor.detach().cpu()

    def checksum(self, tensors: Iterable[Tensor], made_progress: Callable[[], None]) -> int:
        """Return a checksum of the tensors' bytes. The host holds one of them at a time."""
        total = 0
        for tensor in tensors:
            total = zlib.crc32(self.read(tensor).contiguous().reshape(-1).view(torch.uint8).numpy().data, total)
            made_progress()
        return total


def is_finite(tensor: Tensor) -> bool:
    """Whether no value is infinite or NaN. The sum settles that for nearly every tensor, and is quicker."""
    if not tensor.is_floating_point() or tensor.is_sparse or tensor.element_size() < 2:
        return True
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of nested dicts, lists and tuples, with ``convert`` applied to each tensor and shard."""
    if isinstance(value, Tensor | Shard):
        return convert(value)
    if isinstance(value, dict):
        mapped = copy.copy(value)  # which keeps the versions that a module's state dict has as an attribute
        for key, item in value.items():
            mapped[key] = map_leaves(item, convert)
        return mapped
    return type(value)(map_leaves(item, convert) for item in value) if type(value) in (list, tuple) else value


def local_values(value: object) -> Tensor | None:
    """Return the values that this rank holds of a tensor, a ``DTensor`` or a piece of FSDP's flat parameter."""
    if isinstance(value, FlatPiece):
        return value.shard[slice(*_overlap(value))]
    if shards.is_dtensor(value):
        return value._local_tensor.detach()
    return value.detach() if isinstance(value, Tensor) else None


def to_shard(value: object) -> object:
    """Return a ``DTensor`` or a piece of FSDP's flat parameter as a :class:`Shard`, and anything else as it is."""
    if isinstance(value, FlatPiece):
        return _flat_shard(value, value.shard[slice(*_overlap(value))])
    if shards.is_dtensor(value):
        (box,) = value.__create_chunk_list__()
        local = value._local_tensor.detach()
        return Shard(tuple(value.shape), value.dtype, (Chunk(tuple(box.offsets), local),) if local.numel() else ())
    return value.detach() if isinstance(value, Tensor) else value


def part_of(values: Iterable[object]) -> tuple[str, int]:
    """Say which part of a sharded model this rank holds, and how many different parts there are.

    Two ranks that give the same name are replicas of each other.
    """
    places: set[tuple[tuple[int, int], ...]] = set()
    for value in values:
        if isinstance(value, FlatPiece) and value.group is not None:
            places.add(((value.group.rank(), value.group.size()),))
        elif shards.is_dtensor(value):
            mesh = value.device_mesh
            dimensions = zip(value.placements, mesh.get_coordinate() or (), mesh.shape, strict=True)
            places.add(tuple((index, size) for placement, index, size in dimensions if not placement.is_replicate()))
    return repr(sorted(places)), max((math.prod(size for _, size in place) for place in places), default=1)


def sharded_optimizer_state(
    param_groups: Sequence[StateDict], states: Mapping[Tensor, StateDict], layout: Mapping[str, object]
) -> StateDict:
    """Return the state of a sharded model's optimizer by the parameters' names, as torch's own gathers do.

    Args:
        param_groups: The optimizer's. Their parameters must all be in ``layout``.
        states: The optimizer's state of each parameter.
        layout: The model's state dict, with its values still sharded.
    """
    entries: dict[int, list[tuple[str, object]]] = {}
    seen = set()
    for name, value in layout.items():
        if id(value) not in seen:  # of tied weights, the first name counts
            seen.add(id(value))
            parameter = value
            if isinstance(value, FlatPiece):
                parameter = value.flat if value.original is None else value.original
            entries.setdefault(id(parameter), []).append((name, value))
    state, groups = {}, []
    for group in param_groups:
        names = []
        for parameter in group["params"]:
            for name, value in entries[id(parameter)]:
                names.append(name)
                if own := states.get(parameter):
                    state[name] = {key: _optimizer_shard(item, value) for key, item in own.items()}
        groups.append({**group, "params": names})
    return {"state": state, "param_groups": groups}


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cover the elements ``start`` to ``stop`` of a flattened tensor with boxes. Yield their offsets and sizes."""
    if not shape:
        yield from [((), ())] * (stop - start)
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        end = start + rows * row if rows else min(stop, (index + 1) * row)
        if rows:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
        else:
            for offsets, sizes in boxes(shape[1:], within, end - index * row):
                yield (index, *offsets), (1, *sizes)
        start = end


def _optimizer_shard(item: object, parameter: object) -> object:
    if not isinstance(parameter, FlatPiece) or not isinstance(item, Tensor) or item.dim() == 0:
        return to_shard(item)
    return _flat_shard(parameter, item[slice(*_overlap(parameter))] if parameter.original is None else item)


def _overlap(piece: FlatPiece) -> tuple[int, int]:
    """Return where the piece begins and ends in this rank's shard."""
    size = piece.shard.numel()
    first = piece.start - size * (piece.group.rank() if piece.group is not None else 0)
    return min(max(first, 0), size), min(max(first + math.prod(piece.shape), 0), size)


def _flat_shard(piece: FlatPiece, values: Tensor) -> Shard:
    """Return the shard of ``piece`` whose values, flattened, are ``values``."""
    start = max(piece.shard.numel() * (piece.group.rank() if piece.group is not None else 0) - piece.start, 0)
    values = values.detach().reshape(-1)
    chunks, used = [], 0
    for offsets, sizes in boxes(piece.shape, start, start + values.numel()):
        chunks.append(Chunk(offsets, values[used : used + math.prod(sizes)].view(sizes)))
        used += math.prod(sizes)
    return Shard(tuple(piece.shape), values.dtype, tuple(chunks))
