"""Everything that the judging rank prints and writes."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from lightning_collguard.coordinator.history import History
from lightning_collguard.coordinator.stragglers import StragglerTracker
from lightning_collguard.diagnosis import environment
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.wait_graph import WaitGraph, wait_of
from lightning_collguard.options import Options
from lightning_collguard.protocol.messages import RankTimings, RankView, Verdict
from lightning_collguard.report import console, files, incidents, markdown, status
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.report.tensorboard import MetricsWriter
from lightning_collguard.report.terminal import ProgressTable, Terminal
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import log, log_once, warn_on_error

_STATUS_EVERY = 2.0
_SHOW_AFTER = 1.0
_WRITE_PATIENCE = 2.0
_CALLBACK_PATIENCE = 5.0


class Reporter:
    """The link thread calls this while it holds the judge's seat; the watch thread, when it judges alone."""

    def __init__(self, options: Options, places: ReportPaths, timeouts: Callable[[], dict[str, str]]) -> None:
        self.options, self.places, self._timeouts = options, places, timeouts
        self.report_dir = places.report_dir
        self._history = History()
        self._history_path: str | None = None
        self.terminal = Terminal()
        self.dashboard = MetricsWriter(places.loggers, places.report_dir)
        self.bookkeeper = StragglerTracker(self.terminal, lambda: self.dashboard, self._save_stragglers)
        self._writer: Future[Any] | None = None
        self._status_due, self._ending = 0.0, False
        self._latest: tuple[Sequence[RankView], Policy] | None = None
        self._ledgers: Mapping[int, RankTimings] = {}
        self._noted: dict[str, int] = {}

    def move_to(self, options: Options, places: ReportPaths) -> None:
        """Another Trainer or Fabric has taken over in this process."""
        if places != self.places:
            self.dashboard.close()
            self.dashboard = MetricsWriter(places.loggers, places.report_dir)
        self.options, self.places, self.report_dir = options, places, places.report_dir

    def learn(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings]) -> Policy:
        self._ledgers = timings_by_rank
        self._history.update(job, timings_by_rank)
        return Policy(self.options, self._history.longest, max(self._history.lone.values(), default=0.0))

    def check_setup(self, job: Sequence[environment.HostInfo]) -> None:
        with warn_on_error("cannot make the start-up checks"):
            for finding in environment.check(job):
                log_once(finding.check, console.plain(f"warning: {finding.problem} {finding.fix}"))

    def display(self, job: Sequence[RankView], graphs: Sequence[WaitGraph], policy: Policy, *, quiet: bool) -> None:
        now = time.monotonic()
        self._latest = (job, policy)
        with warn_on_error("cannot show progress"):
            self.terminal.show(None if quiet else _board(job, graphs), now)
            self._print_notes(job, final=False)
        self.bookkeeper.follow(job, self._ledgers, now)
        if now >= self._status_due and not (self._writer and not self._writer.done()):
            self._status_due = now + _STATUS_EVERY * (2 if all(view.heartbeat.steady for view in job) else 1)
            self._writer = threads.run_in_background(self._unwritable, self._write_files)

    def step_down(self) -> None:
        self._latest = None
        self.terminal.show(None, 0.0)

    def close(self) -> None:
        """Bring the files up to date, and stop writing."""
        if self._latest is not None:
            if self._writer is not None:
                threads.result_within(self._writer, _WRITE_PATIENCE)
            self.terminal.show(None, 0.0)
            self._print_notes(self._latest[0], final=True)
            threads.run_with_timeout(self._unwritable, self._write_files, _WRITE_PATIENCE)
            self.bookkeeper.close(self._latest[0], self._ledgers, _WRITE_PATIENCE)
        threads.run_with_timeout("cannot write to TensorBoard", self.dashboard.close, _WRITE_PATIENCE)

    def file_early(self, name: str, verdict: Verdict, job: Sequence[RankView]) -> None:
        """Put a verdict on disk before its slow evidence is in."""
        threads.run_in_background(self._unwritable, lambda: self.file(name, incidents.build(verdict, job)))

    def file(self, name: str, incident: dict[str, Any]) -> str:
        path = files.join(self.report_dir, name)
        files.write_json(path, incident)
        return path

    def announce(self, name: str, verdict: Verdict, job: Sequence[RankView]) -> Future[Any]:
        """Write, print and hand over an incident. The thread ends within seconds, whatever blocks."""
        return threads.run_in_background(
            "cannot report an incident", lambda: self._announce(name, incidents.build(verdict, job))
        )

    def _announce(self, name: str, incident: dict[str, Any]) -> None:
        paths: list[str] = []
        self._ending = incident["fatal"]
        threads.run_with_timeout(self._unwritable, lambda: paths.append(self.file(name, incident)), _WRITE_PATIENCE)
        path = paths[0] if paths else None
        text = console.render_incident(incident, path, self.terminal.width)
        threads.run_with_timeout("cannot print", lambda: self.terminal.print(text), 1.0)
        texts = {"incidents": markdown.verbatim(console.render_incident(incident, path).plain)}
        extras: list[Future[Any]] = [
            threads.run_in_background(
                "cannot write to TensorBoard", lambda: self.dashboard.write(incident["step"], texts)
            ),
            threads.run_in_background(self._unwritable, self._write_files),
        ]
        if callback := self.options.on_incident:
            extras.append(threads.run_in_background("on_incident raised", lambda: callback(copy.deepcopy(incident))))
        deadline = time.monotonic() + (_CALLBACK_PATIENCE if incident["fatal"] else 0.5)
        for thread in extras:
            threads.result_within(thread, max(deadline - time.monotonic(), 0))

    @property
    def _unwritable(self) -> str:
        return f"cannot write reports to {self.report_dir}, so verdicts go to the console only"

    def _save_stragglers(self, content: dict[str, Any]) -> None:
        with warn_on_error(self._unwritable):
            self.file("stragglers.json", content)

    def _write_files(self) -> None:
        if self._history_path != self.places.history:
            self._history_path = self.places.history
            with warn_on_error(f"cannot use the phase history in {self._history_path}, so it starts afresh"):
                self._history.load(self._history_path)
        if self._latest is not None:
            job, policy = self._latest
            content = status.build(job, dict(self._ledgers), policy, self._timeouts(), ending=self._ending)
            files.write_json(files.join(self.report_dir, "status.json"), content)
            self._history.save()

    def _print_notes(self, job: Sequence[RankView], *, final: bool) -> None:
        """Say once how a piece of work went on all ranks, when the last has finished it."""
        counts: dict[str, list[int]] = {}
        for timings in self._ledgers.values():
            for name, timing in timings.phases.items():
                if timing.note and timing.count > self._noted.get(name, 0):
                    counts.setdefault(name, []).append(timing.count)
        for name, found in counts.items():
            over = all(name not in view.heartbeat.phase and (view.heartbeat.steady or not view.fresh) for view in job)
            if final or over or len(found) == len(job):
                self._noted[name] = max(found)
                self.terminal.show(None, 0.0)
                by_rank = {
                    rank: timings.phases[name] for rank, timings in self._ledgers.items() if name in timings.phases
                }
                log(status.describe_note(name, by_rank))


def _board(job: Sequence[RankView], graphs: Sequence[WaitGraph]) -> ProgressTable | None:
    waiters = [view for graph in graphs for view in graph.waiters]
    waited = max((wait_of(view).age for view in waiters), default=0.0)
    working = {
        view.rank: progress
        for view in job
        if (progress := view.heartbeat.progress) and view.fresh and (progress.done or progress.total)
        if progress.elapsed >= _SHOW_AFTER and not (view.wait and view.wait.age >= _SHOW_AFTER)
        if progress.name or waited >= _SHOW_AFTER or (progress.elapsed >= 5 * _SHOW_AFTER and not view.heartbeat.step)
    }
    return ProgressTable(working, [view.rank for view in waiters], waited) if working else None
