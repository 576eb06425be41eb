"""Find where the ranks' histories of collectives part, and which ranks left the common path.

The size of a branch is never evidence: the guilty ranks are as often the majority.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from lightning_collguard._internals.protocol.messages import RankState, RankView, Site
from lightning_collguard.diagnosis.branches import Branch, Divergence, told_apart
from lightning_collguard.diagnosis.operations import can_pair
from lightning_collguard.diagnosis.wait_graph import PendingCollective, WaitGraph

History = Mapping[int, Site]
"""A rank's collectives on one group, by sequence number."""
_Choice = tuple[Site | None, tuple[Site, ...]]
"""What a rank called where the histories part, or ``None`` if it called nothing more; and its calls before that."""
_LOOK_BACK = 200


def find_divergence(graph: WaitGraph, pending: PendingCollective) -> Divergence:
    """Find where the members of ``pending`` parted. No branch is guilty while some rank's call sites are missing."""
    divergence = _find_divergence(graph, pending)
    unsure = any(view.evidence and view.evidence.partial for view in pending.members)
    return replace(divergence, guilty=(), incomplete=True) if unsure else divergence


def first_clash(pending: PendingCollective) -> int | None:
    """Return the first collective, up to the one that hangs, at which two ranks' calls cannot have paired.

    NCCL often completes such a pair, with garbage for a result, and hangs only in a later one.
    """
    wait = pending.wait
    histories = [view.evidence.history(wait.group) for view in pending.members if view.evidence]
    recent = range(wait.seq - _LOOK_BACK, wait.seq + 1) if wait.seq is not None else ()
    for seq in recent:
        if not can_pair((each[seq] for each in histories if seq in each), even_gathers=not wait.on_device):
            return seq
    return None


def group_key(view: RankView) -> tuple[object, ...]:
    """Return a key that is equal for ranks that a report can fold into one row."""
    heartbeat, wait = view.heartbeat, view.heartbeat.wait
    operation = wait and (wait.op, wait.shape)
    liveness = view.process.state if view.process else view.fresh
    return (heartbeat.state, liveness, heartbeat.phase, heartbeat.step, operation, heartbeat.frames[:1])


def _find_divergence(graph: WaitGraph, pending: PendingCollective) -> Divergence:
    group, stuck_at = pending.wait.group, pending.wait.seq
    histories = {view.rank: view.evidence.history(group) for view in pending.members if view.evidence}
    histories = {rank: history for rank, history in histories.items() if history}

    # First, a stray collective that paired with another some time before the hang.
    clash = first_clash(pending)
    candidates = [_first_stray(list(histories.values()), stuck_at), clash if clash != stuck_at else None]
    stray = min((seq for seq in candidates if seq is not None), default=None)
    if stray is not None and stuck_at is not None:
        branches = _branches(pending.members, lambda view: _choice_at(histories.get(view.rank, {}), stray))
        return Divergence(branches, _guilty(branches, no_earlier_stray=True), stuck_at - stray)

    # Otherwise the ranks part at the hang itself.
    def choice(view: RankView) -> _Choice | None:
        if stuck_at in histories.get(view.rank, {}):
            return _choice_at(histories[view.rank], stuck_at)
        if (wait := view.wait) is None:
            return (None, ()) if view.finished or view.state is RankState.LEFT else None
        if view.evidence is None:
            return None
        recorded = _choice_at(view.evidence.history(wait.group), wait.seq)
        return recorded or (view.evidence.current_call or Site(wait.op), ())

    involved: Sequence[RankView] = [*graph.waiters, *graph.roots] if pending.absent else pending.members
    if pending.absent and pending.is_mismatched:  # the others are only held up, on their way here
        involved = pending.waiters
    branches = _branches(involved, choice)
    if len(branches) < 2:  # there is no evidence, so all that is known is what the heartbeats say
        return Divergence(_branches(involved, _choice_in_heartbeat), ())
    return Divergence(branches, _guilty(branches, no_earlier_stray=_agree_from_start(histories, stuck_at)))


def _choice_at(history: History, seq: int | None) -> _Choice | None:
    if seq is None or seq not in history:
        return None
    return history[seq], tuple(site for position, site in history.items() if position < seq)


def _choice_in_heartbeat(view: RankView) -> _Choice:
    wait = view.wait
    return (Site(wait.op, wait.shape, wait.nbytes) if wait else None, ())


