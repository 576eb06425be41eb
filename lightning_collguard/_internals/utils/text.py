"""Formats ranks, counts and durations for people, and packs sets of ranks into ranges."""

from __future__ import annotations

import signal
from collections.abc import Iterable

Spans = tuple[tuple[int, int, int], ...]
"""A set of ranks as the ``(start, stop, stride)`` of ranges, so that a group of 10,000 takes a few bytes."""


def to_spans(ranks: Iterable[int]) -> Spans:
    """Pack ``ranks`` into evenly spaced ranges."""
    spans: list[tuple[int, int, int]] = []
    for rank in sorted(ranks):
        if spans:
            start, stop, stride = spans[-1]
            last = stop - 1
            if last == start or rank == last + stride:  # a range of one rank can take any stride
                spans[-1] = (start, rank + 1, rank - last)
                continue
        spans.append((rank, rank + 1, 1))
    return tuple(spans)


def from_spans(spans: Spans) -> list[int]:
    """Unpack what :func:`to_spans` has packed."""
    return [rank for span in spans for rank in range(*span)]


def name_ranks(ranks: Iterable[int], most: int = 4) -> str:
    """Name ranks in at ``most`` so many runs: ``rank 3``, ``ranks 0-2, 5``, or ``ranks 0, 8, 16, 24 and 124 more``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    noun = "rank" if len(ordered) == 1 else "ranks"
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    hidden = sum(last - first + 1 for first, last in runs[most:])
    return f"{noun} {listed} and {hidden} more" if hidden else f"{noun} {listed}"


def counted(count: int, noun: str) -> str:
    """Put a count before a noun: ``1 host``, ``2 hosts``."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def sentence(text: str) -> str:
    """Capitalise the first letter, and unlike ``str.capitalize`` leave the rest alone."""
    return text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    """Format a duration in a unit that suits it: ``40 ms``, ``2.5 s``, ``90 s``, ``30 min``, ``12 h``."""
    if seconds < 0.995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:  # from here it would round to 10.0
        return f"{seconds:.1f} s".replace(".0", "")
    if seconds < 2 * 60:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h".replace(".0", "")


def size_in_bytes(count: int) -> str:
    """Format an amount of memory: ``40 MB``, ``4.3 GB``."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def describe_exit(code: int | None) -> str:
    """Say how a process has ended, as in ``exited with code 1``. A negative ``code`` is a signal."""
    if code is None:
        return "is gone"
    if code >= 0:
        return f"exited with code {code}"
    name = next((member.name for member in signal.Signals if member == -code), f"signal {-code}")
    return f"was killed by {name}"
