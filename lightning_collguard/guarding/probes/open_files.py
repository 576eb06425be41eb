"""Lists the files that this process uses. Asking for a size blocks on a dead mount, so no deadline may wait here."""

from __future__ import annotations

import functools
import os
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lightning_collguard._internals.compat.patches import Undo, wrap

_LOG_SUFFIXES = (".log", ".out", ".err")
_MAX_IN_FOLDER = 256

_opened: deque[tuple[int, object, bool]] = deque(maxlen=64)
"""The latest files opened or renamed to: by which thread, the path, and whether for writing."""
_watched: Collection[int] = ()


@dataclass(frozen=True)
class FileUse:
    """Describes one file at one moment."""

    path: str
    writing: bool
    position: int
    size: int | None
    """``None`` for a pipe or a device."""


def open_now() -> Iterator[FileUse]:
    """Yield the files that any thread has open, other than the console and logs."""
    with suppress(OSError):  # there is no /proc on macOS
        names = os.listdir("/proc/self/fd")
        console = {_target(name) for name in ("1", "2")}
        for name in names:
            path = _target(name)
            if path.startswith(("/", "pipe:")) and path not in console and not path.endswith(_LOG_SUFFIXES):
                with suppress(OSError, ValueError):
                    _, position, _, flags = Path(f"/proc/self/fdinfo/{name}").read_text().split()[:4]
                    writing = int(flags, 8) & os.O_ACCMODE != os.O_RDONLY
                    yield FileUse(path, writing, int(position), _size(os.stat(f"/proc/self/fd/{name}")))


def recently_opened(threads: Collection[int]) -> Iterator[FileUse]:
    """Yield the files that ``threads`` have opened since the last call, and that still exist."""
    global _watched
    _watched = threads
    while _opened:
        thread, name, writing = _opened.popleft()
        if thread in threads and isinstance(name, str | bytes | os.PathLike):
            with suppress(OSError, ValueError):
                path = os.path.realpath(os.fsdecode(name))
                if (size := _size(os.stat(path))) and not path.endswith(_LOG_SUFFIXES):
                    yield FileUse(path, writing, size, size)


def of_checkpoint(path: str) -> Iterator[FileUse]:
    """Yield the file at ``path``, or the files in that folder, which another process may be writing."""
    with suppress(OSError):
        paths = [entry.path for entry in islice(os.scandir(path), _MAX_IN_FOLDER)] if os.path.isdir(path) else [path]
        for each in paths:
            size = os.stat(each).st_size
            yield FileUse(each, True, size, size)


@functools.cache
def listen_for_opens() -> None:
    """Begin to note the files that Python opens, since one that is open only for a moment is never seen open.

    An audit hook cannot be removed, so this is called only once a rank has needed it.
    """
    sys.addaudithook(_on_audit_event)


def listen_to_torch_save() -> Undo:
    """Note the files that ``torch.save`` opens, which it does from C++."""

    def around(original: Callable[..., object], target: object, *args: object, **kwargs: object) -> object:
        if isinstance(target, str | os.PathLike):
            _note(target, writing=True)
        return original(target, *args, **kwargs)

    return wrap(torch.serialization, "_open_zipfile_writer", around)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and len(arguments) == 3 and isinstance(arguments[2], int):
        _note(arguments[0], writing=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
    elif event == "os.rename" and len(arguments) > 1:
        _note(arguments[1], writing=True)


def _note(name: object, *, writing: bool) -> None:
    if (thread := threading.get_ident()) in _watched:  # the guard's own reading of /proc would crowd the others out
        _opened.append((thread, name, writing))


def _target(descriptor: str) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def _size(found: os.stat_result) -> int | None:
    return found.st_size if stat.S_ISREG(found.st_mode) else None
