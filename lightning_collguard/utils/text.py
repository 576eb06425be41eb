"""Ranks and durations as people read them."""

from __future__ import annotations

from collections.abc import Iterable

Spans = tuple[tuple[int, int, int], ...]
"""Ranks as ``range`` arguments, so that a group of 10,000 costs a few bytes."""


def to_spans(ranks: Iterable[int]) -> Spans:
    spans: list[tuple[int, int, int]] = []
    for rank in sorted(ranks):
        start, stop, stride = spans[-1] if spans else (0, 0, 0)
        if spans and (stop - start == 1 or rank == stop - 1 + stride):
            spans[-1] = (start, rank + 1, rank - (stop - 1))
        else:
            spans.append((rank, rank + 1, 1))
    return tuple(spans)


def from_spans(spans: Spans) -> list[int]:
    return [rank for span in spans for rank in range(*span)]


def name_ranks(ranks: Iterable[int], most: int = 4) -> str:
    """``rank 3``, ``ranks 0-2, 5``, or ``ranks 0, 8, 16, 24 and 124 more``."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs[:most])
    hidden = sum(last - first + 1 for first, last in runs[most:])
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {text}{f' and {hidden} more' if hidden else ''}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def duration(seconds: float) -> str:
    if seconds < 0.995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s".replace(".0", "")
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h".replace(".0", "")
