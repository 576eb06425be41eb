"""Sort attempts into runs, and split each run's wall time by what it was spent on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard.report.run.record import AttemptRecord, Ending, PlainEnding

LABELS = {
    TimeUse.TRAINING: "training",
    TimeUse.START_UP: "start-up",
    TimeUse.FAST_FORWARD: "fast-forward",
    TimeUse.SAVES: "saves",
    TimeUse.VALIDATION: "validation",
    TimeUse.PHASES: "other phases",
    TimeUse.STRAGGLERS: "waiting on stragglers",
    TimeUse.HANGS: "hangs and failures",
    TimeUse.REDONE: "redone steps",
    TimeUse.DOWNTIME: "downtime",
    TimeUse.OTHER: "other",
}
"""The uses into which a run's time is split, as people read them."""

_USES = {use.value: use for use in LABELS}
_CLOCK_SKEW = 60.0
"""An attempt on another host may seem to begin this much before the last has ended."""


@dataclass(frozen=True)
class AttemptSummary:
    """This adds to an attempt's record what only the rest of its run can tell, such as its redone steps."""

    number: int
    record: AttemptRecord
    ending: Ending
    start: float
    """When its processes started, in seconds since the run began."""
    before: float
    """The seconds from the start of its processes until its ranks met."""
    steps: tuple[int, int] | None
    """The attempt's first and last step; ``None`` if it took none."""
    steps_estimated: bool
    """The attempt resumed without telling the guard at which step."""
    redone_steps: int
    """The number of its steps that were lost, so that a later attempt had to take them again."""
    seconds: dict[TimeUse, float]
    """The attempt's seconds by use, with the downtime before it."""

    @property
    def duration(self) -> float:
        return self.before + self.record.seconds

    @property
    def failed(self) -> bool:
        """Return whether it ended with no warning that a checkpoint could have followed."""
        return self.ending.how not in (PlainEnding.FINISHED, PlainEnding.STOPPED, PlainEnding.RUNNING)


@dataclass(frozen=True)
class RunSummary:
    """A run is a series of attempts, each of which resumed the one before."""

    attempts: Sequence[AttemptSummary]

    @property
    def started(self) -> float:
        """The time at which the run began, in seconds since 1970."""
        return self.attempts[0].record.met - self.attempts[0].before

    @property
    def wall(self) -> float:
        return self.attempts[-1].start + self.attempts[-1].duration

    @property
    def seconds(self) -> dict[TimeUse, float]:
        """The wall time by use."""
        return {use: sum(attempt.seconds.get(use, 0.0) for attempt in self.attempts) for use in LABELS}

    @property
    def shares(self) -> dict[TimeUse, float]:
        return {use: seconds / self.wall if self.wall else 0.0 for use, seconds in self.seconds.items()}

    def has(self, attempt_id: object) -> bool:
        return any(attempt.record.id == attempt_id for attempt in self.attempts)


def find_runs(attempts: Iterable[AttemptRecord], now: float) -> list[RunSummary]:
    """Return the runs that ``attempts`` make up. The one that was last heard from comes last."""
    chains: list[list[AttemptRecord]] = []
    for attempt in sorted(attempts, key=lambda attempt: attempt.met):
        candidates = [chain for chain in chains if _continues(attempt, chain[-1])]
        chain = max(candidates, key=lambda chain: _likeness(attempt, chain[-1]), default=None)
        if chain is None:
            chains.append([attempt])
        else:
            chain.append(attempt)
    return [summarise(chain, now) for chain in sorted(chains, key=lambda chain: chain[-1].updated)]


def _has_finished(attempt: AttemptRecord) -> bool:
    return attempt.ending is not None and attempt.ending.how == PlainEnding.FINISHED


