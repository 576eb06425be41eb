"""Recognising another package's objects without importing it, whichever of its names it was imported by."""

from __future__ import annotations


def is_a(value: object, *names: str) -> bool:
    """``isinstance``, by the names of classes."""
    return any(cls.__name__ in names for cls in type(value).__mro__)
