"""Provides the channel of a large job, in which the ranks of a host share their exchanges with the store.

Each rank puts its heartbeat in memory that its host's ranks share. Whichever finds that an exchange is due sends all
those heartbeats as one bundle, and leaves the store's reply for the others. So the calls to the store grow with the
hosts, and yet no rank depends on another: one that is frozen or dead only misses its turn.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property

import msgspec

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.messages import Heartbeat, ProcessId
from lightning_collguard._internals.store.channel import Channel, Inbound, Topic
from lightning_collguard._internals.store.client import Store, key
from lightning_collguard._internals.utils.shared_slots import HostSlots
from lightning_collguard.timing import Intervals

MIN_RANKS = 257
"""A smaller job already has the quickest heartbeats, so each of its ranks sends its own."""
SENDERS = key("senders")
"""Lists the rank under which each host sends its bundle."""

_TURN, _REPLY, _FIRST_RANK = range(3)
"""The slots: when a rank last began an exchange, the store's last reply, and then one for each rank's heartbeat."""
_decode_reply = msgspec.msgpack.Decoder(tuple[float, float, tuple[bytes, bytes, bytes, bytes]]).decode
_decode_heartbeat = msgspec.msgpack.Decoder(tuple[int, float, bytes]).decode


@dataclass(frozen=True)
class RelayedIntervals(Intervals):
    """Heartbeats at the pace that the number of hosts allows. A rank gets as long as before to count as silent."""

    ranks_per_host: int = 1

    @cached_property
    def heartbeat(self) -> float:
        return Intervals(self.world_size // self.ranks_per_host).heartbeat

    @property
    def exchange(self) -> float:
        """The time between two exchanges of one host, which is the longest that a heartbeat waits to be sent."""
        return self.heartbeat / 2

    @cached_property
    def calm(self) -> float:
        return Intervals(self.world_size).calm

    @property
    def quick(self) -> float:
        return Intervals(self.world_size).quick

    @property
    def stale(self) -> float:
        return Intervals(self.world_size).stale


@dataclass(frozen=True)
class _Membership:
    """Holds a rank's place among the ranks of its host."""

    slots: HostSlots
    slot: int
    sender: int


_memberships: dict[int, _Membership] = {}
"""By rank. A membership lasts as long as its process, since a later Trainer call joins the same host again."""


def open_channel(store: Store, rank: int, host: str, world_size: int) -> Channel:
    """Return the channel for a job of this size."""
    cls = RelayedChannel if world_size >= MIN_RANKS and sys.platform == "linux" else Channel
    return cls(store, rank, host, world_size)


def bundle(heartbeats: Iterable[tuple[int, float, bytes]]) -> bytes:
    """Join encoded heartbeats, each given with its rank and its age, into one line apiece."""
    return b"\n".join(b"%d %.3f %b" % heartbeat for heartbeat in heartbeats)


class RelayedChannel(Channel):
    """Sends heartbeats and receives control messages by host. The larger messages still go by rank."""

    def __init__(
        self, store: Store, rank: int, host: str, world_size: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(store, rank, host, world_size)
        self._clock = clock
        self._unsent_since: float | None = None
        self._answered = 0
        self._inbound: Inbound | None = None
        self._received_at = -math.inf

    @property
    def intervals(self) -> RelayedIntervals:
        return RelayedIntervals(self._world_size, max(len(self._membership.slots) - _FIRST_RANK, 1))

    @property
    def due_in(self) -> float:
        if self._unsent_since is None:
            return math.inf
        # A little later than the turn, so that a rank whose exchange is under way is not asked again and again.
        return max(self._last_turn() - self._clock(), -self.intervals.exchange) + 1.05 * self.intervals.exchange

    def join(self, process: ProcessId | None) -> None:
        super().join(process)
        self._store.append(SENDERS, b"")  # reading a missing key would block
        if process is not None or self._rank not in _memberships:
            _memberships[self._rank] = self._join_host(process.attempt if process else 0)
        self._membership = _memberships[self._rank]

    def receive(self, *, fresh: bool = False) -> Inbound:
        self._take_shared_reply()
        now = self._clock()
        if fresh or self._rank == 0 or self._inbound is None or now - self._last_turn() >= self.intervals.exchange:
            self._membership.slots.write(_TURN, repr(now).encode())
            self._send_bundle()
            self._inbound = super().receive()
            self._received_at = self._clock()
            self._membership.slots.write(
                _REPLY, msgspec.msgpack.encode((now, self._received_at, astuple(self._inbound)))
            )
        return self._inbound

    def read_heartbeats(self) -> dict[int, tuple[float | None, bytes]]:
        (listed,) = self._store.multi_get([SENDERS])
        # The newest first, since the bundles of an earlier attempt may still be there.
        senders = dict.fromkeys(map(int, reversed(bytes(listed).split())))
        found: dict[int, tuple[float | None, bytes]] = {}
        for data in self.read(Topic.BUNDLE, senders).values():
            for line in data.splitlines():
                with suppress(ValueError):
                    rank, age, heartbeat = line.split(b" ", 2)
                    found.setdefault(int(rank), (float(age), heartbeat))
        return found

    def _put_heartbeat(self, heartbeat: Heartbeat) -> None:
        now, data = self._clock(), codec.encode(heartbeat)
        self._membership.slots.write(self._membership.slot, msgspec.msgpack.encode((self._rank, now, data)))
        self._unsent_since = now
        if self._rank == 0:  # every rank follows this one
            self.send(Topic.HEARTBEAT, data)
        if heartbeat.alarming or heartbeat.disconnecting or heartbeat.answered > self._answered:
            self._send_bundle()
        self._answered = max(self._answered, heartbeat.answered)

    def _send_bundle(self) -> None:
        slots = self._membership.slots
        written = [_decode_heartbeat(data) for slot in range(_FIRST_RANK, len(slots)) if (data := slots.read(slot))]
        now = self._clock()
        data = bundle((rank, now - then, heartbeat) for rank, then, heartbeat in written)
        self._store.set(key(Topic.BUNDLE.value, self._membership.sender), data)
        self._unsent_since = None

    def _take_shared_reply(self) -> None:
        if not (data := self._membership.slots.read(_REPLY)):
            return
        began, ended, values = _decode_reply(data)
        if self._inbound is not None and began > self._received_at:  # so that the control message never goes back
            self._inbound = Inbound(*values)
            self._received_at = ended
        if self._unsent_since is not None and began > self._unsent_since:
            self._unsent_since = None

    def _last_turn(self) -> float:
        return float(self._membership.slots.read(_TURN) or -math.inf)

    def _join_host(self, attempt: int) -> _Membership:
        """Join the slots of the first rank that came on this host. A rank that cannot is a host by itself."""
        own, name = HostSlots.create(), f"{self._host_key}/relay/{attempt}"
        offer = f"{self._rank} {own.address}".encode()
        first = bytes(self._store.compare_set(name, b"", offer))
        if first != offer:
            sender, _, address = first.decode().partition(" ")
            with suppress(OSError):
                slots = HostSlots.open(address)
                own.close()
                return _Membership(slots, _FIRST_RANK + self._store.add(f"{name}/members", 1), int(sender))
        self._store.set(key(Topic.BUNDLE.value, self._rank), b"")
        self._store.append(SENDERS, b"%d\n" % self._rank)
        return _Membership(own, _FIRST_RANK, self._rank)
