"""Find who waits for whom, by following waits across process groups to the ranks that wait for nobody."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lightning_collguard._internals.protocol.messages import RankView, Wait
from lightning_collguard._internals.utils.text import from_spans
from lightning_collguard.diagnosis.operations import can_pair

ERROR_GRACE = 5.0
"""How long torch's own timeout error gets to arrive, in a wait that the program may outlive."""


@dataclass(frozen=True)
class PendingCollective:
    """One operation that has not completed."""

    waiters: tuple[RankView, ...]
    members: tuple[RankView, ...]
    """The ranks that it needs; all ranks, where that cannot be seen."""
    absent: tuple[RankView, ...]
    """Members that are not known to have entered it."""

    @property
    def wait(self) -> Wait:
        return wait_of(self.waiters[0])

    @property
    def is_mismatched(self) -> bool:
        """Return whether the ranks that are in it have made calls that cannot pair."""
        return self.wait.seq is not None and not can_pair(
            map(wait_of, self.waiters), even_gathers=not self.wait.on_device
        )


@dataclass(frozen=True)
class WaitGraph:
    """Pending collectives that hold each other up."""

    collectives: tuple[PendingCollective, ...]

    @cached_property
    def waiters(self) -> list[RankView]:
        return [view for pending in self.collectives for view in pending.waiters]

    @cached_property
    def roots(self) -> list[RankView]:
        """The ranks that are waited for, and wait for nobody."""
        late = {view.rank: view for pending in self.collectives for view in pending.absent if view.wait is None}
        return [late[rank] for rank in sorted(late)]

    @cached_property
    def certain_roots(self) -> list[RankView]:
        """The roots, less those that count only because some wait's peer cannot be seen."""
        if len(self.roots) == 1:
            return self.roots
        needed = {view.rank for pending in self.collectives if pending.wait.members for view in pending.absent}
        return [view for view in self.roots if view.rank in needed or view.frozen]

    @cached_property
    def standstill(self) -> float:
        """Time since a rank last arrived, or a root last made progress."""
        # A rank that has only just entered a collective does not yet show as waiting.
        entering = [
            view
            for pending in self.collectives
            if not pending.absent
            for view in pending.members
            if not view.wait and not view.finished
        ]
        return min([wait_of(view).age for view in self.waiters] + [_idle(view) for view in (*self.roots, *entering)])

    @cached_property
    def timeout(self) -> float | None:
        """The first timeout that would fire with no guard, plus time for torch's error where that may be caught."""
        limits = [
            wait.timeout + (0.0 if wait.error_after is None else ERROR_GRACE)
            for wait in map(wait_of, self.waiters)
            if wait.timeout is not None
        ]
        return min(limits, default=None)


def wait_of(view: RankView) -> Wait:
    """Return the wait of a rank that is known to have one."""
    assert view.heartbeat.wait is not None
    return view.heartbeat.wait


def overlap(waiters: Sequence[RankView]) -> float:
    """Return for how long all these ranks were surely in their waits at once, though their heartbeats differ in age."""
    return min(wait_of(view).age + view.age for view in waiters) - max(view.age for view in waiters)


def find_wait_graphs(job: Sequence[RankView]) -> list[WaitGraph]:
    """Group the job's waits into graphs that do not touch. This takes time linear in the number of ranks."""
    together: dict[object, list[RankView]] = defaultdict(list)
    for view in job:
        if wait := view.wait:
            together[wait.group, wait.members, wait.op if wait.seq is None else wait.seq].append(view)
    collectives = [_pending(job, waiters) for waiters in together.values()]

    parent = list(range(len(job)))  # a union-find over ranks

    def find(rank: int) -> int:
        while parent[rank] != rank:
            parent[rank] = rank = parent[parent[rank]]
        return rank

    for pending in collectives:
        # A member that has enqueued the operation may still be held behind an earlier one, so any waiting member joins.
        for view in (*pending.waiters, *pending.absent, *(view for view in pending.members if view.wait)):
            parent[find(view.rank)] = find(pending.waiters[0].rank)
    graphs: dict[int, list[PendingCollective]] = defaultdict(list)
    for pending in collectives:
        graphs[find(pending.waiters[0].rank)].append(pending)
    return [WaitGraph(tuple(found)) for found in graphs.values()]


def _pending(job: Sequence[RankView], waiters: list[RankView]) -> PendingCollective:
    wait = wait_of(waiters[0])
    members = [job[rank] for rank in from_spans(wait.members) if rank < len(job)] or list(job)
    present = {view.rank for view in waiters}
    others = [view for view in members if view.rank not in present]
    absent = [view for view in others if not _has_entered(view, wait)]
    # A rank that entered and then froze or died holds the operation up just as well.
    absent = absent or [view for view in others if (view.process or not view.fresh) and not view.finished]
    return PendingCollective(tuple(waiters), tuple(members), tuple(absent))


def _has_entered(view: RankView, wait: Wait) -> bool:
    return wait.seq is not None and view.heartbeat.entered.get(wait.group, -1) >= wait.seq


def _idle(view: RankView) -> float:
    """A rank that was waiting when it fell silent may be waiting still, for a rank that advances."""
    return view.age if view.heartbeat.wait and not view.fresh and not view.process else view.idle_seconds
