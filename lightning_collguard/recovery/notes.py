"""Cheap copies of the small parts of a state, such as a scheduler's, from which a rescue can go back to a boundary."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_MAX_ITEMS = 256
"""A source that holds more items than this is not noted in each step, but read when it is needed."""
_MAX_COPIED_ELEMENTS = 1024


class ChangedError(Exception):
    """A tensor that was too large to copy has been changed since it was noted."""


class _TooLargeError(Exception):
    pass


class _LargeTensor(NamedTuple):
    tensor: Tensor
    version: int


class _LongList(NamedTuple):
    """A history, such as of losses, which is taken to grow only at its end."""

    items: list[object]
    length: int


class _Unread(NamedTuple):
    read: Callable[[], object]


class NoteTaker:
    """Notes what the sources hold, once in each step."""

    def __init__(self) -> None:
        self._too_large: set[str] = set()
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        """The last note's small tensors by their ``id``: each with its version, and its copy."""
        self._new_copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._room = 0

    def take(self, sources: Mapping[str, Callable[[], object]]) -> dict[str, object]:
        """Return a note of each source, for :func:`restore`."""
        notes: dict[str, object] = {}
        self._new_copies = {}
        for name, read in sources.items():
            if name not in self._too_large:
                self._room = _MAX_ITEMS
                try:
                    notes[name] = self._note(read())
                    continue
                except _TooLargeError:
                    self._too_large.add(name)
            notes[name] = _Unread(read)
        self._copies = self._new_copies
        return notes

    def _note(self, value: Any) -> object:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind is list and len(value) > _MAX_ITEMS // 4 and type(value[-1]) in _ATOMS:
            return _LongList(value, len(value))
        if kind is list or kind is tuple or isinstance(value, dict):
            self._room -= len(value)
            if self._room < 0:
                raise _TooLargeError
            if not isinstance(value, dict):
                return kind([item if type(item) in _ATOMS else self._note(item) for item in value])
            noted = value.copy()
            for key, item in value.items():
                if type(item) not in _ATOMS:
                    noted[key] = self._note(item)
            return noted
        if isinstance(value, Tensor):
            return self._note_tensor(value)
        if isinstance(value, np.ndarray) and value.size > _MAX_COPIED_ELEMENTS:
            return value
        return copy.copy(value)

    def _note_tensor(self, tensor: Tensor) -> object:
        version = 0 if tensor.is_inference() else tensor._version
        if tensor.numel() > _MAX_COPIED_ELEMENTS:
            return _LargeTensor(tensor, version)
        known = self._copies.get(id(tensor))
        if known is None or known[1] != version:
            known = (tensor, version, tensor.detach().clone())
        self._new_copies[id(tensor)] = known
        return known[2]


def restore(note: Any) -> Any:
    """Return the value that ``note`` was taken of. Raises :class:`ChangedError` if that cannot be had any more."""
    if isinstance(note, _Unread):
        return note.read()
    if isinstance(note, _LongList):
        return note.items[: note.length]
    if isinstance(note, _LargeTensor):
        if not note.tensor.is_inference() and note.tensor._version != note.version:
            raise ChangedError
        return note.tensor
    if isinstance(note, dict):
        restored = note.copy()
        for key, item in note.items():
            restored[key] = restore(item)
        return restored
    return type(note)(map(restore, note)) if type(note) in (list, tuple) else note


class Change(NamedTuple):
    """A value that differs between two notes."""

    path: tuple[object, ...]
    """The source's name, and the keys that lead from there to the value."""
    on_device: bool


def changes(old: Any, new: Any, path: tuple[object, ...] = ()) -> Iterator[Change]:
    """Yield the values that differ between two notes. This reads no tensor."""
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from changes(old[key], new[key], (*path, key))
    elif type(old) in (list, tuple) and type(old) is type(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(*pair, (*path, index))
    elif isinstance(old, _LargeTensor) and isinstance(new, _LargeTensor):
        if old.version != new.version:
            yield Change(path, new.tensor.is_cuda)
    elif isinstance(old, _LongList) and isinstance(new, _LongList):
        if old.length != new.length:
            yield Change(path, False)
    elif isinstance(new, Tensor):
        if old is not new:
            yield Change(path, new.is_cuda)
    elif type(old) is type(new) and type(new) not in _ATOMS and not isinstance(new, dict | list | tuple):
        yield from changes(getattr(old, "__dict__", None), getattr(new, "__dict__", None), path)
    elif not isinstance(new, _Unread) and (type(old) is not type(new) or type(new) not in _ATOMS or old != new):
        yield Change(path, False)
