"""The thread that samples this rank, adapts its timeouts and holds its deadlines. It never touches the store."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from lightning_collguard.compat import process_groups
from lightning_collguard.coordinator.reporter import Reporter
from lightning_collguard.diagnosis import judge
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.wait_graph import find_wait_graphs
from lightning_collguard.monitor import fallback, shutdown
from lightning_collguard.monitor.heartbeat import HeartbeatThread, Outbound, StoreIdentity
from lightning_collguard.probes.activity import Activity
from lightning_collguard.probes.processes import LocalRanks
from lightning_collguard.probes.sampler import Sampler
from lightning_collguard.protocol.messages import (
    TRAINING,
    Evidence,
    Failure,
    Heartbeat,
    RankTimings,
    RankView,
    State,
    Verdict,
)
from lightning_collguard.report import incidents
from lightning_collguard.store.channel import ShutdownCommand
from lightning_collguard.timeouts import Timeouts
from lightning_collguard.timing import PEEK, Intervals
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import log, log_once, warn_on_error
from lightning_collguard.utils.text import from_spans

_HICCUP = 12.0
"""The store looks up each new client's name, and a lost DNS reply stops it for 5 s."""
_SETTLING = 2.0
"""The timeouts close within the first few beats of steady steps, so those keep the faster pace."""
_CLOSING_LIMIT = 13.0
"""A rank that has heard of a fatal verdict goes by then, even if the judge never gives the order."""


