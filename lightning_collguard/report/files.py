"""Read and write report files, locally or on any filesystem that fsspec knows."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import fsspec

from lightning_collguard._internals.utils.locations import is_remote
from lightning_collguard._internals.utils.secrets import redact_all

FORMAT = 1
"""The version of the reports' layout, which each file holds under ``"format"``."""

Json = dict[str, Any]
"""A report's content. One that was read from a file may be damaged or from another release, so it has no exact type."""


class NewerFormatError(ValueError):
    """The file is from a later release, and must not be overwritten."""


def write_json(path: str, content: Mapping[str, object]) -> None:
    """Write a report atomically: a reader sees the old file or the new one, never a part. Secrets are left out."""
    write_bytes(path, json.dumps(redact_all(content), indent=1).encode() + b"\n")


def write_bytes(path: str, data: bytes) -> None:
    """Write a file atomically. This may block."""
    if is_remote(path):
        filesystem, key = fsspec.core.url_to_fs(path)
        filesystem.pipe_file(key, data)
        return
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


def remove(path: str) -> None:
    """Delete a file, if it exists. This may block."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            filesystem, key = fsspec.core.url_to_fs(path)
            filesystem.rm_file(key)
        else:
            os.unlink(path)


def read_json(path: str) -> Json:
    """Read a report, and check its format. Raises ``OSError`` or ``ValueError``, with a message for the user."""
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
