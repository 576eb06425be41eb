"""Walks through the attributes of a loader, to find its generators, its epoch counters and the loaders inside it."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from lightning_collguard._internals.utils.classes import is_a

_NOT_PART_OF_A_LOADER = ("Trainer", "Fabric", "LightningModule", "LightningDataModule", "_BaseDataLoaderIter")

LIGHTNINGS_ALIAS = "__dataset"
"""Lightning gives a loader that is made inside its hooks this second name for its dataset. Paths use the first."""

# The walk is bounded, because a dataset may hold millions of objects.
_MAX_DEPTH = 8
_MAX_CONTAINER_LENGTH = 32
_MAX_DATASETS = 256
_MAX_OBJECTS = 1000


class FoundAttribute(NamedTuple):
    """Something that was found at ``container[key]``."""

    path: str
    """Such as ``0.sampler.generator``, where 0 is the index of the root."""
    container: Any
    key: object
    owner: object
    """The object whose attribute it is; ``None`` for an item of a list, say."""

    @property
    def value(self) -> Any:
        return self.container[self.key]


def walk(
    roots: tuple[object, ...], is_leaf: Callable[[object], bool], *, variables: bool = True, reach: int = 1
) -> Iterator[FoundAttribute]:
    """Yield what ``roots`` hold, breadth first. A leaf is yielded, and not looked into.

    With ``variables``, so are the leaves among the global and enclosing variables that their code uses.
    ``reach`` multiplies each of the walk's limits.
    """
    queue = deque((str(index), root, 0) for index, root in enumerate(roots))
    visited: dict[int, object] = {}  # the values keep the ids from being reused
    last: deque[tuple[str, object, int]] = deque()  # the datasets of a long list, which must not crowd out the rest
    while (queue or last) and len(visited) < _MAX_OBJECTS * reach:
        path, value, depth = (queue or last).popleft()
        if id(value) in visited or is_a(value, *_NOT_PART_OF_A_LOADER):
            continue
        visited[id(value)] = value
        members, owner = _members_of(value, reach)
        later = last if type(members) is list and len(members) > _MAX_CONTAINER_LENGTH else queue
        for key in list(members) if isinstance(members, dict) else range(len(members)):
            member = members[key]
            if member is None or issubclass(type(member), str | bytes | float):
                continue
            if key == LIGHTNINGS_ALIAS and members.get("dataset") is member:
                continue
            yield FoundAttribute(f"{path}.{key}", members, key, owner)
            if depth < _MAX_DEPTH * reach and not issubclass(type(member), int | torch.Tensor) and not is_leaf(member):
                later.append((f"{path}.{key}", member, depth + 1))
        code = value if type(value) is types.FunctionType else type(value)
        if variables and (code is value or id(code) not in visited):
            visited[id(code)] = code
            for name, container in _variables_of(code).items():
                if is_leaf(container[name]):
                    yield FoundAttribute(f"{path}.<{name}>", container, name, None)


def _members_of(value: Any, reach: int) -> tuple[Any, object]:
    """Return the list, tuple or dict to search in ``value``, and ``value`` again if that holds its attributes."""
    if type(value) in (list, tuple, dict):
        holds_datasets = type(value) is list and bool(value) and issubclass(type(value[0]), Dataset)
        limit = (_MAX_DATASETS if holds_datasets else _MAX_CONTAINER_LENGTH) * reach
        return (value if len(value) <= limit else ()), None
    if type(value) is functools.partial:
        return (value.func, value.args, value.keywords), None
    if type(value) is types.MethodType:
        return (value.__self__,), None
    if not issubclass(type(value), type | types.ModuleType | types.FunctionType | torch.Tensor):
        with suppress(Exception):
            if type(attributes := vars(value)) is dict:
                return attributes, value
    return (), None


def _variables_of(code: Any) -> dict[str, dict[str, Any]]:
    """Return the outer variables that a function or a class's methods use: by name, a dict that holds each."""
    if type(code) is types.FunctionType:
        functions = [code]
    else:
        classes = [cls for cls in code.__mro__ if not str(cls.__module__).startswith(("torch.", "builtins"))]
        functions = [item for cls in classes for item in vars(cls).values() if type(item) is types.FunctionType]
    variables = {}
    for function in functions:
        for name in _names(function.__code__):
            if name in function.__globals__:
                variables[name] = function.__globals__
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                variables[name] = {name: cell.cell_contents}
    return variables


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """Return the global names and attributes that ``code`` uses, in its comprehensions too."""
    inner = (name for constant in code.co_consts if type(constant) is types.CodeType for name in _names(constant))
    return (*code.co_names, *inner)
