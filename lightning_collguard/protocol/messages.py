"""What ranks tell each other, and what the judge makes of it.

Every time in here is an age in seconds, taken on one clock. Nothing compares timestamps across hosts.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lightning_collguard.utils.text import Spans

State = Literal["running", "left", "exited", "raised", "failed", "interrupted"]
"""``left``: its Trainer call has returned. ``failed``: a collective raised. ``raised``: anything else did."""

START_UP = "start-up"
FIRST_STEP = "first step"
TRAINING = "training step"
SIGNAL = "Lightning's signal handler"


@dataclass(frozen=True)
class Wait:
    """An operation that a rank is in, and that needs other ranks."""

    op: str
    group: str
    members: Spans
    """Whom it needs. Empty when that cannot be seen, as in a receive from any rank."""
    age: float
    timeout: float | None
    """What the wait would have had unguarded; ``None`` for no limit."""
    cap: float | None = None
    """When torch itself gives up on this operation."""
    seq: int | None = None
    """Position among the group's collectives, where the flight recorder saw it."""
    shape: str = ""
    nbytes: int | None = None
    blocked: bool = False
    """The rank can do nothing else until this completes."""


@dataclass(frozen=True)
class Progress:
    """How far a rank is with a piece of work."""

    name: str
    done: float
    total: float | None
    elapsed: float
    rate: float
    unit: str = ""
    between_steps: bool = False
    """A user's phase, entered when the peers' timeouts may have been closed."""

    @property
    def eta(self) -> float | None:
        return max(self.total - self.done, 0) / self.rate if self.total and self.rate > 0 else None


@dataclass(frozen=True)
class Failure:
    summary: str
    frames: tuple[str, ...] = ()
    traceback: str = ""


@dataclass(frozen=True)
class ProcessStatus:
    """What the process table says about a peer on the same host."""

    rank: int
    pid: int
    status: Literal["gone", "stopped", "traced"]
    exit_code: int | None = None
    oom_kills: int = 0
    """Processes that the kernel has killed for memory here since the job began."""


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    host: str = ""
    pid: int = 0
    attempt: int = 0
    count: int = 0
    run: int = 0
    """How many Trainer calls it has begun."""
    state: State = "running"
    phase: str = START_UP
    step: int = 0
    steps: int = 0
    """How many this process has done, where ``step`` counts from the start of training."""
    batches: int = 0
    data_exhausted: bool = False
    """It has reached the end of its data, and taken no step since."""
    idle_seconds: float = 0.0
    """Time since this rank's last progress, or since it raised or failed."""
    steady: bool = False
    """It has completed a step since its timeouts last opened."""
    timeout: float = 0.0
    """The strategy's."""
    rss: int = 0
    resumed: str | None = None
    """Where this run started from; ``None`` while that is not known."""
    timings: int = 0
    """The version of its :class:`RankTimings`."""
    answered: int = 0
    """The last request for a :class:`Evidence` that it has met."""
    progress: Progress | None = None
    wait: Wait | None = None
    entered: Mapping[str, int] = field(default_factory=dict)
    """The last collective that it entered, per group. Filled in only while it stands still."""
    frames: tuple[str, ...] = ()
    """The user's own frames, innermost first."""
    activity: Literal["", "loading", "saving", "debugger"] = ""
    failure: Failure | None = None
    """Why it is ``raised`` or ``failed``; while it is ``running``, a new exception that it is handling."""
    doomed: bool = False
    """Its launcher is about to kill it because a peer died."""
    parting: bool = False
    """It is closing its connection to the store; from rank 0, the store itself is about to go."""
    process_statuses: tuple[ProcessStatus, ...] = ()

    @property
    def alarming(self) -> bool:
        """The judge should read this now, whether or not its own rank has been held up."""
        return self.state != "running" or bool(self.process_statuses)


@dataclass(frozen=True)
class Site:
    """A collective as called from one place."""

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


@dataclass(frozen=True)
class Trace:
    """A rank's latest collectives on one group."""

    last: int
    sites: tuple[int, ...]
    """Indices into the dossier's sites; the final one is collective number ``last``."""


