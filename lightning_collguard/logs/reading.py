"""Logs as people have them, as chunks of UTF-8 of a bounded size."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

CHUNK = 1 << 20
_BOMS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh9": "bzip2", b"\xfd7zX": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_NOT_LOGS = (".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".distcp", ".npy", ".png", ".py", ".pyc", ".ipynb", ".md")


class NotTextError(ValueError):
    pass


def expand(paths: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether it was named itself. Raises ``FileNotFoundError``."""
    for path in paths:
        if path != "-" and not os.path.exists(path):
            raise FileNotFoundError(f"{path} does not exist")
    for path in paths:
        if not os.path.isdir(path):
            yield path, True
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(names):
                found = os.path.join(folder, name)
                if os.path.isfile(found) and not name.endswith(_NOT_LOGS) and "tfevents" not in name:
                    yield found, False


def chunks(raw: IO[bytes], problems: list[str]) -> Iterator[bytes]:
    """A gzip file that is cut short gives what it has, and an entry in ``problems``."""
    buffered: Any = raw if hasattr(raw, "peek") else io.BufferedReader(raw)  # type: ignore[type-var]
    stream = gzip.GzipFile(fileobj=buffered) if buffered.peek(2)[:2] == b"\x1f\x8b" else buffered
    decoder = None
    for number, data in enumerate(_read(stream, problems)):
        if number == 0 and (encoding := _wide_encoding(data)):
            decoder = codecs.getincrementaldecoder(encoding)("replace")
        yield decoder.decode(data).encode(errors="replace") if decoder else data


def _read(stream: Any, problems: list[str]) -> Iterator[bytes]:
    data = bytearray()
    try:
        while part := stream.read1(CHUNK - len(data)):
            data += part
            if len(data) == CHUNK:
                yield bytes(data)
                data.clear()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        problems.append(f"it is cut short or damaged ({error})")
    if data:
        yield bytes(data)


def _wide_encoding(start: bytes) -> str | None:
    if kind := _ARCHIVES.get(start[:4]):
        raise NotTextError(f"it is a {kind} file; unpack it first, or pipe its text in")
    if encoding := next((name for bom, name in _BOMS if start.startswith(bom)), None):
        return encoding
    sample = start[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) / 4 and min(even, odd) < len(sample) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
