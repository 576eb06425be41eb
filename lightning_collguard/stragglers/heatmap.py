"""Draw each rank's own time over the run as a heatmap, for the loggers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lightning_collguard.report.console import cells_of
from lightning_collguard.report.document import Table
from lightning_collguard.stragglers.scoring import Array

_MAX_ROWS = 64
_MAX_COLUMNS = 64
_MAX_POINTERS = 16

# Sizes in pixels. TensorBoard shows an image 350 wide, which is the plot with its left and right margins.
_LEFT, _WIDTH, _RIGHT = 66, 208, 76
_TOP, _BOTTOM = 38, 50
_MAX_HEIGHT = 256
_MAX_ROW_HEIGHT = 24
_FONT_SIZE = 12
_LINE_HEIGHT = 15
_TABLE_COLUMNS = (8, 86, 190, 266)
_SWATCH_SIZE = 14
_LEGEND_SPACING = 62

_SCALE_RATIOS = (1.0, 1.04, 1.1, 1.25, 1.5)
_SCALE_COLOURS = np.array([(236, 242, 247), (222, 231, 240), (253, 184, 99), (224, 76, 40), (110, 0, 30)])
_LEGEND_RATIOS = (1.0, 1.1, 1.25, 1.5)
_TEXT_COLOUR = (40, 40, 40)
_POINTER_COLOUR = (190, 30, 20)
_LEFT_ALIGNED, _RIGHT_ALIGNED = "lm", "rm"


class Column(NamedTuple):
    """The mean of one or more consecutive windows."""

    step: int
    """The step at which the last of those windows ended."""
    ratios: Array
    """Each row's own time over the median rank's."""


class HeatmapData:
    """The cells of the heatmap, of which there is a bounded number.

    In a large job neighbouring ranks share a row, which shows the worst of them. In a long run windows share a column.
    """

    def __init__(self) -> None:
        self.columns: list[Column] = []
        """The columns so far. The list is replaced whole and never changed, since another thread may be drawing it."""
        self.ranks_per_row = 1
        self._windows_per_column = 1
        self._windows_in_last_column = 1

    def add(self, step: int, ratios: Array) -> None:
        """Add the window that ended at ``step``, given each rank's own time over the median rank's."""
        self.ranks_per_row = math.ceil(len(ratios) / _MAX_ROWS)
        rows = np.maximum.reduceat(ratios, np.arange(0, len(ratios), self.ranks_per_row))
        columns = list(self.columns)
        if self._windows_in_last_column < self._windows_per_column:
            count = self._windows_in_last_column
            rows = (columns.pop().ratios * count + rows) / (count + 1)
            self._windows_in_last_column += 1
        else:
            if len(columns) == _MAX_COLUMNS:
                pairs = zip(columns[::2], columns[1::2], strict=True)
                columns = [Column(second.step, (first.ratios + second.ratios) / 2) for first, second in pairs]
                self._windows_per_column *= 2
            self._windows_in_last_column = 1
        self.columns = [*columns, Column(step, rows)]


def draw(data: HeatmapData, named: Sequence[int], table: Table) -> Array:
    """Return ``table`` above the heatmap, as an RGB array. TensorBoard's first tab shows pictures, and no text.

    The ``named`` ranks get a pointer.
    """
    rows = cells_of(table)
    image = Image.new("RGB", (_LEFT + _WIDTH + _RIGHT, _LINE_HEIGHT * len(rows) + _FONT_SIZE), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(_FONT_SIZE)
    for index, cells in enumerate(rows):
        colour = _POINTER_COLOUR if index - 1 in table.marked else _TEXT_COLOUR
        for x, cell in zip(_TABLE_COLUMNS, cells, strict=True):
            pen.text((x, 10 + _LINE_HEIGHT * index), " ".join(cell.split()), colour, font, _LEFT_ALIGNED)
    return np.concatenate([np.asarray(image), _draw_heatmap(data, named)])


def _draw_heatmap(data: HeatmapData, named: Sequence[int]) -> Array:
    columns, ranks_per_row = data.columns, data.ranks_per_row
    cells = np.stack([column.ratios for column in columns], axis=1)
    row_height = min(_MAX_ROW_HEIGHT, _MAX_HEIGHT // len(cells))
    height = row_height * len(cells)
    right, bottom = _LEFT + _WIDTH, _TOP + height
    image = Image.new("RGB", (right + _RIGHT, bottom + _BOTTOM), "white")
    image.paste(Image.fromarray(_colour(cells)).resize((_WIDTH, height), Image.Resampling.NEAREST), (_LEFT, _TOP))
    pen = ImageDraw.Draw(image)
    font = ImageFont.load_default(_FONT_SIZE)

    def write(x: float, y: float, text: str, anchor: str, colour: tuple[int, int, int] = _TEXT_COLOUR) -> None:
        pen.text((x, y), text, colour, font, anchor)

    def middle_of(row: int) -> float:
        return _TOP + (row + 0.5) * row_height

    write(_LEFT, 10, "Own time, over the median rank's", _LEFT_ALIGNED)
    if ranks_per_row > 1:
        write(_LEFT, 26, f"A row shows the worst of {ranks_per_row} ranks", _LEFT_ALIGNED)
    for row in range(0, len(cells), _rows_per_label(row_height)):
        write(_LEFT - 8, middle_of(row), f"rank {row * ranks_per_row}", _RIGHT_ALIGNED)

    pointers: list[float] = []
    for rank in named[:_MAX_POINTERS]:
        y = middle_of(rank // ranks_per_row)
        if all(abs(y - other) >= _LINE_HEIGHT for other in pointers):
            pointers.append(y)
            write(right + 6, y, f"< rank {rank}", _LEFT_ALIGNED, _POINTER_COLOUR)

    write(_LEFT, bottom + 12, f"step {columns[0].step:,}", _LEFT_ALIGNED)
    write(right, bottom + 12, f"step {columns[-1].step:,}", _RIGHT_ALIGNED)
    for index, ratio in enumerate(_LEGEND_RATIOS):
        x, y = _LEFT + _LEGEND_SPACING * index, bottom + 28
        pen.rectangle((x, y, x + _SWATCH_SIZE, y + _SWATCH_SIZE), tuple(_colour(np.array(ratio)).tolist()))
        write(x + _SWATCH_SIZE + 4, y + _SWATCH_SIZE // 2, f"{ratio:g}x", _LEFT_ALIGNED)
    return np.asarray(image)


def _rows_per_label(row_height: int) -> int:
    """Label fewer rows when they are thin, so that the labels do not overlap."""
    if row_height >= 14:
        return 1
    return 2 if row_height >= 8 else 8


def _colour(ratios: Array) -> Array:
    channels = [np.interp(ratios, _SCALE_RATIOS, channel) for channel in _SCALE_COLOURS.T]
    return np.stack(channels, axis=-1).astype(np.uint8)
