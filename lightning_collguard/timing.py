"""The intervals and time budgets of the guard's threads, each with its reason. All are seconds."""

from __future__ import annotations

import math
from dataclasses import dataclass

PROGRESS_CHECK = 0.5
"""How often a rank whose steps advance checks that they still do."""
SUSPICION = 0.45
"""A rank whose collectives have not moved for this long looks at what it is waiting for."""
SETTLING = 2.0
"""Timeouts are tightened within the first few heartbeats of steady steps, so those keep the faster pace."""
HURRY = 1.5
"""How long a rank keeps its quickest pace after news, such as an error or the end of its run."""
STORE_HICCUP = 12.0
"""A store that is silent for less is not reported as lost: it looks up each new client's name, which can take 5 s."""
CALL_SITE_DUMP = 8.0
"""How long a rank may be silent while it dumps NCCL's call sites, which holds the GIL."""
EVIDENCE_TIMEOUTS = (1.0, 1.5, CALL_SITE_DUMP)
"""How long the leader waits for the ranks' evidence, by its level."""
LEADER_FIRST = 3.0
"""The watchdog acts this long after a wait's timeout, so that the leader's verdict, which says more, comes first."""
TIMEOUT_RECHECK = 2.0
"""How often the watchdog looks for a timeout that the user has set since."""
CAUGHT_AFTER = 1.0
"""An error that has been neither handled nor printed for this long was caught, and the program has gone on."""
LEADER_COMEBACK = 10.0
"""How long rank 0 waits, after losing the leadership, before it takes it back."""
FIRST_HEARTBEAT = 2.0
"""How long start-up waits for the first heartbeat: a rank that dies before it could not be told from a slow one."""
WRITE = 2.0
"""How long anything waits for one report to be written."""
LOCAL_POLL = 0.02
"""The pause between two looks at another thread's fields, or at the process table, while a rank is about to exit."""


@dataclass(frozen=True)
class Intervals:
    """The pace of heartbeats, and the ages that follow from it, for a job of ``world_size`` ranks."""

    world_size: int

    @property
    def heartbeat(self) -> float:
        """The time between the heartbeats of a rank that stands still. It grows with the job, to spare the store."""
        return max(0.25, math.sqrt(self.world_size) / 64)

    @property
    def calm(self) -> float:
        """The time between the heartbeats of a rank whose steps advance."""
        return 4 * self.heartbeat

    @property
    def overdue(self) -> float:
        """The heartbeat thread waits this long for a new sample, and then reads the control message without one."""
        return self.calm + PROGRESS_CHECK

    @property
    def quick(self) -> float:
        """The time between exchanges with the store while a verdict or an exit is near."""
        return max(self.heartbeat / 8, min(self.world_size / 8000, self.heartbeat))

    @property
    def stale(self) -> float:
        """A rank that has not been heard for this long is silent, and a snapshot this old says nothing."""
        return 1.0 + self.calm + self.heartbeat

    @property
    def proof(self) -> float:
        """How long ranks must have been seen waiting at the same time before their waits prove anything."""
        return 1.0 + self.heartbeat

    @property
    def grace(self) -> float:
        """The time from a broken connection until the rank at its other end surely counts as silent."""
        return self.stale + self.heartbeat + 0.5


@dataclass(frozen=True)
class ExitBudget:
    """How long a rank that is exiting by itself stays, so that the others' verdict can include it."""

    clean: float = 1.5
    """A rank stays this long after a clean end, while no other turns out to wait for it."""
    while_awaited: float = 6.0
    """It stays this long while some rank waits, and the leader has yet to find out for whom."""
    for_nonfinite: float = 20.0
    """It stays this long if its weights are NaN, since that verdict waits until every rank has ended its training."""
    before_kill: float = 3.5
    """It stays this long when its launcher is about to kill it because another rank died."""
    after_sigterm: float = 0.25
    """Where every rank was sent SIGTERM, none may vanish before the others have looked at the process table."""
    for_other_ranks: float = 0.75
    """A Trainer call that returns waits this long for the other ranks' calls, and for the run's last reports."""
    for_threads: float = 10.0
    """The guard's threads get this long to write the last reports and stop."""


