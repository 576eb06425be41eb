"""Draw what each rank did over a run, as SVG."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape

from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard._internals.utils.text import duration
from lightning_collguard.report.console import plain
from lightning_collguard.report.run import tables
from lightning_collguard.report.run.record import SLOW, Row, Stretch
from lightning_collguard.report.run.summary import LABELS, AttemptSummary

COLOURS = {
    TimeUse.TRAINING.value: "#3d9970",
    TimeUse.START_UP.value: "#9ecae1",
    TimeUse.FAST_FORWARD.value: "#2b7bba",
    TimeUse.SAVES.value: "#7b52ab",
    TimeUse.VALIDATION.value: "#a6d854",
    TimeUse.PHASES.value: "#c49a6c",
    TimeUse.STRAGGLERS.value: "#f2b134",
    TimeUse.HANGS.value: "#d7301f",
    TimeUse.REDONE.value: "#f4a6b7",
    TimeUse.DOWNTIME.value: "#d9d9d9",
    TimeUse.OTHER.value: "#8c8c8c",
    TimeUse.WAITING.value: "#fbe7b2",
    SLOW: "#b35806",
}
NAMES = {
    **{use.value: label for use, label in LABELS.items()},
    TimeUse.WAITING.value: "in a barrier",
    SLOW: "straggling",
}

_MAX_ROWS = 48
_MAX_HOST_CHARS = 16
_MAX_TICKS = 8
_TICK_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)

# Sizes in the picture's own units, which are about pixels.
_LEFT, _WIDTH, _RIGHT = 170, 860, 24
_TOP, _BOTTOM = 22, 26
_ROW_HEIGHT, _ROW_GAP = 20, 3
_THINNEST = 0.25
_LABEL_WIDTH = 70
_NUMBER_WIDTH = 18


def draw(attempts: Sequence[AttemptSummary]) -> tuple[str, list[str]]:
    """Return the picture of consecutive ``attempts``, and the keys of ``COLOURS`` that appear in it."""
    return _Picture(attempts).draw()


class _Picture:
    def __init__(self, attempts: Sequence[AttemptSummary]) -> None:
        self._attempts = attempts
        self._origin = attempts[0].start
        self._seconds = max(attempts[-1].start + attempts[-1].duration - self._origin, 0.001)
        self._ranks = _choose_ranks(attempts)
        self._bottom = self._y(len(self._ranks))
        self._used: set[str] = set()

    def draw(self) -> tuple[str, list[str]]:
        shapes = [*self._axis(), *self._row_labels()]
        for attempt in self._attempts:
            shapes += self._attempt(attempt)
        shapes += [mark for attempt in self._attempts for mark in self._marks(attempt)]
        size = f"{_LEFT + _WIDTH + _RIGHT} {self._bottom + _BOTTOM}"
        picture = f'<svg viewBox="0 0 {size}" role="img" aria-label="What each rank did">{"".join(shapes)}</svg>'
        return picture, [name for name in COLOURS if name in self._used]

    def _attempt(self, attempt: AttemptSummary) -> Iterator[str]:
        if attempt is not self._attempts[0]:
            start = attempt.start - attempt.seconds[TimeUse.DOWNTIME]
            yield self._box(TimeUse.DOWNTIME.value, start, attempt.start, _TOP, self._bottom - _TOP - _ROW_GAP)
        met = attempt.start + attempt.before
        for row in attempt.record.rows:
            if row.rank in self._ranks:
                top = self._y(self._ranks.index(row.rank))
                for name, start, end in _stretches(attempt, row):
                    # A straggler still trains, so its mark takes only part of the row.
                    height = _ROW_HEIGHT // 3 if name == SLOW else _ROW_HEIGHT
                    where = f", on {row.host} in attempt {attempt.number}"
                    until = met + min(end, attempt.record.seconds)
                    yield self._box(name, met + start, until, top + _ROW_HEIGHT - height, height, where)

    def _marks(self, attempt: AttemptSummary) -> Iterator[str]:
        """Number the attempt, and mark the ranks that ended it."""
        left, right = self._x(attempt.start), self._x(attempt.start + attempt.duration)
        if len(self._attempts) > 1 and right - left >= _NUMBER_WIDTH:
            label = f"attempt {attempt.number}" if right - left >= _LABEL_WIDTH else attempt.number
            yield f'<path class="edge" d="M{left:.1f} 4V{self._bottom}"/><text x="{left + 4:.1f}" y="15">{label}</text>'
        for rank in set(attempt.ending.culprits).intersection(self._ranks):
            middle = self._y(self._ranks.index(rank)) + _ROW_HEIGHT / 2
            tip = escape(f"attempt {attempt.number}: {tables.describe_ending(attempt)}")
            yield f'<circle class="culprit" cx="{right:.1f}" cy="{middle}" r="5"><title>{tip}</title></circle>'

    def _box(self, name: str, start: float, end: float, top: float, height: float, where: str = "") -> str:
        left, right = self._x(start), self._x(end)
        if right - left < _THINNEST:
            return ""
        name = name if name in COLOURS else TimeUse.OTHER.value
        self._used.add(name)
        # Training is the ground on which the rest is drawn, so its box is longer than it was.
        length = "" if name == TimeUse.TRAINING else f" for {duration(end - start)}"
        return (
            f'<rect x="{left:.1f}" y="{top}" width="{right - left:.1f}" height="{height}" fill="{COLOURS[name]}">'
            f"<title>{escape(plain(NAMES[name] + length + where))}</title></rect>"
        )

    def _row_labels(self) -> Iterator[str]:
        for index, rank in enumerate(self._ranks):
            hosts = {row.host for each in self._attempts for row in each.record.rows if row.rank == rank} - {""}
            host = f"{len(hosts)} hosts" if len(hosts) > 1 else plain("".join(hosts))[:_MAX_HOST_CHARS]
            y = self._y(index) + _ROW_HEIGHT - 5
            yield f'<text x="0" y="{y}">rank {rank} <tspan class="dim">{escape(host)}</tspan></text>'

    def _axis(self) -> Iterator[str]:
        least = self._seconds / _MAX_TICKS
        day = _TICK_SECONDS[-1]
        step = next((each for each in _TICK_SECONDS if each >= least), day * math.ceil(least / day))
        unit, name = next(each for each in ((day, "d"), (3600, "h"), (60, "min"), (1, "s")) if step >= each[0])
        for seconds in range(0, int(self._seconds) + 1, step):
            x = self._x(self._origin + seconds)
            yield f'<path class="edge" d="M{x:.1f} {self._bottom}v5"/>'
            yield f'<text class="dim" x="{x:.1f}" y="{self._bottom + 18}" text-anchor="middle">'
            yield f"{seconds // unit} {name}</text>"

    def _x(self, seconds: float) -> float:
        return _LEFT + _WIDTH * (seconds - self._origin) / self._seconds

    def _y(self, index: int) -> int:
        return _TOP + index * (_ROW_HEIGHT + _ROW_GAP)


def _choose_ranks(attempts: Sequence[AttemptSummary]) -> list[int]:
    """Choose the culprits, and then the ranks that the most attempts have recorded."""
    recorded = Counter(row.rank for attempt in attempts for row in attempt.record.rows)
    culprits = [rank for attempt in reversed(attempts) for rank in attempt.ending.culprits if rank in recorded]
    chosen = dict.fromkeys([*culprits[: _MAX_ROWS // 2], *(rank for rank, _ in recorded.most_common())])
    return sorted(list(chosen)[:_MAX_ROWS])


def _stretches(attempt: AttemptSummary, row: Row) -> list[Stretch]:
    """Return a rank's stretches in the order in which they are painted over each other."""
    record = attempt.record
    first_began, last_ended = record.stepping
    stretches = [(TimeUse.START_UP.value, -attempt.before, 0.0), (TimeUse.TRAINING.value, 0.0, record.seconds)]
    if attempt.steps and attempt.redone_steps:
        share = attempt.redone_steps / (attempt.steps[1] - attempt.steps[0])
        stretches.append((TimeUse.REDONE.value, last_ended - share * (last_ended - first_began), last_ended))
    order = {SLOW: 0, TimeUse.WAITING.value: 2}
    return [*stretches, *sorted(row.stretches, key=lambda stretch: order.get(stretch[0], 1)), *record.standstills]
