"""Passes heartbeats and control messages through the store. A call may block, so only the heartbeat thread calls."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.control import ControlMessage
from lightning_collguard._internals.protocol.messages import Heartbeat, ProcessId
from lightning_collguard._internals.store import restarts
from lightning_collguard._internals.store.client import Store, key
from lightning_collguard.timing import Intervals

_CONTROL = key("control")
_ALARM = key("alarm")


class Topic(str, Enum):
    """Lists what a rank can send. Each has one key per rank, whose value the next message replaces."""

    HEARTBEAT = "heartbeat"
    BUNDLE = "bundle"
    """The heartbeats of the rank's whole host, which are sent together in a large job."""
    TIMINGS = "timings"
    FINGERPRINTS = "fingerprints"
    EVIDENCE = "evidence"
    HOST_INFO = "host_info"
    INCIDENT = "incident"


class ShutdownCounter(str, Enum):
    """Lists the counters through which the ranks keep in step while the job is ended."""

    QUIET = "quiet"
    """Ranks that have printed their last line."""
    SAVING = "saving"
    """This counter rises for as long as some rank is still saving."""
    ACKNOWLEDGED = "acknowledged"
    """Ranks that are ready to exit."""


@dataclass(frozen=True)
class Inbound:
    """Holds what every rank reads in each exchange, still encoded."""

    control: bytes
    local_processes: bytes
    """One line for each rank of this host."""
    rank_0: bytes
    """Rank 0's heartbeat. The store may be lost with that rank, and then this is all that is known of it."""
    alarm: bytes
    """This value changes when some rank has news that cannot wait for the leader's next reading."""


class Channel:
    """Connects one rank to the others, through the store."""

    def __init__(self, store: Store, rank: int, host: str, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._host_key = key("host", host)
        self._inbound_keys = [_CONTROL, self._host_key, key(Topic.HEARTBEAT.value, 0), _ALARM]
        self._present: set[str] = set()
        self._alarm_cause: object = None

    @property
    def intervals(self) -> Intervals:
        """The pace that this channel can carry."""
        return Intervals(self._world_size)

    @property
    def due_in(self) -> float:
        """The longest time until :meth:`receive` should be called again, for a heartbeat that has yet to go out."""
        return math.inf

    def join(self, process: ProcessId | None) -> None:
        """Create the keys that :meth:`receive` reads, and add ``process`` to this host's list."""
        for name in self._inbound_keys:  # reading a missing key would block
            self._store.append(name, b"")
        if process is not None:
            self._store.append(self._host_key, codec.encode(process) + b"\n")

    def send(self, topic: Topic, data: bytes) -> None:
        """Replace this rank's message on ``topic``."""
        self._store.set(key(topic.value, self._rank), data)

    def send_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Send a heartbeat, and raise the alarm if it has news that the last one lacked."""
        self._put_heartbeat(heartbeat)
        cause = (heartbeat.state, heartbeat.local_processes) if heartbeat.alarming else None
        if cause not in (None, self._alarm_cause):
            self._store.set(_ALARM, f"{self._rank}/{heartbeat.count}".encode())
        self._alarm_cause = cause

    def receive(self, *, fresh: bool = False) -> Inbound:
        """Read the control message, and the few other keys that every rank follows.

        Unless ``fresh`` is set, a large job's channel may return what another rank of the host has just read.
        """
        return Inbound(*map(bytes, self._store.multi_get(self._inbound_keys)))

    def read_heartbeats(self) -> dict[int, tuple[float | None, bytes]]:
        """Return each rank's latest heartbeat, with its age when another rank passed it on; ``None`` if none did."""
        return {rank: (None, data) for rank, data in self.read(Topic.HEARTBEAT, range(self._world_size)).items()}

    def read(self, topic: Topic, ranks: Iterable[int]) -> dict[int, bytes]:
        """Return what ``ranks`` have sent on ``topic``, leaving out those that have sent nothing."""
        prefix = key(topic.value)
        names = {rank: f"{prefix}/{rank}" for rank in ranks}
        self._find_present([name for name in names.values() if name not in self._present])
        names = {rank: name for rank, name in names.items() if name in self._present}
        values = self._store.multi_get(list(names.values())) if names else []
        return dict(zip(names, map(bytes, values), strict=True))

    def publish(self, previous: bytes, control: ControlMessage) -> bytes | None:
        """Replace the control message ``previous``, and return the new one; ``None`` if another rank was first."""
        data = codec.encode(control)
        return data if bytes(self._store.compare_set(_CONTROL, previous, data)) == data else None

    def count(self, incident: str, counter: ShutdownCounter, amount: int = 0) -> int:
        """Add ``amount`` to a counter of the shutdown that follows ``incident``, and return the sum."""
        return self._store.add(key("shutdown", incident, counter.value), amount)

    def clear_for_restart(self) -> None:
        """Prepare the store for the job's next attempt."""
        restarts.clear_addresses(self._store)

    def _put_heartbeat(self, heartbeat: Heartbeat) -> None:
        self.send(Topic.HEARTBEAT, codec.encode(heartbeat))

    def _find_present(self, names: list[str]) -> None:
        """Find out which keys exist, by halving. ``check`` says only whether all of them do."""
        if names and self._store.check(names):
            self._present.update(names)
        elif len(names) > 1:
            self._find_present(names[: len(names) // 2])
            self._find_present(names[len(names) // 2 :])
