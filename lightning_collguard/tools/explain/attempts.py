"""Divide what a scan has found into the attempts of the job, and notice ranks that one attempt started twice."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeGuard

from lightning_collguard._internals.utils.text import name_ranks, sentence
from lightning_collguard.diagnosis.known_errors import PATTERNS, ErrorRole
from lightning_collguard.tools.explain.events import Event, Marker, Milestone, ScannedLog

_ATTEMPT_FOLDER = re.compile(r"attempt_(\d{1,6})[/\\]\d+[/\\][^/\\]+$")
"""This matches the path of a rank's log under torchrun's ``--log-dir``."""

_Timeline = list[Event | Marker]

_RANK_CLASH = next(pattern for pattern in PATTERNS if pattern.name == "rank-clash")
_ENDS_OF_A_HUNG_START = ("rendezvous", "store-timeout", "terminated", "time-limit", "hangup", "interrupted")


@dataclass
class LoggedAttempt:
    """An attempt holds what all the logs say about one start of the job."""

    events: dict[tuple[str, int | None], Event] = field(default_factory=dict)
    """This holds the first event of each kind on each rank, in the order of the input."""
    starts: list[tuple[str, Marker]] = field(default_factory=list)
    """This holds each line in which a rank says that it has started, with the path of its log."""
    have_ranks_met: bool = False

    @property
    def has_failed(self) -> bool:
        """Return whether the attempt has an error that is more than a harmless hint."""
        return any(event.shows_failure for event in self.events.values())

    def add(self, path: str, timeline: Iterable[Event | Marker]) -> None:
        """Add one log's part of this attempt."""
        for item in timeline:
            if isinstance(item, Event):
                first = self.events.setdefault((item.name, item.rank), item)
                if item.collective and first.collective is None:
                    named = replace(first, collective=item.collective, input_size=item.input_size)
                    self.events[item.name, item.rank] = named
            elif item.milestone is Milestone.RANK_STARTED:
                self.starts.append((path, item))
            elif item.milestone is Milestone.RANKS_MET:
                self.have_ranks_met = True


def find_attempts(logs: Sequence[ScannedLog]) -> tuple[dict[int, LoggedAttempt], list[str]]:
    """Return the job's attempts by their numbers, from 1, and the logs whose errors may be counted for the wrong one.

    The logs are matched by counting their attempts, which is a guess for a log that shows fewer than another.
    """
    attempts: dict[int, LoggedAttempt] = defaultdict(LoggedAttempt)
    counts = {}
    for log in logs:
        if folder := _ATTEMPT_FOLDER.search(log.path):
            attempts[int(folder[1]) + 1].add(log.path, log.timeline)
            continue
        parts = _Splitter(log.timeline).split()
        for number, part in enumerate(parts, start=1):
            attempts[number].add(log.path, part)
        if any(isinstance(item, Event) and item.shows_failure for item in log.timeline):
            counts[log.path] = len(parts)
    return dict(sorted(attempts.items())), [path for path, count in counts.items() if count < max(attempts)]


