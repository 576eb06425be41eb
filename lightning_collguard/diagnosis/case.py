"""Define what a rule is given: one wait graph, and the job around it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_collguard._internals.protocol.messages import RankView
from lightning_collguard.diagnosis.findings import Certainty
from lightning_collguard.diagnosis.limits import Limit, Policy
from lightning_collguard.diagnosis.wait_graph import WaitGraph, overlap, wait_of

_LONGEST_PROBE = 5.0


@dataclass(frozen=True)
class JobView:
    """What the judge knows of the whole job: each rank's view at its own index, and the waits among the ranks."""

    ranks: Sequence[RankView]
    graphs: Sequence[WaitGraph]
    policy: Policy
    without_store: bool = False
    """The store is lost, so only one rank's own heartbeat is current."""
    store_has_gone: bool = False
    """The process that held the store has ended: its host answers, and nothing listens there."""

    def standstill_limit(self, unguarded: float | None, late: Sequence[RankView]) -> Limit:
        """Return how long a standstill may last, given what torch would allow and the ranks that hold the job up."""
        limit = self.policy.standstill(unguarded, (view.heartbeat.phase for view in late))
        waits = [view.wait for view in self.ranks if view.wait]
        has_own_timeout = any(wait.timeout is None or wait.error_after is not None for wait in waits)
        if self.without_store or has_own_timeout or not all(view.heartbeat.is_cheap_to_end for view in self.ranks):
            return limit
        return self.policy.before_restart(limit)


@dataclass(frozen=True)
class Case:
    """One wait graph that is to be explained."""

    graph: WaitGraph
    job: JobView

    @property
    def failed(self) -> list[RankView]:
        """The waiters whose wait has ended in an error from torch."""
        return [view for view in self.graph.waiters if view.gave_up]

    @property
    def suspects(self) -> Sequence[RankView]:
        """The ranks that could be the cause. Any rank can break a connection; a wait is held up from within."""
        if self.failed:
            return self.job.ranks
        graph = self.graph
        members = [view for pending in graph.collectives if pending.wait.members for view in pending.members]
        by_rank = {view.rank: view for view in (*members, *graph.roots, *graph.waiters)}
        return [by_rank[rank] for rank in sorted(by_rank)]

    def confirmed(self, waiters: Sequence[RankView]) -> bool:
        """Whether these ranks were seen waiting at the same time for long enough, or a wait has already failed."""
        return bool(self.failed) or overlap(waiters) >= self.job.policy.proof

    def certainty_of_hang(self, waiters: Sequence[RankView]) -> Certainty:
        """Return how sure it is that the job is lost, given that the operation of ``waiters`` can never complete.

        That is a proof only if one of them cannot go on without it. An operation that nobody waits for, or whose
        timeout the program may catch, ends nothing.
        """
        if not self.confirmed(waiters):
            return Certainty.SUSPECTED
        if self.failed or any(wait_of(view).error_after is None for view in waiters):
            return Certainty.PROVED
        blocked = any(wait_of(view).blocked for view in waiters)
        return Certainty.LIKELY if blocked and not is_probe(waiters) else Certainty.SUSPECTED


def is_probe(waiters: Sequence[RankView]) -> bool:
    """Return whether one of these waits has so short a timeout of its own that the program must expect it to fail."""
    return any((wait_of(view).error_after or math.inf) <= _LONGEST_PROBE for view in waiters)
