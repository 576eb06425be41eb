"""A picture of each rank's own time over the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lightning_collguard.diagnosis.stragglers import Array

_MOST_ROWS, _MOST_COLUMNS = 64, 64
# TensorBoard shows an image 350 pixels wide.
_LEFT, _TOP, _WIDTH, _RIGHT, _BOTTOM = 66, 38, 208, 76, 50
_RATIOS = (1.0, 1.04, 1.1, 1.25, 1.5)
_COLOURS = np.array([(236, 242, 247), (222, 231, 240), (253, 184, 99), (224, 76, 40), (110, 0, 30)])
_INK = (40, 40, 40)


class Heat:
    """Bounded: neighbouring ranks share a row, which shows the worst of them, and old columns are merged."""

    def __init__(self) -> None:
        self.columns: list[tuple[int, Array]] = []
        self.ranks = self.per_row = 1
        self._per_column, self._in_last = 1, 1

    def add(self, step: int, ratios: Array) -> None:
        self.ranks, self.per_row = len(ratios), -(-len(ratios) // _MOST_ROWS)
        rows = np.maximum.reduceat(ratios, np.arange(0, len(ratios), self.per_row))
        columns = list(self.columns)  # a writer thread may be drawing the old list
        if self._in_last < self._per_column:
            rows = (columns.pop()[1] * self._in_last + rows) / (self._in_last + 1)
            self._in_last += 1
        else:
            if len(columns) == _MOST_COLUMNS:
                columns = [
                    (second[0], (first[1] + second[1]) / 2)
                    for first, second in zip(columns[::2], columns[1::2], strict=True)
                ]
                self._per_column *= 2
            self._in_last = 1
        self.columns = [*columns, (step, rows)]


def draw(heat: Heat, named: Sequence[int]) -> Array:
    """An RGB image, rows first. ``named`` ranks are pointed out."""
    columns = heat.columns
    cells = np.stack([rows for _, rows in columns], axis=1)
    row_height = min(24, 256 // len(cells))
    height = row_height * len(cells)
    image = Image.new("RGB", (_LEFT + _WIDTH + _RIGHT, _TOP + height + _BOTTOM), "white")
    image.paste(Image.fromarray(_colour(cells)).resize((_WIDTH, height), Image.Resampling.NEAREST), (_LEFT, _TOP))
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(12)

    def write(x: float, y: float, text: str, anchor: str, colour: Any = _INK) -> None:
        pen.text((x, y), text, colour, font, anchor)

    write(_LEFT, 10, "Own time, over the median rank's", "lm")
    write(_LEFT, 26, f"A row shows the worst of {heat.per_row} ranks" if heat.per_row > 1 else "", "lm")
    for row in range(0, len(cells), 1 if row_height >= 14 else 2 if row_height >= 8 else 8):
        write(_LEFT - 8, _TOP + (row + 0.5) * row_height, f"rank {row * heat.per_row}", "rm")
    taken: list[float] = []
    for rank in named[:16]:
        y = _TOP + (rank // heat.per_row + 0.5) * row_height
        if all(abs(y - other) >= 15 for other in taken):
            taken.append(y)
            write(_LEFT + _WIDTH + 6, y, f"< rank {rank}", "lm", (190, 30, 20))
    write(_LEFT, _TOP + height + 12, f"step {columns[0][0]:,}", "lm")
    write(_LEFT + _WIDTH, _TOP + height + 12, f"step {columns[-1][0]:,}", "rm")
    for index, ratio in enumerate((1.0, 1.1, 1.25, 1.5)):
        x, y = _LEFT + 62 * index, _TOP + height + 28
        pen.rectangle((x, y, x + 14, y + 14), tuple(_colour(np.array(ratio)).tolist()))
        write(x + 18, y + 7, f"{ratio:g}x", "lm")
    return np.asarray(image)


def _colour(ratios: Array) -> Array:
    return np.stack([np.interp(ratios, _RATIOS, channel) for channel in _COLOURS.T], axis=-1).astype(np.uint8)
