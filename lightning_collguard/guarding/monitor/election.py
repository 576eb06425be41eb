"""Deciding whether a rank should try to become the leader. The store's compare-and-set then lets only one succeed."""

from __future__ import annotations

from lightning_collguard._internals.protocol.control import NO_LEADER, ControlMessage, EvidenceLevel
from lightning_collguard._internals.protocol.messages import RankState
from lightning_collguard.guarding.monitor.runtime import Sample
from lightning_collguard.timing import CALL_SITE_DUMP, LEADER_COMEBACK, Intervals

_MAX_STAGGERED_RANKS = 8


def should_stand(
    own: Sample, control: ControlMessage, intervals: Intervals, *, silent_for: float, replaced_ago: float
) -> bool:
    """Whether the rank with the sample ``own`` should stand for leader.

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
