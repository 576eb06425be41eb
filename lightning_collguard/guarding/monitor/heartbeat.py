"""Talks to the store on one thread, which sends heartbeats, reads control messages, and runs the leader's work."""

from __future__ import annotations

import dataclasses
import json
import math
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from lightning_collguard._internals.compat import launchers
from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.protocol.control import NO_LEADER, ControlMessage, EvidenceLevel, ShutdownCommand
from lightning_collguard._internals.protocol.messages import Heartbeat, ProcessId, RankState
from lightning_collguard._internals.store.channel import Channel, Inbound, ShutdownCounter, Topic
from lightning_collguard._internals.store.client import Store, address_of, count_attempt, is_refused
from lightning_collguard._internals.store.relay import open_channel
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.text import from_spans
from lightning_collguard._internals.utils.threads import result_within
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.guarding.leader.coordinator import Coordinator
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.monitor.runtime import Runtime, Sample
from lightning_collguard.guarding.monitor.shutdown import ShutdownStage
from lightning_collguard.guarding.probes import processes
from lightning_collguard.timing import CALL_SITE_DUMP, LEADER_COMEBACK, Intervals

_URGENT_FIELDS = ("request", "idle", "others_disconnected", "time_out", "fatal_incident")
"""When one of these changes in the control message, the sampling thread is woken."""
_QUICK_START = 1.0
"""A rank can watch another's process only once it has read its id, so a small job begins at the quickest pace."""
_SMALL_JOB = 64
_MAX_STAGGERED_RANKS = 8


