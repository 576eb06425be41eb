"""Telling when a rank died only because gloo aborted it, which it does to a rank that gets more data than it expects.

The aborted rank leaves no word, so the evidence is what the survivors passed to the collective.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from lightning_collguard.diagnosis import callers, explain_divergence
from lightning_collguard.diagnosis.branches import Branch, Divergence
from lightning_collguard.diagnosis.findings import Certainty, Finding
from lightning_collguard.diagnosis.operations import can_pair
from lightning_collguard.diagnosis.wait_graph import wait_of
from lightning_collguard.protocol.messages import RankView, Site, Wait
from lightning_collguard.utils.text import name_ranks, sentence

SURVIVORS_WAIT = 1.25
"""How long the verdict on such a death waits for every survivor to show the collective that it is in."""
_LOOK_BACK = 3
"""A sender does not notice the abort at once, so it may get this many collectives further."""


def may_be_aborted(gone: Sequence[RankView], ranks: Sequence[RankView]) -> bool:
    """Whether nothing rules out that gloo aborted the ranks that are ``gone``. Often no exit code can be had."""
    if any(view.wait and view.wait.on_device for view in ranks):
        return False
    return all(
        view.exit_code in (None, -signal.SIGABRT) and view.process and not view.process.oom_kills for view in gone
    )


def awaits_survivors(gone: Sequence[RankView], ranks: Sequence[RankView]) -> bool:
    """Whether a rank that may be about to show the other half of a mismatch has yet to be seen waiting."""
    ages = [view.wait.age for view in ranks if view.wait] or [min(view.age for view in gone)]
    unseen = any(view.running and view.fresh and not view.wait for view in ranks)
    return unseen and max(ages) < SURVIVORS_WAIT and may_be_aborted(gone, ranks)


def explain(gone: Sequence[RankView], waiters: Sequence[RankView]) -> Finding | None:
    """Describe the mismatch that killed the ranks that are ``gone``, if the survivors show one."""
    waiters = [view for view in waiters if wait_of(view).seq is not None]
    if not waiters or not may_be_aborted(gone, waiters):
        return None
    first = min(map(wait_of, waiters), key=lambda wait: wait.seq or 0)
    witnesses = [view for view in (*waiters, *gone) if view.heartbeat.wait and wait_of(view).group == first.group]
    last = first.seq or 0
    for seq in range(last - _LOOK_BACK, last + 1):
        branches = _branches_at(witnesses, first, seq)
        divergence = _clash(branches, gone) or _hidden_call(branches, gone)
        if divergence is not None:
            finding = explain_divergence.describe(divergence)
            who = name_ranks(view.rank for view in gone)
            death = f"{sentence(who)} died there: gloo aborts a rank that gets more data than it expects."
            return replace(finding, summary=f"{finding.summary} {death}", certainty=Certainty.PROVED)
    return None


def _branches_at(ranks: Sequence[RankView], wait: Wait, seq: int) -> tuple[Branch, ...]:
    """Group the ranks by what they called as collective number ``seq`` of the group of ``wait``."""
    members: dict[object, list[RankView]] = {}
    sites: dict[object, Site] = {}
    for view in ranks:
        own = wait_of(view)
        site = view.evidence.history(wait.group).get(seq) if view.evidence else None
        if site is None and own.seq == seq:
            site = Site(own.op, own.shape, own.nbytes)
        if site is not None:
            call = (site.op, site.nbytes)
            members.setdefault(call, []).append(view)
            sites[call] = sites[call] if call in sites and sites[call].key else site
    return tuple(Branch(tuple(views), sites[call]) for call, views in members.items())


def _clash(branches: tuple[Branch, ...], gone: Sequence[RankView]) -> Divergence | None:
    """Return the divergence of ranks whose calls cannot pair on gloo."""
    sites = [branch.site for branch in branches if branch.site]
    if can_pair(sites, even_gathers=True):
        return None
    if len({site.key for site in sites if site.key}) > 1:
        chosen = tuple(branch for branch in branches if branch.under_rank_test)
        return Divergence(branches, chosen if len(chosen) == len(branches) - 1 else ())
    # The aborted ranks passed less than some other rank, so at least they are not among those that passed the most.
    largest = max(branches, key=lambda branch: (branch.site and branch.site.nbytes) or 0)
    everyone = {view.rank for branch in branches for view in branch.ranks} | {view.rank for view in gone}
    known = next((site for site in sites if site.key), None)
    if known is None or any(site.op != known.op for site in sites):
        return Divergence(branches, (), incomplete=True)
    # A rank that has died sends no stack, so its call is taken to be the one that the others made.
    named = {
        b: replace(b, site=structs.replace(known, shape=b.site.shape, nbytes=b.site.nbytes)) for b in branches if b.site
    }
    odd = 2 * len(largest.ranks) < len(everyone) and len(branches) == 2
    return Divergence(tuple(named.values()), (named[largest],) if odd else (), incomplete=not odd)


def _hidden_call(branches: tuple[Branch, ...], gone: Sequence[RankView]) -> Divergence | None:
    """Return the divergence of survivors that alone, under a test of the rank, made a call with a hidden collective."""
    if len(branches) != 1 or not branches[0].under_rank_test or not callers.named(branches[0].name).hidden:
        return None
    if len(gone) < 2 and gone[0].exit_code is None:  # one death of unknown cause may be a coincidence
        return None
    if any(view.gone for view in branches[0].ranks):
        return None
    return Divergence((*branches, Branch(tuple(gone), None)), branches)
