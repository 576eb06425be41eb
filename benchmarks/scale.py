"""The leader in a large job: ``python benchmarks/scale.py [RANKS...]``.

Rank 0 has the real heartbeat thread, coordinator and reports, and a real TCPStore on loopback. Other processes play all
other ranks, at the pace that the sampling thread would keep, over one connection for each host of 8. A job that is too
small for bundles has one for each rank.
"""

import argparse
import functools
import gc
import heapq
import io
import json
import math
import multiprocessing
import os
import random
import resource
import tempfile
import threading
import time
from contextlib import redirect_stderr
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch.distributed as dist
from _shared import show
from msgspec.structs import replace

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.control import ControlMessage
from lightning_collguard._internals.protocol.messages import (
    TRAINING,
    ErrorFate,
    Evidence,
    Failure,
    Heartbeat,
    ProcessState,
    ProcessStatus,
    RankState,
    RankTimings,
    Site,
    Timing,
    Trace,
    Wait,
)
from lightning_collguard._internals.store import client, relay
from lightning_collguard._internals.store.channel import Channel, Topic
from lightning_collguard._internals.utils.text import from_spans
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.monitor.heartbeat import HeartbeatThread
from lightning_collguard.guarding.monitor.runtime import Runtime, Sample
from lightning_collguard.options import Options
from lightning_collguard.report.loggers import writer
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.stragglers import step_timer
from lightning_collguard.timing import PROGRESS_CHECK, SUSPICION, Intervals

