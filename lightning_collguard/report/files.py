"""Reading and writing reports, on any filesystem that fsspec knows."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

import fsspec

FORMAT = 1


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if is_remote(folder) else os.path.join(folder, name)


def absolute(path: str) -> str:
    """So that a later ``chdir`` does not move the reports."""
    return path if is_remote(path) else os.path.abspath(os.path.expanduser(path.removeprefix("file://")))


def write_json(path: str, content: dict[str, Any]) -> None:
    """Readers see the old file or the new one, never a part."""
    data = json.dumps(content, indent=1).encode() + b"\n"
    if is_remote(path):
        filesystem, key = fsspec.core.url_to_fs(path)
        filesystem.pipe_file(key, data)
        return
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(partial, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            os.unlink(partial)


def read_json(path: str) -> dict[str, Any]:
    """Raises ``OSError`` or ``ValueError``, naming the cause."""
    with fsspec.open(path, "rb") if is_remote(path) else open(path, "rb") as file:
        try:
            content = json.loads(file.read())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise ValueError(f'{path} is not a collguard report: it has no "format"')
    if content["format"] > FORMAT:
        raise NewerFormatError(f"{path} has format {content['format']}; upgrade lightning_collguard to read it")
    return content


class NewerFormatError(ValueError):
    """The file is from a later release, and must not be overwritten."""
