"""Find NCCL's settings as NCCL does: in the environment, then in the user's file, and then in ``/etc/nccl.conf``."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

SYSTEM_FILE = "/etc/nccl.conf"
_MAX_CHARS = 64 * 1024


class Setting(NamedTuple):
    """A variable's value, and the file that it comes from; no file if it is set in the environment."""

    value: str
    file: str = ""


def settings(*, with_files: bool) -> dict[str, Setting]:
    """Return the environment's variables. ``with_files`` adds those of NCCL's that only its files set."""
    found = {name: Setting(value) for name, value in os.environ.items()}
    if with_files:
        for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), SYSTEM_FILE):
            for name, value in _read(path):
                found.setdefault(name, Setting(value, path))
    return found


def _read(path: str) -> Iterator[tuple[str, str]]:
    """Yield a file's ``NAME=value`` lines. Like NCCL, this strips neither spaces nor quotes."""
    text = ""
    with suppress(OSError), open(path, errors="replace", newline="") as file:
        text = file.read(_MAX_CHARS)
    for line in text.split("\n"):
        name, equals, value = line.partition("=")
        if equals and name.startswith("NCCL_"):
            yield name, value
