"""Work out which timeout is in force, and why."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lightning_collguard._internals.protocol.messages import TRAINING
from lightning_collguard._internals.utils.text import duration
from lightning_collguard.options import Options

AUTO_MULTIPLE = 10.0
AUTO_FLOOR = 120.0
LEAD = 3.0
"""The guard gives its verdict this long before torch would give up."""
_MARGIN = 2 * LEAD
_LONGEST = 86400.0 * 10000
"""What Lightning uses for no timeout. Much more would overflow torch's clock."""


@dataclass(frozen=True)
class Limit:
    """A time limit, with its reason in the user's words. ``seconds`` is ``None`` for no limit."""

    seconds: float | None
    why: str

    def __str__(self) -> str:
        return f"{'none' if self.seconds is None else duration(self.seconds)} ({self.why})"

    def is_reached(self, elapsed: float) -> bool:
        return self.seconds is not None and elapsed >= self.seconds


@dataclass(frozen=True)
class Policy:
    """The options, and what has been learnt about the job, from which every limit follows."""

    options: Options = field(default_factory=Options)
    history: Mapping[str, float] = field(default_factory=dict)
    """The longest completed run of each phase."""
    longest_partial_phase: float = 0.0
    """The longest phase that only some ranks have entered between steps."""
    proof: float = 1.5
    """How long ranks must have been seen waiting at the same time before their waits prove anything."""
    grace: float = 3.0
    """How long the cause of a failed collective gets to show itself: a lost host shows only by its silence."""

    @property
    def may_end_early(self) -> bool:
        """Return whether the guard may end the job sooner than torch would have."""
        return self.options.on_stall == "abort"

    @property
    def warn_after(self) -> float:
        """How long a standstill lasts before it is reported."""
        stall = self.options.stall_timeout
        if not self.may_end_early and isinstance(stall, float):
            return min(self.options.warn_after, stall)
        return self.options.warn_after

    def standstill(self, unguarded: float | None, phases: Iterable[str] = ()) -> Limit:
        """Return how long a standstill may last.

        Args:
            unguarded: What torch would allow; ``None`` for no limit.
            phases: What the late ranks are doing.
        """
        default = Limit(unguarded, "this wait's own timeout" if unguarded else "this wait has no timeout")
        stall = self.options.stall_timeout
        if stall is None:
            return default
        chosen = (self._auto(phases) or default) if stall == "auto" else Limit(stall, "stall_timeout")
        if not self.may_end_early and (unguarded is None or (chosen.seconds or 0) < unguarded):
            return Limit(unguarded, f'on_stall="warn": {default.why}')
        return chosen

    def before_restart(self, usual: Limit) -> Limit:
        """Return the limit in steady steps where ending the job loses almost nothing. It is ``usual`` at most."""
        longest = self.history.get(TRAINING)
        if self.options.stall_timeout is not None or not self.may_end_early or longest is None:
            return usual
        seconds = max(AUTO_MULTIPLE * longest, AUTO_FLOOR)
        why = (
            f"shortened, since the job will be restarted from a snapshot; the longest step so far took "
            f"{duration(longest)}. If it stands still at this step again, it gets its full timeout"
        )
        return Limit(seconds, why) if usual.seconds is None or seconds < usual.seconds else usual

    def longest_wait(self, unguarded: float) -> float:
        """Return the cap on a wait that progress keeps extending."""
        return max(self.options.max_wait, unguarded)

    def extended(self, unguarded: float) -> Limit:
        """Return torch's timeout for a group while ranks may be far apart."""
        seconds = max(self.longest_wait(unguarded), self.steady(unguarded).seconds or 0)
        return Limit(min(seconds + _MARGIN, _LONGEST), "open to max_wait")

    def steady(self, unguarded: float) -> Limit:
        """Return torch's timeout for a group in steady steps: a backstop that fires just after the guard."""
        limit = self.standstill(unguarded, [TRAINING])
        seconds = limit.seconds or unguarded
        why = f"just above {limit.why.replace('this wait', 'the group')}"
        if self.options.stall_timeout == "auto" and seconds < unguarded:
            seconds, why = unguarded, "just above the group's own timeout"
        widened = min(AUTO_MULTIPLE * self.longest_partial_phase, self.options.max_wait)
        if widened > seconds:
            seconds = widened
            why = f"widened for a phase of {duration(self.longest_partial_phase)} that only some ranks enter"
        return Limit(min(seconds * 1.02 + _MARGIN, _LONGEST), why)

    def steady_explicit(self, own: float) -> Limit | None:
        """Return the same for a group that was given the timeout ``own``; ``None`` where it keeps that."""
        limit = self.steady(own)
        return limit if limit.seconds is not None and limit.seconds < own else None

    def _auto(self, phases: Iterable[str]) -> Limit | None:
        known = [self.history.get(phase.split(" > ")[0]) for phase in set(phases)]
        if not known or None in known:
            return None
        longest = max(seconds for seconds in known if seconds is not None)
        if AUTO_MULTIPLE * longest < AUTO_FLOOR:
            return Limit(
                AUTO_FLOOR,
                f'stall_timeout="auto": the minimum; the longest that this phase has taken is {duration(longest)}',
            )
        why = (
            f'stall_timeout="auto": {AUTO_MULTIPLE:.0f} times the longest that this phase has taken, '
            f"{duration(longest)}"
        )
        return Limit(AUTO_MULTIPLE * longest, why)