STEP, STALL_TIMEOUT, GUILTY = 0.1, 10.0, 42
HOST, PLAYERS = 8, min(max(os.cpu_count() // 2, 1), 4)
KINDS = ("diverged", "raised", "dead", "stalled")
ROUTINE = [Site("all_reduce", f"float[{size}]", 4 * size, key=f"bucket{size}") for size in (1000, 2000, 3000)]
STRAY = Site("barrier", key="stray", frames=("train.py:41 in hook",), via="fabric.save()", conditional=True)


class Rank:
    """What a rank's sampling thread would send. ``clock``: the start, the fault, and the players' lag."""

    def __init__(self, rank, world, kind, clock):
        self.rank, self.world, self.kind, self.clock, self.intervals = rank, world, kind, clock, intervals_of(world)
        steady = {"phase": TRAINING, "steady": True, "resumed": "step 0", "strategy_timeout": 1800.0, "rss": 2**33}
        self.sample = Sample(Heartbeat(rank, f"node-{rank // HOST}", 1000 + rank, attempt=1, **steady))
        self.stopped_at, self.sent_at = None, 0.0

    def next_heartbeat(self, now, control):
        """A rank notices that its steps have stopped at its second look."""
        struck, intervals = self.clock[1], self.intervals
        if struck and self.rank == GUILTY and self.kind == "raised":
            return self.sent_at + intervals.heartbeat if self.stopped_at else struck
        if self.stopped_at or control.someone_waits:
            return self.sent_at + intervals.heartbeat
        noticed = max(struck + 2 * PROGRESS_CHECK, self.sent_at + intervals.heartbeat) if struck else float("inf")
        return min(self.sent_at + intervals.calm, noticed)

    def heartbeat(self, now, control):
        (began, struck, _), old, self.sent_at = self.clock, self.sample, now
        steps = int(((struck or now) - began) / STEP) + 200
        heartbeat = replace(old.heartbeat, count=old.heartbeat.count + 1, step=steps, steps=steps, batches=steps)
        if struck:
            self.stopped_at = self.stopped_at or now
            heartbeat = self._stuck(heartbeat, now - self.stopped_at, 3 * steps + 1)
        timings, evidence = old.timings, old.evidence
        if control.step_times_until and control.step_times_until != (timings and timings.step_times.upto):
            timings, heartbeat = (
                timings_of(control.step_times_until, self.rank % 32),
                replace(heartbeat, timings_version=control.step_times_until),
            )
        if control.request != heartbeat.answered and self.rank in ranks_in(control.asked):
            last = 3 if self.rank == GUILTY else 0
            history = Trace(3 * steps + 1, (0, 1, 2) * min(steps, 666) + (last,))
            evidence = Evidence(control.request, heartbeat.frames * 40, sites=(*ROUTINE, STRAY), traces={"0": history})
            heartbeat = replace(heartbeat, answered=control.request)
        self.sample = Sample(heartbeat, timings, evidence)
        return self.sample

    def _stuck(self, heartbeat, idle_seconds, seq):
        heartbeat = replace(
            heartbeat, idle_seconds=round(idle_seconds, 2), frames=("/home/user/project/train.py:88 in training_step",)
        )
        site = STRAY if self.rank == GUILTY else ROUTINE[0]
        if self.rank == GUILTY and self.kind == "raised":
            return replace(
                heartbeat,
                state=RankState.RAISED,
                failure=Failure("ValueError: bad batch", heartbeat.frames, "Traceback", ErrorFate.UNCAUGHT),
            )
        if self.rank == GUILTY - 1 and self.kind == "dead":
            heartbeat = replace(
                heartbeat, local_processes=(ProcessStatus(GUILTY, 1000 + GUILTY, ProcessState.GONE, -9),)
            )
        if idle_seconds < SUSPICION or (self.rank == GUILTY and self.kind == "stalled"):
            return heartbeat
        wait = Wait(
            site.op, "0", ((0, self.world, 1),), idle_seconds, 1800.0, 43206.0, seq, site.shape, site.nbytes, True
        )
        return replace(heartbeat, wait=wait, entered={"0": seq})


@functools.lru_cache(64)
def timings_of(upto, variant):
    """Ranks share a few of these, since making 10,000 would hold up the one process that plays them all."""
    line = step_timer.StepTimer()
    noise = np.random.default_rng([variant, upto]).normal(1, 0.01, (step_timer.WINDOW, 5))
    for step, times in enumerate((noise * [0.005, 0.08, 0, 0.005, 0.01]).tolist(), upto - step_timer.WINDOW):
        line._rows.append((step, *times))
    return RankTimings(
        {name: Timing(1, 2.0, 2.0, 2.0) for name in (TRAINING, "load_checkpoint")}, line.step_times(upto)
    )


@functools.lru_cache(2)
def ranks_in(spans):
    return set(from_spans(spans))


@functools.lru_cache(1)
def decode_control(data):
    return codec.decode(ControlMessage, data) or ControlMessage()


class Sender:
    """A connection, and the ranks that share it. It exchanges when a rank has a heartbeat and a turn is due."""

    def __init__(self, port, ranks, world):
        self.store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=60), wait_for_workers=False)
        self.ranks, self.bundles = {rank.rank: rank for rank in ranks}, world >= relay.MIN_RANKS
        self.gap = ranks[0].intervals.exchange if self.bundles else 0.0
        self.channels = {rank: Channel(self.store, rank, f"node-{rank // HOST}", world) for rank in self.ranks}
        self.own, self.chance = self.channels[ranks[0].rank], random.Random(ranks[0].rank)
        self.own.join(None)
        for rank, channel in self.channels.items():
            info = HostInfo(rank=rank, host=f"node-{rank // HOST}", host_key=str(rank // HOST))
            channel.send(Topic.HOST_INFO, codec.encode(info))
        self.heard, self.latest, self.exchanged_at = dict.fromkeys(self.ranks, ControlMessage()), {}, 0.0
        self.due = dict.fromkeys(self.ranks, 0.0)
        if self.bundles:
            self.own.send(Topic.BUNDLE, b"")
            self.store.append(relay.SENDERS, f"{ranks[0].rank}\n")

    @property
    def next_at(self):
        return max(min(self.due.values(), default=math.inf), self.exchanged_at + self.gap)

    def strike(self, now, kind):
        """Each rank looks at its steps every ``PROGRESS_CHECK``, at a moment of its own."""
        if kind == "dead":
            self.due.pop(GUILTY, None)
        for rank, due in self.due.items():
            noticed = self.ranks[rank].next_heartbeat(now, self.heard[rank]) + self.chance.random() * PROGRESS_CHECK
            self.due[rank] = min(due, noticed)

    def exchange(self, now):
        sampled = [rank for rank, due in self.due.items() if due <= now]
        starting = not self.latest
        self._send({rank: max(self.due[rank], now - self.gap) for rank in sampled}, now)
        control, self.exchanged_at = decode_control(self.own.receive().control), now
        news = [rank for rank in sampled if control.request != self.heard[rank].request]
        self.heard.update(dict.fromkeys(sampled, control))
        if asked := news and set(news).intersection(ranks_in(control.asked)):  # answers do not wait for the turn
            self._send(dict.fromkeys(asked, now), now)
        spread = self.chance.random() * self.ranks[sampled[0]].intervals.calm if starting else 0.0
        for rank in sampled:
            self.due[rank] = self.ranks[rank].next_heartbeat(now, control) - spread * self.chance.uniform(0.8, 1)

    def _send(self, sampled_at, now):
        for rank, then in sampled_at.items():
            old, channel = self.ranks[rank].sample, self.channels[rank]
            sample = self.ranks[rank].heartbeat(then, self.heard[rank])
            for name in ("timings", "evidence"):
                if getattr(sample, name) is not getattr(old, name):
                    channel.send(Topic(name), codec.encode(getattr(sample, name)))
            self.latest[rank] = (then, codec.encode(sample.heartbeat))
        if self.bundles:
            self.own.send(Topic.BUNDLE, relay.bundle((r, now - then, data) for r, (then, data) in self.latest.items()))
        for rank in sampled_at:
            if (heartbeat := self.ranks[rank].sample.heartbeat).alarming or not self.bundles:
                self.channels[rank].send_heartbeat(heartbeat)  # which also raises the alarm


@functools.cache
def intervals_of(world):
    return relay.RelayedIntervals(world, HOST) if world >= relay.MIN_RANKS else Intervals(world)


def play(port, world, kind, clock, player):
    """One player's share of all ranks but 0."""
    size = HOST if world >= relay.MIN_RANKS else 1
    groups = [range(max(first, 1), min(first + size, world)) for first in range(0, world, size)]
    senders = [
        Sender(port, [Rank(rank, world, kind, clock) for rank in group], world)
        for group in groups[player::PLAYERS]
        if group
    ]
    for sender in senders:
        sender.exchange(time.monotonic())
    senders[0].store.set(f"ready/{player}", "")
    gc.disable()
    queue, struck = None, 0.0
    while True:
        now = time.monotonic()
        if queue is None or clock[1] != struck:
            struck = clock[1]
            for sender in senders if struck else ():
                sender.strike(now, kind)
            queue = sorted((sender.next_at, index) for index, sender in enumerate(senders))
        if queue[0][0] > now:
            time.sleep(min(queue[0][0] - now, 0.01))
            continue
        if struck:
            clock[2] = max(clock[2], now - queue[0][0])
        sender = senders[index := queue[0][1]]
        sender.exchange(now)
        heapq.heapreplace(queue, (sender.next_at, index))


class Job:
    def __init__(self, world, kind):
        context, self.incident = multiprocessing.get_context("spawn"), None
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.clock = context.RawArray("d", [time.monotonic(), 0.0, 0.0])
        store = self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        arguments = [(store.port, world, kind, self.clock, player) for player in range(PLAYERS)]
        self.players = [context.Process(target=play, args=each, daemon=True) for each in arguments]
        for player in self.players:
            player.start()
        store.wait([f"ready/{player}" for player in range(PLAYERS)])
        options = Options.parse(report_dir=self.folder.name, stall_timeout=STALL_TIMEOUT if kind == "stalled" else None)
        self.reporter, self.own = (
            Reporter(options, ReportPaths.find(options, None), dict),
            Rank(0, world, kind, self.clock),
        )
        self.runtime, self.over = Runtime(0, world), False
        self.runtime.options = options
        self.runtime.sample = self.own.heartbeat(time.monotonic(), ControlMessage())
        self.heartbeats = HeartbeatThread(self.runtime, lambda: client.connect(store, world), self.reporter)
        self.sampling = threading.Thread(target=self._sample)
        self.heartbeats.thread.start()
        self.sampling.start()
        self.heartbeats.joined.wait()
        if (
            world >= relay.MIN_RANKS
        ):  # the ranks that share rank 0's host set its pace, though they are played elsewhere
            membership = relay._memberships[0]
            membership.slots.write(membership.slot + HOST - 1, b"")

    @property
    def control(self):
        return self.runtime.connection.control

    def _sample(self):
        while not self.over:
            woken, now = (
                self.runtime.wake_sampling.wait(min(PROGRESS_CHECK, self.own.intervals.heartbeat)),
                time.monotonic(),
            )
            self.runtime.wake_sampling.clear()
            if woken or now >= self.own.next_heartbeat(now, self.control):
                self.runtime.sample = self.own.heartbeat(now, self.control)
                self.runtime.wake_heartbeat.set()

    def train_until(self, readings, seconds=0.0):
        """Python that never lets go of the GIL by itself. Returns the wall time, and the time that it was blocked."""
        started, (ran, queued) = time.monotonic(), scheduled()
        while self.control.readings < readings or time.monotonic() < started + seconds:
            for _ in range(10_000):
                pass
        wall, (ran_now, queued_now) = time.monotonic() - started, scheduled()
        return wall, wall - (ran_now - ran) - (queued_now - queued)

    def strike(self):
        """The verdict, and the seconds until its file is there."""
        self.clock[1] = time.monotonic()
        while not (found := list(Path(self.folder.name).glob("incident-*"))):
            assert time.monotonic() < self.clock[1] + 120, "no verdict"
            time.sleep(0.02)
        return json.loads(found[0].read_text()), time.monotonic() - self.clock[1]

    def close(self):
        self.over = True
        self.sampling.join()
        for player in self.players:
            player.kill()
            player.join()
        self.heartbeats.stop()


def scheduled():
    """How long this thread has run, and waited for a core. For the rest of the time it was blocked."""
    ran, queued, _ = Path("/proc/thread-self/schedstat").read_text().split()
    return int(ran) / 1e9, int(queued) / 1e9


def routine(world):
    job = Job(world, "diverged")
    job.train_until(2, 20)  # past the start-up checks
    job.train_until(job.control.readings + 1)
    readings, used = job.control.readings, time.clock_gettime(time.pthread_getcpuclockid(job.heartbeats.thread.ident))
    wall, blocked = job.train_until(readings + 2, 60)
    used = time.clock_gettime(time.pthread_getcpuclockid(job.heartbeats.thread.ident)) - used
    readings = job.control.readings - readings
    job.close()
    each = used / readings
    return [
        f"{wall / readings:.1f} s",
        f"{1000 * each:.0f} ms",
        f"{1e6 * each / world:.0f} us",
        f"{blocked / wall:.2%}",
    ]


def verdict(world, kind):
    job = Job(world, kind)
    while not job.control.readings:
        time.sleep(0.1)
    time.sleep(3 + random.random() * Intervals(world).calm)
    incident, seconds = job.strike()
    job.close()
    assert (incident["kind"], incident["culprits"], incident["fatal"]) == (kind, [GUILTY], True), incident["summary"]
    return seconds - STALL_TIMEOUT * (kind == "stalled"), job.clock[2]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    writer.import_writers(None)
    rows = []
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ranks", nargs="*", type=int, default=[64, 1024, 10_000])
    parser.add_argument("--repeats", type=int, default=3, help="of each verdict, whose worst time is shown")
    parser.add_argument("--verdicts-only", action="store_true", help="leave out the cost in steady steps")
    arguments = parser.parse_args()
    repeats = arguments.repeats
    for world in arguments.ranks:
        with redirect_stderr(io.StringIO()):
            delays, lags = zip(*(max(verdict(world, kind) for _ in range(repeats)) for kind in KINDS), strict=True)
            steady = [""] * 4 if arguments.verdicts_only else routine(world)
            rows.append([f"{world:,}", *steady, *(f"{seconds:.1f} s" for seconds in (*delays, max(lags)))])
        print(*rows[-1], sep=" | ", flush=True)
    show(["ranks", "reads every", "a reading", "per rank", "training blocked", *KINDS, "players late by"], rows)
