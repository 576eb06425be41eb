"""Frozen dataclasses to and from JSON. What comes back is checked against the type hints, and never unpickled."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")
MAX_BYTES = 2**20


def encode(value: object) -> bytes:
    return json.dumps(value, default=_fields, separators=(",", ":")).encode()


def decode(cls: type[T], data: bytes) -> T | None:
    """``None`` for anything that is not a well-formed ``cls``. Unknown fields are dropped."""
    if not data or len(data) > MAX_BYTES:
        return None
    try:
        return typing.cast(T, _reader(cls)(json.loads(data)))  # type: ignore[arg-type]
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError):
        return None


def _fields(value: Any) -> dict[str, Any]:
    defaults = _defaults(type(value))  # type: ignore[arg-type]
    return {name: item for name, item in vars(value).items() if item != defaults[name]}


@functools.cache
def _defaults(cls: Any) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(cls)}


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        cls: Any = hint
        readers = {name: _reader(field) for name, field in typing.get_type_hints(hint).items()}
        return lambda raw: cls(**{name: readers[name](item) for name, item in raw.items() if name in readers})
    if origin in (typing.Union, types.UnionType):
        present = _reader(arguments[0])
        return lambda raw: None if raw is None else present(raw)
    if origin is tuple and arguments[-1] is Ellipsis:
        each = _reader(arguments[0])
        return lambda raw: tuple(map(each, raw))
    if origin is tuple:
        parts = [_reader(argument) for argument in arguments]
        return lambda raw: tuple(read(item) for read, item in zip(parts, raw, strict=True))
    if origin is Mapping:
        each = _reader(arguments[1])
        return lambda raw: {key: each(item) for key, item in raw.items()}

    def scalar(raw: Any) -> Any:
        if origin is typing.Literal:
            fits = raw in arguments
        else:
            fits = math.isfinite(raw) if hint is float else type(raw) is hint
        if not fits:
            raise TypeError(f"{raw!r} is no {hint}")
        return raw

    return scalar