def _branches(ranks: Sequence[RankView], choice: Callable[[RankView], _Choice | None]) -> tuple[Branch, ...]:
    """Group ranks by their choice. In a large job only some give evidence, and stand for those with the same key."""
    by_rank = {view.rank: found for view in ranks if (found := choice(view)) is not None}
    by_key = {group_key(view): by_rank[view.rank] for view in ranks if view.rank in by_rank}
    members: dict[object, list[RankView]] = defaultdict(list)
    choices: dict[object, _Choice] = {}
    for view in ranks:
        found = by_rank.get(view.rank) or by_key.get(group_key(view))
        if found is not None:
            site = found[0]
            call = site and (site.key, site.op, site.shape)
            members[call].append(view)
            choices.setdefault(call, found)
    return told_apart([Branch(tuple(views), *choices[call]) for call, views in members.items()])


def _first_stray(histories: Sequence[History], stuck_at: int | None) -> int | None:
    """Return the collective from which one history runs shifted against another."""
    found = (_start_of_shift(histories[0], other, stuck_at) for other in histories[1:] if stuck_at is not None)
    return min((seq for seq in found if seq is not None), default=None)


def _start_of_shift(ours: History, theirs: History, stuck_at: int) -> int | None:
    """Return the collective since which one history has repeated the other's calls some places later."""
    our_last, their_last = ({_call(site): seq for seq, site in sorted(each.items())} for each in (ours, theirs))
    start: int | None = None
    in_step: set[object] = set()
    out_of_step: set[object] = set()
    for seq in sorted(ours.keys() & theirs.keys()):
        if seq >= stuck_at:
            break
        one, other = _call(ours[seq]), _call(theirs[seq])
        if one == other:
            in_step.add(one)
            # Shifted histories agree only within a run of one call, which the rank that is ahead began earlier.
            if len(in_step) > 1 or one not in out_of_step:
                start = None
                out_of_step.clear()
            continue
        out_of_step.update((one, other))
        # The two arms of an `if` are legal. A call that was pushed back shows up in the other history, and where both
        # are the user's own, as with two ways to call a barrier, it must do so later on.
        since = seq if ours[seq].via and theirs[seq].via else -1
        if their_last.get(one, -1) > since or our_last.get(other, -1) > since:
            start = seq if start is None else start
            in_step.clear()
    return start


def _agree_from_start(histories: Mapping[int, History], stuck_at: int | None) -> bool:
    """Whether a stray collective is ruled out: the histories reach back to the start, and agree up to the hang."""
    if len(histories) < 2 or stuck_at is None:
        return False
    calls = [[seq in history and _call(history[seq]) for seq in range(1, stuck_at)] for history in histories.values()]
    return all(calls[0]) and all(other == calls[0] for other in calls)


def _call(site: Site) -> tuple[str, str]:
    """Return what tells one call from another. Autograd's device threads have no Python stack, only a shape."""
    return site.op, site.key or site.shape


def _guilty(branches: tuple[Branch, ...], *, no_earlier_stray: bool) -> tuple[Branch, ...]:
    """Return all branches but the one that kept to the common path, by the first sign that singles one out."""
    if len(branches) < 2:
        return ()
    same_call = len({branch.site and _call(branch.site) for branch in branches}) == 1
    stopped = [branch for branch in branches if branch.site is None]
    signs_of_innocence: list[Callable[[Branch], bool]] = [
        lambda branch: _has_precedent(branch, by_shape=same_call),
        lambda branch: bool(stopped) and branch.step > max(other.step for other in stopped),
        lambda branch: not branch.under_rank_test,
    ]
    # Where each branch has done this before, how a collective was called says nothing.
    if sum(_has_precedent(branch, by_shape=same_call) for branch in branches) < 2:
        signs_of_innocence += [
            lambda branch: not branch.called_by_user,
            lambda branch: branch.site is not None and bool(stopped),
        ]
    for is_innocent in signs_of_innocence:
        innocent = [branch for branch in branches if is_innocent(branch)]
        if len(innocent) == 1:
            guilty = tuple(branch for branch in branches if branch is not innocent[0])
            # Ranks that got further than those who wait may be the victims of a stray collective out of sight.
            further = any(branch.step > innocent[0].step and not branch.under_rank_test for branch in guilty)
            return () if further and not no_earlier_stray else guilty
    return ()


def _has_precedent(branch: Branch, *, by_shape: bool) -> bool:
    """Return whether the branch's call has followed its previous call before."""
    if branch.site is None or not branch.before:
        return False
    return any(
        (_call(first), _call(second)) == (_call(branch.before[-1]), _call(branch.site))
        and (not by_shape or second.shape == branch.site.shape)
        for first, second in pairwise(branch.before)
    )