class HeartbeatThread:
    """Exchanges messages with the store. Any of its calls may block for ever, so nothing waits for it without a bound.

    Args:
        runtime: The rank's shared state. It must have a sample.
        connect: Opens a connection to the store.
        reporter: For when this rank is the leader.
        host_info: This rank's settings, for the start-up checks.
    """

    def __init__(
        self, runtime: Runtime, connect: Callable[[], Store], reporter: Reporter, host_info: HostInfo | None = None
    ) -> None:
        assert runtime.sample is not None
        self.thread = threading.Thread(target=self._run, name="collguard-heartbeat", daemon=True)
        self.joined = threading.Event()
        """Set after the first exchange, or when there will be none."""
        self._runtime = runtime
        self._connect: Callable[[], Store] | None = connect
        self._server: tuple[str, int] | None = None
        self._reporter = reporter
        self._host_info = host_info
        self._stopping = False
        self._sample = runtime.sample
        self._sent: Sample | None = None
        self._inbound: Inbound | None = None
        self._coordinator: Coordinator | None = None
        self._replaced_at = -math.inf
        self._said_quiet = self._has_asked_host = False

    @property
    def is_leader(self) -> bool:
        return self._coordinator is not None

    def stop(self) -> None:
        """Send a last heartbeat and join the thread: for up to 2 s, or 0.1 s if the store has stopped answering."""
        # Without the join, a store call can return during interpreter shutdown, which aborts the process.
        runtime = self._runtime
        self._stopping = True
        runtime.wake_heartbeat.set()
        if self.thread.is_alive():
            answering = runtime.clock() - runtime.connection.exchanged_at < runtime.intervals.stale
            self.thread.join(2.0 if answering else 0.1)

    def join_job(self, store: Store) -> Channel:
        """Make this rank known in ``store``, and return the channel for :meth:`exchange`."""
        runtime = self._runtime
        channel = open_channel(store, runtime.rank, processes.host_key(), runtime.world_size)
        if runtime.identity.attempt is not None:
            channel.join(None)
            return channel
        runtime.identity.attempt = count_attempt(store, runtime.rank)
        channel.join(processes.own_process_id(runtime.rank, self._attempt))
        # Before the first heartbeat, so that the leader never reads the settings of an earlier attempt.
        channel.send(Topic.HOST_INFO, codec.encode(self._host_info) if self._host_info else b"")
        return channel

    def exchange(self, channel: Channel, *, last: bool = False) -> None:
        """Do one round: send, receive and, on the leader, judge. After the ``last``, the leadership is free."""
        runtime = self._runtime
        self._send(channel)
        if last and self._coordinator is None:
            return
        self._receive(channel.receive(fresh=self.is_leader))
        runtime.intervals = channel.intervals
        control = runtime.connection.control
        if control.fatal_incident and runtime.shutdown.quiet and not self._said_quiet:
            self._said_quiet = True
            channel.count(control.fatal_incident, ShutdownCounter.QUIET, 1)
        if control.command is None and runtime.shutdown.has_verdict:
            self._lead(channel, last=last)
        runtime.connection.exchanged_at = runtime.clock()

    @property
    def _attempt(self) -> int:
        return self._runtime.identity.attempt or 0

    def _run(self) -> None:
        runtime = self._runtime
        try:
            assert self._connect is not None
            store = self._connect()
            self._server = address_of(store)
            self._serve(self.join_job(store))
        except Exception as error:
            runtime.connection.lost = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
            runtime.connection.server_has_gone = self._server is not None and is_refused(self._server)
        finally:
            incident = self._coordinator.incident if self._coordinator else None
            self._connect = self._coordinator = None  # they hold the store, whose server may be in this process
            self.joined.set()
            runtime.shutdown.store_answers = False
            runtime.wake()
            if runtime.connection.control.fatal_incident:  # the command to exit will not come now
                if incident and incident.report:
                    result_within(incident.report, runtime.shutdown.budget.reported_by)
                runtime.shutdown.mark_reported(kills_others=True)

    def _serve(self, channel: Channel) -> None:
        runtime = self._runtime
        connection, intervals, started = runtime.connection, runtime.intervals, runtime.clock()
        while True:
            last = self._stopping and not runtime.shutdown.begun
            runtime.wake_heartbeat.clear()
            self._raise_if_store_has_gone()
            self.exchange(channel, last=last)
            self.joined.set()
            if command := connection.control.command:
                self._acknowledge(channel, command)
                return
            if last:
                return
            if self._store_is_going():
                self._send_heartbeat(channel, replace(self._sample.heartbeat, disconnecting=True))
                return
            starting = runtime.clock() - started < _QUICK_START and runtime.world_size <= _SMALL_JOB
            pause = intervals.quick if starting or connection.control.incident_pending else intervals.overdue
            pause = min(pause, channel.due_in)
            runtime.wake_heartbeat.wait(min(pause, self._coordinator.next_poll_in) if self._coordinator else pause)

    def _send(self, channel: Channel) -> None:
        runtime, sent = self._runtime, self._sent
        sample = self._sample = runtime.sample or self._sample
        if sample is sent:  # the sampling thread is behind, and silence is the truth about that
            return
        if sample.timings is not None and (sent is None or sample.timings is not sent.timings):
            channel.send(Topic.TIMINGS, codec.encode(sample.timings)[: codec.MAX_BYTES])
        if sample.evidence is not None and (sent is None or sample.evidence is not sent.evidence):
            channel.send(Topic.EVIDENCE, codec.encode(sample.evidence)[: codec.MAX_BYTES])
        fingerprints = sample.fingerprints
        if fingerprints and fingerprints.version and (sent is None or fingerprints is not sent.fingerprints):
            channel.send(Topic.FINGERPRINTS, codec.encode(fingerprints)[: codec.MAX_BYTES])
        self._send_heartbeat(channel, sample.heartbeat)
        self._sent = sample

    def _send_heartbeat(self, channel: Channel, heartbeat: Heartbeat) -> None:
        identity = self._runtime.identity
        identity.heartbeats += 1
        channel.send_heartbeat(replace(heartbeat, attempt=self._attempt, count=identity.heartbeats))

    def _receive(self, inbound: Inbound) -> None:
        runtime, old = self._runtime, self._inbound
        self._inbound = inbound
        if old is None or inbound.local_processes != old.local_processes:
            listed = (codec.decode(ProcessId, line) for line in inbound.local_processes.splitlines())
            runtime.local_ranks.add(filter(None, listed), self._attempt)
        if old is None or inbound.rank_0 != old.rank_0:
            heartbeat = codec.decode(Heartbeat, inbound.rank_0)
            if heartbeat is not None and (heartbeat.attempt == self._attempt or (old is not None and old.rank_0)):
                runtime.connection.rank_0 = (heartbeat, runtime.clock())
        # The message that stood there when this rank joined may be a command from before a restart.
        changed = old is not None and inbound.control != old.control
        if changed and (control := codec.decode(ControlMessage, inbound.control)):
            if self._coordinator is not None:
                self._step_down()
            self._adopt(control)

    def _step_down(self) -> None:
        """Stop judging and reporting, since another rank has taken the leadership."""
        self._coordinator = None
        self._replaced_at = self._runtime.clock()
        self._reporter.step_down()

    def _adopt(self, control: ControlMessage) -> None:
        runtime = self._runtime
        old = runtime.connection.control
        runtime.connection.control = control
        runtime.connection.heard_at = runtime.clock()
        if control.report_dir and runtime.options.report_dir is None and runtime.rank != 0:
            self._reporter.report_dir = control.report_dir  # only rank 0's logger knows its version
        self._reporter.run.adopt(control.attempt_id)
        if control.fatal_incident:
            runtime.shutdown.decide(reporting=control.leader == runtime.rank)
        if any(getattr(old, name) != getattr(control, name) for name in _URGENT_FIELDS):
            runtime.wake()

    def _lead(self, channel: Channel, *, last: bool) -> None:
        """Do the leader's round, or stand for leader if that is due."""
        runtime, sample, inbound = self._runtime, self._sample, self._inbound
        assert inbound is not None
        connection, now = runtime.connection, runtime.clock()
        control, was_leader = None, self._coordinator is not None
        if self._coordinator is not None:
            with warn_on_error("the leader has failed, so each rank now keeps only its own deadline"):
                control = self._coordinator.poll(now, sample.heartbeat, inbound.alarm, awake=sample.awake)
            if control is None:
                raise RuntimeError("the leader failed")
            control = replace(control, leader=NO_LEADER) if last else control
        elif not last and should_stand(
            sample,
            connection.control,
            runtime.intervals,
            silent_for=now - connection.heard_at,
            replaced_ago=now - self._replaced_at,
        ):
            own = replace(sample.heartbeat, attempt=self._attempt)
            self._coordinator = Coordinator(channel, self._reporter, own, runtime.world_size, connection.control)
            control = self._coordinator.control
        if control is None:
            return
        if (published := channel.publish(inbound.control, control)) is not None:
            self._inbound = dataclasses.replace(inbound, control=published)
            self._adopt(control)
        elif was_leader:
            self._step_down()
        else:
            self._coordinator = None

    def _raise_if_store_has_gone(self) -> None:
        """At the first sign of a death, ask the store's host, since a failing call prints a page of C++ frames."""
        heartbeat = (self._runtime.sample or self._sample).heartbeat
        if self._server and not self._has_asked_host and (heartbeat.local_processes or heartbeat.failure):
            self._has_asked_host = True
            if is_refused(self._server):
                raise ConnectionRefusedError("the process that held the store has gone")

    def _store_is_going(self) -> bool:
        """Whether rank 0 is about to take the store with it. A call after that prints a page of C++ frames."""
        runtime = self._runtime
        rank_0 = runtime.connection.rank_0
        if runtime.rank != 0 and rank_0 and rank_0[0].disconnecting and not launchers.agent_holds_store():
            runtime.connection.lost = "rank 0, which held the store, has finished"
        return runtime.connection.lost is not None

    def _acknowledge(self, channel: Channel, command: ShutdownCommand) -> None:
        """Keep this rank's shutdown in step with the others', until all are ready to exit."""
        runtime = self._runtime
        shutdown, control = runtime.shutdown, runtime.connection.control
        name, silent, local = control.fatal_incident, set(from_spans(command.silent)), runtime.local_ranks.by_rank
        first_on_host = min(local.keys() - silent, default=runtime.rank) == runtime.rank
        if first_on_host and control.leader not in local:  # hosts need not share the folder of the reports
            data = channel.read(Topic.INCIDENT, [control.leader]).get(control.leader)
            if data:
                self._reporter.write_incident(name, json.loads(data))
        shutdown.mark_reported(silent, kills_others=first_on_host)
        while shutdown.stage < ShutdownStage.ACKNOWLEDGED and not self._stopping:
            channel.count(name, ShutdownCounter.SAVING, 1)
            self._pause()
        acknowledged = channel.count(name, ShutdownCounter.ACKNOWLEDGED, int(runtime.rank not in silent))
        saving = channel.count(name, ShutdownCounter.SAVING)
        while acknowledged < command.listeners and not self._stopping:
            self._pause()
            acknowledged = channel.count(name, ShutdownCounter.ACKNOWLEDGED)
            if saving != (saving := channel.count(name, ShutdownCounter.SAVING)):
                shutdown.peer_is_saving(shutdown.budget.silent_peer)
        if runtime.rank == 0:  # it may hold the store, in which the others have yet to read the count
            time.sleep(2 * runtime.intervals.quick)
        shutdown.all_acknowledged = True

    def _pause(self) -> None:
        self._runtime.connection.exchanged_at = self._runtime.clock()
        time.sleep(self._runtime.intervals.quick)


