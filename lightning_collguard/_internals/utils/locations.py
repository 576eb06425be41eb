"""Joins and compares paths that may be local or URLs."""

from __future__ import annotations

import os
import re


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
    """Return ``path`` as seen from ``folder``, if both are local or on one server. :func:`resolve` undoes this."""
    (server, path), (own_server, folder) = _split(absolute(path)), _split(folder)
    return os.path.relpath(path, folder) if server == own_server else server + path


def resolve(path: str, folder: str) -> str:
    """Return the whole of a path that :func:`relative` has given."""
    server, folder = _split(folder)
    return path if is_remote(path) or os.path.isabs(path) else server + os.path.normpath(os.path.join(folder, path))


def _split(path: str) -> tuple[str, str]:
    """Split a URL before the slash that follows its server. A local path has no server."""
    match = re.fullmatch(r"(.*?://(?:.*@)?[^/]*)(.*)", path, re.DOTALL) if is_remote(path) else None
    return (match[1], match[2] or "/") if match else ("", path)
