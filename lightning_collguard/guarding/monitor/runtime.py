"""Holds a rank's state, and other fields that its threads share. Each is replaced whole, so readers take no lock."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lightning_collguard._internals.compat.flight_recorder import Frame
from lightning_collguard._internals.protocol.control import NO_LEADER, ControlMessage
from lightning_collguard._internals.protocol.messages import (
    TRAINING,
    ErrorFate,
    Evidence,
    Failure,
    Heartbeat,
    RankState,
    RankTimings,
)
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.drift.fingerprints import Fingerprints
from lightning_collguard.drift.probe import DriftProbe
from lightning_collguard.guarding.monitor.shutdown import Rescuer, Shutdown
from lightning_collguard.guarding.probes.activity import Activity
from lightning_collguard.guarding.probes.collectives import Counts
from lightning_collguard.guarding.probes.nonfinite import NonFiniteProbe, StepAndBatch
from lightning_collguard.guarding.probes.processes import LocalRanks
from lightning_collguard.guarding.timeouts import Timeouts
from lightning_collguard.options import Options
from lightning_collguard.timing import Intervals, ShutdownBudget

_ENDS = frozenset({RankState.EXITED, RankState.RAISED, RankState.FAILED, RankState.INTERRUPTED})
_AFTER_A_CATCH = frozenset({RankState.RUNNING, RankState.LEFT})

LEGAL_MOVES: dict[RankState, frozenset[RankState]] = {
    RankState.RUNNING: _ENDS | {RankState.LEFT},
    RankState.LEFT: _ENDS | {RankState.RUNNING},
    # What follows from an error, such as a second error or the launcher's SIGTERM, must not hide it.
    RankState.RAISED: _AFTER_A_CATCH,
    RankState.FAILED: _AFTER_A_CATCH,
    RankState.INTERRUPTED: _AFTER_A_CATCH,
    RankState.EXITED: frozenset(),
}
"""The states that may follow each state. Nothing follows an error that was not caught."""


@dataclass(frozen=True)
class Status:
    """Holds a state, with the error that led to it."""

    state: RankState = RankState.RUNNING
    failure: Failure | None = None
    printed: bool = True
    """Python has printed the error's traceback."""

    @property
    def uncaught(self) -> bool:
        return self.failure is not None and self.failure.fate is ErrorFate.UNCAUGHT


class StateMachine:
    """Holds a rank's :class:`Status`. Any thread may move it."""

    def __init__(self) -> None:
        self.status = Status()
        self._lock = threading.RLock()

    @property
    def state(self) -> RankState:
        return self.status.state

    def move(self, to: Status, *, only_from: Status | None = None) -> bool:
        """Change the status if that is legal, and return whether it was. Staying in a state is legal.

        Args:
            to: The new status.
            only_from: Move only if no other thread has since this status was read.
        """
        with self._lock:
            old = self.status
            if only_from is not None and old is not only_from:
                return False
            if to.state is not old.state and (old.uncaught or to.state not in LEGAL_MOVES[old.state]):
                return False
            self.status = to
            return True


@dataclass(frozen=True)
class Sample:
    """Holds what the sampling thread saw of this rank at one moment."""

    heartbeat: Heartbeat
    timings: RankTimings | None = None
    evidence: Evidence | None = None
    awake: bool = True
    """The process has not just been suspended, so the ages of other ranks' heartbeats can be trusted."""
    device_counts: Counts = field(default_factory=dict)
    fingerprints: Fingerprints | None = None


@dataclass
class StoreIdentity:
    """Holds what a process remembers of one store between its Trainer calls."""

    attempt: int | None = None
    """How many processes have held this rank. The heartbeat thread gets it from the store, once."""
    heartbeats: int = 0
    runs: int = 0


@dataclass
class Connection:
    """Holds what has come through the store. The heartbeat thread writes every field."""

    heard_at: float
    """When the control message last changed."""
    exchanged_at: float
    """When the store last answered."""
    control: ControlMessage = field(default_factory=ControlMessage)
    rank_0: tuple[Heartbeat, float] | None = None
    """Rank 0's last heartbeat, and when it came."""
    lost: str | None = None
    """Why the connection has ended."""
    server_has_gone: bool = False
    """Nothing listens at the store's address any more, though its host answers."""


