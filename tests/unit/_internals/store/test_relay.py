"""A large job's channel, in which the ranks of a host share their exchanges with the store."""

import collections
import os
import sys

import pytest
import torch.distributed as dist

from harness.fakes import Clock
from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.control import ControlMessage
from lightning_collguard._internals.protocol.messages import Heartbeat, ProcessId, RankState
from lightning_collguard._internals.store import relay
from lightning_collguard._internals.store.channel import Topic
from lightning_collguard._internals.utils.shared_slots import HostSlots
from lightning_collguard.guarding.leader.rank_table import RankTable
from lightning_collguard.timing import Intervals

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared slots")


class CountingStore:
    def __init__(self):
        self.store, self.calls, self.keys_read = dist.HashStore(), collections.Counter(), 0

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.store, name)

    def multi_get(self, keys):
        self.calls["multi_get"] += 1
        self.keys_read += len(keys)
        return self.store.multi_get(keys)


class Job:
    def __init__(self, hosts=2, per_host=8, attempt=1, store=None):
        self.clock, self.store, self.attempt, self.count = Clock(), store or CountingStore(), attempt, 0
        world = hosts * per_host
        self.channels = [
            relay.RelayedChannel(self.store, r, str(r // per_host), world, self.clock) for r in range(world)
        ]
        for rank, channel in enumerate(self.channels):
            channel.join(ProcessId(rank, 0, 0.0, attempt))
            channel.receive()
        self.table = RankTable(self.channels[0], world, attempt)
        self.gap = self.channels[0].intervals.exchange

    def beat(self, rank, **fields):
        self.count += 1
        self.clock.now += 1e-4
        self.channels[rank].send_heartbeat(Heartbeat(rank, attempt=self.attempt, count=self.count, **fields))
        return self.channels[rank].receive()

    def round(self, ranks=None, **fields):
        """Let ``ranks`` send a heartbeat at once, and come back when their channel asks for that."""
        ranks = range(len(self.channels)) if ranks is None else ranks
        for rank in ranks:
            self.beat(rank, **fields)
        self.clock.now += 1.05 * self.gap
        for rank in ranks:
            if self.channels[rank].due_in < 10:
                self.channels[rank].receive()

    def views(self):
        return self.table.refresh(self.clock())


@pytest.fixture(autouse=True)
def own_memberships(monkeypatch):
    monkeypatch.setattr(relay, "_memberships", {})
    yield
    for membership in relay._memberships.values():
        membership.slots.close()


@pytest.mark.parametrize("per_host", [2, 16])
def test_the_stores_work_follows_the_hosts_and_not_the_ranks(per_host):
    job = Job(hosts=4, per_host=per_host)
    job.store.calls.clear()
    job.round(step=7)
    assert job.store.calls["set"] <= 4 + 2 and job.store.calls["multi_get"] <= 4 + 1  # rank 0 always goes itself
    job.store.keys_read = 0
    assert all(view.fresh and view.heartbeat.step == 7 for view in job.views()) and job.store.keys_read == 4 + 1
    assert all(channel.due_in == float("inf") for channel in job.channels)


def test_only_the_rank_that_stops_falls_silent_even_if_it_made_the_slots():
    job = Job()
    job.round()
    job.views()
    for _ in range(40):
        job.round([rank for rank in range(16) if rank != 8])
    assert [view.rank for view in job.views() if not view.fresh] == [8]


def test_a_heartbeats_age_includes_its_wait_on_the_host():
    job = Job()
    job.round()
    assert job.views()[9].age == pytest.approx(1.05 * job.gap, abs=0.01)


@pytest.mark.parametrize("news", [{"state": RankState.RAISED}, {"answered": 1}, {"disconnecting": True}], ids=str)
def test_news_does_not_wait_for_the_hosts_turn(news):
    job = Job()
    job.beat(9, step=1)
    assert not job.views()[9].heard
    job.beat(9, step=2, **news)
    assert job.views()[9].heartbeat.step == 2


def test_the_control_message_reaches_all_and_never_goes_back():
    job = Job()
    published = job.channels[0].publish(b"", ControlMessage(leader=0))
    job.round()
    assert all(channel.receive().control == published for channel in job.channels)
    slots = relay._memberships[9].slots
    late_reply = slots.read(1)
    newer = job.channels[0].publish(published, ControlMessage(leader=9))
    job.clock.now += 1e-3
    assert job.channels[9].receive(fresh=True).control == newer
    slots.write(1, late_reply)
    assert job.channels[9].receive().control == newer


def test_an_older_bundle_that_comes_last_is_ignored_and_so_is_a_bad_one():
    job = Job()
    job.round(step=2)
    job.views()
    older = relay.bundle([(9, 0.0, codec.encode(Heartbeat(9, attempt=1, step=1))), (99, 0.0, b"{}"), (10, 0.0, b"[")])
    job.channels[8].send(Topic.BUNDLE, older + b"\nnonsense")
    assert [view.heartbeat.step for view in job.views()] == [2] * 16


def test_bundles_from_before_a_restart_are_not_believed():
    first = Job()
    first.round(state=RankState.RAISED)
    for membership in relay._memberships.values():
        membership.slots.close()
    second = Job(hosts=1, per_host=16, attempt=2, store=first.store)
    assert not any(view.heard for view in second.views())
    second.round()
    assert all(view.heard and view.running for view in second.views())


def test_a_rank_that_cannot_open_its_hosts_slots_sends_for_itself():
    store = CountingStore()
    store.set("collguard/host/1/relay/1", f"8 /proc/{os.getpid()}/fd/0 another-file")
    job = Job(store=store)
    job.round()
    assert all(view.fresh for view in job.views())


def test_a_half_written_slot_reads_as_empty():
    slots = HostSlots.create()
    slots.write(1, b"whole")
    assert (slots.read(0), slots.read(1), slots.read(2), len(slots)) == (b"", b"whole", b"", 2)
    os.pwrite(slots._descriptor, b"torn", os.fstat(slots._descriptor).st_size - 4)
    assert slots.read(1) == b""
    slots.close()


def test_a_quicker_pace_does_not_make_a_rank_silent_sooner():
    relayed, plain = relay.RelayedIntervals(10_000, 8), Intervals(10_000)
    assert relayed.heartbeat < plain.heartbeat / 2 and relayed.stale == plain.stale > relayed.calm + relayed.exchange
