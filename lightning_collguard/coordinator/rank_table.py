"""The judge's view of the job: every rank's latest beat, aged on the judge's own clock."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.protocol import codec
from lightning_collguard.protocol.messages import Evidence, Heartbeat, ProcessStatus, RankTimings, RankView
from lightning_collguard.store.channel import Channel
from lightning_collguard.timing import Intervals


@dataclass
class _Line:
    data: bytes = b""
    heartbeat: Heartbeat | None = None
    arrived: float = 0.0
    timings: int = -1
    evidence: Evidence | None = None


class RankTable:
    def __init__(self, channel: Channel, world: int, attempt: int) -> None:
        self._channel, self._attempt, self._pace = channel, attempt, Intervals(world)
        self._lines = [_Line() for _ in range(world)]
        self.timings_by_rank: dict[int, RankTimings] = {}

    def call(self, now: float, process_statuses: Iterable[ProcessStatus] = ()) -> list[RankView]:
        """Read all beats. ``process_statuses`` are the judge's own."""
        for rank, data in self._channel.read("beat", range(len(self._lines))).items():
            self._take(rank, data, now)
        self._read_extras()
        fresh = [bool(line.heartbeat) and now - line.arrived < self._pace.stale for line in self._lines]
        reported = [
            s
            for line, ok in zip(self._lines, fresh, strict=True)
            if ok and line.heartbeat
            for s in line.heartbeat.process_statuses
        ]
        seen_by_pid = {
            (s.rank, s.pid): s for s in sorted([*reported, *process_statuses], key=lambda s: s.exit_code is not None)
        }
        job = []
        for rank, line in enumerate(self._lines):
            heartbeat = line.heartbeat or Heartbeat(rank)
            current = line.evidence if line.evidence and line.evidence.request == heartbeat.answered else None
            process_status = seen_by_pid.get((rank, heartbeat.pid))
            alive = fresh[rank] and (process_status is None or process_status.status == "traced")
            job.append(
                RankView(heartbeat, now - line.arrived, alive, line.heartbeat is not None, process_status, current)
            )
        return job

    def facts(self) -> list[HostInfo]:
        sent = self._channel.read("facts", range(len(self._lines))).values()
        return [facts for data in sent if (facts := codec.decode(HostInfo, data))]

    def _take(self, rank: int, data: bytes, now: float) -> None:
        line = self._lines[rank]
        if data == line.data:
            return
        heartbeat = codec.decode(Heartbeat, data)
        # A beat left over from an attempt before a restart has another number, and never changes.
        if heartbeat is not None and heartbeat.rank == rank and (heartbeat.attempt == self._attempt or line.data):
            line.heartbeat, line.arrived = heartbeat, now
        line.data = data

    def _read_extras(self) -> None:
        beats = {rank: line.heartbeat for rank, line in enumerate(self._lines) if line.heartbeat}
        changed = [
            rank
            for rank, heartbeat in beats.items()
            if heartbeat.timings and heartbeat.timings != self._lines[rank].timings
        ]
        for rank, data in self._channel.read("timings", changed).items():
            self._lines[rank].timings = beats[rank].timings
            self.timings_by_rank[rank] = codec.decode(RankTimings, data) or RankTimings()
        held = {rank: line.evidence.request for rank, line in enumerate(self._lines) if line.evidence}
        answered = [
            rank for rank, heartbeat in beats.items() if heartbeat.answered and heartbeat.answered != held.get(rank)
        ]
        for rank, data in self._channel.read("evidence", answered).items():
            self._lines[rank].evidence = codec.decode(Evidence, data) or Evidence(beats[rank].answered)
