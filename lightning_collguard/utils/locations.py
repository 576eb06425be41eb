"""Paths that may be local or URLs."""

from __future__ import annotations

import os


def is_remote(path: str) -> bool:
    """Whether ``path`` is a URL that needs fsspec, such as ``s3://bucket/logs``."""
    return "://" in path and not path.startswith(("file://", "local://"))


def join(folder: str, name: str) -> str:
    """Like ``os.path.join``, but for URLs too."""
    return f"{folder.rstrip('/')}/{name}" if is_remote(folder) else os.path.join(folder, name)


def absolute(path: str) -> str:
    """Make a local path absolute, so that a later ``chdir`` does not move it."""
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path.split("://", 1)[-1]))


def relative(path: str, folder: str) -> str:
    """Return ``path`` as seen from ``folder``, if both are local. :func:`resolve` undoes this."""
    path = absolute(path)
    return path if is_remote(path) or is_remote(folder) else os.path.relpath(path, folder)


def resolve(path: str, folder: str) -> str:
    return path if is_remote(path) or is_remote(folder) else os.path.normpath(os.path.join(folder, path))
