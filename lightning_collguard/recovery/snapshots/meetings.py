"""Makes sure that all ranks stand at the same safe point before any of them begins a save.

A save may call collectives. If a rank that is elsewhere paired them with its own, a healthy job would break.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.utils.threads import result_within
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.recovery.job import Ranks
from lightning_collguard.recovery.votes import Votes
from lightning_collguard.timing import RecoveryBudget

_BUDGET = RecoveryBudget()


class Report(msgspec.Struct, omit_defaults=True):
    """Holds what a rank tells the others in a save. Combined, each field has the largest of their values."""

    problem: str = ""
    """Why the state must not be saved, or could not be."""
    not_yet: bool = False
    """This is no safe point after all, but the next may be."""
    is_writing: bool = False
    has_no_free_buffer: bool = False
    gradients: int = 0
    minus_gradients: int = 0
    """A checksum of the pending gradients, and its negative. They still match once combined if all ranks agree."""
    needs_gradients: bool = False
    size: int = 0
    """The bytes of the rank's snapshot."""
    must_grow: bool = False
    cannot_hold: str = ""
    """Why the state cannot be held in memory, now or later."""
    noisy_hook: str = ""
    """A save hook that has printed, or written a file."""
    nonfinite: int = 0
    """How many tensors have values that are not finite. Combined, it is the sum."""
    ends_epochs_apart: bool = False
    pause: float = 0.0
    """The seconds that the last validation or epoch end took."""
    spare_seconds: float = 0.0
    """How much longer snapshots may hold training up, as rank 0 counts."""
    written: tuple[int, str] = (0, "")
    """The step and the path of the last checkpoint that was written."""


def combine(reports: Sequence[Report]) -> Report:
    """Return one report that stands for all of ``reports``."""
    largest = Report(*map(max, zip(*map(msgspec.structs.astuple, reports), strict=True)))
    return msgspec.structs.replace(largest, nonfinite=sum(report.nonfinite for report in reports))


class Meetings:
    """Exchanges reports among the ranks, on the training thread.

    Args:
        attempt: The name of this attempt.
        ranks: The job's.
        is_over: Says whether the job is ending, so that the other ranks need not be waited for.
    """

    def __init__(self, attempt: str, ranks: Ranks, is_over: Callable[[], bool]) -> None:
        self.failures = 0
        """How many meetings in a row this rank has waited for in vain."""
        self.retry_at = 0.0
        """This rank waits for no meeting until this ``time.time()``, since the ranks' steps may never match."""
        self._ranks = ranks
        self._is_over = is_over
        self._votes = Votes(f"{attempt}/meetings", ranks.size)
        self._patience = _BUDGET.meeting
        self._held: Counter[str] = Counter()

    def by_collective(self, report: Report) -> Report:
        """Return the combined reports, where every rank is known to come. The guard can see this wait."""
        return combine(self._ranks.gather(report))

    def at(self, place: str, report: Report, patience: float | None = None) -> Report | None:
        """Return the combined reports of the ranks at ``place``; ``None`` on all if some rank did not come in time."""
        if patience is not None:
            return self._vote(place, report, patience)
        started = time.time()
        combined = self._vote(place, report, self._patience if started >= self.retry_at else 0.0)
        if combined is not None:
            self.failures = 0
        elif time.time() - started >= self._patience:
            self.retry_at = time.time() + _BUDGET.for_safe_point * (2**self.failures - 1)
            self.failures += 1
            self._patience = min(2 * self._patience, _BUDGET.longest_meeting)
        return combined

    def _vote(self, place: str, report: Report, patience: float) -> Report | None:
        if self._ranks.size == 1:
            return report
        self._held[place] += 1
        question, deadline = f"{place}/{self._held[place]}", time.monotonic() + patience
        if len(self._held) > 8:  # the loop does not come back to earlier places
            del self._held[next(iter(self._held))]

        def gives_up() -> bool:
            return time.monotonic() >= deadline or self._is_over()

        def vote() -> Report | None:
            with suppress(RuntimeError, ValueError):  # the store has gone with its host, which the guard reports
                return self._votes.decide(process_groups.default_store(), question, report, combine, gives_up)
            return None

        # On a thread, since no timeout holds on a store whose host has stopped.
        return result_within(Worker("background").submit(vote), patience + _BUDGET.longest_meeting / 3)
