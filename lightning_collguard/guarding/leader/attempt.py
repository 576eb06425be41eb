"""Builds this attempt's record: it splits the job's time by use, from the ranks' ledgers and what the leader sees."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lightning_collguard._internals.protocol.messages import (
    ErrorFate,
    RankState,
    RankTimings,
    RankView,
    TimeSpent,
    TimeUse,
)
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.exit_codes import STOPPED_CODE
from lightning_collguard.guarding.probes.time_ledger import MAX_SPANS, TimeLedger
from lightning_collguard.report.files import Json
from lightning_collguard.report.run.record import (
    SLOW,
    AttemptRecord,
    Ending,
    PlainEnding,
    RecordedStraggler,
    Row,
    Stretch,
)
from lightning_collguard.stragglers.scoring import stall_threshold
from lightning_collguard.stragglers.windows import Slowness

_MAX_ROWS = 32
_MAX_CULPRITS = 256
_MAX_DETAIL_CHARS = 200
_IDLE_ERROR = 2.0
"""A rank notices its progress only when it is sampled, so its idle time can be short by this much."""
_LONGEST_OF_ANY_RANK = (TimeUse.FAST_FORWARD, TimeUse.SAVES, TimeUse.VALIDATION, TimeUse.PHASES)
"""While one rank does this, the others wait for it. Their wait is booked to their stage, of which the least counts."""
_SHORTEST_OF_ALL_RANKS = (TimeUse.START_UP, TimeUse.OTHER)


@dataclass
class _Standstills:
    """Adds up the times in which no rank made progress between two steps."""

    seconds: dict[TimeUse, float] = field(default_factory=lambda: {TimeUse.HANGS: 0.0, TimeUse.STRAGGLERS: 0.0})
    stretches: deque[Stretch] = field(default_factory=lambda: deque(maxlen=MAX_SPANS))
    current: tuple[TimeUse, float, float] | None = None
    last_ended: float = 0.0

    def end_current(self) -> None:
        if self.current:
            use, start, self.last_ended = self.current
            self.seconds[use] += self.last_ended - start
            self.stretches.append((use.value, round(start, 3), round(self.last_ended, 3)))
            self.current = None


class AttemptTracker:
    """Builds the record. It does no I/O, and only one thread at a time may use it.

    Args:
        ledger: This rank's.
        rank: This rank.
        started_before: How long before the ranks met this attempt began.
        wall_clock: Returns the seconds since 1970.
    """

    def __init__(
        self, ledger: TimeLedger, rank: int, started_before: float, wall_clock: Callable[[], float] = time.time
    ) -> None:
        self.ending: Ending | None = None
        self._ledger = ledger
        self._rank = rank
        self._before = started_before
        self._met = wall_clock() - self._ledger.elapsed
        self._command = hashlib.blake2s(os.fsencode(repr(sys.argv)), digest_size=6).hexdigest()
        self._ranks: Sequence[RankView] = ()
        self._spent: dict[int, TimeSpent] = {}
        self._slowness = Slowness()
        self._slow: dict[int, list[tuple[float, float]]] = {}
        self._scored_at = 0.0
        self._standstills = _Standstills()
        self._someone_waited = False
        self._quiet_from: float | None = None
        """When the job last made progress, if it is in a hang or has failed."""
        self._has_verdict = False

    def follow(self, job: JobView, timings: Mapping[int, RankTimings], slowness: Slowness) -> None:
        """Take in one of the leader's readings."""
        if self._has_verdict:
            return
        self._ranks = job.ranks
        self._spent = {rank: each.time_spent for rank, each in timings.items() if each.time_spent}
        self._note_slowness(slowness)
        self._note_standstill(job)
        self.ending = self._ending_without_verdict()

    def end_with(self, name: str, incident: Json, ranks: Sequence[RankView]) -> None:
        """Note the fatal incident that is filed under ``name``."""
        self._has_verdict = True
        self._spent[self._rank] = self._ledger.spent  # whatever the ranks do from here on is part of the failure
        self._ranks = [view if view.heard or not self._ranks else self._ranks[view.rank] for view in ranks]
        error = next((group["error"] for group in incident["groups"] if group["culprit"]), None)
        detail = error if error and incident["kind"] == "raised" else ""
        self.ending = self._blame(incident["kind"], detail, incident["culprits"], name)
        self._quiet_from = self._last_progress(ranks)
        self._standstills.current = None

    def close(self) -> None:
        """Note how the attempt has ended, if no verdict has said so."""
        if not self._has_verdict:
            self.ending = self._ending_without_verdict()

    def record(self, attempt_id: str, folder: str, silent_after: float) -> AttemptRecord:
        """Return the record as it stands. The arguments are those of its fields."""
        ledger, ending = self._ledger, self.ending
        now = ledger.elapsed
        ledgers = self._spent if self._has_verdict else {**self._spent, self._rank: ledger.spent}
        until, rest = self._end_of_work(now)
        totals = [_totals(each, until) for each in ledgers.values()]
        spent = {use: max(each.get(use, 0.0) for each in totals) for use in _LONGEST_OF_ANY_RANK}
        spent |= {use: min(each.get(use, 0.0) for each in totals) for use in _SHORTEST_OF_ALL_RANKS}
        standstills = self._standstills.seconds
        in_steps = max(until - sum(spent.values()) - sum(standstills.values()), 0.0)
        # The first step ends the start-up, and as much of it as any other step takes is training.
        first_step = min(in_steps / (ledger.steps - 1), spent[TimeUse.START_UP]) if ledger.steps > 1 else 0.0
        spent[TimeUse.START_UP] -= first_step
        spent[TimeUse.STRAGGLERS] = standstills[TimeUse.STRAGGLERS] + self._slowness.share_lost * (
            in_steps + first_step
        )
        spent[TimeUse.HANGS] = standstills[TimeUse.HANGS]
        spent[rest] += now - until
        last = [(rest.value, round(until, 3), round(now, 3))] if now > until else []
        return AttemptRecord(
            id=attempt_id,
            writer=self._rank,
            met=round(self._met, 3),
            before=round(self._before, 3),
            seconds=round(now, 3),
            silent_after=round(silent_after, 1),
            command=self._command,
            folder=folder,
            world_size=len(self._ranks),
            hosts=tuple(dict.fromkeys(view.heartbeat.host for view in self._ranks if view.heartbeat.host)),
            first_step=max(ledger.first_step, 0) if ledger.steps else None,
            last_step=max(ledger.current_step(), 0) if ledger.steps else None,
            saved_step=ledger.saved_step and max(ledger.saved_step, 0),
            resumed=ledger.resumed,
            stepping=(round(max(ledger.first_step_ended - first_step, 0.0), 3), round(ledger.last_step_ended, 3)),
            spent={use.value: round(seconds, 3) for use, seconds in spent.items()},
            saves=max(each.saves for each in ledgers.values()),
            ending=ending,
            stragglers=tuple(
                RecordedStraggler(rank, self._host(rank), cause) for rank, cause in self._slowness.lasting
            ),
            standstills=(*self._standstills.stretches, *last),
            rows=tuple(self._row(rank, ledgers.get(rank), until) for rank in self._ranks_to_draw(ledgers, totals)),
        )

    def _end_of_work(self, now: float) -> tuple[float, TimeUse]:
        """Return until when the ledgers count, and what the time since then went into."""
        if self._quiet_from is not None:
            return min(self._quiet_from, now), TimeUse.HANGS
        ledger = self._ledger
        if self.ending is None or ledger.spent.use is not TimeUse.TRAINING:
            return now, TimeUse.OTHER
        # A Fabric program does not say that its loop is over.
        failed = self.ending.how == PlainEnding.ERROR
        until = max(ledger.last_step_ended, ledger.spent.since, self._standstills.last_ended)
        return min(until, now), TimeUse.HANGS if failed else TimeUse.OTHER

    def _last_progress(self, ranks: Iterable[RankView]) -> float:
        """Return when any rank last made progress. If that was at about the end of a step, it was exactly then."""
        ledger = self._ledger
        idle = min((view.idle_seconds for view in ranks if view.heard), default=0.0)
        seen, mark = max(ledger.elapsed - idle, 0.0), max(ledger.last_step_ended, ledger.spent.since)
        in_step = ledger.spent.use is TimeUse.TRAINING and seen - mark < _IDLE_ERROR + self._step_seconds()
        return mark if in_step else max(seen, mark)

    def _step_seconds(self) -> float:
        """Return roughly how long a step takes."""
        ledger, steps = self._ledger, self._ledger.steps
        outside = sum(seconds for use, seconds in ledger.spent.totals.items() if use is not TimeUse.START_UP)
        stepping = ledger.last_step_ended - ledger.first_step_ended - outside - sum(self._standstills.seconds.values())
        return max(stepping, 0.0) / (steps - 1) if steps > 1 else 0.0

    def _note_standstill(self, job: JobView) -> None:
        """A standstill that gets a verdict is a hang. In a shorter one, the ranks are waiting on a straggler."""
        now, start, standstills = self._ledger.elapsed, self._last_progress(job.ranks), self._standstills
        if standstills.current and start > standstills.current[1] + _IDLE_ERROR / 2:
            # If nobody waited and no step follows, this was the program's own work after its loop.
            if self._someone_waited or self._ledger.last_step_ended > standstills.current[1]:
                standstills.end_current()
            standstills.current = None
        # A slow save or phase that comes to its end is booked under its own name, even if it showed no progress.
        in_step = all(each.use is TimeUse.TRAINING for each in (self._ledger.spent, *self._spent.values()))
        long_enough = now - start >= stall_threshold(self._step_seconds())
        stuck = bool(job.graphs) or (in_step and all(view.running for view in job.ranks))
        hanging = long_enough and stuck and now - start >= job.policy.options.warn_after
        if in_step and (hanging or (long_enough and job.graphs)):
            standstills.current = (TimeUse.HANGS if hanging else TimeUse.STRAGGLERS, start, now)
            self._someone_waited = bool(job.graphs)
        self._quiet_from = start if hanging else None

    def _note_slowness(self, slowness: Slowness) -> None:
        """Mark the stragglers of a new window as slow since the window before."""
        if slowness is self._slowness:
            return
        start, self._scored_at = max(self._scored_at, self._ledger.first_step_ended), self._ledger.last_step_ended
        self._slowness = slowness
        for rank in slowness.now[:_MAX_ROWS]:
            periods = self._slow.pop(rank, [])
            begun = periods.pop()[0] if periods and periods[-1][1] >= start else start
            self._slow[rank] = [*periods, (begun, self._scored_at)][-MAX_SPANS:]
        self._slow = dict(list(self._slow.items())[-_MAX_ROWS:])

    def _ending_without_verdict(self) -> Ending | None:
        ranks, exit_code = self._ranks, self._ledger.exit_code
        if exit_code == STOPPED_CODE:
            return Ending(PlainEnding.STOPPED.value)
        if any(view.state is RankState.INTERRUPTED for view in ranks):
            return Ending(PlainEnding.INTERRUPTED.value)
        failed = [view for view in ranks if view.state in (RankState.RAISED, RankState.FAILED)]
        failures = [view.heartbeat.failure for view in sorted(failed, key=lambda view: view.state is RankState.FAILED)]
        over = not any(view.running and not view.gone for view in ranks)
        if failure := next((each for each in failures if each and (over or each.fate is ErrorFate.UNCAUGHT)), None):
            raised = [view.rank for view in failed if view.state is RankState.RAISED]
            return self._blame(PlainEnding.ERROR.value, failure.summary, raised if len(raised) < len(ranks) else [])
        if exit_code:
            return Ending(PlainEnding.ERROR.value, f"exit code {exit_code}")
        own_state = ranks[self._rank].state if ranks else RankState.RUNNING
        if own_state in (RankState.LEFT, RankState.EXITED) and not failed:
            return Ending(PlainEnding.FINISHED.value)
        return None

    def _blame(self, how: str, detail: str, culprits: Sequence[int], incident: str | None = None) -> Ending:
        hosts = sorted(set(map(self._host, culprits)) - {""})
        return Ending(how, detail[:_MAX_DETAIL_CHARS], tuple(culprits[:_MAX_CULPRITS]), tuple(hosts), incident)

    def _ranks_to_draw(self, ledgers: Mapping[int, TimeSpent], totals: Sequence[Mapping[TimeUse, float]]) -> list[int]:
        """Choose the timeline's ranks. In a large job those are the ones to blame, and some others to compare."""
        by_rank = dict(zip(ledgers, totals, strict=True))
        slowest = [max(by_rank, key=lambda rank: by_rank[rank].get(use, 0.0)) for use in _LONGEST_OF_ANY_RANK]
        culprits = self.ending.culprits[: _MAX_ROWS // 4] if self.ending else ()
        stragglers = list(self._slow)[-_MAX_ROWS // 4 :]
        known = [rank for rank in range(min(len(self._ranks), _MAX_ROWS)) if rank in ledgers]
        return sorted(list(dict.fromkeys([self._rank, *culprits, *stragglers, *slowest, *known]))[:_MAX_ROWS])

    def _row(self, rank: int, spent: TimeSpent | None, until: float) -> Row:
        stretches = [(SLOW, start, end) for start, end in self._slow.get(rank, ())]
        if spent is not None:
            stretches += [(span.use.value, span.start, span.end) for span in spent.spans]
            if spent.use is not TimeUse.TRAINING and spent.since < until:
                stretches.append((spent.use.value, spent.since, until))
        return Row(rank, self._host(rank), tuple((use, round(a, 3), round(b, 3)) for use, a, b in stretches))

    def _host(self, rank: int) -> str:
        return self._ranks[rank].heartbeat.host if rank < len(self._ranks) else ""


def _totals(spent: TimeSpent, until: float) -> dict[TimeUse, float]:
    """Return a rank's seconds by use, with what it is doing now counted up to ``until``."""
    return {**spent.totals, spent.use: spent.totals.get(spent.use, 0.0) + max(until - spent.since, 0.0)}
