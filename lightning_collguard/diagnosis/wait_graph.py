"""Who waits for whom: following waits across process groups to the ranks at their root."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lightning_collguard.protocol.messages import Seen, Wait
from lightning_collguard.utils.text import from_spans


@dataclass(frozen=True)
class Meeting:
    """One operation that has not completed."""

    waiters: tuple[Seen, ...]
    members: tuple[Seen, ...]
    absent: tuple[Seen, ...]
    """Members that are not known to have entered it."""

    @property
    def wait(self) -> Wait:
        return wait_of(self.waiters[0])


@dataclass(frozen=True)
class Jam:
    """Meetings that hold each other up."""

    meetings: tuple[Meeting, ...]

    @cached_property
    def waiters(self) -> list[Seen]:
        return [seen for meeting in self.meetings for seen in meeting.waiters]

    @cached_property
    def roots(self) -> list[Seen]:
        """The ranks that are waited for, and wait for nobody."""
        late = {seen.rank: seen for meeting in self.meetings for seen in meeting.absent if seen.wait is None}
        return [late[rank] for rank in sorted(late)]

    @cached_property
    def certain_roots(self) -> list[Seen]:
        """The roots, less those that come in only because some wait's peer cannot be seen."""
        if len(self.roots) == 1:
            return self.roots
        needed = {seen.rank for meeting in self.meetings if meeting.wait.members for seen in meeting.absent}
        return [seen for seen in self.roots if seen.rank in needed or seen.frozen]

    @cached_property
    def standstill(self) -> float:
        """Time since a rank last arrived, or a root last made progress."""
        # A rank that has just entered does not yet show as waiting.
        entering = [
            seen for meeting in self.meetings if not meeting.absent for seen in meeting.members if not seen.wait
        ]
        late = [*self.roots, *(seen for seen in entering if not seen.finished)]
        # One that was waiting when it fell silent may be waiting still, for a rank that advances.
        stills = [seen.age if seen.beat.wait and not seen.fresh and not seen.sighting else seen.still for seen in late]
        return min([wait_of(seen).age for seen in self.waiters] + stills)

    @cached_property
    def timeout(self) -> float | None:
        """The first timeout that would fire unguarded."""
        return min((wait.timeout for wait in map(wait_of, self.waiters) if wait.timeout is not None), default=None)


def wait_of(seen: Seen) -> Wait:
    assert seen.beat.wait is not None
    return seen.beat.wait


def overlap(waiters: Sequence[Seen]) -> float:
    """For how long all these ranks were provably in their waits at once, though their beats differ in age."""
    return min(wait_of(seen).age + seen.age for seen in waiters) - max(seen.age for seen in waiters)


def find_jams(job: Sequence[Seen]) -> list[Jam]:
    """Linear in the number of ranks, for meetings of disjoint groups."""
    together: dict[object, list[Seen]] = defaultdict(list)
    for seen in job:
        if wait := seen.wait:
            together[wait.group, wait.members, wait.op if wait.seq is None else wait.seq].append(seen)
    meetings = [_meeting(job, waiters) for waiters in together.values()]

    leader = list(range(len(job)))

    def find(rank: int) -> int:
        while leader[rank] != rank:
            leader[rank] = rank = leader[leader[rank]]
        return rank

    for meeting in meetings:
        # A member that has enqueued the operation may still be held behind an earlier one, so any waiting member joins.
        for seen in (*meeting.waiters, *meeting.absent, *(seen for seen in meeting.members if seen.wait)):
            leader[find(seen.rank)] = find(meeting.waiters[0].rank)
    jams: dict[int, list[Meeting]] = defaultdict(list)
    for meeting in meetings:
        jams[find(meeting.waiters[0].rank)].append(meeting)
    return [Jam(tuple(found)) for found in jams.values()]


def _meeting(job: Sequence[Seen], waiters: list[Seen]) -> Meeting:
    wait = wait_of(waiters[0])
    members = [job[rank] for rank in from_spans(wait.members) if rank < len(job)] or list(job)
    present = {seen.rank for seen in waiters}
    others = [seen for seen in members if seen.rank not in present]
    absent = [seen for seen in others if not _has_entered(seen, wait)]
    # A rank that entered and then froze or died holds the operation up just as well.
    absent = absent or [seen for seen in others if seen.sighting or not seen.fresh if not seen.finished]
    return Meeting(tuple(waiters), tuple(members), tuple(absent))


def _has_entered(seen: Seen, wait: Wait) -> bool:
    return wait.seq is not None and seen.beat.entered.get(wait.group, -1) >= wait.seq
