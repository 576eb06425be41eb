"""Judges without the store, from this rank's own wait, rank 0's last heartbeat, and the host's process table."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from lightning_collguard._internals.protocol.control import EvidenceLevel
from lightning_collguard._internals.protocol.messages import Heartbeat, ProcessStatus, RankState, RankView, Wait
from lightning_collguard._internals.utils.log import log_once
from lightning_collguard._internals.utils.threads import result_within, run_in_background
from lightning_collguard.diagnosis import explain_stall, judge
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.findings import Verdict
from lightning_collguard.diagnosis.wait_graph import find_wait_graphs
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.monitor.runtime import Runtime
from lightning_collguard.guarding.monitor.shutdown import ShutdownStage
from lightning_collguard.guarding.probes import evidence
from lightning_collguard.guarding.probes.processes import LocalRanks
from lightning_collguard.report import incidents
from lightning_collguard.timing import STORE_HICCUP

_HOST_POLL = 0.1


def local_view(
    own: Heartbeat,
    world_size: int,
    rank_0: tuple[Heartbeat, float] | None,
    local_processes: Sequence[ProcessStatus],
    standstill: float,
) -> list[RankView]:
    """Return the job as this rank can see it.

    Args:
        own: This rank's heartbeat.
        world_size: The number of ranks.
        rank_0: Rank 0's last heartbeat, and its age.
        local_processes: The ranks of this host that are not running.
        standstill: The time since any other rank was last known to move.
    """
    statuses = {status.rank: status for status in local_processes}
    views = []
    for rank in range(world_size):
        status = statuses.get(rank)
        if rank == own.rank:
            views.append(RankView(own))
        elif rank == 0 and rank_0 is not None:
            heartbeat, age = rank_0
            last = replace(heartbeat, idle_seconds=standstill - age, wait=None)
            views.append(RankView(last, age, fresh=False, process=status))
        else:
            blank = Heartbeat(rank, own.host if status else "", status.pid if status else 0, idle_seconds=standstill)
            views.append(RankView(blank, fresh=False, heard=False, process=status))
    return views


class HostLock:
    """Lets the ranks of one host end together, with one verdict, through a temporary file when the store is lost.

    The rank that creates it reports. It writes to it when it has done so, and a rank that is still saving touches it.
    """

    def __init__(self, local_ranks: LocalRanks) -> None:
        self._local_ranks = local_ranks

    @property
    def _path(self) -> Path:
        processes = self._local_ranks.by_rank
        if len(processes) < 2:
            raise FileNotFoundError("a rank that is alone on its host needs no lock")
        first = processes[min(processes)]
        return Path(tempfile.gettempdir(), f"collguard-{first.pid}-{first.started:.0f}.verdict")

    def take(self) -> bool:
        """Return whether this rank is the first to reach a fatal verdict, or cannot tell."""
        try:
            self._path.touch(0o600, exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)  # twice is better than never
        return True

    def look(self) -> os.stat_result | None:
        """Return the file's size and times; ``None`` if no rank has taken the lock."""
        with suppress(OSError):
            return self._path.stat()
        return None

    def mark_reported(self) -> None:
        with suppress(OSError):
            self._path.write_text("reported")

    def mark_saving(self) -> None:
        with suppress(OSError):
            self._path.touch(0o600)

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()


