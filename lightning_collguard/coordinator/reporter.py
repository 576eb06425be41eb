"""Everything that the judging rank prints and writes."""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_collguard.coordinator.history import History
from lightning_collguard.coordinator.stragglers import Bookkeeper
from lightning_collguard.diagnosis import environment
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.wait_graph import Jam, wait_of
from lightning_collguard.options import Options
from lightning_collguard.protocol.messages import Ledger, Seen, Verdict
from lightning_collguard.report import console, files, incidents, markdown, status
from lightning_collguard.report.paths import Places
from lightning_collguard.report.tensorboard import Dashboard
from lightning_collguard.report.terminal import Board, Terminal
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import say, say_once, survive

_STATUS_EVERY = 2.0
_SHOW_AFTER = 1.0
_WRITE_PATIENCE = 2.0
_CALLBACK_PATIENCE = 5.0


class Clerk:
    """The link thread calls this while it holds the judge's seat; the watch thread, when it judges alone."""

    def __init__(self, options: Options, places: Places, timeouts: Callable[[], dict[str, str]]) -> None:
        self.options, self.places, self._timeouts = options, places, timeouts
        self.report_dir = places.report_dir
        self._history = History()
        self._history_path: str | None = None
        self.terminal = Terminal()
        self.dashboard = Dashboard(places.loggers, places.report_dir)
        self.bookkeeper = Bookkeeper(self.terminal, lambda: self.dashboard, self._save_stragglers)
        self._writer: threading.Thread | None = None
        self._status_due, self._ending = 0.0, False
        self._latest: tuple[Sequence[Seen], Policy] | None = None
        self._ledgers: Mapping[int, Ledger] = {}
        self._noted: dict[str, int] = {}

    def move_to(self, options: Options, places: Places) -> None:
        """Another Trainer or Fabric has taken over in this process."""
        if places != self.places:
            self.dashboard.close()
            self.dashboard = Dashboard(places.loggers, places.report_dir)
        self.options, self.places, self.report_dir = options, places, places.report_dir

    def learn(self, job: Sequence[Seen], ledgers: Mapping[int, Ledger]) -> Policy:
        self._ledgers = ledgers
        self._history.update(job, ledgers)
        return Policy(self.options, self._history.longest, max(self._history.lone.values(), default=0.0))

    def check_setup(self, job: Sequence[environment.Facts]) -> None:
        with survive("cannot make the start-up checks"):
            for finding in environment.check(job):
                say_once(finding.check, console.plain(f"warning: {finding.problem} {finding.fix}"))

    def display(self, job: Sequence[Seen], jams: Sequence[Jam], policy: Policy, *, quiet: bool) -> None:
        now = time.monotonic()
        self._latest = (job, policy)
        with survive("cannot show progress"):
            self.terminal.show(None if quiet else _board(job, jams), now)
            self._print_notes(job, final=False)
        self.bookkeeper.follow(job, self._ledgers, now)
        if now >= self._status_due and not (self._writer and self._writer.is_alive()):
            self._status_due = now + _STATUS_EVERY * (2 if all(seen.beat.settled for seen in job) else 1)
            self._writer = threads.start(self._unwritable, self._write_files)

    def step_down(self) -> None:
        self._latest = None
        self.terminal.show(None, 0.0)

    def close(self) -> None:
        """Bring the files up to date, and stop writing."""
        if self._latest is not None:
            if self._writer is not None:
                self._writer.join(_WRITE_PATIENCE)
            self.terminal.show(None, 0.0)
            self._print_notes(self._latest[0], final=True)
            threads.run(self._unwritable, self._write_files, _WRITE_PATIENCE)
            self.bookkeeper.close(self._latest[0], self._ledgers, _WRITE_PATIENCE)
        threads.run("cannot write to TensorBoard", self.dashboard.close, _WRITE_PATIENCE)

    def file_early(self, name: str, verdict: Verdict, job: Sequence[Seen]) -> None:
        """Put a verdict on disk before its slow evidence is in."""
        threads.start(self._unwritable, lambda: self.file(name, incidents.build(verdict, job)))

    def file(self, name: str, incident: dict[str, Any]) -> str:
        path = files.join(self.report_dir, name)
        files.write_json(path, incident)
        return path

    def announce(self, name: str, verdict: Verdict, job: Sequence[Seen]) -> threading.Thread:
        """Write, print and hand over an incident. The thread ends within seconds, whatever blocks."""
        return threads.start("cannot report an incident", lambda: self._announce(name, incidents.build(verdict, job)))

    def _announce(self, name: str, incident: dict[str, Any]) -> None:
        paths: list[str] = []
        self._ending = incident["fatal"]
        threads.run(self._unwritable, lambda: paths.append(self.file(name, incident)), _WRITE_PATIENCE)
        path = paths[0] if paths else None
        text = console.render_incident(incident, path, self.terminal.width)
        threads.run("cannot print", lambda: self.terminal.print(text), 1.0)
        texts = {"incidents": markdown.verbatim(console.render_incident(incident, path).plain)}
        extras = [
            threads.start("cannot write to TensorBoard", lambda: self.dashboard.write(incident["step"], texts)),
            threads.start(self._unwritable, self._write_files),
        ]
        if callback := self.options.on_incident:
            extras.append(threads.start("on_incident raised", lambda: callback(copy.deepcopy(incident))))
        deadline = time.monotonic() + (_CALLBACK_PATIENCE if incident["fatal"] else 0.5)
        for thread in extras:
            thread.join(max(deadline - time.monotonic(), 0))

    @property
    def _unwritable(self) -> str:
        return f"cannot write reports to {self.report_dir}, so verdicts go to the console only"

    def _save_stragglers(self, content: dict[str, Any]) -> None:
        with survive(self._unwritable):
            self.file("stragglers.json", content)

    def _write_files(self) -> None:
        if self._history_path != self.places.history:
            self._history_path = self.places.history
            with survive(f"cannot use the phase history in {self._history_path}, so it starts afresh"):
                self._history.load(self._history_path)
        if self._latest is not None:
            job, policy = self._latest
            content = status.build(job, dict(self._ledgers), policy, self._timeouts(), ending=self._ending)
            files.write_json(files.join(self.report_dir, "status.json"), content)
            self._history.save()

    def _print_notes(self, job: Sequence[Seen], *, final: bool) -> None:
        """Say once how a piece of work went on all ranks, when the last has finished it."""
        counts: dict[str, list[int]] = {}
        for ledger in self._ledgers.values():
            for name, timing in ledger.phases.items():
                if timing.note and timing.count > self._noted.get(name, 0):
                    counts.setdefault(name, []).append(timing.count)
        for name, found in counts.items():
            over = all(name not in seen.beat.phase and (seen.beat.settled or not seen.fresh) for seen in job)
            if final or over or len(found) == len(job):
                self._noted[name] = max(found)
                self.terminal.show(None, 0.0)
                timings = {rank: ledger.phases[name] for rank, ledger in self._ledgers.items() if name in ledger.phases}
                say(status.describe_note(name, timings))


def _board(job: Sequence[Seen], jams: Sequence[Jam]) -> Board | None:
    waiters = [seen for jam in jams for seen in jam.waiters]
    waited = max((wait_of(seen).age for seen in waiters), default=0.0)
    working = {
        seen.rank: progress
        for seen in job
        if (progress := seen.beat.progress) and seen.fresh and (progress.done or progress.total)
        if progress.elapsed >= _SHOW_AFTER and not (seen.wait and seen.wait.age >= _SHOW_AFTER)
        if progress.name or waited >= _SHOW_AFTER or (progress.elapsed >= 5 * _SHOW_AFTER and not seen.beat.step)
    }
    return Board(working, [seen.rank for seen in waiters], waited) if working else None
