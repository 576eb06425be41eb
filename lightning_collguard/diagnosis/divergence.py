"""Where the ranks' histories part, and which side left the common path.

The size of a side is never evidence: the guilty ranks are as often the majority.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lightning_collguard.diagnosis.operations import can_pair
from lightning_collguard.diagnosis.wait_graph import PendingCollective, WaitGraph
from lightning_collguard.protocol.messages import RankView, Site

History = Mapping[int, Site]
_LOOK_BACK = 200


@dataclass(frozen=True)
class Branch:
    """Ranks that did the same thing at the fork."""

    ranks: tuple[RankView, ...]
    site: Site | None
    """``None``: they have stopped calling collectives."""
    before: tuple[Site, ...] = ()
    """What one of them called up to the fork."""

    @property
    def step(self) -> int:
        return max(view.heartbeat.step for view in self.ranks)

    @property
    def asked(self) -> bool:
        return self.site is not None and bool(self.site.via)


@dataclass(frozen=True)
class Divergence:
    branches: tuple[Branch, ...]
    guilty: tuple[Branch, ...]
    """Empty when the evidence does not say."""
    earlier: int = 0
    """How many collectives before the hang the histories first differ."""


def find_divergence(graph: WaitGraph, pending: PendingCollective) -> Divergence:
    divergence = _find_divergence(graph, pending)
    unsure = any(view.evidence and view.evidence.partial for view in pending.members)
    return replace(divergence, guilty=()) if unsure else divergence


def first_clash(pending: PendingCollective) -> int | None:
    """The first collective, up to the one that hangs, at which two ranks' calls cannot have paired.

    NCCL often completes such a pair, with garbage for a result, and hangs only in a later one.
    """
    wait = pending.wait
    histories = [view.evidence.history(wait.group) for view in pending.members if view.evidence]
    recent = range(wait.seq - _LOOK_BACK, wait.seq + 1) if wait.seq is not None else ()
    return next((seq for seq in recent if not can_pair(each[seq] for each in histories if seq in each)), None)


def _find_divergence(graph: WaitGraph, pending: PendingCollective) -> Divergence:
    group, stuck_at = pending.wait.group, pending.wait.seq
    histories = {view.rank: view.evidence.history(group) for view in pending.members if view.evidence}
    histories = {rank: history for rank, history in histories.items() if history}
    clash = first_clash(pending)
    earliest = [_first_stray(list(histories.values()), stuck_at), clash if clash != stuck_at else None]
    stray = min((seq for seq in earliest if seq is not None), default=None)
    if stray is not None and stuck_at is not None:
        branches = _branches(pending.members, lambda view: _at(histories.get(view.rank, {}), stray))
        return Divergence(branches, _guilty(branches, trust_routine=True), stuck_at - stray)

    def stance(view: RankView) -> tuple[Site | None, tuple[Site, ...]] | None:
        wait = view.wait
        if stuck_at in histories.get(view.rank, {}):
            return _at(histories[view.rank], stuck_at)
        if wait is None:
            return (None, ()) if view.finished or view.heartbeat.state == "left" else None
        if view.evidence is None:
            return None
        return _at(view.evidence.history(wait.group), wait.seq) or (view.evidence.here or Site(wait.op), ())

    involved = pending.members if not pending.absent else [*graph.waiters, *graph.roots]
    branches = _branches(involved, stance)
    if len(branches) < 2:  # no dossiers: all that is known is what the beats say
        branches = _branches(involved, lambda s: (Site(s.wait.op, s.wait.shape, s.wait.nbytes) if s.wait else None, ()))
        return Divergence(branches, ())
    return Divergence(branches, _guilty(branches, trust_routine=_whole_and_equal(list(histories.values()), stuck_at)))


def _at(history: History, seq: int | None) -> tuple[Site, tuple[Site, ...]] | None:
    if seq is None or seq not in history:
        return None
    return history[seq], tuple(site for position, site in history.items() if position < seq)


def _branches(
    ranks: Sequence[RankView], stance: Callable[[RankView], tuple[Site | None, tuple[Site, ...]] | None]
) -> tuple[Branch, ...]:
    """Group ranks by stance. In a large job only some ranks are asked; each stands for those with the same story."""
    stances = {view.rank: found for view in ranks if (found := stance(view)) is not None}
    by_story = {group_key(view): stances[view.rank] for view in ranks if view.rank in stances}
    grouped: dict[object, list[RankView]] = defaultdict(list)
    first: dict[object, tuple[Site | None, tuple[Site, ...]]] = {}
    for view in ranks:
        found = stances.get(view.rank) or by_story.get(group_key(view))
        if found is not None:
            key = found[0] and (found[0].key, found[0].op, found[0].shape)
            grouped[key].append(view)
            first.setdefault(key, found)
    return tuple(Branch(tuple(members), *first[key]) for key, members in grouped.items())


def group_key(view: RankView) -> tuple[object, ...]:
    """Equal for ranks that a report can fold into one row."""
    heartbeat, wait = view.heartbeat, view.heartbeat.wait
    operation = wait and (wait.op, wait.shape)
    status = view.process_status.status if view.process_status else view.fresh
    return (heartbeat.state, status, heartbeat.phase, heartbeat.step, operation, heartbeat.frames[:1])


def _first_stray(histories: Sequence[History], stuck_at: int | None) -> int | None:
    """The collective from which on one history runs shifted against another."""
    found = (_shift(histories[0], other, stuck_at) for other in histories[1:] if stuck_at is not None)
    return min((seq for seq in found if seq is not None), default=None)


def _shift(ours: History, theirs: History, stuck_at: int) -> int | None:
    our_calls, their_calls = set(map(_call, ours.values())), set(map(_call, theirs.values()))
    start: int | None = None
    in_step: set[object] = set()
    for seq in sorted(ours.keys() & theirs.keys()):
        if seq >= stuck_at:
            break
        one, other = _call(ours[seq]), _call(theirs[seq])
        if one == other:
            in_step.add(one)
            if len(in_step) > 1:  # two different calls in a row agree, so whatever differed before did no harm
                start = None
        elif one in their_calls or other in our_calls:  # otherwise: the two branches of an `if`, which is legal
            start = seq if start is None else start
            in_step.clear()
    return start


def _whole_and_equal(histories: Sequence[History], stuck_at: int | None) -> bool:
    """Whether a stray collective is ruled out: the histories reach back to the start, and agree up to the hang."""
    if len(histories) < 2 or stuck_at is None:
        return False
    calls = [[seq in history and _call(history[seq]) for seq in range(1, stuck_at)] for history in histories]
    return all(calls[0]) and all(other == calls[0] for other in calls)


def _call(site: Site) -> tuple[str, str]:
    # Autograd's device threads have no Python stack, which leaves the shape to tell their calls apart.
    return site.op, site.key or site.shape


def _guilty(branches: tuple[Branch, ...], *, trust_routine: bool) -> tuple[Branch, ...]:
    """The sides other than the one that kept to the common path, by the first test that singles one out."""
    if len(branches) < 2:
        return ()
    same_call = len({branch.site and _call(branch.site) for branch in branches}) == 1
    stopped = [branch for branch in branches if branch.site is None]
    tests: list[Callable[[Branch], bool]] = [
        lambda branch: _has_precedent(branch, same_call),
        lambda branch: bool(stopped) and branch.step > max(other.step for other in stopped),
        lambda branch: branch.site is None or not branch.site.conditional,
        lambda branch: not branch.asked,
        lambda branch: branch.site is not None and bool(stopped),
    ]
    for index, innocent in enumerate(tests):
        kept = [branch for branch in branches if innocent(branch)]
        if index == 0 and len(kept) > 1:
            tests[3:] = []  # each side has done this before: only a test of the rank can still single one out
        if len(kept) == 1:
            guilty = tuple(branch for branch in branches if branch is not kept[0])
            # Ranks that got further than those who wait may be the victims of a stray collective out of sight.
            further = any(
                branch.step > kept[0].step and not (branch.site and branch.site.conditional) for branch in guilty
            )
            return () if further and not trust_routine else guilty
    return ()


def _has_precedent(branch: Branch, by_shape: bool) -> bool:
    """Whether this call has followed the previous one before."""
    if branch.site is None or not branch.before:
        return False
    return any(
        (_call(first), _call(second)) == (_call(branch.before[-1]), _call(branch.site))
        and (not by_shape or second.shape == branch.site.shape)
        for first, second in pairwise(branch.before)
    )