class FallbackJudge:
    """Gives this rank's verdict when the leader cannot: the store is lost, or the sampling thread has stopped."""

    def __init__(self, runtime: Runtime, reporter: Reporter) -> None:
        self.host_lock = HostLock(runtime.local_ranks)
        self._runtime = runtime
        self._reporter = reporter
        self._warned: set[object] = set()
        self._ending = threading.Lock()

    def check(self, heartbeat: Heartbeat, collectives_moved_at: float) -> bool:
        """Judge this rank's wait, on the sampling thread. Return whether it should now fail with torch's error."""
        runtime = self._runtime
        connection, now = runtime.connection, runtime.clock()
        if self.host_lock.look() is not None:
            runtime.shutdown.decide(reporting=False)
            return False
        worth_a_look = heartbeat.wait or heartbeat.kill_pending or heartbeat.local_processes
        local_processes = runtime.local_ranks.not_running(check_all=True) if worth_a_look else ()
        if heartbeat.state is RankState.RUNNING:
            self._warn_of_lost_store(local_processes, collectives_moved_at)
        if not (heartbeat.wait or local_processes):
            return False
        rank_0 = connection.rank_0 and (connection.rank_0[0], now - connection.rank_0[1])
        standstill = now - connection.heard_at + connection.control.standstill
        ranks = local_view(heartbeat, runtime.world_size, rank_0, local_processes, standstill)
        if heartbeat.wait and ranks[0].finished:  # this rank's call is then all that tells who left whom
            self._add_own_stack(ranks)
        job = JobView(
            ranks,
            find_wait_graphs(ranks),
            runtime.policy,
            without_store=True,
            store_has_gone=connection.server_has_gone,
        )
        for verdict in judge.judge(job)[:1]:
            place = (verdict.kind, verdict.culprits, heartbeat.frames[:1])
            first_on_host = all(ranks[rank].process for rank in runtime.local_ranks.by_rank if rank < runtime.rank)
            if verdict.fatal:
                self._add_own_stack(ranks)
                self._end(verdict, ranks)
            elif place not in self._warned and first_on_host:
                self._warned.add(place)
                self._reporter.announce(incidents.new_name(), verdict, ranks, threading.Event(), posts=self._posts)
        return runtime.rank in judge.waits_to_time_out(job)

    def end_unsampled(self, wait: Wait) -> None:
        """End the rank because ``wait`` has reached its timeout unseen. The watchdog calls this; it does not block."""
        runtime = self._runtime
        activity = runtime.activity
        phase = " > ".join(task.name for task in activity.tasks) or activity.stage
        own = Heartbeat(runtime.rank, phase=phase, step=activity.global_step(), wait=wait)
        verdict = Verdict(explain_stall.describe_unsampled(runtime.rank, own.step, wait), fatal=True)
        runtime.shutdown.store_answers = False
        runtime.shutdown.decide(reporting=True)
        self._end(verdict, local_view(own, runtime.world_size, None, (), wait.age))

    def follow_host(self) -> None:
        """Keep this rank's shutdown in step with its host's, whenever the store cannot."""
        shutdown = self._runtime.shutdown
        touched = None
        while shutdown.stage < ShutdownStage.EXIT:
            if self._runtime.cut_off or not shutdown.store_answers:
                shutdown.store_answers = False
                found = self.host_lock.look()
                if found and found.st_size:
                    shutdown.mark_reported()
                if shutdown.stage is ShutdownStage.SAVING:
                    self.host_lock.mark_saving()
                elif found and touched not in (None, found.st_mtime_ns):
                    shutdown.peer_is_saving(shutdown.budget.silent_local_peer)
                touched = found and found.st_mtime_ns
            time.sleep(_HOST_POLL)

    @property
    def _posts(self) -> bool:
        """Whether this host posts its verdicts. Each has its own, so the second does, which outlives the store's."""
        local = self._runtime.local_ranks.by_rank.keys() or {self._runtime.rank}
        return len(local) in (min(local), self._runtime.world_size)

    def _end(self, verdict: Verdict, ranks: Sequence[RankView]) -> None:
        def report() -> None:
            runtime = self._runtime
            shutdown = runtime.shutdown
            first = self.host_lock.take()
            shutdown.decide(reporting=first)
            if not first:
                return
            # The other ranks of the host notice the lock within a heartbeat, and then fall silent.
            others_quiet = threading.Event()
            announced = self._reporter.announce(incidents.new_name(), verdict, ranks, others_quiet, posts=self._posts)
            time.sleep(2 * runtime.intervals.heartbeat)
            if shutdown.quiet:
                others_quiet.set()
            result_within(announced, shutdown.budget.reported_by)
            shutdown.mark_reported([view.rank for view in ranks if view.process], kills_others=True)
            self.host_lock.mark_reported()

        if self._ending.acquire(blocking=False):
            started = run_in_background("cannot report an incident", report)
            if started.done():  # it has failed, perhaps for want of a thread, and the rank must still end
                self._runtime.shutdown.decide(reporting=False)

    def _add_own_stack(self, ranks: list[RankView]) -> None:
        runtime = self._runtime
        own = ranks[runtime.rank]
        if own.state is RankState.FAILED:  # the thread has left the call, so only the recorder still shows it
            found = evidence.gather(runtime.activity, None, EvidenceLevel.HISTORIES)
        else:
            found = evidence.gather(
                runtime.activity, own.heartbeat.wait, EvidenceLevel.STACKS, failed_call=runtime.failed_call
            )
        ranks[runtime.rank] = dataclasses.replace(own, evidence=found)

    def _warn_of_lost_store(self, local_processes: Sequence[ProcessStatus], collectives_moved_at: float) -> None:
        """Say once that the store is lost, unless that only follows from rank 0's end or from a hang of the job."""
        runtime = self._runtime
        connection = runtime.connection
        rank_0_left = connection.rank_0 is not None and connection.rank_0[0].disconnecting
        explained = rank_0_left or any(status.rank == 0 for status in local_processes)
        job_goes_on = collectives_moved_at > connection.exchanged_at + 1 or connection.lost is not None
        lasting = runtime.clock() - connection.heard_at > (runtime.intervals.stale if connection.lost else STORE_HICCUP)
        if job_goes_on and lasting and not explained:
            log_once(
                "channel",
                f"warning: rank {runtime.rank} has lost the guard's channel ({connection.lost or 'no answer'}). It can "
                "no longer see other ranks' progress, so its waits get the timeout that they would have had unguarded.",
            )
