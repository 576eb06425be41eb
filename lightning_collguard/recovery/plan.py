"""Decides, from what the ranks offer, which state a rescue writes and who writes it. This is a pure function."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from lightning_collguard.utils.text import name_ranks

_MAX_UPDATES_APART = 4
"""Ranks that are in step can be one step apart, and a step may have several optimizers."""


class Offer(msgspec.Struct, frozen=True):
    """What one rank holds. The fields that a ``Snapshot`` also has mean the same."""

    rank: int
    positions: dict[int, bytes] = {}
    """Its place in the data, at each boundary that it remembers."""
    problem: str | None = None
    updates: int | None = None
    boundary: int | None = None
    is_provisional: bool = False
    step: int = 0
    """That of its last boundary."""
    batch: str = ""
    """The batch that it is at, in words."""
    checksum: int = 0
    part: str = ""
    parts: int = 1
    has_failed: bool = False
    """An error or a verdict has ended its training."""
    knows_of_drift: bool = False
    """It has heard of a ``drifted`` verdict. The rank that differed may be gone, and its checksum with it."""
    can_write: bool = True
    """``False`` if it will have exited by the time that there is a plan."""


class Plan(msgspec.Struct, frozen=True):
    """What is to be written."""

    boundary: int
    step: int
    writers: tuple[int, ...]
    """One rank for each part of the model. The first also writes all that is not sharded, and finishes the job."""
    checksum: int


class NothingNewError(Exception):
    """No update has been made since the newest checkpoint."""


class RefusedError(Exception):
    """No checkpoint can be vouched for. The text says why."""


def choose(offers: Sequence[Offer], world_size: int, saved_updates: int) -> Plan:
    """Return the plan for the newest boundary that no live rank is still short of.

    A rank that is ahead of the others may have got there through a collective that was paired with the wrong one. And
    the ranks that are ahead still remember their place at the earlier boundary, so the resume is exact.

    Args:
        offers: Those of the ranks that take part.
        world_size: The number of ranks in the job.
        saved_updates: How many updates the newest checkpoint has had since this process started.
    """
    usable = [offer for offer in offers if offer.updates is not None]
    counts = [offer.updates or 0 for offer in usable]
    if counts and max(counts) <= saved_updates:
        raise NothingNewError
    _check_replicas(usable)
    if any(offer.knows_of_drift for offer in offers):
        raise RefusedError("the replicas were found to have drifted")
    at_boundary = {(offer.boundary, offer.updates) for offer in usable if offer.boundary is not None}
    if len(at_boundary) > len(dict(at_boundary)) or (counts and max(counts) - min(counts) > _MAX_UPDATES_APART):
        raise RefusedError(f"the ranks have made from {min(counts):,} to {max(counts):,} updates, so they have drifted")
    if counts and min(counts) == 0:
        raise NothingNewError

    whole = [offer for offer in usable if offer.boundary is not None and offer.can_write]
    if not whole:
        raise RefusedError(_describe_problems(offers) or "no rank that holds the state could stay to write it")
    for first in sorted(whole, key=lambda offer: (offer.updates, offer.boundary, offer.is_provisional, offer.rank)):
        writers = {first.part: first.rank}
        for offer in usable:
            if offer.updates == first.updates and offer.can_write:
                writers.setdefault(offer.part, offer.rank)
        if len(writers) >= first.parts:
            if (first.updates or 0) <= saved_updates:
                raise NothingNewError
            return Plan(first.boundary or 0, first.step, tuple(writers.values()), first.checksum)
    raise RefusedError(_describe_missing_shards(offers, world_size))


def _check_replicas(offers: Sequence[Offer]) -> None:
    """Refuse if ranks that should hold the same weights do not."""
    replicas: dict[object, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for offer in offers:
        replicas[offer.part, offer.updates][offer.checksum].append(offer.rank)
    for by_checksum in replicas.values():
        if len(by_checksum) > 1:
            most, *others = sorted(by_checksum.values(), key=len, reverse=True)
            odd = name_ranks(rank for ranks in others for rank in ranks)
            raise RefusedError(
                f"the replicas have drifted: the weights of {odd} differ from those of {name_ranks(most)}"
            )


def _describe_problems(offers: Sequence[Offer]) -> str:
    by_problem: dict[str, list[int]] = defaultdict(list)
    for offer in offers:
        if offer.problem:
            by_problem[offer.problem].append(offer.rank)
    return "; ".join(f"{name_ranks(ranks)} {problem}" for problem, ranks in by_problem.items())


def _describe_missing_shards(offers: Sequence[Offer], world_size: int) -> str:
    if absent := set(range(world_size)) - {offer.rank for offer in offers}:
        return f"the model is sharded, and the shards of {name_ranks(absent)} are gone, with no live replica"
    if problems := _describe_problems([offer for offer in offers if offer.updates is None]):
        return f"the model is sharded, and {problems}"
    most = max(offer.updates or 0 for offer in offers)
    ahead = [offer.rank for offer in offers if offer.updates == most]
    if len(ahead) == len(offers):
        return "the model is sharded, and some of its ranks have exited"
    return f"the model is sharded, and only {name_ranks(ahead)} had made the last update"