def _continues(attempt: AttemptRecord, previous: AttemptRecord) -> bool:
    """Return whether ``attempt`` may be a restart of ``previous``. Unrelated jobs often share one log folder."""
    same_clock = attempt.hosts[:1] == previous.hosts[:1]
    if attempt.met < previous.updated - min(1.0 if same_clock else _CLOCK_SKEW, previous.seconds / 2):
        return False
    if _has_finished(previous) and not attempt.first_step:
        return False
    from_scratch = attempt.first_step == 0 and not attempt.resumed
    return attempt.command == previous.command or (attempt.folder == previous.folder and not from_scratch)


def _likeness(attempt: AttemptRecord, previous: AttemptRecord) -> tuple[bool, bool, bool, float]:
    same_step = bool(attempt.first_step) and attempt.first_step == previous.saved_step
    return (attempt.command == previous.command, attempt.folder == previous.folder, same_step, previous.updated)


def summarise(chain: Sequence[AttemptRecord], now: float) -> RunSummary:
    """Return the summary of one run, given its attempts from the oldest to the newest."""
    numbered = _number_steps(chain)
    redone = _count_redone([steps for steps, _ in numbered])
    summaries: list[AttemptSummary] = []
    end = 0.0
    for index, (record, (steps, estimated)) in enumerate(zip(chain, numbered, strict=True)):
        # Hosts' clocks meet only here. A process may also be older than the end of the last attempt, as a spare is.
        gap = max(record.met - chain[index - 1].updated, 0.0) if index else record.before
        before = min(record.before, gap)
        seconds = _split(record)
        seconds[TimeUse.START_UP] += before
        seconds[TimeUse.DOWNTIME] += gap - before
        if steps and redone[index]:
            lost = seconds[TimeUse.TRAINING] * redone[index] / (steps[1] - steps[0])
            seconds[TimeUse.REDONE] += lost
            seconds[TimeUse.TRAINING] -= lost
        alive = index == len(chain) - 1 and now - record.updated < record.silent_after
        ending = record.ending or Ending((PlainEnding.RUNNING if alive else PlainEnding.KILLED).value)
        start = end + gap - before
        summaries.append(
            AttemptSummary(index + 1, record, ending, start, before, steps, estimated, redone[index], seconds)
        )
        end += gap + record.seconds
    return RunSummary(summaries)


def _split(record: AttemptRecord) -> dict[TimeUse, float]:
    """Return the seconds by use since the ranks met. They add up, even where ranks did different things at once."""
    seconds = dict.fromkeys(LABELS, 0.0)
    for name, value in record.spent.items():
        seconds[_USES.get(name, TimeUse.OTHER)] += value
    booked = sum(seconds.values())
    if booked > record.seconds:
        return {use: value * record.seconds / booked for use, value in seconds.items()}
    seconds[TimeUse.START_UP if record.first_step is None else TimeUse.TRAINING] += record.seconds - booked
    return seconds


def _number_steps(chain: Sequence[AttemptRecord]) -> list[tuple[tuple[int, int] | None, bool]]:
    """Return each attempt's first and last step, and whether those are estimates.

    A hand-written loop may resume in a way that hides its step count. It is taken to go on from the last save.
    """
    numbered: list[tuple[tuple[int, int] | None, bool]] = []
    resume_point = 0
    for record in chain:
        if record.first_step is None:
            numbered.append((None, False))
            continue
        offset = resume_point if record.resumed and record.first_step == 0 else 0
        last = max(record.last_step or 0, record.first_step)
        numbered.append(((record.first_step + offset, last + offset), offset > 0))
        resume_point = offset + (last if record.saved_step is None else record.saved_step)
    return numbered


def _count_redone(ranges: Sequence[tuple[int, int] | None]) -> list[int]:
    """Return for each attempt how many of its steps lie beyond the point from which some later one started."""
    redone, lowest_start = [], math.inf
    for steps in reversed(ranges):
        first, last = steps or (0, 0)
        redone.append(int(max(last - max(first, lowest_start), 0)))
        if steps:
            lowest_start = min(lowest_start, first)
    return redone[::-1]
