"""When the straggler reports are written, and to where."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_collguard.coordinator.straggler_scores import Tally
from lightning_collguard.protocol.messages import Ledger, Seen
from lightning_collguard.report import heatmap, tables
from lightning_collguard.report.tensorboard import Dashboard
from lightning_collguard.report.terminal import Terminal
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import say_once, survive

_LOSS = "cannot report stragglers"
_LONGEST_GAP = 600.0


class Bookkeeper:
    """The thread that holds the judge's seat calls this, and after it the one that closes the guard."""

    def __init__(
        self, terminal: Terminal, dashboard: Callable[[], Dashboard], save: Callable[[dict[str, Any]], None]
    ) -> None:
        self.tally = Tally()
        self._terminal, self._dashboard, self._save = terminal, dashboard, save
        self._writer: threading.Thread | None = None
        self._tables_due, self._gap = 0.0, 15.0
        self._shown: object = None
        self._phases: object = None

    def follow(self, job: Sequence[Seen], ledgers: Mapping[int, Ledger], now: float) -> None:
        with survive(_LOSS):
            if not (self._writer and self._writer.is_alive()) and self.tally.update(job, ledgers):
                content = self.tally.content(job, ledgers)
                self._writer = threads.start(_LOSS, lambda: self._write(content, final=False))
            self.tally.ask(job, now)

    def close(self, job: Sequence[Seen], ledgers: Mapping[int, Ledger], patience: float) -> None:
        with survive(_LOSS):
            if self._writer is not None:
                self._writer.join(patience)
            self.tally.update(job, ledgers, final=True)
            if any(seen.beat.steps for seen in job):  # a later test() or save must not replace the training's report
                content = self.tally.content(job, ledgers)
                if all(seen.beat.state in ("running", "left", "exited") for seen in job):
                    self._terminal.print(tables.render(content, self._terminal.width, brief=True))
                threads.run(_LOSS, lambda: self._write(content, final=True), patience)

    def _write(self, content: dict[str, Any], *, final: bool) -> None:
        self._save(content)
        named = [(each["rank"], each["cause"]) for each in content["stragglers"]]
        lasting = [each for each in content["named"] if each["windows"] >= 4 and (each["rank"], each["cause"]) in named]
        if lasting and not final:
            say_once(f"straggler {named[0]}", tables.findings(content)[0])
        dashboard, texts, images, now = self._dashboard(), {}, {}, time.monotonic()
        # Tables and pictures are large, so they thin out for as long as they say the same.
        if dashboard.shows_pictures and (final or now >= self._tables_due or set(named) != self._shown):
            self._shown, self._gap = set(named), min(2 * self._gap, _LONGEST_GAP)
            self._tables_due = now + self._gap
            if content["ranks"]:
                texts["stragglers"] = tables.ranks_markdown(content)
                with survive("cannot draw the heatmap"):
                    images["ranks_over_time"] = heatmap.draw(self.tally.heat, [rank for rank, _ in named])
        if content["phases"] not in ({}, self._phases):
            self._phases, texts["resume_and_save"] = content["phases"], tables.phases_markdown(content)
        with survive("cannot write to TensorBoard"):
            dashboard.write(content["step"], texts, tables.scalars(content), images)
