"""This module finds log files, and reads them as UTF-8 in chunks, whatever their compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple, cast

import filetype

CHUNK = 1 << 20
"""This many bytes are read at a time."""
STDIN = "-"

_DECOMPRESSORS: dict[str | None, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
_UNSUPPORTED_ARCHIVES = {"zip": "zip", "zst": "zstd"}
_HOLE = re.compile(rb"\A\0{4,}")
"""A log that was emptied while its job ran starts with zero bytes, which say nothing of its encoding."""
_NOT_LOGS = (".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".distcp", ".npy", ".png", ".py", ".pyc", ".ipynb", ".md")


class NotTextError(ValueError):
    """The file is an archive that cannot be read as a stream of text."""


class LogFile(NamedTuple):
    """A log file is a path to read, with how it was found."""

    path: str
    explicit: bool
    """The user named this file, and not just a folder above it."""


def find_logs(paths: Sequence[str]) -> list[LogFile]:
    """List the files among ``paths``, and those in its folders that may be logs. Raises ``FileNotFoundError``."""
    logs = []
    for path in paths:
        if os.path.isdir(path):
            logs += [LogFile(found, explicit=False) for found in _logs_under(path)]
        elif path == STDIN or os.path.exists(path):
            logs.append(LogFile(path, explicit=True))
        else:
            raise FileNotFoundError(f"{path} does not exist")
    return logs


def chunks(file: IO[bytes], problems: list[str]) -> Iterator[bytes]:
    """Yield the text of ``file``, which may be a pipe, in chunks. Raises :class:`NotTextError`.

    A compressed file that is cut short yields what it has, and adds a message to ``problems``.
    """
    parts = _read_chunks(_decompress(file), problems)
    first = next(parts, b"")
    encoding = json.detect_encoding(_HOLE.sub(b"", first))  # tells UTF-8, UTF-16 and UTF-32 apart, in any text
    return (text.encode() for text in codecs.iterdecode(itertools.chain([first], parts), encoding, "replace"))


def _logs_under(root: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for name in sorted(names):
            path = os.path.join(folder, name)
            if os.path.isfile(path) and not name.endswith(_NOT_LOGS) and "tfevents" not in name:
                yield path


def _decompress(file: IO[bytes]) -> io.BufferedIOBase:
    """Unpack ``file`` according to its content, since a pipe has no name and a rotated log's name says nothing."""
    buffered = file if isinstance(file, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, file))
    kind = filetype.guess_extension(buffered.peek())
    if kind in _UNSUPPORTED_ARCHIVES:
        raise NotTextError(f"it is a {_UNSUPPORTED_ARCHIVES[kind]} file; unpack it first, or pipe its text in")
    return _DECOMPRESSORS[kind](buffered) if kind in _DECOMPRESSORS else buffered


def _read_chunks(stream: io.BufferedIOBase, problems: list[str]) -> Iterator[bytes]:
    chunk = bytearray()
    try:
        # Not read(), which drops what it has unpacked so far when it meets the end of a file that was cut short.
        while part := stream.read1(CHUNK - len(chunk)):
            chunk += part
            if len(chunk) == CHUNK:
                yield bytes(chunk)
                chunk.clear()
    except (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError) as error:
        problems.append(f"it is cut short or damaged ({error})")
    if chunk:
        yield bytes(chunk)
