"""Defines what each rank tells the leader, and the leader's view of a rank.

Every time in here is an age in seconds, taken on one clock. Nothing compares timestamps across hosts.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import msgspec

from lightning_collguard._internals.utils.text import Spans

START_UP = "start-up"
FIRST_STEP = "first step"
TRAINING = "training step"
SIGNAL = "Lightning's signal handler"


class Message(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Everything that crosses the store derives from this. A subclass says ``frozen=True`` again, for type checkers.

    Messages form no cycles. Were they tracked, a large job's would set off full garbage collections on the leader.
    """


class RankState(str, Enum):
    """Says where a rank stands in its run. Reports show the values, and ``monitor/runtime.py`` has the legal moves."""

    RUNNING = "running"
    LEFT = "left"
    """The rank's Trainer call has returned, and the script goes on."""
    EXITED = "exited"
    """The rank will enter no more collectives: its process, or its process group, is ending in good order."""
    RAISED = "raised"
    """An error of its own has ended its training."""
    FAILED = "failed"
    """A collective's error has ended its training."""
    INTERRUPTED = "interrupted"
    """The rank has got Ctrl-C or SIGTERM."""


class Occupation(str, Enum):
    """Says what the training thread's stack shows it to be busy with."""

    OTHER = ""
    LOADING = "loading"
    SAVING = "saving"
    DEBUGGER = "debugger"


class ErrorFate(str, Enum):
    """Says what has become of an error."""

    PENDING = "pending"
    """The error is on its way up the stack, or in an ``except`` block. The program may yet go on."""
    CAUGHT = "caught"
    UNCAUGHT = "uncaught"
    """The process is exiting because of it."""


class ProcessState(str, Enum):
    """Lists the ways in which a process can be other than running."""

    GONE = "gone"
    STOPPED = "stopped"
    TRACED = "traced"
    """A native debugger has stopped it."""


class Wait(Message, frozen=True):
    """Describes an operation that a rank is in, and that needs other ranks."""

    op: str
    group: str
    """The group's name; ``name:backend`` where it has two backends, each of which counts its own operations."""
    members: Spans
    """Whom it needs. Empty when that cannot be seen, as in a receive from any rank."""
    age: float
    timeout: float | None
    """The limit on a standstill in this wait: its timeout with no guard. ``None`` for no limit."""
    torch_timeout: float | None = None
    """When torch itself gives up on this operation, where that is known."""
    seq: int | None = None
    """Position among the group's collectives, where the flight recorder saw it."""
    shape: str = ""
    nbytes: int | None = None
    blocked: bool = False
    """The training thread can do nothing else until this completes."""
    is_in_call: bool = True
    """The thread is inside a call that waits. Otherwise it is only asleep where torch may wait, as in backward."""
    error_after: float | None = None
    """The age at which torch would raise with no guard. It is set only where the program may outlive that error.

    That is so for a timeout given to ``new_group`` or to the call, and for an operation that is in flight while the
    training thread does something else.
    """
    on_device: bool = False
    """The operation runs on a GPU."""


class Progress(Message, frozen=True):
    """Says how far a rank is with a piece of work. The field names appear in reports."""

    name: str
    done: float
    total: float | None
    elapsed: float
    rate: float
    unit: str = ""
    between_steps: bool = False
    """The work is a user's phase, entered when the other ranks' timeouts may have been tight."""

    @property
    def eta(self) -> float | None:
        return max(self.total - self.done, 0) / self.rate if self.total and self.rate > 0 else None


class Failure(Message, frozen=True):
    """Describes an error on a rank's training thread."""

    summary: str
    frames: tuple[str, ...] = ()
    traceback: str = ""
    fate: ErrorFate = ErrorFate.PENDING
    from_collective: bool = False


class ProcessId(Message, frozen=True):
    """Identifies a rank's process, even after its pid has been reused."""

    rank: int
    pid: int
    started: float
    attempt: int = 0


class ProcessStatus(Message, frozen=True):
    """Holds what the process table says about a rank on the same host that is not running."""

    rank: int
    pid: int
    state: ProcessState
    exit_code: int | None = None
    oom_kills: int = 0
    """Processes that the kernel has killed for memory on this host since the job began."""


class NonFinite(Message, frozen=True):
    """Says what a rank has found of weights that were finite, and no longer are."""

    tensor: str = ""
    """The name of the first such parameter."""
    count: int = 0
    found_at: int = 0
    finite_at: int = 0
    """The steps of the check that found them, and of the check before."""
    bad_loss: tuple[int, str] | None = None
    """The step and the batch at which this rank's loss first went bad."""
    has_lasted: bool = False
    has_ended: bool = False
    """Training is over. Every rank then sends this message, with a ``count`` of 0 if its weights are finite."""
    is_fatal: bool = False
    """``Recovery`` holds the last good state."""