class Runtime:
    """Holds one rank's shared state. It starts no thread, and needs no process group.

    Args:
        rank: This rank.
        world_size: The number of ranks.
        clock: Returns the time in seconds.
        timeouts: The process groups' timeouts.
    """

    def __init__(
        self, rank: int, world_size: int, clock: Callable[[], float] = time.monotonic, timeouts: Timeouts | None = None
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.clock = clock
        self.intervals = Intervals(world_size)
        self.timeouts = timeouts or Timeouts()
        self.activity = Activity(self.timeouts)
        self.drift = DriftProbe(self.activity, world_size)
        self.nonfinite = NonFiniteProbe(self._place)
        self.machine = StateMachine()
        self.local_ranks = LocalRanks(rank)
        self.shutdown = Shutdown(ShutdownBudget(), clock)
        self.connection = Connection(heard_at=clock(), exchanged_at=clock())

        self.sample: Sample | None = None
        """The sampling thread writes this; ``None`` once that has failed."""
        self.options = Options()
        """The training thread writes this, and ``identity``, ``in_trainer`` and ``disconnecting``."""
        self.identity = StoreIdentity()
        self.in_trainer = False
        self.disconnecting = False
        self.kill_pending = False
        """The launcher is about to kill this rank. Whichever thread hears of that writes this."""
        self.hurry_until = 0.0
        self._readings_before_news = 0
        self.raised_at: Sequence[Frame] = ()
        """The stack of the latest error."""
        self.rescuer: Rescuer | None = None
        """``Recovery`` sets this, on the training thread."""

        self.wake_sampling = threading.Event()
        self.wake_heartbeat = threading.Event()

    @property
    def policy(self) -> Policy:
        """The options, with what the leader has sent of the job's history."""
        control, intervals = self.connection.control, self.intervals
        history = {} if control.longest_step is None else {TRAINING: control.longest_step}
        return Policy(self.options, history, control.longest_partial_phase, intervals.proof, intervals.grace)

    @property
    def cut_off(self) -> bool:
        """Whether word from the leader has stopped."""
        connection, stale, now = self.connection, self.intervals.stale, self.clock()
        # A silent leader is replaced within two stale periods, unless it has decided to end the job.
        leader_silent = now - connection.heard_at > 4 * stale and not connection.control.fatal_incident
        return connection.lost is not None or now - connection.exchanged_at > stale or leader_silent

    @property
    def is_idle(self) -> bool:
        """Whether no rank is running and no verdict is to come, as far as can be known since this rank's last news."""
        control = self.connection.control
        if self._awaits_verdict():
            return False
        if self.connection.lost is not None:
            return True
        if control.leader == NO_LEADER:
            return control.idle
        # The leader's reading that was under way may have used a heartbeat from before the news.
        return control.idle and control.readings >= self._readings_before_news + 2

    @property
    def failed_call(self) -> Sequence[Frame]:
        """The stack of the collective that has failed on this rank, if one has. The thread has left it since."""
        return self.raised_at if self.machine.state is RankState.FAILED else ()

    def wake(self, hurry: float = 0.0) -> None:
        """Have a heartbeat sent now. ``hurry`` is for news, and keeps the quickest pace for that many seconds."""
        if hurry:
            self._readings_before_news = self.connection.control.readings
            self.hurry_until = self.clock() + hurry
        self.wake_sampling.set()

    def _awaits_verdict(self) -> bool:
        """Whether a collective has failed on this rank so recently that nobody may have judged that yet."""
        if self.machine.state is not RankState.FAILED or (sample := self.sample) is None:
            return False
        heartbeat = sample.heartbeat
        return heartbeat.state is not RankState.FAILED or heartbeat.idle_seconds <= self.intervals.grace + 1

    def _place(self) -> StepAndBatch:
        batch = max(self.activity.batches - self.activity.earlier_batches - 1, 0)
        return StepAndBatch(self.activity.global_step(), f"batch {batch} of this process (counted from 0)")