class _Splitter:
    """A splitter walks through one log's timeline, and cuts it wherever the job was started again."""

    def __init__(self, timeline: _Timeline) -> None:
        self._timeline = timeline
        self._parts: list[_Timeline] = []
        self._last_restart: str | None = None
        self._has_rank_zero = any(_is_start(item) and item.rank == 0 for item in timeline)
        self._begin([])

    def split(self) -> list[_Timeline]:
        """Return the timeline of each attempt."""
        for item in self._timeline:
            if isinstance(item, Marker):
                self._cut_if_restarted(item)
            self._append(item)
        return self._parts

    def _begin(self, items: _Timeline) -> None:
        """Begin the next attempt with ``items``."""
        self._parts.append([])
        self._started: set[tuple[int, str]] = set()
        self._seen: set[Milestone] = set()
        self._has_failed = False
        self._launcher_failures: dict[str, int] = {}
        """This maps each torchrun that has reported a failure, and not given up, to the index after that report."""
        for item in items:
            self._append(item)

    def _append(self, item: Event | Marker) -> None:
        self._parts[-1].append(item)
        if isinstance(item, Event):
            # A rank logs that it waits for the others while they are still starting.
            self._has_failed |= item.shows_failure and not (item.role is ErrorRole.WAIT and "Waiting in" in item.text)
            return
        self._seen.add(item.milestone)
        if item.milestone is Milestone.RANK_STARTED:
            self._started.add((item.rank, item.label))
        elif item.milestone is Milestone.WORKER_FAILED and item.label:
            self._launcher_failures[item.label] = len(self._parts[-1])
        elif item.milestone is Milestone.LAUNCHER_GAVE_UP:
            self._launcher_failures.clear()

    def _cut_if_restarted(self, marker: Marker) -> None:
        current = self._parts[-1]
        if marker.milestone is Milestone.RESTARTING:
            self._on_restart_message(marker)
        elif marker.milestone is Milestone.WORKER_FAILED and marker.label in self._launcher_failures:
            # By default torchrun restarts its workers without a word, but it reports only one failure an attempt.
            self._cut_at(max(self._launcher_failures.values()))
        elif marker.milestone is Milestone.LAUNCHED and self._seen & {Milestone.CANCELLED, Milestone.LAUNCHER_GAVE_UP}:
            self._cut_at(len(current))
        elif marker.milestone is Milestone.RANK_STARTED and self._starts_next_attempt(marker):
            index = len(current)
            if self._has_failed:  # ranks that had not got so far last time may have started just before this one
                while _is_start(current[index - 1]):
                    index -= 1
            self._cut_at(index)

    def _starts_next_attempt(self, start: Marker) -> bool:
        """Return whether a rank's start belongs to a new attempt, and not to the current one."""
        if Milestone.CANCELLED in self._seen:
            return True
        if not self._started:
            return bool(self._launcher_failures)
        if (start.rank, start.label) not in self._started:
            return False
        # Only rank 0 says that the ranks have met, so another node's log is silent about it.
        return self._has_failed or Milestone.RANKS_MET in self._seen or not self._has_rank_zero

    def _on_restart_message(self, marker: Marker) -> None:
        if marker.label != self._last_restart or Milestone.RANKS_MET in self._seen:
            self._last_restart = marker.label
            self._begin([])
            return
        # Each node announces the same restart. The errors before a slower node's message are of the attempt before.
        current = self._parts.pop()
        self._parts[-1] += [item for item in current if not _is_start(item)]
        self._begin([item for item in current if _is_start(item)])

    def _cut_at(self, index: int) -> None:
        current = self._parts[-1]
        moved = current[index:]
        del current[index:]
        self._begin(moved)


def _is_start(item: Event | Marker) -> TypeGuard[Marker]:
    return isinstance(item, Marker) and item.milestone is Milestone.RANK_STARTED


class Clash(NamedTuple):
    """A clash holds an event for each rank that started twice, and the ranks that never started."""

    events: list[Event]
    missing: list[int]


def find_clash(attempt: LoggedAttempt) -> Clash | None:
    """Return the clash in an attempt that started the right number of processes, but some with the same rank."""
    failures = [event for event in attempt.events.values() if event.shows_failure and not event.vague]
    if not attempt.starts or attempt.have_ranks_met or any(each.kind not in _ENDS_OF_A_HUNG_START for each in failures):
        return None
    _, first = attempt.starts[0]
    starts: dict[int, list[tuple[str, Marker]]] = defaultdict(list)
    for path, start in attempt.starts:
        if start.world_size != first.world_size:
            return None
        if start.label == first.label:
            starts[start.rank].append((path, start))
    repeated = {rank: each[1] for rank, each in starts.items() if len(each) > 1}
    # Without rank 0's output, the ranks may have met unseen.
    if not repeated or 0 not in starts or sum(map(len, starts.values())) != first.world_size:
        return None
    missing = [rank for rank in range(first.world_size) if rank not in starts]
    detail = (
        f"{sentence(name_ranks(repeated))} started more than once, and {name_ranks(missing)} never started. "
        "Unless these lines come from separate runs, two hosts have the same node rank."
    )
    events = [
        Event(_RANK_CLASH, rank, path, start.line, start.text, detail=detail)
        for rank, (path, start) in repeated.items()
    ]
    return Clash(events, missing)