class Heartbeat(Message, frozen=True):
    """Says what a rank is doing. It is sent a few times a second."""

    rank: int
    host: str = ""
    pid: int = 0
    attempt: int = 0
    """How many processes have held this rank; a launcher's restart adds one."""
    count: int = 0
    """This count makes each heartbeat differ from the last."""
    run: int = 0
    """How many Trainer calls and Fabric launches it has begun."""
    in_trainer: bool = False
    """The latest of those is a Trainer call that has not returned."""
    state: RankState = RankState.RUNNING
    phase: str = START_UP
    step: int = 0
    """The step as the user counts it, from the start of training."""
    steps: int = 0
    """How many steps this process has done."""
    earlier_steps: int = 0
    """How many of those belong to earlier Trainer calls. Ranks may differ in this."""
    batches: int = 0
    """How many batches it has fetched, without those of earlier Trainer calls."""
    data_exhausted: bool = False
    """The rank has reached the end of its data, and taken no step since."""
    idle_seconds: float = 0.0
    """Time since this rank's last progress or change of state."""
    steady: bool = False
    """The rank has completed a step since its timeouts were last extended."""
    is_cheap_to_end: bool = False
    """The rank is in steady steps, its state is in a snapshot, and a launcher is sure to restart the job."""
    nonfinite: NonFinite | None = None
    strategy_timeout: float = 0.0
    rss: int = 0
    resumed: str | None = None
    """Where this run started from; ``None`` while that is not known."""
    timings_version: int = 0
    """This number changes when the rank has sent new :class:`RankTimings`."""
    fingerprints_version: int = 0
    """This number changes when the rank has sent new ``Fingerprints``."""
    answered: int = 0
    """The last request for :class:`Evidence` that it has met."""
    progress: Progress | None = None
    wait: Wait | None = None
    entered: dict[str, int] = {}
    """The last collective that it entered, per group. Filled in only while it stands still."""
    other_threads: bool = False
    """The rank has a second thread that could call a collective. Filled in only while it stands still."""
    frames: tuple[str, ...] = ()
    """The user's own frames, innermost first."""
    occupation: Occupation = Occupation.OTHER
    failure: Failure | None = None
    """Why it is ``RAISED`` or ``FAILED``. In other states, an error that it is handling or has just caught."""
    kill_pending: bool = False
    """The launcher is about to kill this rank because another rank died."""
    disconnecting: bool = False
    """The rank is closing its connection to the store. From rank 0, this means that the store is about to go."""
    ranks_on_host: int = 0
    local_processes: tuple[ProcessStatus, ...] = ()
    """Ranks on its host that are not running."""

    @property
    def alarming(self) -> bool:
        """Whether the leader should read this now, even if its own rank has not been held up."""
        return self.state is not RankState.RUNNING or bool(self.local_processes)


class Site(Message, frozen=True):
    """Describes a collective as called from one place."""

    op: str
    shape: str = ""
    nbytes: int | None = None
    key: str = ""
    """A digest of the whole stack."""
    frames: tuple[str, ...] = ()
    via: str = ""
    """What the user's code called. Empty for the routine collectives of DDP, FSDP and the Trainer."""
    conditional: bool = False
    """The call sits under a test of the rank."""
    routine: str = ""
    """Which of the routine collectives it is, if that is known."""
    by_trainer: bool = False
    """The Trainer's loop made the call, so that the user's innermost line is only that of ``fit()``."""
    second_thread: bool = False
    """A thread other than the training thread made the call."""
    blocks: tuple[str, ...] = ()
    """Where each of the user's loops and ``with`` blocks around the call begins, innermost first."""
    passed_loops: tuple[str, ...] = ()
    """Where each loop begins that leads to the call: a rank that leaves one of them gets here."""
    in_optimizer: tuple[str, ...] = ()
    """These frames of an optimizer's ``step()`` lead to the call, as through its closure. The outermost is first."""

    @property
    def name(self) -> str:
        """What users know the call as; empty if there is only the operation."""
        return self.via or self.routine


class Trace(Message, frozen=True):
    """Lists a rank's latest collectives on one group."""

    last: int
    sites: tuple[int, ...]
    """Indices into the evidence's sites; the final one is collective number ``last``."""


class TrainerState(Message, frozen=True):
    """Says where a rank's Trainer stands, as part of its :class:`Evidence`."""

    epoch: int = 0
    should_stop: bool = False
    synced_keys: tuple[str, ...] = ()
    """A description of each key that the rank has logged so far, and that is reduced across ranks."""
    last_batch: bool = False
    """The rank has fetched the last batch of the epoch."""
    missing_monitors: tuple[str, ...] = ()
    """The keys that its callbacks monitor, and that it has not logged."""