@dataclass(frozen=True)
class Evidence:
    """Evidence that is too dear for every beat. The judge asks for it."""

    request: int = 0
    stack: tuple[str, ...] = ()
    worker: int | None = None
    worker_frames: tuple[str, ...] = ()
    here: Site | None = None
    """The call that the training thread is in."""
    sites: tuple[Site, ...] = ()
    traces: Mapping[str, Trace] = field(default_factory=dict)
    partial: bool = False
    """Call sites that take seconds to read were left out."""

    def history(self, group: str) -> dict[int, Site]:
        trace = self.traces.get(group)
        if trace is None:
            return {}
        first = trace.last - len(trace.sites) + 1
        return {first + offset: self.sites[index] for offset, index in enumerate(trace.sites)}


@dataclass(frozen=True)
class Timing:
    """One rank's runs of one phase."""

    count: int = 0
    total: float = 0.0
    longest: float = 0.0
    last: float = 0.0
    between_steps: bool = False
    note: str = ""
    """What to tell the user about the last run."""


@dataclass(frozen=True)
class StepTimes:
    """Where a rank's steps have gone."""

    upto: int = 0
    rows: str = ""
    """The last steps before number ``upto``, packed."""
    means: tuple[float, ...] = ()
    """Seconds per step by section, over the whole run."""
    stepping: float = 0.0
    """Time spent in steps, out of ``wall``."""
    wall: float = 0.0


@dataclass(frozen=True)
class RankTimings:
    """What changes slowly on a rank. It is sent only when it has changed."""

    phases: Mapping[str, Timing] = field(default_factory=dict)
    step_times: StepTimes | None = None


@dataclass(frozen=True)
class RankView:
    """One rank as the judge sees it."""

    heartbeat: Heartbeat
    age: float = 0.0
    """Time since the beat arrived."""
    fresh: bool = True
    heard: bool = True
    """``False`` when there is no beat at all, and ``heartbeat`` is a blank."""
    process_status: ProcessStatus | None = None
    evidence: Evidence | None = None

    @property
    def rank(self) -> int:
        return self.heartbeat.rank

    @property
    def gone(self) -> bool:
        return self.process_status is not None and self.process_status.status == "gone"

    @property
    def frozen(self) -> bool:
        return self.process_status is not None and self.process_status.status == "stopped"

    @property
    def finished(self) -> bool:
        """It ended in good order, and will enter no more collectives."""
        unheard = not self.heard and self.process_status is not None and self.process_status.exit_code == 0
        return self.heartbeat.state == "exited" or (self.heartbeat.state == "left" and self.gone) or unheard

    @property
    def wait(self) -> Wait | None:
        """Its wait, where that is current or ended in an error."""
        heartbeat = self.heartbeat
        if heartbeat.state == "failed":
            return heartbeat.wait
        if heartbeat.wait and self.gone and heartbeat.wait.cap and heartbeat.wait.age + self.age >= heartbeat.wait.cap:
            return heartbeat.wait  # NCCL's watchdog killed it for waiting
        return heartbeat.wait if self.fresh and self.process_status is None else None

    @property
    def gave_up(self) -> bool:
        return self.heartbeat.state == "failed" or (self.gone and self.wait is not None)

    @property
    def idle_seconds(self) -> float:
        """Time without progress. Someone at a debugger's prompt is not stuck."""
        traced = self.process_status is not None and self.process_status.status == "traced"
        if traced or (self.fresh and self.heartbeat.activity == "debugger"):
            return 0.0
        return self.heartbeat.idle_seconds + (0.0 if self.fresh else self.age)


@dataclass(frozen=True)
class Verdict:
    kind: Literal["stalled", "diverged", "raised", "dead", "transport"]
    culprits: tuple[int, ...]
    fatal: bool
    headline: str
    summary: str
    advice: str
    limit: str = ""
    """The timeout in force, and why."""
    sites: Mapping[int, Site] = field(default_factory=dict)
    """Per rank, the collective at which the histories first differ."""
    traceback: str = ""
