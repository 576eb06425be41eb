"""Prints and writes the leader's reports. Whatever may block runs on a thread that no deadline waits for."""

from __future__ import annotations

import copy
import logging
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

from lightning_collguard._internals.protocol.messages import RankTimings, RankView, Timing
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.log import log, log_once, warn_on_error, writes_past_sys_stderr
from lightning_collguard._internals.utils.secrets import redact, redact_all
from lightning_collguard._internals.utils.threads import all_of, result_within, run_in_background
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.diagnosis import environment
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.findings import Verdict
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.guarding.leader.history import History
from lightning_collguard.guarding.leader.run_reporter import RunReporter
from lightning_collguard.guarding.probes.time_ledger import TimeLedger
from lightning_collguard.options import Options
from lightning_collguard.report import console, files, incidents, markdown, status, webhook
from lightning_collguard.report.loggers.entry import LogEntry
from lightning_collguard.report.loggers.verdicts import VerdictLog
from lightning_collguard.report.loggers.writer import MetricsWriter
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.report.terminal import Terminal, progress_table
from lightning_collguard.stragglers.tracker import StragglerTracker
from lightning_collguard.timing import WRITE, ShutdownBudget

T = TypeVar("T")

_STATUS_EVERY = 2.0
_AFTER_WARNING = 0.5
"""How long a warning waits for ``on_incident`` and the loggers, before the leader goes on without them."""


class _RunStage(Enum):
    """Says how far the reports of the current run are."""

    OPEN = auto()
    """Routine reports are due."""
    CLOSING = auto()
    """The last reports are being written. What the next run asks for in the meantime has to wait."""
    CLOSED = auto()
    """Only incidents are written, since the script may move or delete the reports' folder."""