@dataclass(frozen=True)
class ShutdownBudget:
    """How long each stage of ending the job may take.

    The fields named ``*_by`` are deadlines, counted from the decision or from the last progress of a checkpoint, and
    they rise in the order of the stages. The others bound one wait within a stage.
    """

    own_error: float = 1.0
    """The error that a dead rank causes on gloo gets this long to reach the top of the stack, so that it can be
    printed.
    """
    others_quiet: float = 1.4
    """The other ranks get this long to finish printing, before the verdict is printed."""
    callback_output: float = 1.0
    """The verdict waits this long for ``on_incident``, so that it comes after what that prints."""
    callback: float = 5.0
    """``on_incident`` gets this long to return."""
    reported_by: float = 10.0
    loggers: float = 5.0
    """The loggers get this long to flush and finish their runs."""
    silent_save: float = 8.0
    """A checkpoint that is being written gets this long to move its next bytes."""
    saved_by: float = 11.5
    longest_save: float = 1800.0
    """A checkpoint that keeps advancing holds the exit for this long at most."""
    silent_peer: float = 3.0
    """A rank that is still saving, or has yet to acknowledge, gets this long for its next word."""
    silent_local_peer: float = 0.75
    """Without the store, a rank of the same host gets this long for its next word."""
    acknowledged_by: float = 12.5
    local_ranks: float = 1.5
    """The other ranks of the host get this long to exit by themselves, before they are killed."""
    exit: float = 2.0
    """Killing the workers and those ranks may take this long."""


class CpuBudget:
    """Limits the share of wall time that the leader spends on reading heartbeats, which holds its rank's GIL."""

    ROUTINE = 0.004
    """The leader reads for this share of the time while its own rank trains."""
    SUSPICION = 0.05
    """At start-up, in a phase, or when its own rank stands still."""
    ALARM = 0.75
    """It reads for this share when its own rank is blocked anyway, or another has raised the alarm."""

    def __init__(self, world_size: int) -> None:
        self._longest_gap = world_size / 20
        self._spent_at = -math.inf
        self._cost = 0.0
        self._background_then = 0.0

    def allows(self, now: float, share: float, background: float = 0.0) -> bool:
        """Whether a reading is due. A routine one also pays for the rise in ``background``, the reports' CPU time."""
        reports = background - self._background_then if share == self.ROUTINE else 0.0
        return now - self._spent_at >= min((self._cost + reports) / share, self._longest_gap)

    def spend(self, now: float, cost: float, background: float = 0.0) -> None:
        """Note a reading that used ``cost`` seconds of processor time."""
        self._spent_at = now
        self._cost = cost
        self._background_then = background


@dataclass(frozen=True)
class RecoveryBudget:
    """How long each part of a snapshot, a stop or a rescue may take."""

    round: float = 2.0
    """Every rank's thread gets this long to answer in a round, on top of a few heartbeats."""
    closing: float = 1.0
    """The thread that takes part in the rounds gets this long to end."""
    for_safe_point: float = 10.0
    """A stop waits this long for a safe point, and then writes the latest snapshot. Launchers allow 30 s in all."""
    after_sigterm: float = 120.0
    """A job that has no snapshots, and reaches no safe point, ends this long after SIGTERM."""
    meeting: float = 2.0
    """The ranks get this long to come to a safe point.

    The guard cannot see this wait, so it would put off a verdict.
    """
    longest_meeting: float = 30.0
    """The wait for a meeting doubles each time that one fails, up to this."""
    after_error: float = 1.0
    """A rank that has raised waits this long to see whether all have. If not, it leaves the last word to a verdict."""
    for_writers: float = 6.0
    """A rescue waits this long for the next sign of a rank that is writing.

    It is below ``ShutdownBudget.silent_save``.
    """
    before_verdict: float = 12.0
    """It waits this long before there is a verdict, from which the ranks of other hosts hear of the fault."""
    silent_write: float = 60.0
    """A periodic save waits this long for the next sign of a rank that is writing."""