class Evidence(Message, frozen=True):
    """Holds stacks and histories, which cost too much for every heartbeat. The leader asks for them."""

    request: int = 0
    stack: tuple[str, ...] = ()
    worker: int | None = None
    """The loader worker that the training thread waits for."""
    worker_frames: tuple[str, ...] = ()
    current_call: Site | None = None
    """The call that the training thread is in."""
    sites: tuple[Site, ...] = ()
    traces: dict[str, Trace] = {}
    partial: bool = False
    """Call sites that take seconds to read were left out."""
    setup: dict[str, str] = {}
    """The settings and loader lengths that decide which collectives this rank calls."""
    trainer: TrainerState | None = None
    logged_key: str = ""
    """The key of ``self.log`` that ``current_call`` reduces."""
    list_states: dict[str, int] = {}
    """The lengths of the lists of a metric that ``current_call`` gathers one tensor at a time."""

    def history(self, group: str) -> dict[int, Site]:
        """Return the rank's latest collectives on ``group``, by sequence number."""
        trace = self.traces.get(group)
        if trace is None:
            return {}
        first = trace.last - len(trace.sites) + 1
        return {first + offset: self.sites[index] for offset, index in enumerate(trace.sites)}


class Timing(Message, frozen=True):
    """Sums up one rank's runs of one phase."""

    count: int = 0
    total: float = 0.0
    longest: float = 0.0
    last: float = 0.0
    between_steps: bool = False
    note: str = ""
    """What to tell the user about the last run."""


class StepTimes(Message, frozen=True):
    """Says where the time of a rank's steps has gone."""

    upto: int = 0
    rows: str = ""
    """The last sampled steps before number ``upto``, packed."""
    means: tuple[float, ...] = ()
    """The mean seconds of a step by section, over the whole run."""
    stepping: float = 0.0
    """Time spent in steps, out of ``wall``."""
    wall: float = 0.0


class TimeUse(str, Enum):
    """Lists what time is spent on. The values appear in reports."""

    TRAINING = "training"
    START_UP = "start_up"
    FAST_FORWARD = "fast_forward"
    SAVES = "saves"
    VALIDATION = "validation"
    PHASES = "phases"
    STRAGGLERS = "stragglers"
    HANGS = "hangs"
    REDONE = "redone"
    DOWNTIME = "downtime"
    OTHER = "other"
    WAITING = "waiting"
    """One rank's time in a barrier. It is drawn in timelines, and the job's time counts as what it waited for."""


class Span(Message, frozen=True, array_like=True):
    """Marks a stretch of time, in seconds since the ranks met."""

    use: TimeUse
    start: float
    end: float


class TimeSpent(Message, frozen=True):
    """Says what a rank has spent its time on, other than training. Times count from when the ranks met."""

    use: TimeUse = TimeUse.START_UP
    """What it is doing now, which the totals and the spans do not include yet."""
    since: float = 0.0
    totals: dict[TimeUse, float] = {}
    spans: tuple[Span, ...] = ()
    """The longest stretches that were not training."""
    saves: int = 0


class RankTimings(Message, frozen=True):
    """Holds a rank's phase and step times. They change slowly, and are sent only when they have."""

    phases: dict[str, Timing] = {}
    step_times: StepTimes | None = None
    time_spent: TimeSpent | None = None


@dataclass(frozen=True)
class RankView:
    """Shows one rank as the judge sees it: its last heartbeat, how old that is, and what else is known."""

    heartbeat: Heartbeat
    age: float = 0.0
    """Time since the heartbeat arrived."""
    fresh: bool = True
    heard: bool = True
    """``False`` when there is no heartbeat at all, and ``heartbeat`` is a blank."""
    process: ProcessStatus | None = None
    """What another rank on its host has seen of its process, if that is not running."""
    evidence: Evidence | None = None

    @property
    def rank(self) -> int:
        return self.heartbeat.rank

    @property
    def state(self) -> RankState:
        return self.heartbeat.state

    @property
    def running(self) -> bool:
        return self.heartbeat.state is RankState.RUNNING

    @property
    def gone(self) -> bool:
        return self.process is not None and self.process.state is ProcessState.GONE

    @property
    def frozen(self) -> bool:
        return self.process is not None and self.process.state is ProcessState.STOPPED

    @property
    def exit_code(self) -> int | None:
        return self.process.exit_code if self.process else None

    @property
    def finished(self) -> bool:
        """Whether it ended in good order, and will enter no more collectives."""
        exited_unheard = (not self.heard or self.state is RankState.LEFT) and self.exit_code == 0
        return self.state is RankState.EXITED or exited_unheard

    @property
    def wait(self) -> Wait | None:
        """The rank's wait, if that is current or has ended in an error."""
        wait = self.heartbeat.wait
        if self.state is RankState.FAILED:
            return wait
        if wait and self.gone and wait.torch_timeout and wait.age + self.age >= wait.torch_timeout:
            return wait  # NCCL's watchdog killed it for waiting
        return wait if self.fresh and self.process is None else None

    @property
    def gave_up(self) -> bool:
        """Whether its wait ended in an error from torch."""
        return self.state is RankState.FAILED or (self.gone and self.wait is not None)

    @property
    def idle_seconds(self) -> float:
        """Time without progress. Someone at a debugger's prompt is not stuck."""
        traced = self.process is not None and self.process.state is ProcessState.TRACED
        if traced or (self.fresh and self.heartbeat.occupation is Occupation.DEBUGGER):
            return 0.0
        return self.heartbeat.idle_seconds + (0.0 if self.fresh else self.age)
