"""Runs the leader's loop, which reads the heartbeats, asks for evidence, reports the verdict, and tells every rank."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec.structs import replace

from lightning_collguard._internals.protocol.control import ControlMessage, EvidenceLevel, ShutdownCommand
from lightning_collguard._internals.protocol.messages import TRAINING, Heartbeat, RankState, RankView
from lightning_collguard._internals.store import relay
from lightning_collguard._internals.store.channel import Channel, ShutdownCounter, Topic
from lightning_collguard._internals.utils.text import to_spans
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.diagnosis import judge, rules
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.divergence import group_key
from lightning_collguard.diagnosis.findings import Verdict, VerdictKind
from lightning_collguard.diagnosis.wait_graph import find_wait_graphs, overlap
from lightning_collguard.drift.tracker import DriftTracker
from lightning_collguard.guarding.leader.rank_table import RankTable
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.report import incidents
from lightning_collguard.timing import CALL_SITE_DUMP, EVIDENCE_TIMEOUTS, CpuBudget, Intervals

_MAX_ASKED = 64
_MAX_WARNED = 64
_EARLY_ASK_GAP = 30.0
"""A healthy job with long collectives looks like the start of a hang in every step, and evidence costs it time."""
_SMALL_JOB = Intervals(1)


@dataclass
class PendingIncident:
    """Holds a verdict that is waiting for its evidence, or is being reported."""

    verdict: Verdict
    ranks: Sequence[RankView]
    name: str
    final: bool = False
    """The verdict stands; only its details may change."""
    report: Future[None] | None = None
    others_quiet: threading.Event = field(default_factory=threading.Event)
    """Every rank has printed its last line, so a fatal verdict will stay at the bottom of the screen."""


class Coordinator:
    """Does the leader's rounds. It exists on the leader only, and only its heartbeat thread uses it.

    Args:
        channel: The connection to the store.
        reporter: Prints and writes.
        own: The leader's own heartbeat.
        world_size: The number of ranks.
        previous: The last leader's message, whose counters go on.
    """

    def __init__(
        self, channel: Channel, reporter: Reporter, own: Heartbeat, world_size: int, previous: ControlMessage
    ) -> None:
        self.control = ControlMessage(
            leader=own.rank,
            nonce=_nonce(),
            readings=previous.readings,
            setup_checked=previous.setup_checked,
            verdicts_given=previous.verdicts_given,
            stalls_warned_of=previous.stalls_warned_of,
            warned=previous.warned,
            silent_faults=previous.silent_faults,
            request=previous.request,
            attempt_id=reporter.run.lead(),
        )
        self.incident: PendingIncident | None = None
        self._channel = channel
        self._reporter = reporter
        self._intervals = channel.intervals
        self._table = RankTable(channel, world_size, own.attempt)
        self._drift = DriftTracker(reporter, previous.silent_faults)
        self._asked: list[int] = []
        self._asked_at = -math.inf
        self._put_off_since: float | None = None
        self._standing: set[tuple[object, ...]] = set()
        """Warnings whose cause has lasted since they were given."""
        self._budget = CpuBudget(world_size)
        self._share = CpuBudget.ROUTINE
        self._alarm = b""
        self._alarmed_at = -math.inf

    @property
    def next_poll_in(self) -> float:
        """The longest time until :meth:`poll` should be called again."""
        if self.incident is not None:
            return _SMALL_JOB.quick
        return _SMALL_JOB.heartbeat if self._share == CpuBudget.ALARM else self._intervals.overdue

    def poll(self, now: float, own: Heartbeat, alarm: bytes, *, awake: bool) -> ControlMessage:
        """Do one round, and return the message to publish.

        Args:
            now: The time.
            own: The leader's own heartbeat.
            alarm: The value of the key that a rank changes when it has urgent news.
            awake: This process has not just been suspended, so ages can be trusted.
        """
        self._intervals = self._channel.intervals
        if alarm != self._alarm:
            self._alarm = alarm
            self._alarmed_at = now
        self._share = self._cpu_share(own, now)
        incident = self.incident
        needs_call_sites = self.control.evidence_level is EvidenceLevel.CALL_SITES
        if incident and incident.final and (incident.report is not None or not needs_call_sites):
            # Only now that the last message has gone out, so that a leader who has been replaced never reports.
            self._report(incident)
            if not incident.verdict.fatal and self._budget.allows(now, self._share, Worker.cpu_seconds):
                self._read(now, own, awake=awake)
        elif self._budget.allows(now, self._share, Worker.cpu_seconds):
            self._read(now, own, awake=awake)
        self.control = replace(self.control, nonce=_nonce(), report_dir=self._reporter.report_dir)
        return self.control

    def _cpu_share(self, own: Heartbeat, now: float) -> float:
        """Return the fraction of wall time that may go into reading heartbeats.

        Reading holds the GIL, so the share is small while this rank trains, and large once it is blocked anyway.
        """
        intervals = self._intervals
        waiting = own.wait is not None and own.wait.age >= intervals.proof / 2
        between_runs = own.state is RankState.LEFT  # the script may work on for hours
        alarming = own.alarming and not between_runs
        if waiting or alarming or self.incident or now - self._alarmed_at < 2 * intervals.stale:
            return CpuBudget.ALARM
        if between_runs and self.control.idle:
            return CpuBudget.ROUTINE
        if own.progress is not None or not own.steps or own.idle_seconds > intervals.stale:
            return CpuBudget.SUSPICION
        return CpuBudget.ROUTINE

    def _read(self, now: float, own: Heartbeat, *, awake: bool) -> None:
        """Read all heartbeats, judge them, and bring the control message and the reports up to date."""
        used = time.thread_time()
        ranks = self._table.refresh(now, own.local_processes, hurried=self._share == CpuBudget.ALARM)
        if not self.control.setup_checked and all(view.heard for view in ranks):
            self.control = replace(self.control, setup_checked=True)
            self._reporter.check_setup(self._table.host_info())
        policy = self._reporter.learn(ranks, self._table.timings)
        policy = dataclasses.replace(policy, proof=self._intervals.proof, grace=self._intervals.grace)
        job = JobView(ranks, find_wait_graphs(ranks), policy)
        put_off = awake and self._puts_off_judging(job, now)
        if self.incident and self.incident.final:
            self._add_call_sites(self.incident, job, now)
        elif awake and not put_off:
            self._judge(job, now)
        if self.incident is None:
            self._drift.follow(ranks, self._table.fingerprints, now)
        self._summarise(job, awake=awake)
        ending = self.incident is not None and self.incident.verdict.fatal
        if not put_off and not (ending and len(ranks) >= relay.MIN_RANKS):  # it would delay a large job's verdict
            self._reporter.display(job, quiet=self.incident is not None)
        self._budget.spend(now, time.thread_time() - used, Worker.cpu_seconds)

    def _summarise(self, job: JobView, *, awake: bool) -> None:
        incident, policy = self.incident, job.policy
        present = [view for view in job.ranks if not view.gone]
        undecided = any(view.state is RankState.FAILED and view.idle_seconds < policy.grace + 1 for view in present)
        at_work = any(view.running or (view.state is RankState.LEFT and view.wait) for view in present)
        self.control = replace(
            self.control,
            readings=self.control.readings + 1,
            idle=not at_work and not undecided and incident is None,
            others_disconnected=all(view.heartbeat.disconnecting for view in present if view.rank != 0),
            steady=all(view.fresh and view.heartbeat.steady for view in job.ranks),
            silent_faults=self._drift.reported,
            attempt_id=self._reporter.run.lead(),
            someone_waits=bool(job.graphs),
            standstill=max((graph.standstill for graph in job.graphs), default=0.0),
            emergency_save=rules.is_cleaning_up(job.ranks),
            incident_pending=incident is not None,
            time_out=to_spans(judge.waits_to_time_out(job)) if awake else (),
            fatal_incident=incident.name if incident and incident.final and incident.verdict.fatal else "",
            fatal_kind=incident.verdict.kind.value if incident and incident.verdict.fatal else "",
            step_times_until=self._reporter.stragglers.step_times_until,
            longest_partial_phase=policy.longest_partial_phase,
            longest_step=policy.history.get(TRAINING),
        )

    def _puts_off_judging(self, job: JobView, now: float) -> bool:
        """Whether to skip the judge, because a large job's waits are too young to prove anything.

        Judging takes longer than reading there, and would hold up the reading that matters. The evidence is asked for
        in the meantime.
        """
        proof = job.policy.proof
        if len(job.ranks) < relay.MIN_RANKS or self.incident or not job.graphs:
            self._put_off_since = None
            return False
        self._put_off_since = now if self._put_off_since is None else self._put_off_since
        if now - self._put_off_since > 2 * proof or any(view.process or view.gave_up for view in job.ranks):
            return False
        if any(overlap(graph.waiters) >= proof for graph in job.graphs):
            return False
        if now - self._asked_at > _EARLY_ASK_GAP:
            if raised := [view.rank for graph in job.graphs for view in graph.roots if view.state is RankState.RAISED]:
                self._ask(job.ranks, raised, EvidenceLevel.STACKS, now)
            elif any(not graph.roots for graph in job.graphs):
                self._ask(job.ranks, (), EvidenceLevel.HISTORIES, now)
        return True

    def _judge(self, job: JobView, now: float) -> None:
        """Choose the verdict that is due, if any. It becomes final once the evidence for it is in."""
        verdicts = judge.judge(job)
        just_asked = now - self._asked_at < 2 + 4 * self._intervals.heartbeat
        self._standing &= {_subject(verdict) for verdict in verdicts}
        verdict = next((each for each in verdicts if each.fatal or self._is_news(each, job.ranks)), None)
        unanswered = self._unanswered(job.ranks)
        if verdict is None:
            self.incident = None
            has_histories = self._asked and self.control.evidence_level >= EvidenceLevel.HISTORIES and not unanswered
            if judge.needs_histories(job) and not has_histories and not just_asked:
                self._ask(job.ranks, (), EvidenceLevel.HISTORIES, now)
            return
        level = (
            EvidenceLevel.HISTORIES
            if verdict.kind in (VerdictKind.DIVERGED, VerdictKind.TRANSPORT)
            else EvidenceLevel.STACKS
        )
        # An answer lapses when its rank moves. From a rank that has not moved, it is only on its way.
        under_way = just_asked and all(job.ranks[rank].idle_seconds >= now - self._asked_at for rank in unanswered)
        if (self.incident is None and not under_way) or self.control.evidence_level < level:
            self._ask(job.ranks, verdict.culprits, level, now)
        incident = self.incident = PendingIncident(verdict, job.ranks, incidents.new_name())
        # A traceback or a death needs no more evidence, so it does not wait out a large job's slow heartbeat.
        intervals = _SMALL_JOB if verdict.kind in (VerdictKind.RAISED, VerdictKind.DEAD) else self._intervals
        timeout = EVIDENCE_TIMEOUTS[self.control.evidence_level] + 2 * intervals.heartbeat
        if not self._unanswered(job.ranks) or now - self._asked_at >= timeout:
            incident.final = True
            if level and any(view.evidence and view.evidence.partial for view in job.ranks):
                self._reporter.write_early(incident.name, verdict, job.ranks)
                self._ask(job.ranks, (), EvidenceLevel.CALL_SITES, now)
            elif self.control.evidence_level is EvidenceLevel.CALL_SITES:  # left from a warning that has lapsed
                self.control = replace(self.control, evidence_level=EvidenceLevel.HISTORIES)

    def _add_call_sites(self, incident: PendingIncident, job: JobView, now: float) -> None:
        """Once the call sites are in, judge again with them, and report."""
        if incident.report is not None or (now - self._asked_at < CALL_SITE_DUMP and self._unanswered(job.ranks)):
            return
        # Reading call sites silences a rank, so its wait would look stale now: judge the job as it was.
        ranks = [
            dataclasses.replace(old, evidence=new.evidence or old.evidence)
            for old, new in zip(incident.ranks, job.ranks, strict=True)
        ]
        for verdict in judge.judge(JobView(ranks, find_wait_graphs(ranks), job.policy)):
            if (verdict.kind, verdict.fatal) == (incident.verdict.kind, incident.verdict.fatal):
                incident.verdict = verdict
                incident.ranks = ranks
                break
        self._report(incident)

    def _report(self, incident: PendingIncident) -> None:
        """Start the report of a final verdict. When it is done, close a warning, or command the shutdown."""
        verdict, ranks = incident.verdict, incident.ranks
        silent = [view.rank for view in ranks if not view.fresh]
        listeners = len(ranks) - len(silent)
        if incident.report is None:
            incident.report = self._reporter.announce(incident.name, verdict, ranks, incident.others_quiet)
        if not incident.report.done():
            if verdict.fatal and self._channel.count(incident.name, ShutdownCounter.QUIET) >= listeners:
                incident.others_quiet.set()
        elif verdict.fatal:
            self._channel.clear_for_restart()
            self._channel.send(Topic.INCIDENT, incidents.encode(self._reporter.build_incident(verdict, ranks)))
            self.control = replace(self.control, command=ShutdownCommand(to_spans(silent), listeners))
        else:
            self._standing.add(_subject(verdict))
            self.incident = None
            # A rank may have failed while this was being reported, and its own verdict is then still to come.
            saw_an_end = any(view.gone or not view.running for view in ranks)
            self.control = replace(
                self.control,
                warned=(*self.control.warned, _place(verdict, ranks))[-_MAX_WARNED:],
                verdicts_given=self.control.verdicts_given + saw_an_end,
                stalls_warned_of=self.control.stalls_warned_of + (verdict.finding.limit is not None),
                incident_pending=False,
                evidence_level=EvidenceLevel.STACKS,
                asked=(),
            )

    def _is_news(self, verdict: Verdict, ranks: Sequence[RankView]) -> bool:
        return _subject(verdict) not in self._standing and _place(verdict, ranks) not in self.control.warned

    def _ask(self, ranks: Sequence[RankView], culprits: Sequence[int], level: EvidenceLevel, now: float) -> None:
        """Ask for evidence. In a large job, ask only the culprits, and two of each set of ranks that look alike."""
        asked = [view.rank for view in ranks if view.fresh]
        if len(asked) > _MAX_ASKED:
            alike: dict[object, list[int]] = {}
            for rank in asked:
                view = ranks[rank]
                alike.setdefault((group_key(view), tuple(view.heartbeat.entered.values())), []).append(rank)
            samples = [rank for group in sorted(alike.values(), key=len) for rank in group[:2]]
            asked = list(dict.fromkeys([*(rank for rank in culprits[:8] if ranks[rank].fresh), *samples]))[:_MAX_ASKED]
        self._asked = asked
        self._asked_at = now
        request = self.control.request + 1
        self.control = replace(self.control, request=request, asked=to_spans(asked), evidence_level=level)

    def _unanswered(self, ranks: Sequence[RankView]) -> list[int]:
        request = self.control.request
        return [rank for rank in self._asked if not ranks[rank].gone and ranks[rank].heartbeat.answered != request]


def _nonce() -> str:
    return os.urandom(6).hex()


def _subject(verdict: Verdict) -> tuple[object, ...]:
    """Return what stays the same while one trouble lasts."""
    return (verdict.kind, verdict.culprits, verdict.finding.headline)


def _place(verdict: Verdict, ranks: Sequence[RankView]) -> str:
    """Return a digest that is the same for the same trouble at one place in the code, on any rank and at any step."""
    heartbeats = [view.heartbeat for view in [ranks[rank] for rank in verdict.culprits] or ranks]
    places = sorted({heartbeat.frames[0] if heartbeat.frames else heartbeat.phase for heartbeat in heartbeats})
    finding = verdict.finding
    has_place = (finding.limit or finding.culprits) and not finding.nonfinite
    text = repr((finding.kind.value, places if has_place else finding.summary))
    return hashlib.blake2s(text.encode(), digest_size=5).hexdigest()
