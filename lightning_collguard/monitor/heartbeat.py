"""The thread that talks to the store: sends this rank's beats, reads the bulletin, and takes the judge's seat."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lightning_collguard.compat import process_groups
from lightning_collguard.coordinator.coordinator import Coordinator
from lightning_collguard.coordinator.reporter import Reporter
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.probes.processes import LocalRanks, ProcessId, host_key, own_card
from lightning_collguard.protocol import codec
from lightning_collguard.protocol.messages import Evidence, Heartbeat, RankTimings
from lightning_collguard.store.channel import Channel, ControlMessage, Inbound, ShutdownCommand
from lightning_collguard.timing import Intervals
from lightning_collguard.utils.log import warn_on_error


@dataclass
class StoreIdentity:
    """What a process remembers of one store between its Trainer calls."""

    attempt: int | None = None
    beats: int = 0
    runs: int = 0


@dataclass(frozen=True)
class Outbound:
    heartbeat: Heartbeat
    timings: RankTimings | None = None
    evidence: Evidence | None = None
    awake: bool = True


class HeartbeatThread(threading.Thread):
    """The watch thread writes ``outbox``; this thread writes every other public field."""

    def __init__(
        self,
        store: Any,
        outbox: Outbound,
        world: int,
        membership: StoreIdentity,
        neighbours: LocalRanks,
        clerk: Reporter,
        on_news: Callable[[], None],
    ) -> None:
        super().__init__(name="collguard-link", daemon=True)
        self.outbox = outbox
        self.bulletin = ControlMessage()
        self.heard_at = time.monotonic()
        """When the bulletin last changed."""
        self.exchanged_at = time.monotonic()
        self.first: tuple[Heartbeat, float] | None = None
        """Rank 0's last beat, and when it came."""
        self.lost: str | None = None
        """Why the channel has ended."""
        self.facts: HostInfo | None = None
        """Set before the thread starts."""
        self.incident: dict[str, Any] | None = None
        self.joined, self.all_heard = threading.Event(), threading.Event()
        self._rank, self._world, self._pace = outbox.heartbeat.rank, world, Intervals(world)
        self._membership, self._neighbours, self._clerk, self._on_news = membership, neighbours, clerk, on_news
        self._store = store  # held, so that a server in this process outlives its client
        self._wake, self._stopping = threading.Event(), False
        self._sent = Outbound(Heartbeat(-1))
        self._news: Inbound | None = None
        self._court: Coordinator | None = None
        self._deposed_at = float("-inf")

    @property
    def attempt(self) -> int:
        return self._membership.attempt or 0

    def post(self, outbox: Outbound) -> None:
        self.outbox = outbox
        self._wake.set()

    def stop(self) -> None:
        """A daemon thread that returns from a store call while the interpreter exits aborts the process."""
        self._stopping = True
        self._wake.set()
        if self.is_alive():
            self.join(2.0 if time.monotonic() - self.exchanged_at < self._pace.stale else 0.1)

    def run(self) -> None:
        try:
            self._serve(Channel(process_groups.second_client(self._store), self._rank, host_key()))
        except Exception as error:
            self.lost = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
        finally:
            self._store = self._court = None
            self.joined.set()
            self._on_news()

    def _serve(self, channel: Channel) -> None:
        new = self._membership.attempt is None
        if new:
            self._membership.attempt = channel.count_attempt()
        channel.join(own_card(self._rank, self.attempt) if new else None)
        if new:  # before the first beat, so that the judge never reads those of an earlier attempt
            channel.send("facts", codec.encode(self.facts) if self.facts else b"")
        started = time.monotonic()
        while True:
            last = self._stopping
            self._wake.clear()
            self._send(channel)
            if last and self._court is None:
                return None
            self._receive(channel.news())
            if self.bulletin.order is None:
                self._judge(channel, last)
            self.exchanged_at = time.monotonic()
            self.joined.set()
            if self.bulletin.order:
                return self._obey(channel, self.bulletin.order)
            if last or self._host_is_leaving():
                return None
            # A neighbour can be watched only once its card has been read, and it may not live long.
            early = self.exchanged_at - started < 1.0 and self._world <= 64
            pause = self._pace.quick if early or self.bulletin.busy else self._pace.overdue
            self._wake.wait(min(pause, self._court.recess) if self._court else pause)

    def _send(self, channel: Channel) -> None:
        outbox, sent = self.outbox, self._sent
        if outbox is sent:  # the watch thread is behind, and silence is the truth about that
            return
        for kind in ("timings", "evidence"):
            if getattr(outbox, kind) not in (None, getattr(sent, kind)):
                channel.send(kind, codec.encode(getattr(outbox, kind))[: codec.MAX_BYTES])
        self._membership.beats += 1
        channel.send_beat(replace(outbox.heartbeat, attempt=self.attempt, count=self._membership.beats))
        self._sent = outbox

    def _receive(self, news: Inbound) -> None:
        old, self._news, now = self._news, news, time.monotonic()
        if old is None or news.cards != old.cards:
            cards = (codec.decode(ProcessId, line) for line in news.cards.splitlines())
            self._neighbours.meet((card for card in cards if card), self.attempt)
        if old is None or news.first != old.first:
            heartbeat = codec.decode(Heartbeat, news.first)
            if heartbeat is not None and (heartbeat.attempt == self.attempt or (old is not None and old.first)):
                self.first = (heartbeat, now)
        # What stood there when this rank joined may be an order from before a restart.
        if (
            old is not None
            and news.bulletin != old.bulletin
            and (bulletin := codec.decode(ControlMessage, news.bulletin))
        ):
            if self._court is not None:
                self._court, self._deposed_at = None, now
                self._clerk.step_down()
            self._adopt(bulletin)

    def _adopt(self, bulletin: ControlMessage) -> None:
        old, self.bulletin, self.heard_at = self.bulletin, bulletin, time.monotonic()
        if any(
            getattr(old, name) != getattr(bulletin, name) for name in ("request", "idle", "parted", "closing", "order")
        ):
            self._on_news()

    def _judge(self, channel: Channel, last: bool) -> None:
        assert self._news is not None
        outbox, bulletin = self.outbox, None
        if self._court is None and not last and self._seat_is_free():
            own = replace(outbox.heartbeat, attempt=self.attempt)
            self._court = Coordinator(channel, self._clerk, own, self._world, self.bulletin)
            bulletin = self._court.bulletin
        elif self._court is not None:
            with warn_on_error("the judge has failed, so each rank now keeps only its own deadline"):
                bulletin = self._court.sit(outbox.heartbeat, self._news.alarm, awake=outbox.awake)
            if bulletin is None:
                raise RuntimeError("the judge failed")
            bulletin = replace(bulletin, judge=-1) if last else bulletin
        if bulletin is not None:
            posted = channel.post(self._news.bulletin, bulletin)
            if posted is None:
                self._court = None
            else:
                self._news = replace(self._news, bulletin=posted)
                self._adopt(bulletin)

    def _seat_is_free(self) -> bool:
        bulletin, heartbeat, now = self.bulletin, self.outbox.heartbeat, time.monotonic()
        if bulletin.closing or (bulletin.idle and heartbeat.state != "running"):
            return False
        if self._rank == 0 and not bulletin.busy and now - self._deposed_at > 10 and self.outbox.awake:
            return True  # rank 0 has the console and the loggers
        down = any(process_status.rank == bulletin.judge for process_status in heartbeat.process_statuses)
        vacated = bulletin.judge == -1 and bool(bulletin.stamp)
        patience = self._pace.stale + min(self._rank, 8) * self._pace.interval / 4 + (8 if bulletin.depth == 2 else 0)
        return down or vacated or now - self.heard_at > patience

    def _host_is_leaving(self) -> bool:
        """torch prints a page of C++ frames for a call to a store that has gone, so stop before it does."""
        hosted_by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if self._rank != 0 and self.first and self.first[0].parting and not hosted_by_agent:
            self.lost = "rank 0, which held the store, has finished"
        return self.lost is not None

    def _obey(self, channel: Channel, order: ShutdownCommand) -> None:
        judge = self.bulletin.judge
        if min(self._neighbours.cards, default=self._rank) == self._rank and judge not in self._neighbours.cards:
            self.incident = json.loads(channel.read("incident", [judge]).get(judge, b"null"))
        heard = channel.acknowledge(order, 1)
        while heard < order.listeners and not self._stopping:
            time.sleep(self._pace.quick)
            heard = channel.acknowledge(order, 0)
        self.all_heard.set()
