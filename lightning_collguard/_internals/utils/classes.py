"""Recognises another package's objects without importing that package."""

from __future__ import annotations


def is_a(value: object, *names: str) -> bool:
    """Like ``isinstance``, but by class name, so that it holds for both ``lightning`` and ``pytorch_lightning``."""
    return any(cls.__name__ in names for cls in type(value).__mro__)
