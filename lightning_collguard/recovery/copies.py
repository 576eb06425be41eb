"""Copies, at each boundary, the few small tensors that a step changes before its update.

Those are buffers such as BatchNorm's, and the gradient scaler's. A few values of some weights are copied too, as
*probes*: if they differ later with no update in between, something other than the optimizer has changed the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightning_collguard.recovery.tensors import HostReader, local_values

Slot = tuple[dict[str, Any], str]
"""Where a tensor is kept. It is looked up each time, since a module may replace a buffer."""

_MAX_BUFFER_BYTES = 2**20
_MAX_TOTAL_BYTES = 16 * 2**20
_PROBES = 6
_PROBE_LENGTH = 16


def buffer_slots(modules: Iterable[Module]) -> list[Slot]:
    """Return the slots of the buffers that a checkpoint holds."""
    return [
        (child._buffers, name)
        for module in modules
        for child in module.modules()
        for name, buffer in child._buffers.items()
        if buffer is not None and name not in child._non_persistent_buffers_set
    ]


class BoundaryCopies:
    """Holds the copies. Tensors of one device and type are copied by one kernel.

    Args:
        slots: The tensors to copy. Those that are too large are left out.
        weights: The weights to choose the probes from: tensors, or pieces of them.
    """

    def __init__(self, slots: Sequence[Slot], weights: Sequence[object]) -> None:
        self._slots: list[Slot] = []
        room = _MAX_TOTAL_BYTES
        for owner, name in slots:
            tensor = owner.get(name)
            if type(tensor) is Tensor and not tensor.is_sparse and tensor.nbytes <= min(room, _MAX_BUFFER_BYTES):
                room -= tensor.nbytes
                self._slots.append((owner, name))
        usable = [weight for weight in weights if _probe(weight) is not None]
        chosen = {round(index * (len(usable) - 1) / (_PROBES - 1)) for index in range(_PROBES)} if usable else ()
        self._probed = [usable[index] for index in sorted(chosen)]
        self._probes: list[Slot] = [({"": _probe(weight)}, "") for weight in self._probed]
        self._copy_of: dict[tuple[int, str], Tensor] = {}
        groups: dict[object, tuple[list[Tensor], list[Slot]]] = {}
        for owner, name in (*self._slots, *self._probes):
            tensor = owner[name]
            with torch.inference_mode(False):
                copy = self._copy_of[id(owner), name] = torch.empty_like(tensor, requires_grad=False)
            copies, sources = groups.setdefault((tensor.device, tensor.dtype), ([], []))
            copies.append(copy)
            sources.append((owner, name))
        self._groups = list(groups.values())

    def refresh(self) -> None:
        """Copy the tensors now. This raises if a buffer has been replaced by one of another shape."""
        with torch.no_grad():
            for copies, slots in self._groups:
                torch._foreach_copy_(copies, [owner[name] for owner, name in slots])

    def weights_check(self, reader: HostReader) -> Callable[[], bool]:
        """Return a function that says whether the weights, as they are laid out now, still have the probes' values."""
        now = [_probe(weight) for weight in self._probed]
        then = [reader.read(self._copy_of[id(owner), name]).clone() for owner, name in self._probes]
        return lambda: all(
            new is not None and torch.equal(reader.read(new).view(torch.uint8), old.view(torch.uint8))
            for new, old in zip(now, then, strict=True)
        )

    def substitute(self, reader: HostReader) -> Callable[[Any], Any]:
        """Return a function that gives the copy in place of a tensor that has one, and any other value as it is."""
        copies = {}
        for owner, name in self._slots:
            live, copy = owner.get(name), self._copy_of[id(owner), name]
            if isinstance(live, Tensor) and live.shape == copy.shape:
                copies[live.data_ptr(), live.shape] = reader.read(copy).clone()
        return lambda value: copies.get((value.data_ptr(), value.shape), value) if type(value) is Tensor else value


def _probe(weight: object) -> Tensor | None:
    """Return a view of the first few values that this rank holds of ``weight``."""
    values = local_values(weight)
    if type(values) is not Tensor or values.is_sparse or not values.numel() or values.is_meta:
        return None
    return values.as_strided((min(values.numel(), _PROBE_LENGTH),), (1,))
