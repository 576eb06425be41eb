"""Decides when this attempt's record is written, and when the loggers get a summary of the run across its restarts."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

import psutil

from lightning_collguard._internals.protocol.messages import RankTimings, RankView
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.threads import all_of, result_within, run_in_background
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.guarding.leader.attempt import AttemptTracker
from lightning_collguard.guarding.probes.time_ledger import TimeLedger
from lightning_collguard.report.files import Json
from lightning_collguard.report.loggers.writer import MetricsWriter
from lightning_collguard.report.run import record, summary, tables
from lightning_collguard.report.run.record import AttemptRecord, PlainEnding
from lightning_collguard.report.run.summary import RunSummary
from lightning_collguard.stragglers.windows import Slowness
from lightning_collguard.timing import WRITE

_WARNING = "cannot keep the record of this attempt"
_WRITE_SHARE = 0.005
"""The record is rewritten whenever the attempt has grown by this share, which is then the most that a kill hides."""
_SHORTEST_WRITE_GAP = 0.4
_LONGEST_WRITE_GAP = 30.0
_MIN_SILENCE = 15.0
_SCALARS_EVERY = 60.0
_FIRST_TABLES_GAP = 60.0
_LONGEST_TABLES_GAP = 1800.0
_MAX_DISAGREEMENT = 2.0
"""Two readings of the process's age may differ by this much."""

_age_claimed_by: int | None = None


class RunReporter:
    """Writes this attempt's record, and logs the run's summary.

    Any thread may call it. No method blocks or raises, but for :meth:`current_run`, whose wait is bounded.

    Args:
        ledger: This rank's.
        rank: This rank.
        history: The path of ``history.json``, beside which the records lie.
        write: Queues a function on the thread that writes reports.
        metrics: Returns the current writer to the user's loggers.
    """

    def __init__(
        self,
        ledger: TimeLedger,
        rank: int,
        history: str,
        write: Callable[[Callable[[], None]], Future[None]],
        metrics: Callable[[], MetricsWriter],
    ) -> None:
        self.attempt_id = ""
        """The first leader makes it up, and every other rank gets it from the control message."""
        self._tracker = AttemptTracker(ledger, rank, _claim_process_age())
        self._ledger = ledger
        self._rank = rank
        self._folder = record.folder_beside(history)
        self._queue_write = write
        self._metrics = metrics
        self._lock = threading.Lock()
        self._latest: AttemptRecord | None = None
        self._writing: Future[None] = all_of([])
        self._earlier: Future[list[AttemptRecord]] | None = None
        self._scalars_due = self._tables_due = _SCALARS_EVERY
        self._tables_gap = _FIRST_TABLES_GAP

    def adopt(self, attempt_id: str) -> None:
        """Take the leader's id. Rank 0 keeps its own, since the leader's may be that of rank 0's last Trainer call."""
        if self._rank != 0:
            self.attempt_id = attempt_id

    def lead(self) -> str:
        """Return the attempt's id, and make one up if no leader has."""
        self.attempt_id = self.attempt_id or f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"
        return self.attempt_id

    def follow(self, job: JobView, timings: Mapping[int, RankTimings], slowness: Slowness) -> None:
        """Take in one of the leader's readings, and write and log if that is due."""
        with warn_on_error(_WARNING), self._lock:
            self.lead()
            self._tracker.follow(job, timings, slowness)
            latest, elapsed = self._latest, self._ledger.elapsed
            gap = min(max(_WRITE_SHARE * elapsed, _SHORTEST_WRITE_GAP), _LONGEST_WRITE_GAP)
            due = latest is None or (elapsed - latest.seconds >= gap and self._writing.done())
            if due or (latest and latest.ending != self._tracker.ending):
                self._write()
            if elapsed >= self._scalars_due and self._ledger.steps and self._tracker.ending is None:
                self._scalars_due = elapsed + _SCALARS_EVERY
                self.log(with_tables=elapsed >= self._tables_due)

    def end_with(self, name: str, incident: Json, ranks: Sequence[RankView]) -> Future[None]:
        """Record the fatal incident that is filed under ``name``."""
        with warn_on_error(_WARNING), self._lock:
            if self.attempt_id:
                self._tracker.end_with(name, incident, ranks)
                self._write()
        return self._writing

    def close(self) -> Future[None]:
        """Write the record as the attempt ends, if this rank keeps one. A test or a save is no attempt at training."""
        with warn_on_error(_WARNING), self._lock:
            if self._latest is not None:
                self._tracker.close()
                ending = self._tracker.ending
                if not self._ledger.steps and ending and ending.how == PlainEnding.FINISHED:
                    self._remove()
                else:
                    self._write()
        return self._writing

    def step_down(self) -> None:
        """Stop writing, since another rank is the leader now. A rank that only stood in for rank 0 leaves no file."""
        with warn_on_error(_WARNING), self._lock:
            if self._rank != 0:
                self._remove()
            self._latest = None

    def current_run(self) -> RunSummary | None:
        """Return the run up to the last write; ``None`` if this rank keeps no record, or has taken no step."""
        if (latest := self._latest) is None or latest.first_step is None or self._earlier is None:
            return None
        earlier = [each for each in result_within(self._earlier, WRITE / 2) or () if each.id != latest.id]
        return next((run for run in summary.find_runs([*earlier, latest], latest.updated) if run.has(latest.id)), None)

    def log(self, *, with_tables: bool = True) -> Future[None]:
        """Queue the run's summary for the loggers. The future is done once it is queued."""
        if with_tables and self._metrics().takes_tables:
            self._tables_due = self._ledger.elapsed + self._tables_gap
            self._tables_gap = min(2 * self._tables_gap, _LONGEST_TABLES_GAP)

        def log_now() -> None:
            if run := self.current_run():
                step = run.attempts[-1].record.last_step or 0
                self._metrics().write(tables.for_loggers(run, step, with_tables=with_tables))

        return run_in_background("cannot log where the run's time went", log_now)

    def _remove(self) -> None:
        if (attempt := self._latest) is not None:
            self._latest = None
            self._writing = self._queue_write(lambda: record.remove(self._folder, attempt))

    def _write(self) -> None:
        latest, elapsed = self._latest, self._ledger.elapsed
        # The leader of a large job reads, and so writes, only every few minutes.
        pace = max(min(_WRITE_SHARE * elapsed, _LONGEST_WRITE_GAP), elapsed - latest.seconds if latest else 0.0)
        attempt = self._latest = self._tracker.record(self.attempt_id, self._folder, max(3 * pace, _MIN_SILENCE))
        self._writing = self._queue_write(lambda: record.write(self._folder, attempt))
        if self._earlier is None:
            warning = f"cannot read the earlier attempts in {self._folder}"
            self._earlier = run_in_background(warning, lambda: record.read_folder(self._folder))


def _claim_process_age() -> float:
    """Return the age of this process. A later call returns 0, since that time belongs to the first attempt."""
    global _age_claimed_by
    if _age_claimed_by == os.getpid():
        return 0.0
    _age_claimed_by = os.getpid()
    try:
        created = psutil.Process().create_time()
        age = time.time() - created
        if hasattr(time, "CLOCK_BOOTTIME"):
            # Linux gives the time of its boot in whole seconds, and psutil adds the process's start to that.
            exact = time.clock_gettime(time.CLOCK_BOOTTIME) - (created - psutil.boot_time())
            age = exact if abs(exact - age) < _MAX_DISAGREEMENT else age  # a container may shift one of the clocks
    except (psutil.Error, OSError, RuntimeError):
        return 0.0
    return max(age, 0.0)
