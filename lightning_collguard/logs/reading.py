"""Find log files, and read them as UTF-8 chunks of a bounded size, whatever their compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple, cast

import charset_normalizer
import filetype

CHUNK = 1 << 20
"""Bytes that are read at a time."""
STDIN = "-"

_DECOMPRESSORS: dict[str | None, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    "gz": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
}
_UNSUPPORTED_ARCHIVES = {"zip": "zip", "zst": "zstd"}
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ASCII_ENCODINGS = ["utf_8", "latin_1"]
"""These need no decoding, since all that the scanner looks for is ASCII."""
_HALF_A_PAIR = range(0xD8, 0xDC)
"""The last byte of the first half of a UTF-16 character such as an emoji."""
_NOT_LOGS = (".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".distcp", ".npy", ".png", ".py", ".pyc", ".ipynb", ".md")


class NotTextError(ValueError):
    """The file is an archive that cannot be read as a stream of text."""


class LogFile(NamedTuple):
    """A file to read."""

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
    encoding = _encoding_of(first)
    parts = itertools.chain([first], parts)
    if encoding not in _WIDE_ENCODINGS:
        return parts
    return (text.encode(errors="replace") for text in codecs.iterdecode(parts, encoding, "replace"))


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


def _encoding_of(start: bytes) -> str:
    whole_characters = start[: len(start) // 4 * 4]  # a chunk, or a file that was cut short, may end inside one
    if whole_characters and whole_characters[-1] in _HALF_A_PAIR:
        whole_characters = whole_characters[:-2]
    guess = charset_normalizer.from_bytes(
        whole_characters, cp_isolation=_ASCII_ENCODINGS + _WIDE_ENCODINGS, preemptive_behaviour=False
    ).best()
    return guess.encoding if guess else "utf_8"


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
