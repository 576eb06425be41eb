"""Who leads, with real heartbeat exchanges over a real store, on a clock that the test moves."""

import json

import pytest
import torch.distributed as dist
from msgspec.structs import replace

from harness.fakes import Clock, runtime_of
from harness.jobs import until_guard_threads_end
from lightning_collguard._internals.protocol.control import ControlMessage, EvidenceLevel
from lightning_collguard._internals.protocol.messages import Heartbeat, ProcessState, ProcessStatus
from lightning_collguard._internals.store.directory import DirectoryStore
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.monitor.heartbeat import HeartbeatThread, should_stand
from lightning_collguard.guarding.monitor.runtime import Sample
from lightning_collguard.options import Options
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.timing import CALL_SITE_DUMP, LEADER_COMEBACK, Intervals

STALE = Intervals(3).stale


class Job:
    def __init__(self, store, folder):
        self.clock = Clock()
        options = Options.parse(report_dir=folder, stragglers=False)
        self.runtimes = [runtime_of(rank, 3, self.clock) for rank in range(3)]
        self.reporters = [Reporter(options, ReportPaths.find(options, []), dict, rank=rank) for rank in range(3)]
        self.threads = [HeartbeatThread(*pair) for pair in zip(self.runtimes, [None] * 3, self.reporters, strict=True)]
        self.channels = [thread.join_job(store) for thread in self.threads]

    @property
    def leaders(self):
        return [rank for rank, thread in enumerate(self.threads) if thread.is_leader]

    def run(self, seconds, ranks=(0, 1, 2), **fields):
        def each():
            for rank in ranks:
                runtime = self.runtimes[rank]
                runtime.sample = Sample(replace(runtime.sample.heartbeat, **fields))
                self.threads[rank].exchange(self.channels[rank])

        self.clock.run(seconds, each)
        until_guard_threads_end()  # the reports' threads do not follow this clock

    def close(self, rank):
        self.reporters[rank].close()
        until_guard_threads_end()


@pytest.fixture(params=["torch", "directory"])
def store(request, tmp_path):
    return dist.HashStore() if request.param == "torch" else DirectoryStore(tmp_path / "store")


@pytest.fixture
def job(store, tmp_path):
    made = Job(store, tmp_path)
    made.run(1)
    return made


def test_rank_0_leads_and_every_rank_knows(job):
    job.run(60)
    assert job.leaders == [0] and [runtime.connection.control.leader for runtime in job.runtimes] == [0, 0, 0]


def test_one_rank_takes_over_from_a_silent_leader_which_later_gets_its_place_back(job):
    job.run(STALE - 0.5, ranks=(1, 2))
    assert job.leaders == [0]
    job.run(2, ranks=(1, 2))
    job.run(LEADER_COMEBACK - 1)
    assert job.leaders in ([1], [2])
    job.run(2)
    assert job.leaders == [0]


@pytest.mark.parametrize("when", ["between its rounds", "in the middle of its round"])
def test_a_stand_in_that_rank_0_replaces_writes_no_last_report(job, tmp_path, monkeypatch, when):
    job.run(STALE + 2, ranks=(1, 2))  # another rank takes over from the silent rank 0
    job.run(LEADER_COMEBACK - 1)  # rank 0 learns of that, and waits
    job.run(2, ranks=(1, 2))  # its wait runs out, so it takes its place back in its next round
    (stand_in,) = job.leaders
    publish = job.channels[stand_in].publish

    def let_rank_0_in_first(*arguments):
        job.run(0.25, ranks=(0,))
        return publish(*arguments)

    if when == "between its rounds":
        job.run(0.25, ranks=(0,))
    else:
        monkeypatch.setattr(job.channels[stand_in], "publish", let_rank_0_in_first)
    job.run(0.25, ranks=(stand_in,))
    job.run(1, step=7)
    assert job.leaders == [0]
    job.close(0)
    job.close(stand_in)
    assert {group["step"] for group in json.loads((tmp_path / "status.json").read_text())["groups"]} == {7}


def test_a_leader_that_is_seen_dead_is_replaced_at_once(job):
    job.run(0.25, ranks=(2,), local_processes=(ProcessStatus(0, 1, ProcessState.GONE),))
    assert 2 in job.leaders


def test_a_leader_that_leaves_hands_over_at_once(job):
    job.threads[0].exchange(job.channels[0], last=True)
    job.run(0.25, ranks=(1, 2))
    assert job.threads[1].is_leader and not job.threads[2].is_leader


def test_a_command_left_by_an_earlier_attempt_ends_nothing(job, store, tmp_path):
    previous = job.channels[0].receive().control
    job.channels[0].publish(previous, ControlMessage(leader=0, nonce="old", fatal_incident="incident-old.json"))
    restarted = Job(store, tmp_path)
    restarted.run(0.5, ranks=(2, 1, 0))
    assert restarted.leaders == [0] and not any(runtime.shutdown.begun for runtime in restarted.runtimes)
    assert [runtime.identity.attempt for runtime in restarted.runtimes] == [2, 2, 2]


@pytest.mark.parametrize(
    ("rank", "control", "silent_for", "stands"),
    [
        (1, ControlMessage(0, evidence_level=EvidenceLevel.CALL_SITES), CALL_SITE_DUMP, False),
        (1, ControlMessage(0, evidence_level=EvidenceLevel.CALL_SITES), CALL_SITE_DUMP + STALE + 1, True),
        (0, ControlMessage(1, incident_pending=True), 0.0, False),
        (1, ControlMessage(0, fatal_incident="incident.json"), 1000.0, False),
    ],
)
def test_a_leader_with_a_verdict_under_way_keeps_its_place(rank, control, silent_for, stands):
    own = Sample(Heartbeat(rank))
    assert should_stand(own, control, Intervals(3), silent_for=silent_for, replaced_ago=1000.0) == stands
