"""When the straggler reports are written, and to where."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from lightning_collguard.coordinator.straggler_scores import StragglerScores
from lightning_collguard.protocol.messages import RankTimings, RankView
from lightning_collguard.report import heatmap, tables
from lightning_collguard.report.tensorboard import MetricsWriter
from lightning_collguard.report.terminal import Terminal
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import log_once, warn_on_error

_LOSS = "cannot report stragglers"
_LONGEST_GAP = 600.0


class StragglerTracker:
    """The thread that holds the judge's seat calls this, and after it the one that closes the guard."""

    def __init__(
        self, terminal: Terminal, dashboard: Callable[[], MetricsWriter], save: Callable[[dict[str, Any]], None]
    ) -> None:
        self.tally = StragglerScores()
        self._terminal, self._dashboard, self._save = terminal, dashboard, save
        self._writer: Future[Any] | None = None
        self._tables_due, self._gap = 0.0, 15.0
        self._shown: object = None
        self._phases: object = None

    def follow(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings], now: float) -> None:
        with warn_on_error(_LOSS):
            if not (self._writer and not self._writer.done()) and self.tally.update(job, timings_by_rank):
                content = self.tally.content(job, timings_by_rank)
                self._writer = threads.run_in_background(_LOSS, lambda: self._write(content, final=False))
            self.tally.ask(job, now)

    def close(self, job: Sequence[RankView], timings_by_rank: Mapping[int, RankTimings], patience: float) -> None:
        with warn_on_error(_LOSS):
            if self._writer is not None:
                threads.result_within(self._writer, patience)
            self.tally.update(job, timings_by_rank, final=True)
            if any(
                view.heartbeat.steps for view in job
            ):  # a later test() or save must not replace the training's report
                content = self.tally.content(job, timings_by_rank)
                if all(view.heartbeat.state in ("running", "left", "exited") for view in job):
                    self._terminal.print(tables.render(content, self._terminal.width, brief=True))
                threads.run_with_timeout(_LOSS, lambda: self._write(content, final=True), patience)

    def _write(self, content: dict[str, Any], *, final: bool) -> None:
        self._save(content)
        named = [(each["rank"], each["cause"]) for each in content["stragglers"]]
        lasting = [each for each in content["named"] if each["windows"] >= 4 and (each["rank"], each["cause"]) in named]
        if lasting and not final:
            log_once(f"straggler {named[0]}", tables.findings(content)[0])
        dashboard, texts, images, now = self._dashboard(), {}, {}, time.monotonic()
        # Tables and pictures are large, so they thin out for as long as they say the same.
        if dashboard.shows_pictures and (final or now >= self._tables_due or set(named) != self._shown):
            self._shown, self._gap = set(named), min(2 * self._gap, _LONGEST_GAP)
            self._tables_due = now + self._gap
            if content["ranks"]:
                texts["stragglers"] = tables.ranks_markdown(content)
                with warn_on_error("cannot draw the heatmap"):
                    images["ranks_over_time"] = heatmap.draw(self.tally.heat, [rank for rank, _ in named])
        if content["phases"] not in ({}, self._phases):
            self._phases, texts["resume_and_save"] = content["phases"], tables.phases_markdown(content)
        with warn_on_error("cannot write to TensorBoard"):
            dashboard.write(content["step"], texts, tables.scalars(content), images)