class Watchdog(threading.Thread):
    """Other threads write ``state``, ``failure``, ``unprinted``, ``doomed`` and ``parting``, then call ``nudge``."""

    def __init__(
        self,
        rank: int,
        world: int,
        activity: Activity,
        timeouts: Timeouts,
        clerk: Reporter,
        membership: StoreIdentity,
        may_retire: Callable[[], bool],
    ) -> None:
        super().__init__(name="collguard-watch", daemon=True)
        self.state: State = "running"
        self.failure: Failure | None = None
        self.unprinted = False
        """Python has yet to print the failure's traceback."""
        self.doomed = self.parting = False
        self.heartbeat = Heartbeat(rank)
        self.ending = False
        self.neighbours = LocalRanks(rank)
        self._world, self._pace = world, Intervals(world)
        self._activity, self._timeouts, self._clerk = activity, timeouts, clerk
        self._membership, self._may_retire = membership, may_retire
        self._sampler = Sampler(rank, activity, timeouts)
        self._wake, self._stopping = threading.Event(), False
        self._sampled_at = self._awake_from = time.monotonic()
        self._hurry_until = self._calm_from = 0.0
        self._ledger, self._ledger_at, self._ledger_version = RankTimings(), 0.0, time.time_ns() // 1000
        self._window = 0
        self._sheet_for: object = None
        self._dossier: Evidence | None = None
        self._answered = (0, 0.0)
        """The last request that was met, and when the rank had last moved by then."""
        self._settling: tuple[int, int, dict[tuple[str, str], tuple[int, int]]] | None = None
        self._closing_since: float | None = None
        self._warned_alone: set[object] = set()
        first = Outbound(self._sample(time.monotonic(), probing=False))
        self.link = HeartbeatThread(
            process_groups.default_store(), first, world, membership, self.neighbours, clerk, self._rouse
        )

    @property
    def cut_off(self) -> bool:
        """Whether word from the judge has stopped."""
        link, now = self.link, time.monotonic()
        quiet = now - link.heard_at > 4 * self._pace.stale + (10 if link.bulletin.closing else 0)
        return link.lost is not None or now - link.exchanged_at > self._pace.stale or quiet

    @property
    def device_busy(self) -> bool | None:
        """Whether collectives are queued on a device. ``None`` where there is none."""
        counts = self._sampler.collectives.on_device().values()
        return any(enqueued != completed for enqueued, completed in counts) if counts else None

    def nudge(self, hurry: float = 0.0) -> None:
        """Beat now, and at a faster pace for ``hurry`` seconds."""
        self._hurry_until = time.monotonic() + hurry
        self._rouse()

    def stop(self) -> None:
        self._stopping = True
        self.nudge(1.0)

    def run(self) -> None:
        while not self._stopping:
            self._wake.clear()
            retire = True
            with warn_on_error("the guard has failed on this rank, which is now unguarded"):
                retire = self._round()
            if retire:
                break
            self._rest()
        self._timeouts.manage(None)
        with warn_on_error("the guard could not take its leave"):
            self._take_leave()

    def _rouse(self) -> None:
        self._wake.set()
        self._activity.step_timer.gap.begin()

    def _rest(self) -> None:
        """Until the next beat. Each round takes the GIL from a step, so there are few while steps advance."""
        activity, pace, started = self._activity, self._pace, time.monotonic()
        if started < self._hurry_until:
            self._wake.wait(pace.quick)
            return
        if not self.heartbeat.steady:
            self._calm_from = started + _SETTLING
        ticks, calm = (
            activity.ticks,
            started >= self._calm_from and not (self.heartbeat.idle_seconds or self.link.bulletin.probing),
        )
        while not self._wake.wait(PEEK if calm else pace.interval):
            rested, advancing, ticks = time.monotonic() - started, activity.ticks != ticks, activity.ticks
            steady = calm and advancing and activity.steady
            if rested >= (pace.calm if steady else pace.interval):
                if steady:
                    activity.step_timer.gap.wait(self._wake)
                return

    def _round(self) -> bool:
        now, bulletin = time.monotonic(), self.link.bulletin
        if bulletin.order is not None:
            self._obey(bulletin.order)
        if now - self._sampled_at > 2 * self._pace.stale:  # the whole job may have been suspended
            self._awake_from = now + self._pace.stale
        self._sampled_at, self._window = now, bulletin.window
        heartbeat = self._sample(now, probing=bulletin.probing)
        if bulletin.request != self._answered[0] and heartbeat.rank in from_spans(bulletin.asked):
            self._dossier = self._sampler.evidence(bulletin.request, bulletin.depth, heartbeat.wait)
            self._answered = (bulletin.request, self._sampler.progress_at)
            self._sampled_at = time.monotonic()
        if self._answered[1] == self._sampler.progress_at or (bulletin.busy and bulletin.depth != 1):
            heartbeat = replace(heartbeat, answered=self._answered[0])
        self.link.post(Outbound(heartbeat, self._ledger, self._dossier, awake=now >= self._awake_from))

        history = {} if bulletin.longest_step is None else {TRAINING: bulletin.longest_step}
        policy = Policy(self._clerk.options, history, bulletin.lone, self._pace.proof, self._pace.grace)
        self._timeouts.revise(policy, self._may_close)
        if bulletin.report_dir and policy.options.report_dir is None and heartbeat.rank != 0:
            self._clerk.report_dir = bulletin.report_dir  # only rank 0's logger knows its version
        if bulletin.closing:
            self._closing_since = self._closing_since or now
            if now - self._closing_since > _CLOSING_LIMIT or (self.link.lost and now - self._closing_since > 1):
                self._begin_ending()
                shutdown.end(self.neighbours, (), sweep=True)
        elif self.cut_off and now >= self._awake_from:
            self._judge_alone(heartbeat, policy, now)
        over = bulletin.idle or (
            self.link.lost is not None and (heartbeat.state != "failed" or heartbeat.idle_seconds > policy.grace + 1)
        )
        return over and heartbeat.state != "running" and not self.parting and self._may_retire()

    def _sample(self, now: float, *, probing: bool) -> Heartbeat:
        heartbeat = self._sampler.sample(now, self.state, self.failure, probing=probing)
        self._keep_ledger(now, over=heartbeat.state != "running")
        process_statuses = ()
        with warn_on_error("cannot read the process table, so a dead or frozen rank will show only as silent"):
            process_statuses = self.neighbours.look()  # type: ignore[assignment]
        self.heartbeat = replace(
            heartbeat,
            run=self._membership.runs,
            steady=self._activity.steady,
            timeout=self._timeouts.floor,
            timings=self._ledger_version,
            doomed=self.doomed,
            process_statuses=process_statuses,
        )
        return self.heartbeat

    def _keep_ledger(self, now: float, *, over: bool) -> None:
        timings, step_times = self._activity.timings, self._ledger.step_times
        window = (None, self._activity.steps) if over else (self._window, 0)
        if window != self._sheet_for and window[0] != 0:
            self._sheet_for, step_times = window, self._activity.step_timer.step_times(window[0])
        due = timings is not self._ledger.phases and (over or now - self._ledger_at > 2 * self._pace.interval)
        if due or step_times is not self._ledger.step_times:
            self._ledger, self._ledger_at = RankTimings(timings, step_times), now
            self._ledger_version += 1

    def _may_close(self) -> bool:
        """Whether every rank has completed a step since this one last opened its timeouts."""
        activity, bulletin = self._activity, self.link.bulletin
        if not activity.steady or self.cut_off:
            self._settling = None
            return False
        on_device = self._sampler.collectives.on_device()
        if self._settling is None or self._settling[0] != activity.extended_at:
            self._settling = (activity.extended_at, bulletin.readings, on_device)
        _, readings, then = self._settling
        # An operation enqueued now would queue behind the open ones on the device, and run out of time there.
        drained = all(on_device[key][1] >= enqueued for key, (enqueued, _) in then.items() if key in on_device)
        return drained and bulletin.steady and bulletin.readings >= readings + 2

    def _judge_alone(self, heartbeat: Heartbeat, policy: Policy, now: float) -> None:
        link = self.link
        process_statuses = (
            self.neighbours.look(at_all=True)
            if heartbeat.wait or heartbeat.doomed or heartbeat.process_statuses
            else ()
        )
        explained = any(process_status.rank == 0 for process_status in process_statuses) or bool(
            link.first and link.first[0].parting
        )
        in_use = self._sampler.collectives.quiet_for(now) < now - link.exchanged_at - 1 or link.lost is not None
        lasting = now - link.heard_at > (self._pace.stale if link.lost else _HICCUP)
        if not explained and in_use and heartbeat.state == "running" and lasting:
            self._say_cut_off()
        if not (heartbeat.wait or process_statuses):
            return
        first = link.first and (link.first[0], now - link.first[1])
        job = fallback.picture(
            heartbeat, self._world, first, process_statuses, now - link.heard_at + link.bulletin.standstill
        )
        if heartbeat.wait and job[0].finished:  # this rank's call is then all that tells who left whom
            job[heartbeat.rank] = replace(job[heartbeat.rank], evidence=self._sampler.evidence(0, 0, heartbeat.wait))
        for verdict in judge.judge(job, find_wait_graphs(job), policy, alone=True)[:1]:
            place = (verdict.kind, verdict.culprits, heartbeat.frames[:1])
            if verdict.fatal:
                self._end_alone(verdict, job)
            elif place not in self._warned_alone and self._speaks_for_host(job):
                self._warned_alone.add(place)
                self._clerk.announce(incidents.new_name(), verdict, job).exception()

    def _say_cut_off(self) -> None:
        rank, cause = self.heartbeat.rank, self.link.lost or "no answer"
        log_once(
            "channel",
            f"warning: rank {rank} has lost the guard's channel ({cause}). It can no longer see other ranks' "
            "progress, so its waits get the timeout that they would have had unguarded.",
        )

    def _speaks_for_host(self, job: list[RankView]) -> bool:
        return all(job[rank].process_status for rank in self.neighbours.cards if rank < self.heartbeat.rank)

    def _end_alone(self, verdict: Verdict, job: list[RankView]) -> NoReturn:
        self._begin_ending()
        floor = fallback.HostLock(self.neighbours)
        if not floor.take():
            time.sleep(_CLOSING_LIMIT - 3)  # the neighbour that speaks ends this rank when it has done
            shutdown.end(self.neighbours, (), sweep=False)
        job[self.heartbeat.rank] = replace(
            job[self.heartbeat.rank], evidence=self._sampler.evidence(0, 0, self.heartbeat.wait)
        )
        self._clerk.announce(incidents.new_name(), verdict, job).exception()
        shutdown.end(self.neighbours, list(self.neighbours.cards), sweep=True, last=floor.release)

    def _obey(self, order: ShutdownCommand) -> NoReturn:
        self._begin_ending()
        silent = set(from_spans(order.silent))
        # The first rank to exit may take the store, or the launcher, with it.
        self.link.all_heard.wait(1.5 + 2 * self._pace.interval)
        if incident := self.link.incident:
            threads.run_with_timeout(
                "cannot write the report on this host", lambda: self._clerk.file(order.report, incident), 1.0
            )
        if self.heartbeat.rank == 0:
            time.sleep(self._pace.interval)
        sweeper = min(set(self.neighbours.cards) - silent, default=self.heartbeat.rank)
        shutdown.end(self.neighbours, silent, sweep=sweeper == self.heartbeat.rank)

    def _begin_ending(self) -> None:
        """Print torch's own traceback, which would go with the process. Later errors come from the ending itself."""
        self.ending = True
        with warn_on_error("cannot read the process table"):
            self._await_error()
        if (failure := self.failure) and self.unprinted and self.state != "raised":
            threads.run_with_timeout(
                "cannot print", lambda: log(f"rank {self.heartbeat.rank} had this error:\n{failure.traceback}"), 0.5
            )

    def _await_error(self) -> None:
        """On gloo a peer's death raises at once, but the process table can show it before the error has unwound."""
        process_statuses, deadline = self.neighbours.look(at_all=True), time.monotonic() + 1.0
        if self.device_busy is None and any(
            s.status == "gone" and s.exit_code != shutdown.EXIT_CODE for s in process_statuses
        ):
            while self.state == "running" and self.failure is None and time.monotonic() < deadline:
                time.sleep(0.01)

    def _take_leave(self) -> None:
        link, first = self.link, self.heartbeat.rank == 0
        deadline = time.monotonic() + 1.5 * self._pace.interval
        while True:
            heartbeat = replace(self._sample(time.monotonic(), probing=False), parting=self.parting or not first)
            link.post(Outbound(heartbeat, self._ledger, self._dossier))
            # Rank 0 may hold the store, and a call to a store that has gone prints a page of C++ frames.
            if not first or link.bulletin.parted or not link.is_alive() or time.monotonic() > deadline:
                break
            time.sleep(self._pace.interval / 16)
        link.stop()
        self._clerk.close()
