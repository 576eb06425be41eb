"""Turns a checkpoint into a pickle and a list of storages, and back. The storages can then be copied in bulk."""

from __future__ import annotations

import io
import mmap
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

_ALIGNMENT = 64


class NotPicklableError(Exception):
    """The value holds something that only another library can save, if any."""


class _View(NamedTuple):
    """How a tensor lies in one of the storages. Without a ``shape``, it stands for that storage itself."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...] | None = None
    stride: tuple[int, ...] = ()
    offset: int = 0
    requires_grad: bool = False


class Layout(NamedTuple):
    """All of a packed value but the bytes of its storages."""

    pickled: bytes
    views: list[_View]
    spans: list[tuple[int, int]]
    """The offset and the length of each storage."""


class Packed(pickle.Pickler):
    """Pickles a value without its tensors' data. Tensors that share memory, such as tied weights, still do."""

    def __init__(self, value: object) -> None:
        self.storages: list[UntypedStorage] = []
        self.tensors: list[Tensor] = []
        """The plain tensors in the value."""
        self.size = 0
        """The bytes that the storages take."""
        self._views: list[_View] = []
        self._spans: list[tuple[int, int]] = []
        self._view_of: dict[int, int] = {}
        self._storage_of: dict[tuple[torch.device, int, int], int] = {}
        file = io.BytesIO()
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        try:
            self.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise NotPicklableError(f"its checkpoint cannot be pickled ({error})") from None
        self.clear_memo()
        self.layout = Layout(file.getvalue(), self._views, self._spans)

    def persistent_id(self, obj: Any) -> int | None:
        kind = type(obj)
        if kind is torch.TypedStorage:  # of a tensor that has pickled itself
            view = _View(self._add(obj._untyped_storage), obj.dtype)
        elif kind is UntypedStorage:
            view = _View(self._add(obj), torch.uint8)
        elif kind is not Tensor or not _is_plain(obj):
            return None
        elif id(obj) in self._view_of:
            return self._view_of[id(obj)]
        else:
            self._view_of[id(obj)] = len(self._views)
            self.tensors.append(obj)
            place = (tuple(obj.shape), obj.stride(), obj.storage_offset())
            view = _View(self._add(obj.untyped_storage()), obj.dtype, *place, obj.requires_grad)
        self._views.append(view)
        return len(self._views) - 1

    def _add(self, storage: UntypedStorage) -> int:
        length = storage.nbytes()
        index = self._storage_of.setdefault((storage.device, storage.data_ptr(), length), len(self.storages))
        if index == len(self.storages):
            self.storages.append(storage)
            self._spans.append((self.size, length))
            self.size += length + -length % _ALIGNMENT
        return index


def _is_plain(tensor: Tensor) -> bool:
    """Whether a storage, a shape and strides say all about ``tensor``."""
    is_special = tensor.is_quantized or tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not is_special and not tensor.__dict__


def unpack(layout: Layout, memory: mmap.mmap, start: int) -> Any:
    """Return the value whose storages lie in ``memory`` from ``start`` on. Its tensors use that memory."""

    def storage_at(offset: int, length: int) -> UntypedStorage:
        if not length:
            return UntypedStorage(0)
        return torch.frombuffer(memory, dtype=torch.uint8, count=length, offset=start + offset).untyped_storage()

    def rebuild(view: _View) -> object:
        storage = storages[view.storage]
        if view.shape is None:
            return torch.TypedStorage(wrap_storage=storage, dtype=view.dtype, _internal=True)
        tensor = torch.empty(0, dtype=view.dtype, device="cpu").set_(storage, view.offset, view.shape, view.stride)
        return tensor.requires_grad_(view.requires_grad)

    storages = [storage_at(*span) for span in layout.spans]
    objects = [rebuild(view) for view in layout.views]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: int) -> object:
            return objects[pid]

    return Unpickler(io.BytesIO(layout.pickled)).load()
