"""This module recognises ranks that were started twice in one attempt, which hangs a job with no error."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from lightning_collguard._internals.utils.text import name_ranks, sentence
from lightning_collguard.diagnosis.known_errors import PATTERNS
from lightning_collguard.tools.explain.attempts import LoggedAttempt
from lightning_collguard.tools.explain.events import Event
from lightning_collguard.tools.explain.markers import Marker

_RANK_CLASH = next(pattern for pattern in PATTERNS if pattern.name == "rank-clash")
_ENDS_OF_A_HUNG_START = ("rendezvous", "store-timeout", "terminated", "time-limit", "hangup", "interrupted")


class Clash(NamedTuple):
    """A clash holds an event for each rank that started twice, and the ranks that never started."""

    events: list[Event]
    missing: list[int]


def find_clash(attempt: LoggedAttempt) -> Clash | None:
    """Return the clash in an attempt that started the right number of processes, but some with the same rank."""
    failures = [event for event in attempt.events.values() if event.shows_failure and not event.vague]
    if not attempt.starts or attempt.have_ranks_met or any(each.kind not in _ENDS_OF_A_HUNG_START for each in failures):
        return None
    _, first = attempt.starts[0]
    starts: dict[int, list[tuple[str, Marker]]] = defaultdict(list)
    for path, start in attempt.starts:
        if start.world_size != first.world_size:
            return None
        if start.label == first.label:
            starts[start.rank].append((path, start))
    repeated = {rank: each[1] for rank, each in starts.items() if len(each) > 1}
    # Without rank 0's output, the ranks may have met unseen.
    if not repeated or 0 not in starts or sum(map(len, starts.values())) != first.world_size:
        return None
    missing = [rank for rank in range(first.world_size) if rank not in starts]
    detail = (
        f"{sentence(name_ranks(repeated))} started more than once, and {name_ranks(missing)} never. "
        "Unless these lines are of separate runs, two hosts have the same node rank."
    )
    events = [
        Event(_RANK_CLASH, rank, path, start.line, start.text, detail=detail)
        for rank, (path, start) in repeated.items()
    ]
    return Clash(events, missing)
