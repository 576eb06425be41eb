"""Judging without the channel: from this rank's own wait, rank 0's last beat, and the process table."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from lightning_collguard.probes.processes import LocalRanks
from lightning_collguard.protocol.messages import Heartbeat, ProcessStatus, RankView


def picture(
    own: Heartbeat,
    world: int,
    first: tuple[Heartbeat, float] | None,
    process_statuses: Sequence[ProcessStatus],
    idle_seconds: float,
) -> list[RankView]:
    """The job as this rank can tell it. ``first``: rank 0's beat and its age. ``idle_seconds``: since any rank moved."""
    sighted = {process_status.rank: process_status for process_status in process_statuses}
    job = []
    for rank in range(world):
        if rank == own.rank:
            job.append(RankView(own))
        elif rank == 0 and first is not None:
            heartbeat, age = first
            kept = replace(heartbeat, idle_seconds=idle_seconds - age, wait=None)
            job.append(RankView(kept, age, fresh=False, process_status=sighted.get(rank)))
        else:
            host = own.host if rank in sighted else ""
            pid = sighted[rank].pid if rank in sighted else 0
            job.append(
                RankView(
                    Heartbeat(rank, host, pid, idle_seconds=idle_seconds),
                    fresh=False,
                    heard=False,
                    process_status=sighted.get(rank),
                )
            )
    return job


class HostLock:
    """Lets one rank of a host speak for it, when all of them reach a verdict at once."""

    def __init__(self, neighbours: LocalRanks) -> None:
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