class Reporter:
    """Prints verdicts and progress, and writes the report files, all of them from one thread.

    The heartbeat thread calls this while its rank is the leader, and the sampling thread when the store is lost.

    Args:
        options: The user's options.
        paths: Where reports go.
        describe_timeouts: Returns the timeouts in force, for ``status.json``.
        ledger: This rank's account of its time.
        rank: This rank.
    """

    def __init__(
        self,
        options: Options,
        paths: ReportPaths,
        describe_timeouts: Callable[[], dict[str, str]],
        ledger: TimeLedger | None = None,
        rank: int = 0,
    ) -> None:
        self.options = options
        self.report_dir = paths.report_dir
        self.terminal = Terminal()
        self.metrics = MetricsWriter(paths.loggers, paths.report_dir)
        self.stragglers = StragglerTracker(self.terminal, lambda: self.metrics, self._write_stragglers)
        self.run = RunReporter(ledger or TimeLedger(), rank, paths.history, self._write, lambda: self.metrics)
        self.divert_output: Callable[[], None] = lambda: None
        """Takes the process's other output off the screen, so that a fatal verdict is the last thing on it."""
        self.describe_kept: Callable[[], files.Json | None] = lambda: None
        """Returns a fatal incident's ``kept``."""
        self._fatal: tuple[str, dict[str, Any]] | None = None
        """The fatal incident that this rank has written, with its file's name."""
        self._paths = paths
        self._rank = rank
        self._describe_timeouts = describe_timeouts
        self._writer = Worker("writer")
        self._verdicts = VerdictLog()
        self._history = History()
        self._history_loaded: tuple[str, Future[None]] | None = None
        self._status_due = 0.0
        self._ending = False
        self._latest: JobView | None = None
        self._timings: Mapping[int, RankTimings] = {}
        self._notes_printed: dict[str, int] = {}
        self._closed_run = -1
        """The last run whose reports were closed. A rank's heartbeats may describe it for a moment into the next."""
        self._updating = threading.Lock()
        """A reading holds this while it updates the routine reports, and so does the writing of the last ones."""
        self._warnings: list[Future[None]] = []
        self._stage = _RunStage.OPEN
        self._after_close: list[Callable[[], None]] = []
        self._stage_lock = threading.RLock()

    def move_to(self, options: Options, paths: ReportPaths) -> None:
        """Follow another Trainer or Fabric of this process."""
        self.options = options
        self._once_closed(lambda: self._take_paths(paths))

    def remove_version(self, report_dir: str) -> None:
        """Remove a former ``report_dir`` and its empty ``version_N`` folder, after any write that is under way."""

        def remove() -> None:
            shutil.rmtree(report_dir, ignore_errors=True)
            with suppress(OSError):
                version = Path(report_dir).parent
                (version / "hparams.yaml").unlink(missing_ok=True)  # Lightning 2.4 writes an empty one
                version.rmdir()

        result_within(self._write(remove), WRITE)

    def begin_attempt(self, ledger: TimeLedger, paths: ReportPaths) -> None:
        """Start a new record, for a Trainer call that follows a finished one."""
        self._once_closed(lambda: self._start_record(ledger, paths))

    def _once_closed(self, change: Callable[[], None]) -> None:
        """Make ``change`` now, or leave it to a :meth:`close` that has begun. Training must not wait for a disk."""
        with self._stage_lock:
            if self._stage is _RunStage.CLOSING:
                self._after_close.append(change)
            else:
                change()

    def _take_paths(self, paths: ReportPaths) -> None:
        if paths != self._paths:
            self.metrics.close()
            self.metrics = MetricsWriter(paths.loggers, paths.report_dir)
        self.report_dir = paths.report_dir
        self._paths = paths
        self._stage = _RunStage.OPEN

    def _start_record(self, ledger: TimeLedger, paths: ReportPaths) -> None:
        self._timings = {}
        self.run = RunReporter(ledger, self._rank, paths.history, self._write, lambda: self.metrics)

    def learn(self, ranks: Sequence[RankView], timings: Mapping[int, RankTimings]) -> Policy:
        """Add the ranks' phase times to the history, and return the policy that follows from it."""
        self._timings = timings
        self._history.update(ranks, timings)
        return Policy(self.options, self._history.longest, max(self._history.partial_phases.values(), default=0.0))

    def check_setup(self, hosts: Sequence[environment.HostInfo]) -> None:
        """Warn of settings that are likely to break the job."""
        with warn_on_error("cannot make the start-up checks"):
            for problem in environment.check(hosts):
                log_once(problem.check, console.plain(f"warning: {problem.problem} {problem.fix}"))

    def display(self, job: JobView, *, quiet: bool) -> None:
        """Bring the live table and the routine files up to date. With ``quiet``, take the table off the screen."""
        if self._stage is _RunStage.OPEN and self._updating.acquire(blocking=False):
            try:
                self._display(job, quiet=quiet)
            finally:
                self._updating.release()

    def _display(self, job: JobView, *, quiet: bool) -> None:
        now = time.monotonic()
        self._latest = job
        with warn_on_error("cannot show progress"):
            self.terminal.show(None if quiet else progress_table(job), now)
            self._print_notes(job.ranks, final=False)
        if self.options.stragglers and all(view.heartbeat.run > self._closed_run for view in job.ranks):
            self.stragglers.follow(job.ranks, self._timings, now)
        self.run.follow(job, self._timings, self.stragglers.slowness)
        self.metrics.before_finish(self._before_logger_finishes)
        if now >= self._status_due and not self._writer.busy:
            self._status_due = now + _STATUS_EVERY * (2 if all(view.heartbeat.steady for view in job.ranks) else 1)
            self._write(self._write_status)

    def step_down(self) -> None:
        """Stop showing progress, since another rank is the leader now."""
        self.run.step_down()
        self._latest = None
        self.terminal.show(None, 0.0)

    def begin_closing(self) -> None:
        """Keep this run's folder, loggers and record until :meth:`close` ends, even if another run starts sooner."""
        with self._stage_lock:
            if self._stage is _RunStage.OPEN:
                self._stage = _RunStage.CLOSING

    def close(self) -> None:
        """Bring the files up to date, and write nothing but incidents until the next :meth:`move_to`."""
        with_stragglers = self.options.stragglers  # the next run may change the options at any moment
        self.begin_closing()
        try:
            for warning in tuple(self._warnings):
                result_within(warning, WRITE)
            if self._stage is _RunStage.CLOSING and (job := self._latest) is not None:
                self._write_last_reports(job, with_stragglers=with_stragglers)
            result_within(self.metrics.close(), WRITE)
        finally:
            with self._stage_lock:
                self._stage = _RunStage.CLOSED
                while self._after_close:
                    self._after_close.pop(0)()

    def _write_last_reports(self, job: JobView, *, with_stragglers: bool) -> None:
        with self._updating:
            self.terminal.show(None, 0.0)
            self._print_notes(job.ranks, final=True)
            timings = dict(self._timings)
            if with_stragglers:
                self.stragglers.score_last_window(job.ranks, timings)
                self.run.follow(job, timings, self.stragglers.slowness)
            self.run.close()
            # A later test() or save must not replace the training's report. Other ranks may still count its steps.
            if with_stragglers and job.ranks[self._rank].heartbeat.steps:
                self.stragglers.close(job.ranks, timings, self.run.current_run())
            self._closed_run = min(view.heartbeat.run for view in job.ranks)
            self.stragglers = StragglerTracker(self.terminal, lambda: self.metrics, self._write_stragglers)
        result_within(self.run.log(), WRITE)
        result_within(self._write(self._write_status), WRITE)

    def build_incident(self, verdict: Verdict, ranks: Sequence[RankView]) -> dict[str, Any]:
        """Return the incident. A fatal one says what was kept."""
        incident = {**incidents.build(verdict, ranks), "attempt": self.run.attempt_id}
        if verdict.fatal:
            with warn_on_error("cannot say which checkpoint was the last"):
                incident["kept"] = self.describe_kept()
        return redact_all(incident)

    @property
    def fatal_incident(self) -> files.Json | None:
        """The verdict that ends the job, if this rank has written it."""
        return self._fatal[1] if self._fatal else None

    def amend_kept(self, kept: files.Json) -> None:
        """Replace ``kept`` in the fatal incident's file, if this rank has written one."""
        if self._fatal is not None:
            name, incident = self._fatal
            self.write_incident(name, {**incident, "kept": kept})
            if kept["rescue"] and self._ending:
                text = markdown.escape(redact(f"Kept: {kept['text']} Rescue: {kept['rescue']}"))
                result_within(self.metrics.write(LogEntry(incident["step"], {"rescue": text})), WRITE)

    def write_early(self, name: str, verdict: Verdict, ranks: Sequence[RankView]) -> None:
        """Put a verdict on disk before its slow evidence is in."""
        self._write(lambda: self._write_json(name, self.build_incident(verdict, ranks)))

    def write_incident(self, name: str, incident: dict[str, Any]) -> str | None:
        """Write an incident's file, and return its path; ``None`` if that fails or takes too long."""
        if incident["fatal"]:
            self._fatal = (name, incident)
        return result_within(self._write(lambda: self._write_json(name, incident)), WRITE)

    def write_output(self, name: str, data: bytes) -> None:
        """Write what a rank printed after the verdict."""
        clean = redact(data.decode(errors="replace")).encode()
        result_within(self._write(lambda: files.write_bytes(locations.join(self.report_dir, name), clean)), WRITE / 2)

    def announce(
        self,
        name: str,
        verdict: Verdict,
        ranks: Sequence[RankView],
        others_quiet: threading.Event,
        *,
        posts: bool = True,
    ) -> Future[None]:
        """Write an incident, pass it to ``on_incident`` and print it. That ends within seconds, whatever blocks.

        A fatal verdict is printed once ``others_quiet`` is set, or after a short wait for that. With ``posts``, it
        also goes to the webhook.
        """
        return run_in_background(
            "cannot report an incident", lambda: self._announce(name, verdict, ranks, others_quiet, posts)
        )

    def warn(self, verdict: Verdict, ranks: Sequence[RankView]) -> None:
        """Announce a verdict that is not fatal, and needs no evidence. :meth:`close` waits for it."""
        self._warnings.append(self.announce(incidents.new_name(), verdict, ranks, threading.Event()))

    def _announce(
        self, name: str, verdict: Verdict, ranks: Sequence[RankView], others_quiet: threading.Event, posts: bool
    ) -> None:
        incident = self.build_incident(verdict, ranks)
        if posts:
            webhook.post_verdict(incident)
        budget, fatal, started = ShutdownBudget(), incident["fatal"], time.monotonic()
        self._ending = fatal
        path = self.write_incident(name, incident)
        if fatal:
            self.run.end_with(name, incident, ranks)
        logged = run_in_background("cannot log a verdict", lambda: self._log_verdict(incident, path))
        pending: list[Future[Any]] = [logged, self._write(self._write_status)]
        called_at = time.monotonic()
        if callback := self.options.on_incident:
            pending.append(run_in_background("on_incident raised", lambda: callback(copy.deepcopy(incident))))
            result_within(pending[-1], budget.callback_output if fatal else 0.0)
        if fatal:
            others_quiet.wait(started + budget.others_quiet - time.monotonic())
        text = console.render_incident(incident, path, self.terminal.width)
        if not fatal:
            self.terminal.print(text, logging.WARNING)
        elif writes_past_sys_stderr():
            self.terminal.print(text, logging.ERROR, before=self.divert_output)
        else:
            self.terminal.print(text, logging.ERROR)
            self.divert_output()
        for future, timeout in zip(pending, (WRITE, WRITE, budget.callback), strict=False):
            result_within(future, called_at + (timeout if fatal else _AFTER_WARNING) - time.monotonic())

    def _log_verdict(self, incident: files.Json, path: str | None) -> None:
        written = self.metrics.write(self._verdicts.add(incident, path))
        if incident["fatal"]:
            self._log_everything()
        result_within(written, WRITE)

    def _before_logger_finishes(self) -> None:
        if not self._ending:  # a verdict has logged everything, and the logger needs its time for the user's values
            self._log_everything()

    def _log_everything(self) -> None:
        """Bring the loggers up to date, because their runs are about to end. This waits for ``WRITE`` at most."""
        deadline = time.monotonic() + WRITE
        result_within(all_of([self.stragglers.log_again(), self.run.log()]), WRITE)
        result_within(self.metrics.flush(), deadline - time.monotonic())

    def _write(self, job: Callable[[], T]) -> Future[T]:
        warning = f"cannot write reports to {self.report_dir}, so verdicts go to the console only"
        return run_in_background(warning, job, self._writer)

    def _write_json(self, name: str, content: Mapping[str, Any]) -> str:
        path = locations.join(self.report_dir, name)
        files.write_json(path, content)
        return path

    def _write_stragglers(self, content: Mapping[str, Any]) -> Future[str]:
        return self._write(lambda: self._write_json("stragglers.json", content))

    def _write_status(self) -> None:
        loaded = self._load_history()
        if (job := self._latest) is not None:
            content = status.build(
                job, dict(self._timings), self._describe_timeouts(), ending=self._ending, attempt_id=self.run.attempt_id
            )
            self._write_json("status.json", content)
            if loaded:
                self._history.save()

    def _load_history(self) -> bool:
        """Load the history of earlier runs once, and return whether that is over. It may lie on another disk."""
        path = self._paths.history
        if self._history_loaded is None or self._history_loaded[0] != path:
            warning = f"cannot use the phase history in {path}, so it starts afresh"
            self._history_loaded = (path, run_in_background(warning, lambda: self._history.load(path)))
            result_within(self._history_loaded[1], WRITE / 2)
        return self._history_loaded[1].done()

    def _print_notes(self, ranks: Sequence[RankView], *, final: bool) -> None:
        """Say once how a piece of work, such as a fast-forward, went on all ranks, when the last has finished it."""
        new: dict[str, dict[int, Timing]] = {}
        for rank, timings in dict(self._timings).items():
            for name, timing in timings.phases.items():
                if timing.note and timing.count > self._notes_printed.get(name, 0):
                    new.setdefault(name, {})[rank] = timing
        for name, by_rank in new.items():
            over = all(name not in v.heartbeat.phase and (v.heartbeat.steady or not v.fresh) for v in ranks)
            if final or over or len(by_rank) == len(ranks):
                self._notes_printed[name] = max(timing.count for timing in by_rank.values())
                self.terminal.show(None, 0.0)
                log(status.describe_note(name, by_rank))
