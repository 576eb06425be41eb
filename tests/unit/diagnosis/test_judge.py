"""The judge on simulated jobs: a healthy one never gets a fatal verdict, and a fault never blames an innocent rank.

Each rank runs the same programme of collectives over a mesh. The judge sees each at a moment of its own, through the
real wire format. Clocks are skewed by construction: a beat holds only ages, and each rank's run at its own rate.
"""

import dataclasses
import random

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.messages import (
    TRAINING,
    ErrorFate,
    Evidence,
    Failure,
    Heartbeat,
    ProcessState,
    ProcessStatus,
    RankState,
    RankView,
    Site,
    Trace,
    Wait,
)
from lightning_collguard._internals.utils.text import to_spans
from lightning_collguard.diagnosis import explain_stall, judge
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.wait_graph import find_wait_graphs
from lightning_collguard.options import Options
from lightning_collguard.report import console, incidents

NEVER = float("inf")
TIMEOUT = 60.0
STRAY = Site("barrier", key="stray", frames=("/a/train.py:9 in hook",), via="trainer.save_checkpoint()")
ROUTINE = [Site(op, key=op, frames=("/a/train.py:5 in step",)) for op in ("all_reduce", "all_gather", "broadcast")]


class Simulation:
    def __init__(self, seed, rows, columns, fault=None, guilty=(), strikes_at=None, unheard=None):
        """``seed`` gives only the ranks' delays. The fault strikes the ``guilty`` ranks at operation ``strikes_at``."""
        self.rng = rng = random.Random(seed)
        self.world, self.fault = rows * columns, fault
        self.guilty, self.strikes_at, self.unheard = sorted(guilty), strikes_at, unheard
        self.programme = [
            [("0", list(range(self.world)))],
            [(f"row{r}", list(range(r * columns, (r + 1) * columns))) for r in range(rows)],
            [(f"column{c}", list(range(c, self.world, columns))) for c in range(columns)],
        ]
        self.groups = [
            {rank: (name, to_spans(members)) for name, members in groups for rank in members}
            for groups in self.programme
        ]
        self.times = [[] for _ in range(self.world)]
        """Per rank and operation: when it entered, and when it left."""
        free = [0.0] * self.world
        for index in range(30):
            for _, members in self.programme[index % 3]:
                entered = {
                    rank: free[rank] + rng.choice([0.01, 0.01, 0.01, 0.6, 3.0, 40.0]) * rng.random() for rank in members
                }
                hit = [rank for rank in members if rank in self.guilty and index == self.strikes_at]
                entered.update({rank: NEVER for rank in hit if fault != "strays"})
                done = NEVER if hit else max(entered.values()) + rng.choice([0.01, 0.01, 4.0])
                for rank in members:
                    self.times[rank].append((entered[rank], done))
                    free[rank] = done
        self.end = max(time for times in self.times for pair in times for time in pair if time < NEVER)

    def group(self, rank, index):
        return self.groups[index % 3][rank]

    def site(self, rank, index):
        if self.fault == "strays" and rank in self.guilty and index == self.strikes_at:
            return STRAY
        return ROUTINE[index % 3]

    def view(self, rank, now, punctual):
        rng, times = self.rng, self.times[rank]
        age = (0.2 if punctual else rng.choice([0.1, 0.1, 0.1, 0.1, 0.5, 1.9, 6.0])) * rng.random()
        then, rate = max(now - age, 0), rng.uniform(0.999, 1.001)
        if rank == self.unheard and not punctual:
            return RankView(Heartbeat(rank), now, fresh=False, heard=False)
        index = next((i for i, (_, left) in enumerate(times) if left > then), len(times) - 1)
        waiting, left = times[index][0] <= then, times[index - 1][1] if index else 0.0
        since = max(then - (times[index][0] if waiting else left), 0) * rate
        name, members = self.group(rank, index)
        done = range(index + waiting)
        entered = {self.group(rank, i)[0]: i // 3 + 1 for i in done}
        wait = Wait(self.site(rank, index).op, name, members, since, TIMEOUT, None, index // 3 + 1, blocked=True)
        heartbeat = Heartbeat(
            rank,
            f"node-{rank // 8}",
            100 + rank,
            phase=TRAINING,
            step=index // 3,
            idle_seconds=since,
            entered=entered,
            strategy_timeout=TIMEOUT,
        )
        heartbeat = replace(
            heartbeat, wait=wait if waiting and since > 0.45 else None, frames=self.site(rank, index).frames
        )
        process_status = None
        if rank in self.guilty and index == self.strikes_at and self.fault in ("dies", "freezes", "raises"):
            if self.fault == "raises":
                heartbeat = replace(
                    heartbeat, state=RankState.RAISED, failure=Failure("ValueError: bad", fate=ErrorFate.UNCAUGHT)
                )
            else:
                age, heartbeat = now - left, replace(heartbeat, idle_seconds=0.0)
                process_status = ProcessStatus(
                    rank, heartbeat.pid, *((ProcessState.GONE, -9) if self.fault == "dies" else (ProcessState.STOPPED,))
                )
        sites = tuple(self.site(rank, i) for i in done)
        traces = {self.group(rank, i)[0]: Trace(len(done[i::3]), tuple(done[i::3])) for i in done[:3]}
        evidence = Evidence(1, sites=sites, traces=traces) if rng.random() < 0.9 and not process_status else None
        return RankView(
            codec.decode(Heartbeat, codec.encode(heartbeat)),
            age,
            age < 2 and not process_status,
            True,
            process_status,
            evidence,
        )

    def verdicts(self, now, punctual=False):
        job = [self.view(rank, now, punctual) for rank in range(self.world)]
        return job, judge.judge(JobView(job, find_wait_graphs(job), Policy(Options(), proof=1.25)))


SEEDS = st.integers(0, 10**6)
SHAPES = st.sampled_from([(1, 2), (1, 3), (2, 2), (2, 2), (2, 4), (3, 5), (8, 8), (16, 20)])


@settings(max_examples=60)
@given(SEEDS, SHAPES)
def test_a_healthy_job_never_gets_a_fatal_verdict(seed, shape):
    simulation = Simulation(seed, *shape)
    for _ in range(min(600 // simulation.world + 1, 40)):
        assert not [
            each for each in simulation.verdicts(simulation.rng.random() * simulation.times[0][-2][1])[1] if each.fatal
        ]


@st.composite
def faults(draw):
    """Draw the settings of a simulation with one fault, so that a failure shrinks to a small and early one."""
    rows, columns = draw(SHAPES)
    ranks = st.integers(0, rows * columns - 1)
    fault = draw(st.sampled_from(["sleeps", "dies", "freezes", "raises", "strays"]))
    guilty = draw(st.sets(ranks, min_size=1, max_size=rows * columns - 1 if fault == "strays" else 1))
    strikes_at = 3 * draw(st.integers(3, 5)) + (0 if fault == "strays" else draw(st.integers(0, 2)))
    return draw(SEEDS), rows, columns, fault, guilty, strikes_at, draw(st.none() | ranks)


@settings(max_examples=100)
@given(faults())
def test_a_fault_never_blames_an_innocent_rank(settings):
    simulation, named = Simulation(*settings), set()
    fault = simulation.fault
    kind = {"dies": "dead", "raises": "raised", "strays": "diverged"}.get(fault, "stalled")
    for delay, punctual in ((3, False), (10, False), (40, False), *[(TIMEOUT + 10, False)] * 3, (TIMEOUT + 10, True)):
        for verdict in simulation.verdicts(simulation.end + delay, punctual)[1]:
            assert set(verdict.culprits) <= set(simulation.guilty), verdict
            named |= {verdict.kind} if verdict.fatal else set()
    assert kind in named


def test_a_report_for_1024_ranks_fits_on_one_screen():
    simulation = Simulation(1, 32, 32, "sleeps", {137}, 10)
    job, (verdict, *_) = simulation.verdicts(simulation.end + 100, True)
    job = [
        dataclasses.replace(view, heartbeat=replace(view.heartbeat, step=view.rank)) for view in job
    ]  # no two stories alike
    lines = console.render_incident(incidents.build(verdict, job), "report.json", 100).plain.splitlines()
    assert len(lines) <= 24 and f"rank {simulation.guilty[0]} " in lines[1]


def test_a_standstill_with_no_visible_wait_gives_the_place_of_the_rank_that_is_behind():
    beats = [Heartbeat(rank, step=step, frames=(f"/a/train.py:{step} in loop",)) for rank, step in enumerate([5, 4, 5])]
    finding = explain_stall.describe_all_stalled([RankView(beat, 0.0, fresh=True, heard=True) for beat in beats], 30.0)
    assert finding.headline == "all ranks stalled at step 4" and not finding.culprits
    assert "none is seen to wait" in finding.summary and "Rank 1 is" in finding.summary and ":4 in" in finding.summary
