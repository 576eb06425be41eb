"""The judge's seat: reads the beats, gathers evidence for a verdict that is due, and has it announced."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from lightning_collguard.coordinator.rank_table import RankTable
from lightning_collguard.coordinator.reporter import Reporter
from lightning_collguard.diagnosis import judge
from lightning_collguard.diagnosis.divergence import group_key
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.wait_graph import WaitGraph, find_wait_graphs
from lightning_collguard.protocol.messages import TRAINING, Heartbeat, RankView, Verdict
from lightning_collguard.report import incidents
from lightning_collguard.store.channel import Channel, ControlMessage, ShutdownCommand
from lightning_collguard.timing import CpuBudget, Intervals
from lightning_collguard.utils.text import to_spans

_MOST_ASKED = 64
_PATIENCE = (1.0, 1.5, 8.0)
"""How long to wait for dossiers, by depth."""


@dataclass
class PendingIncident:
    """A verdict on its way out."""

    verdict: Verdict
    job: Sequence[RankView]
    name: str
    final: bool = False
    """The verdict stands; only its details may change."""
    speaker: Future[None] | None = None


class Coordinator:
    """Only the link thread uses this."""

    def __init__(self, channel: Channel, clerk: Reporter, own: Heartbeat, world: int, previous: ControlMessage) -> None:
        self._channel, self._clerk, self._pace = channel, clerk, Intervals(world)
        self._roll = RankTable(channel, world, own.attempt)
        kept = {name: getattr(previous, name) for name in ("request", "spoken", "warned", "readings", "checked")}
        self.bulletin = ControlMessage(judge=own.rank, stamp=os.urandom(6).hex(), **kept)
        self._hearing: PendingIncident | None = None
        self._asked: list[int] = []
        self._asked_at = float("-inf")
        self._current: set[tuple[object, ...]] = set()
        """Warnings whose cause has lasted since they were given."""
        self._budget, self._alarm, self._alarmed_at = CpuBudget(world), b"", float("-inf")
        self._urgency = CpuBudget.ROUTINE

    @property
    def recess(self) -> float:
        """The longest time until the next round."""
        if self._hearing is not None:
            return Intervals(1).quick
        return Intervals(1).interval if self._urgency == CpuBudget.ALARM else self._pace.overdue

    def sit(self, own: Heartbeat, alarm: bytes, *, awake: bool) -> ControlMessage:
        """One round. ``awake``: this process has not just been suspended, so ages can be trusted."""
        now = time.monotonic()
        if alarm != self._alarm:
            self._alarm, self._alarmed_at = alarm, now
        hearing, self._urgency = self._hearing, self._share(own, now)
        if hearing and hearing.final and hearing.speaker is None and self.bulletin.depth < 2:
            self._speak(hearing)  # in a large job, another reading would hold that up
        elif self._budget.allows(now, self._urgency):
            used = time.thread_time()
            self._read(now, own, awake)
            self._budget.spend(now, time.thread_time() - used)
        self.bulletin = replace(self.bulletin, stamp=os.urandom(6).hex(), report_dir=self._clerk.report_dir)
        return self.bulletin

    def _share(self, own: Heartbeat, now: float) -> float:
        """Trouble anywhere soon makes this rank wait, and then it has no use for its GIL."""
        waiting = own.wait is not None and own.wait.age >= self._pace.proof / 2
        if waiting or own.alarming or self._hearing or now - self._alarmed_at < 2 * self._pace.stale:
            return CpuBudget.ALARM
        on_show = own.progress is not None or not own.steps
        return CpuBudget.SUSPICION if on_show or own.idle_seconds > self._pace.stale else CpuBudget.ROUTINE

    def _read(self, now: float, own: Heartbeat, awake: bool) -> None:
        job = self._roll.call(now, own.process_statuses)
        if not self.bulletin.checked and all(view.heard for view in job):
            self.bulletin = replace(self.bulletin, checked=True)
            self._clerk.check_setup(self._roll.facts())
        graphs = find_wait_graphs(job)
        policy = replace(
            self._clerk.learn(job, self._roll.timings_by_rank), proof=self._pace.proof, grace=self._pace.grace
        )
        if self._hearing and self._hearing.final:
            self._conclude(self._hearing, job, policy, now)
        elif awake:
            self._deliberate(job, graphs, policy, now)
        present = [view for view in job if not view.gone]
        undecided = any(view.heartbeat.state == "failed" and view.idle_seconds < policy.grace + 1 for view in present)
        hearing = self._hearing
        self.bulletin = replace(
            self.bulletin,
            readings=self.bulletin.readings + 1,
            idle=all(view.heartbeat.state != "running" for view in present) and not undecided and hearing is None,
            parted=all(view.heartbeat.parting for view in present if view.rank != 0),
            steady=all(view.fresh and view.heartbeat.steady for view in job),
            probing=bool(graphs),
            standstill=max((graph.standstill for graph in graphs), default=0.0),
            holding=judge.cleaning_up(job),
            busy=hearing is not None,
            closing=hearing is not None and hearing.final and hearing.verdict.fatal,
            window=self._clerk.bookkeeper.tally.wanted,
            lone=policy.lone,
            longest_step=policy.history.get(TRAINING),
        )
        self._clerk.display(job, graphs, policy, quiet=hearing is not None)

    def _deliberate(self, job: Sequence[RankView], graphs: Sequence[WaitGraph], policy: Policy, now: float) -> None:
        verdicts = judge.judge(job, graphs, policy)
        just_asked = now - self._asked_at < 2 + 4 * self._pace.interval
        self._current &= {_matter(verdict) for verdict in verdicts}
        verdict = next((v for v in verdicts if v.fatal or self._is_news(v, job)), None)
        if verdict is None:
            self._hearing = None
            if judge.needs_histories(graphs, policy) and not self._has_histories(job) and not just_asked:
                self._ask(job, (), 1, now)
            return
        depth = int(verdict.kind in ("diverged", "transport"))
        # An answer lapses when its rank moves. From a rank that has not, it is only on its way.
        recent = just_asked and all(job[rank].idle_seconds >= now - self._asked_at for rank in self._late(job))
        if (self._hearing is None and not recent) or self.bulletin.depth < depth:
            self._ask(job, verdict.culprits, depth, now)
        hearing = self._hearing = PendingIncident(verdict, job, incidents.new_name())
        if self._answered(job, verdict, now):
            hearing.final = True
            if depth and any(view.evidence and view.evidence.partial for view in job):
                self._clerk.file_early(hearing.name, verdict, job)
                self._ask(job, (), 2, now)

    def _conclude(self, hearing: PendingIncident, job: Sequence[RankView], policy: Policy, now: float) -> None:
        """Runs once the bulletin has gone out, so that a judge who has lost the seat never speaks."""
        if hearing.speaker is None:
            if self.bulletin.depth == 2:
                # Reading call sites silences a rank, so its wait would look stale: judge the job as it was.
                if now - self._asked_at < _PATIENCE[2] and self._late(job):
                    return
                self._refine(hearing, job, policy)
            self._speak(hearing)
        elif not hearing.speaker.done() or self.bulletin.order:
            return
        elif hearing.verdict.fatal:
            self._channel.clear_for_restart()
            self._channel.send("incident", incidents.encode(incidents.build(hearing.verdict, hearing.job)))
            silent = [view.rank for view in job if not view.fresh]
            order = ShutdownCommand(hearing.name, to_spans(silent), len(job) - len(silent))
            self.bulletin = replace(self.bulletin, order=order)
        else:
            self._current.add(_matter(hearing.verdict))
            warned = (*self.bulletin.warned[-63:], _place(hearing.verdict, hearing.job))
            self.bulletin = replace(self.bulletin, warned=warned, spoken=self.bulletin.spoken + 1, depth=0, asked=())
            self._hearing = None

    def _speak(self, hearing: PendingIncident) -> None:
        hearing.speaker = self._clerk.announce(hearing.name, hearing.verdict, hearing.job)

    def _late(self, job: Sequence[RankView]) -> list[int]:
        return [
            rank for rank in self._asked if not job[rank].gone and job[rank].heartbeat.answered != self.bulletin.request
        ]

    def _refine(self, hearing: PendingIncident, job: Sequence[RankView], policy: Policy) -> None:
        then = [replace(old, evidence=new.evidence or old.evidence) for old, new in zip(hearing.job, job, strict=True)]
        for verdict in judge.judge(then, find_wait_graphs(then), policy):
            if (verdict.kind, verdict.fatal) == (hearing.verdict.kind, hearing.verdict.fatal):
                hearing.verdict, hearing.job = verdict, then
                return

    def _is_news(self, verdict: Verdict, job: Sequence[RankView]) -> bool:
        if _matter(verdict) in self._current:
            return False
        return _place(verdict, job) not in self.bulletin.warned

    def _ask(self, job: Sequence[RankView], culprits: Sequence[int], depth: int, now: float) -> None:
        """In a large job, ask only the culprits and two ranks for each story."""
        asked = [view.rank for view in job if view.fresh]
        if len(asked) > _MOST_ASKED:
            stories: dict[object, list[int]] = {}
            for rank in asked:
                stories.setdefault((group_key(job[rank]), tuple(job[rank].heartbeat.entered.values())), []).append(rank)
            few = [rank for ranks in sorted(stories.values(), key=len) for rank in ranks[:2]]
            asked = list(dict.fromkeys([*(rank for rank in culprits[:8] if job[rank].fresh), *few]))[:_MOST_ASKED]
        self._asked, self._asked_at = asked, now
        self.bulletin = replace(self.bulletin, request=self.bulletin.request + 1, asked=to_spans(asked), depth=depth)

    def _has_histories(self, job: Sequence[RankView]) -> bool:
        return bool(self._asked) and self.bulletin.depth >= 1 and not self._late(job)

    def _answered(self, job: Sequence[RankView], verdict: Verdict, now: float) -> bool:
        """A traceback or a death needs no more evidence, so it does not wait out a large job's slow beat."""
        pace = Intervals(1) if verdict.kind in ("raised", "dead") else self._pace
        patience = _PATIENCE[self.bulletin.depth] + 2 * pace.interval
        return not self._late(job) or now - self._asked_at >= patience


def _matter(verdict: Verdict) -> tuple[object, ...]:
    return (verdict.kind, verdict.culprits, verdict.headline)


def _place(verdict: Verdict, job: Sequence[RankView]) -> str:
    """The same for the same trouble at the same place in the code, whichever rank and step it strikes."""
    ranks = [job[rank] for rank in verdict.culprits] or job
    places = sorted({view.heartbeat.frames[0] if view.heartbeat.frames else view.heartbeat.phase for view in ranks})
    text = repr((verdict.kind, places if verdict.limit or verdict.culprits else verdict.summary))
    return hashlib.blake2s(text.encode(), digest_size=5).hexdigest()
