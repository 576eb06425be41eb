"""The judge's view of the job: every rank's latest beat, aged on the judge's own clock."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lightning_collguard.diagnosis.environment import Facts
from lightning_collguard.protocol import codec
from lightning_collguard.protocol.messages import Beat, Dossier, Ledger, Seen, Sighting
from lightning_collguard.store.channel import Channel
from lightning_collguard.timing import Pace


@dataclass
class _Line:
    data: bytes = b""
    beat: Beat | None = None
    arrived: float = 0.0
    ledger: int = -1
    dossier: Dossier | None = None


class Roll:
    def __init__(self, channel: Channel, world: int, attempt: int) -> None:
        self._channel, self._attempt, self._pace = channel, attempt, Pace(world)
        self._lines = [_Line() for _ in range(world)]
        self.ledgers: dict[int, Ledger] = {}

    def call(self, now: float, sightings: Iterable[Sighting] = ()) -> list[Seen]:
        """Read all beats. ``sightings`` are the judge's own."""
        for rank, data in self._channel.read("beat", range(len(self._lines))).items():
            self._take(rank, data, now)
        self._read_extras()
        fresh = [bool(line.beat) and now - line.arrived < self._pace.stale for line in self._lines]
        reported = [
            s for line, ok in zip(self._lines, fresh, strict=True) if ok and line.beat for s in line.beat.sightings
        ]
        seen_by_pid = {
            (s.rank, s.pid): s for s in sorted([*reported, *sightings], key=lambda s: s.exit_code is not None)
        }
        job = []
        for rank, line in enumerate(self._lines):
            beat = line.beat or Beat(rank)
            current = line.dossier if line.dossier and line.dossier.request == beat.answered else None
            sighting = seen_by_pid.get((rank, beat.pid))
            alive = fresh[rank] and (sighting is None or sighting.status == "traced")
            job.append(Seen(beat, now - line.arrived, alive, line.beat is not None, sighting, current))
        return job

    def facts(self) -> list[Facts]:
        sent = self._channel.read("facts", range(len(self._lines))).values()
        return [facts for data in sent if (facts := codec.decode(Facts, data))]

    def _take(self, rank: int, data: bytes, now: float) -> None:
        line = self._lines[rank]
        if data == line.data:
            return
        beat = codec.decode(Beat, data)
        # A beat left over from an attempt before a restart has another number, and never changes.
        if beat is not None and beat.rank == rank and (beat.attempt == self._attempt or line.data):
            line.beat, line.arrived = beat, now
        line.data = data

    def _read_extras(self) -> None:
        beats = {rank: line.beat for rank, line in enumerate(self._lines) if line.beat}
        changed = [rank for rank, beat in beats.items() if beat.ledger and beat.ledger != self._lines[rank].ledger]
        for rank, data in self._channel.read("ledger", changed).items():
            self._lines[rank].ledger = beats[rank].ledger
            self.ledgers[rank] = codec.decode(Ledger, data) or Ledger()
        held = {rank: line.dossier.request for rank, line in enumerate(self._lines) if line.dossier}
        answered = [rank for rank, beat in beats.items() if beat.answered and beat.answered != held.get(rank)]
        for rank, data in self._channel.read("dossier", answered).items():
            self._lines[rank].dossier = codec.decode(Dossier, data) or Dossier(beats[rank].answered)