def should_stand(
    own: Sample, control: ControlMessage, intervals: Intervals, *, silent_for: float, replaced_ago: float
) -> bool:
    """Whether the rank with the sample ``own`` should stand for leader. The store then lets only one succeed.

    Args:
        own: This rank's latest sample.
        control: The latest control message.
        intervals: The job's pace.
        silent_for: The time since that message changed.
        replaced_ago: The time since this rank last lost the leadership.
    """
    heartbeat = own.heartbeat
    just_failed = heartbeat.state is RankState.FAILED and heartbeat.idle_seconds < intervals.grace
    waits_between_runs = heartbeat.state is RankState.LEFT and heartbeat.wait is not None
    needs_leader = heartbeat.state is RankState.RUNNING or just_failed or waits_between_runs
    if control.fatal_incident or (control.idle and not needs_leader):
        return False
    if heartbeat.rank == 0 and own.awake and not control.incident_pending and replaced_ago > LEADER_COMEBACK:
        return True  # rank 0 has the console and the loggers
    if any(process.rank == control.leader for process in heartbeat.local_processes):
        return True  # the leader is dead or frozen
    if control.leader == NO_LEADER and control.nonce:
        return True  # the leader has stepped down
    # Stagger the takeover by rank, so that the ranks do not all race for the leadership at once.
    takeover_after = intervals.stale + min(heartbeat.rank, _MAX_STAGGERED_RANKS) * intervals.heartbeat / 4
    if control.evidence_level is EvidenceLevel.CALL_SITES:
        takeover_after += CALL_SITE_DUMP  # dumping NCCL's stacks holds the GIL: the leader is silent, not dead
    return silent_for > takeover_after
