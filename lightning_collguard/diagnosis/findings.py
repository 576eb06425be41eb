"""Define what a rule finds, and the verdict that the judge makes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from lightning_collguard._internals.protocol.messages import Site
from lightning_collguard.diagnosis.limits import Limit


class VerdictKind(str, Enum):
    """The kinds of verdict. The values appear in reports."""

    STALLED = "stalled"
    DIVERGED = "diverged"
    RAISED = "raised"
    DEAD = "dead"
    TRANSPORT = "transport"
    DRIFTED = "drifted"
    NONFINITE = "nonfinite"


class Certainty(Enum):
    """How sure a rule is that the job cannot finish."""

    SUSPECTED = "suspected"
    """The job may only be slow. It is reported after ``warn_after``."""
    LIKELY = "likely"
    """Something is wrong, but the job could still go on. It is reported at once."""
    PROVED = "proved"
    """The job cannot finish, and every assumption of that was checked."""


@dataclass(frozen=True)
class Finding:
    """What is wrong, in words. It says nothing of what to do about it: ``judge.decide`` does."""

    kind: VerdictKind
    culprits: tuple[int, ...]
    headline: str
    summary: str
    advice: str
    certainty: Certainty = Certainty.SUSPECTED
    standstill: float = 0.0
    limit: Limit | None = None
    """The timeout in force, and why."""
    out_of_time: bool = False
    """The time limit is reached, or the launcher is about to kill the job."""
    sites: Mapping[int, Site] = field(default_factory=dict)
    """The collective at which the histories first differ, by rank."""
    traceback: str = ""
    nonfinite: Mapping[str, object] | None = None
    """The first tensor that is not finite, and where a loss first went bad."""


@dataclass(frozen=True)
class Verdict:
    """A finding that is to be reported now."""

    finding: Finding
    fatal: bool
    """The job is to be ended."""

    @property
    def kind(self) -> VerdictKind:
        return self.finding.kind

    @property
    def culprits(self) -> tuple[int, ...]:
        return self.finding.culprits
