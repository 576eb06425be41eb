"""Keeps the leader's table of every rank's latest heartbeat, aged on the leader's own clock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.messages import (
    Evidence,
    Heartbeat,
    ProcessState,
    ProcessStatus,
    RankTimings,
    RankView,
)
from lightning_collguard._internals.store.channel import Channel, Topic
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.drift.fingerprints import Fingerprints
from lightning_collguard.timing import Intervals

_TIMINGS_IN_A_HURRY = 256


@dataclass
class _Row:
    data: bytes = b""
    heartbeat: Heartbeat | None = None
    arrived_at: float = 0.0
    evidence: Evidence | None = None


class RankTable:
    """Reads what the ranks have sent. Only the heartbeat thread uses it."""

    def __init__(self, channel: Channel, world_size: int, attempt: int) -> None:
        self.timings: dict[int, RankTimings] = {}
        self.fingerprints: dict[int, Fingerprints] = {}
        """Each rank's latest fingerprints. The dict is replaced whenever one of them has changed."""
        self._channel = channel
        self._attempt = attempt
        self._stale = Intervals(world_size).stale
        self._rows = [_Row() for _ in range(world_size)]
        self._versions: dict[Topic, dict[int, int]] = defaultdict(dict)
        """The version of each rank's latest message on each topic that has been read."""

    def refresh(
        self, now: float, local_processes: Iterable[ProcessStatus] = (), *, hurried: bool = False
    ) -> list[RankView]:
        """Read all heartbeats, and return a view of each rank.

        Args:
            now: The time.
            local_processes: What the leader itself sees.
            hurried: A verdict may be due, so in a large job most step times are left for later readings.
        """
        for rank, (age, data) in self._channel.read_heartbeats().items():
            if 0 <= rank < len(self._rows):
                self._take(rank, data, now, age)
        self._read_larger_messages(most_timings=_TIMINGS_IN_A_HURRY if hurried else None)
        recent = [row.heartbeat for row in self._rows if row.heartbeat and now - row.arrived_at < self._stale]
        reported = [*(status for heartbeat in recent for status in heartbeat.local_processes), *local_processes]
        reported.sort(key=lambda status: status.exit_code is not None)  # a report with an exit code wins
        processes = {(status.rank, status.pid): status for status in reported}
        views = []
        for rank, row in enumerate(self._rows):
            heard, age = row.heartbeat is not None, now - row.arrived_at
            heartbeat = row.heartbeat or Heartbeat(rank)
            evidence = row.evidence if row.evidence and row.evidence.request == heartbeat.answered else None
            process = processes.get((rank, heartbeat.pid))
            fresh = heard and age < self._stale and (process is None or process.state is ProcessState.TRACED)
            views.append(RankView(heartbeat, age, fresh, heard, process, evidence))
        return views

    def host_info(self) -> list[HostInfo]:
        """Return the settings that the ranks sent for the start-up checks."""
        sent = self._channel.read(Topic.HOST_INFO, range(len(self._rows))).values()
        return [info for data in sent if (info := codec.decode(HostInfo, data))]

    def _take(self, rank: int, data: bytes, now: float, age: float | None) -> None:
        row = self._rows[rank]
        if data == row.data:
            return
        heartbeat = codec.decode(Heartbeat, data)
        old = row.heartbeat
        if age is not None and old and heartbeat and (heartbeat.attempt, heartbeat.count) <= (old.attempt, old.count):
            return  # two ranks of a host have sent their bundles at once, and the older came last
        # A heartbeat left over from before a restart has another attempt's number, and never changes.
        if heartbeat is not None and heartbeat.rank == rank and (heartbeat.attempt == self._attempt or row.data):
            row.heartbeat = heartbeat
            row.arrived_at = now - (age or 0.0)
        row.data = data

    def _read_larger_messages(self, most_timings: int | None) -> None:
        for rank, data in self._read_new(Topic.TIMINGS, lambda each: each.timings_version, most_timings).items():
            self.timings[rank] = codec.decode(RankTimings, data) or RankTimings()
        answers = self._versions[Topic.EVIDENCE]
        for rank, data in self._read_new(Topic.EVIDENCE, lambda each: each.answered).items():
            evidence = self._rows[rank].evidence = codec.decode(Evidence, data) or Evidence(answers[rank])
            answers[rank] = evidence.request  # the answer to another request has to be read again
        if sent := self._read_new(Topic.FINGERPRINTS, lambda each: each.fingerprints_version):
            new = {rank: codec.decode(Fingerprints, data) or Fingerprints() for rank, data in sent.items()}
            self.fingerprints = self.fingerprints | new

    def _read_new(
        self, topic: Topic, version_of: Callable[[Heartbeat], int], most: int | None = None
    ) -> dict[int, bytes]:
        """Fetch the messages on ``topic`` of those ranks whose heartbeat says that there is a new one."""
        known = self._versions[topic]
        versions = {
            rank: version
            for rank, row in enumerate(self._rows)
            if row.heartbeat and (version := version_of(row.heartbeat)) and version != known.get(rank)
        }
        sent = self._channel.read(topic, islice(versions, most))
        known.update({rank: versions[rank] for rank in sent})
        return sent
