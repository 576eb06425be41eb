"""How long phases have taken, kept across restarts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_collguard.protocol.messages import RankTimings, RankView
from lightning_collguard.report import files

_MOST = 256


class History:
    """The link thread updates this and a writer thread loads and saves it; each swaps in whole dicts."""

    def __init__(self) -> None:
        self._stored: dict[str, dict[str, float]] = {"longest": {}, "lone": {}}
        self._seen: dict[str, dict[str, float]] = {"longest": {}, "lone": {}}
        self._timings: dict[int, RankTimings] = {}
        self._entered_by: dict[str, set[int]] = {}
        self._between_steps: dict[str, float] = {}
        self._saved: object = None
        self._path: str | None = None

    @property
    def longest(self) -> dict[str, float]:
        """The longest completed run of each phase."""
        return self._merged("longest")

    @property
    def lone(self) -> dict[str, float]:
        """The same for phases that only some ranks enter between steps, unfinished runs included."""
        return self._merged("lone")

    def update(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings]) -> None:
        longest = dict(self._seen["longest"])
        for rank, timings in timings_by_rank.items():
            if self._timings.get(rank) is not timings:
                self._timings[rank] = timings
                for name, timing in timings.phases.items():
                    longest[name] = max(longest.get(name, 0.0), timing.longest)
                    self._note(name, rank, timing.longest if timing.between_steps else 0.0)
        for view in job:
            progress = view.heartbeat.progress
            if progress and progress.between_steps:
                # A phase that has stopped advancing is a hang, which must not teach patience.
                moving = progress.done > 0 and view.idle_seconds < progress.elapsed / 2
                self._note(progress.name, view.rank, progress.elapsed + (progress.eta or 0) if moving else 0.0)
        lone = {
            name: seconds for name, seconds in self._between_steps.items() if len(self._entered_by[name]) < len(job)
        }
        self._seen = {"longest": _trim(longest), "lone": lone}

    def load(self, path: str) -> None:
        """Raises ``OSError`` or ``ValueError`` for a file that cannot be used."""
        self._path = path
        try:
            content = files.read_json(path)
        except (FileNotFoundError, NotADirectoryError):
            return
        except files.NewerFormatError:
            self._path = None
            raise
        self._stored = {kind: _durations(content.get(kind)) for kind in self._stored}

    def save(self) -> None:
        content = {"format": files.FORMAT, "longest": self.longest, "lone": self.lone}
        if self._path and content != self._saved and (content["longest"] or content["lone"]):
            self._saved = content
            files.write_json(self._path, content)

    def _note(self, name: str, rank: int, seconds: float) -> None:
        if name in self._entered_by or len(self._entered_by) < _MOST:
            self._entered_by.setdefault(name, set()).add(rank)
            if seconds > self._between_steps.get(name, 0.0):
                self._between_steps[name] = seconds

    def _merged(self, kind: str) -> dict[str, float]:
        stored, view = self._stored[kind], self._seen[kind]
        return _trim({name: round(max(stored.get(name, 0.0), view.get(name, 0.0)), 3) for name in {*stored, *view}})


def _durations(raw: Any) -> dict[str, float]:
    items = raw.items() if isinstance(raw, dict) else ()
    return {name: float(value) for name, value in items if type(value) in (int, float) and 0 <= value < math.inf}


def _trim(durations: dict[str, float]) -> dict[str, float]:
    return dict(sorted(durations.items(), key=lambda item: -item[1])[:_MOST])
