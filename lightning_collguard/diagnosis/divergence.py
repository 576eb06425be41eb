"""Where the ranks' histories part, and which side left the common path.

The size of a side is never evidence: the guilty ranks are as often the majority.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lightning_collguard.diagnosis.operations import can_pair
from lightning_collguard.diagnosis.wait_graph import Jam, Meeting
from lightning_collguard.protocol.messages import Seen, Site

History = Mapping[int, Site]
_LOOK_BACK = 200


@dataclass(frozen=True)
class Side:
    """Ranks that did the same thing at the fork."""

    ranks: tuple[Seen, ...]
    site: Site | None
    """``None``: they have stopped calling collectives."""
    before: tuple[Site, ...] = ()
    """What one of them called up to the fork."""

    @property
    def step(self) -> int:
        return max(seen.beat.step for seen in self.ranks)

    @property
    def asked(self) -> bool:
        return self.site is not None and bool(self.site.via)


@dataclass(frozen=True)
class Fork:
    sides: tuple[Side, ...]
    guilty: tuple[Side, ...]
    """Empty when the evidence does not say."""
    earlier: int = 0
    """How many collectives before the hang the histories first differ."""


def find_fork(jam: Jam, meeting: Meeting) -> Fork:
    fork = _find_fork(jam, meeting)
    unsure = any(seen.dossier and seen.dossier.partial for seen in meeting.members)
    return replace(fork, guilty=()) if unsure else fork


def first_clash(meeting: Meeting) -> int | None:
    """The first collective, up to the one that hangs, at which two ranks' calls cannot have paired.

    NCCL often completes such a pair, with garbage for a result, and hangs only in a later one.
    """
    wait = meeting.wait
    histories = [seen.dossier.history(wait.group) for seen in meeting.members if seen.dossier]
    recent = range(wait.seq - _LOOK_BACK, wait.seq + 1) if wait.seq is not None else ()
    return next((seq for seq in recent if not can_pair(each[seq] for each in histories if seq in each)), None)


def _find_fork(jam: Jam, meeting: Meeting) -> Fork:
    group, stuck_at = meeting.wait.group, meeting.wait.seq
    histories = {seen.rank: seen.dossier.history(group) for seen in meeting.members if seen.dossier}
    histories = {rank: history for rank, history in histories.items() if history}
    clash = first_clash(meeting)
    earliest = [_first_stray(list(histories.values()), stuck_at), clash if clash != stuck_at else None]
    stray = min((seq for seq in earliest if seq is not None), default=None)
    if stray is not None and stuck_at is not None:
        sides = _sides(meeting.members, lambda seen: _at(histories.get(seen.rank, {}), stray))
        return Fork(sides, _guilty(sides, trust_routine=True), stuck_at - stray)

    def stance(seen: Seen) -> tuple[Site | None, tuple[Site, ...]] | None:
        wait = seen.wait
        if stuck_at in histories.get(seen.rank, {}):
            return _at(histories[seen.rank], stuck_at)
        if wait is None:
            return (None, ()) if seen.finished or seen.beat.state == "left" else None
        if seen.dossier is None:
            return None
        return _at(seen.dossier.history(wait.group), wait.seq) or (seen.dossier.here or Site(wait.op), ())

    involved = meeting.members if not meeting.absent else [*jam.waiters, *jam.roots]
    sides = _sides(involved, stance)
    if len(sides) < 2:  # no dossiers: all that is known is what the beats say
        sides = _sides(involved, lambda s: (Site(s.wait.op, s.wait.shape, s.wait.nbytes) if s.wait else None, ()))
        return Fork(sides, ())
    return Fork(sides, _guilty(sides, trust_routine=_whole_and_equal(list(histories.values()), stuck_at)))


def _at(history: History, seq: int | None) -> tuple[Site, tuple[Site, ...]] | None:
    if seq is None or seq not in history:
        return None
    return history[seq], tuple(site for position, site in history.items() if position < seq)


def _sides(
    ranks: Sequence[Seen], stance: Callable[[Seen], tuple[Site | None, tuple[Site, ...]] | None]
) -> tuple[Side, ...]:
    """Group ranks by stance. In a large job only some ranks are asked; each stands for those with the same story."""
    stances = {seen.rank: found for seen in ranks if (found := stance(seen)) is not None}
    by_story = {story(seen): stances[seen.rank] for seen in ranks if seen.rank in stances}
    grouped: dict[object, list[Seen]] = defaultdict(list)
    first: dict[object, tuple[Site | None, tuple[Site, ...]]] = {}
    for seen in ranks:
        found = stances.get(seen.rank) or by_story.get(story(seen))
        if found is not None:
            key = found[0] and (found[0].key, found[0].op, found[0].shape)
            grouped[key].append(seen)
            first.setdefault(key, found)
    return tuple(Side(tuple(members), *first[key]) for key, members in grouped.items())


def story(seen: Seen) -> tuple[object, ...]:
    """Equal for ranks that a report can fold into one row."""
    beat, wait = seen.beat, seen.beat.wait
    operation = wait and (wait.op, wait.shape)
    status = seen.sighting.status if seen.sighting else seen.fresh
    return (beat.state, status, beat.phase, beat.step, operation, beat.frames[:1])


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


def _guilty(sides: tuple[Side, ...], *, trust_routine: bool) -> tuple[Side, ...]:
    """The sides other than the one that kept to the common path, by the first test that singles one out."""
    if len(sides) < 2:
        return ()
    same_call = len({side.site and _call(side.site) for side in sides}) == 1
    stopped = [side for side in sides if side.site is None]
    tests: list[Callable[[Side], bool]] = [
        lambda side: _has_precedent(side, same_call),
        lambda side: bool(stopped) and side.step > max(other.step for other in stopped),
        lambda side: side.site is None or not side.site.conditional,
        lambda side: not side.asked,
        lambda side: side.site is not None and bool(stopped),
    ]
    for index, innocent in enumerate(tests):
        kept = [side for side in sides if innocent(side)]
        if index == 0 and len(kept) > 1:
            tests[3:] = []  # each side has done this before: only a test of the rank can still single one out
        if len(kept) == 1:
            guilty = tuple(side for side in sides if side is not kept[0])
            # Ranks that got further than those who wait may be the victims of a stray collective out of sight.
            further = any(side.step > kept[0].step and not (side.site and side.site.conditional) for side in guilty)
            return () if further and not trust_routine else guilty
    return ()


def _has_precedent(side: Side, by_shape: bool) -> bool:
    """Whether this call has followed the previous one before."""
    if side.site is None or not side.before:
        return False
    return any(
        (_call(first), _call(second)) == (_call(side.before[-1]), _call(side.site))
        and (not by_shape or second.shape == side.site.shape)
        for first, second in pairwise(side.before)
    )
