"""Judging without the channel: from this rank's own wait, rank 0's last beat, and the process table."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lightning_collguard.probes.processes import Neighbours
from lightning_collguard.protocol.messages import Beat, Seen, Sighting


def picture(
    own: Beat, world: int, first: tuple[Beat, float] | None, sightings: Sequence[Sighting], still: float
) -> list[Seen]:
    """The job as this rank can tell it. ``first``: rank 0's beat and its age. ``still``: since any rank moved."""
    sighted = {sighting.rank: sighting for sighting in sightings}
    job = []
    for rank in range(world):
        if rank == own.rank:
            job.append(Seen(own))
        elif rank == 0 and first is not None:
            beat, age = first
            kept = replace(beat, still=still - age, wait=None)
            job.append(Seen(kept, age, fresh=False, sighting=sighted.get(rank)))
        else:
            host = own.host if rank in sighted else ""
            pid = sighted[rank].pid if rank in sighted else 0
            job.append(Seen(Beat(rank, host, pid, still=still), fresh=False, heard=False, sighting=sighted.get(rank)))
    return job


class Floor:
    """Lets one rank of a host speak for it, when all of them reach a verdict at once."""

    def __init__(self, neighbours: Neighbours) -> None:
        self._neighbours = neighbours
        self._path: str | None = None

    def take(self) -> bool:
        cards = self._neighbours.cards
        if len(cards) < 2:
            return True
        first = cards[min(cards)]
        try:
            path = os.path.join(tempfile.gettempdir(), f"collguard-{first.pid}-{first.born:.0f}.verdict")
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        except FileExistsError:
            return False
        except OSError:
            return True  # twice is better than never
        self._path = path
        return True

    def release(self) -> None:
        if self._path is not None:
            with suppress(OSError):
                os.unlink(self._path)
