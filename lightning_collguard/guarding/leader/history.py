"""Remembers how long each phase has taken, in ``history.json``, so that a restarted job can allow for slow ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_collguard._internals.protocol.messages import RankTimings, RankView
from lightning_collguard.report import files

_MAX_PHASES = 256


class _Durations(NamedTuple):
    """Holds the phases' durations in seconds, by name. See the properties of :class:`History`."""

    longest: dict[str, float]
    partial_phases: dict[str, float]


class History:
    """Keeps the phases' durations, from this run and from the file.

    One thread calls :meth:`update`, and another :meth:`load` and :meth:`save`. They need no lock, because each replaces
    its ``_Durations`` whole.
    """

    def __init__(self) -> None:
        self._stored = _Durations({}, {})
        self._this_run = _Durations({}, {})
        self._timings: dict[int, RankTimings] = {}
        """Each rank's last timings that have been taken in."""
        self._entered_by: dict[str, set[int]] = {}
        self._longest_between_steps: dict[str, float] = {}
        self._path: str | None = None
        self._saved: files.Json | None = None

    @property
    def longest(self) -> dict[str, float]:
        """The longest completed run of each phase."""
        return _merge(self._stored.longest, self._this_run.longest)

    @property
    def partial_phases(self) -> dict[str, float]:
        """The longest run, finished or not, of each phase that only some ranks enter between steps.

        The other ranks wait for it under the timeouts of steady steps, which must be widened to cover it.
        """
        return _merge(self._stored.partial_phases, self._this_run.partial_phases)

    def update(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings]) -> None:
        """Take in the phases that the ranks have completed, and those that they are in."""
        longest = dict(self._this_run.longest)
        for rank, timings in timings_by_rank.items():
            if self._timings.get(rank) is not timings:
                self._timings[rank] = timings
                for name, timing in timings.phases.items():
                    longest[name] = max(longest.get(name, 0.0), timing.longest)
                    self._note_entry(name, rank, timing.longest if timing.between_steps else 0.0)
        for view in job:
            progress = view.heartbeat.progress
            if progress and progress.between_steps:
                # A phase that has stopped advancing is a hang, which must not lengthen the next run's timeouts.
                advancing = progress.done > 0 and view.idle_seconds < progress.elapsed / 2
                expected_seconds = progress.elapsed + (progress.eta or 0)
                self._note_entry(progress.name, view.rank, expected_seconds if advancing else 0.0)
        partial_phases = {
            name: seconds
            for name, seconds in self._longest_between_steps.items()
            if len(self._entered_by[name]) < len(job)
        }
        self._this_run = _Durations(_keep_longest(longest), partial_phases)

    def load(self, path: str) -> None:
        """Read the file, if there is one, and save to it from now on. Raises ``OSError`` or ``ValueError``."""
        self._path = path
        try:
            content = files.read_json(path)
        except (FileNotFoundError, NotADirectoryError):
            return
        except files.NewerFormatError:
            self._path = None
            raise
        self._stored = _Durations(_valid_durations(content.get("longest")), _valid_durations(content.get("lone")))

    def save(self) -> None:
        """Write the file, if anything has changed. Raises ``OSError``."""
        content = {"format": files.FORMAT, "longest": self.longest, "lone": self.partial_phases}
        if self._path and content != self._saved and (content["longest"] or content["lone"]):
            self._saved = content
            files.write_json(self._path, content)

    def _note_entry(self, name: str, rank: int, seconds_between_steps: float) -> None:
        if name in self._entered_by or len(self._entered_by) < _MAX_PHASES:
            self._entered_by.setdefault(name, set()).add(rank)
            if seconds_between_steps > self._longest_between_steps.get(name, 0.0):
                self._longest_between_steps[name] = seconds_between_steps


def _valid_durations(raw: object) -> dict[str, float]:
    if not isinstance(raw, dict):
        return {}
    return {name: float(value) for name, value in raw.items() if type(value) in (int, float) and 0 <= value < math.inf}


def _merge(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    names = {*first, *second}
    return _keep_longest({name: round(max(first.get(name, 0.0), second.get(name, 0.0)), 3) for name in names})


def _keep_longest(durations: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(durations.items(), key=lambda item: -item[1])[:_MAX_PHASES])
