"""Turns messages into JSON and back. What comes back is checked against the type hints, and is never unpickled."""

from __future__ import annotations

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")
MAX_BYTES = 2**20


def encode(message: object) -> bytes:
    """Return a message, or any dataclass, as JSON."""
    try:
        return msgspec.json.encode(message)
    except UnicodeEncodeError:  # a path or an error's text that was not valid UTF-8
        return json.dumps(msgspec.to_builtins(message), ensure_ascii=False).encode(errors="replace")


def decode(cls: type[T], data: bytes) -> T | None:
    """Return the ``cls`` in ``data``, or ``None`` if it is too long or malformed. Unknown fields are dropped."""
    if len(data) > MAX_BYTES:
        return None
    try:
        return msgspec.json.decode(data, type=cls)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
