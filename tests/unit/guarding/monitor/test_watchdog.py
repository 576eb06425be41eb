"""The watchdog's rounds, on a clock that the test moves."""

import pytest
from msgspec.structs import replace

from harness.fakes import Clock, NotedBackend, runtime_of
from lightning_collguard._internals.protocol.messages import Heartbeat, Wait
from lightning_collguard.guarding.monitor.runtime import Sample
from lightning_collguard.guarding.monitor.watchdog import Watchdog
from lightning_collguard.timing import LEADER_FIRST

OWN = 1800.0


class Rank:
    """A watchdog, with the test in place of the sampling and heartbeat threads."""

    def __init__(self):
        self.clock = Clock()
        self.group = NotedBackend("0", OWN)
        self.runtime = runtime_of(0, 2, self.clock, self.group)
        self.wait = None
        self.device_counts = {}
        self.ended = []
        self.watchdog = Watchdog(self.runtime, self.ended.append, self._find_wait)

    def run(self, seconds, *, sampling=True, leader=True, others_steady=True):
        def each():
            activity, connection = self.runtime.activity, self.runtime.connection
            if sampling:
                heartbeat = Heartbeat(0, steps=activity.steps, steady=activity.steady)
                self.runtime.sample = Sample(heartbeat, device_counts=self.device_counts)
            if leader:
                readings = connection.control.readings + 1
                connection.control = replace(connection.control, readings=readings, steady=others_steady)
                connection.heard_at = connection.exchanged_at = self.clock.now
            self.watchdog.check()

        self.clock.run(seconds, each)

    def step(self, count=2):
        for _ in range(count):
            self.runtime.activity.stepped()

    def begin_to_wait(self, timeout):
        self.wait = (Wait("barrier", "0", (), 0.0, timeout), self.clock.now)

    def _find_wait(self, now):
        return self.wait and replace(self.wait[0], age=now - self.wait[1])


@pytest.fixture
def rank():
    made = Rank()
    with made.runtime.timeouts.watched():
        made.runtime.timeouts.follow(made.runtime.policy)
        yield made


def test_timeouts_tighten_only_once_every_rank_has_stepped(rank):
    rank.run(5)
    rank.step()
    rank.run(5, others_steady=False)
    assert not rank.runtime.timeouts.tight
    rank.run(1)
    assert OWN < rank.group.timeout < 1.1 * OWN


def test_timeouts_stay_extended_until_the_device_has_caught_up(rank):
    rank.step()
    rank.device_counts = {("nccl", "0"): (9, 4)}
    rank.run(5)
    assert not rank.runtime.timeouts.tight
    rank.device_counts = {("nccl", "0"): (15, 9)}
    rank.run(1)
    assert rank.runtime.timeouts.tight


def test_timeouts_do_not_tighten_without_word_from_the_leader(rank):
    rank.run(30, leader=False)
    rank.step()
    rank.run(5, leader=False)
    assert not rank.runtime.timeouts.tight


def test_a_stale_sample_restores_the_timeouts_until_sampling_goes_on(rank):
    rank.run(1)
    rank.run(rank.runtime.intervals.stale + 0.5, sampling=False)
    assert rank.group.timeout == OWN
    rank.run(0.25)
    assert rank.group.timeout > 10 * OWN


def test_a_suspension_of_the_whole_process_makes_no_sample_stale(rank):
    rank.run(1)
    rank.begin_to_wait(10.0)
    rank.clock.now += 3600
    rank.watchdog.check()
    assert rank.group.timeout > 10 * OWN and not rank.ended


def test_with_a_stale_sample_a_wait_ends_at_its_own_timeout(rank):
    rank.begin_to_wait(60.0)
    rank.run(60, sampling=False)
    assert not rank.ended
    rank.run(LEADER_FIRST, sampling=False)
    assert rank.ended[0].op == "barrier"


@pytest.mark.parametrize(("timeout", "sampling"), [(None, False), (60.0, True)])
def test_a_wait_with_no_timeout_or_one_that_the_leader_sees_is_not_the_watchdogs(rank, timeout, sampling):
    rank.begin_to_wait(timeout)
    rank.run(600, sampling=sampling)
    assert not rank.ended


def test_a_rank_that_waits_for_nothing_is_never_ended(rank):
    rank.run(2 * OWN, sampling=False)
    assert not rank.ended


def test_after_its_own_failure_it_restores_the_timeouts_for_good_and_keeps_the_deadline(rank, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(rank.watchdog, "_is_steady", None)
        rank.run(0.25)
    rank.runtime.timeouts.follow(rank.runtime.policy)  # as the next fit does
    assert rank.group.timeout == OWN
    rank.run(5)
    assert rank.group.timeout == OWN
    rank.begin_to_wait(10.0)
    rank.run(10 + LEADER_FIRST, sampling=False)
    assert rank.ended
