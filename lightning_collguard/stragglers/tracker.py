"""Decide when the scores of ``windows.py`` are written and logged, and print the summary that ends a run."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from lightning_collguard._internals.protocol.messages import RankState, RankTimings, RankView, TimeUse
from lightning_collguard._internals.utils.log import log_once, warn_on_error
from lightning_collguard._internals.utils.text import duration
from lightning_collguard._internals.utils.threads import all_of, result_within, run_in_background
from lightning_collguard.report import console, markdown
from lightning_collguard.report.document import Document, Heading, Paragraph
from lightning_collguard.report.loggers.entry import LogEntry
from lightning_collguard.report.loggers.writer import MetricsWriter
from lightning_collguard.report.run import tables as run_tables
from lightning_collguard.report.run.summary import RunSummary
from lightning_collguard.report.terminal import Terminal
from lightning_collguard.stragglers import heatmap, tables
from lightning_collguard.stragglers.windows import Slowness, StragglerScores
from lightning_collguard.timing import WRITE

_WARNING = "cannot report stragglers"
_FIRST_GAP = 15.0
_LONGEST_GAP = 600.0
_WINDOWS_UNTIL_LOGGED = 4

_WORTH_SAYING = 0.05
"""A cost is mentioned if it takes this share of the run, and a second at least."""
_AVOIDABLE = (
    TimeUse.STRAGGLERS,
    TimeUse.HANGS,
    TimeUse.SAVES,
    TimeUse.FAST_FORWARD,
    TimeUse.PHASES,
    TimeUse.REDONE,
    TimeUse.DOWNTIME,
)


class StragglerTracker:
    """Scores each window of steps, and reports it. The leader's heartbeat thread calls this, and at last ``close``.

    Args:
        terminal: For the summary at the end of a run.
        metrics: Returns the current writer to the user's loggers.
        write_file: Queues ``stragglers.json`` for writing.
    """

    def __init__(
        self,
        terminal: Terminal,
        metrics: Callable[[], MetricsWriter],
        write_file: Callable[[Mapping[str, Any]], Future[str]],
    ) -> None:
        self._scores = StragglerScores()
        self._terminal = terminal
        self._metrics = metrics
        self._write_file = write_file
        self._rendering: Future[None] | None = None
        self._content: Any = None
        self._tables_due = 0.0
        self._gap = _FIRST_GAP
        self._shown_stragglers: object = None
        self._shown_phases: object = None

    @property
    def step_times_until(self) -> int:
        """The step before which the ranks are to send their step times."""
        return self._scores.step_times_until

    @property
    def slowness(self) -> Slowness:
        return self._scores.slowness

    def follow(self, ranks: Sequence[RankView], timings: Mapping[int, RankTimings], now: float) -> None:
        """Report a window whose step times are all in, and ask for the next when it is due."""
        with warn_on_error(_WARNING):
            if (self._rendering is None or self._rendering.done()) and self._scores.update(ranks, timings):
                self._report(self._scores.content(ranks, timings), final=False)
            self._scores.request_window(ranks, now)

    def score_last_window(self, ranks: Sequence[RankView], timings: Mapping[int, RankTimings]) -> None:
        """Score whichever steps the ranks sent last. :meth:`close` reports them."""
        with warn_on_error(_WARNING):
            if self._rendering is not None:
                result_within(self._rendering, WRITE)
            self._scores.update(ranks, timings, final=True)

    def close(self, ranks: Sequence[RankView], timings: Mapping[int, RankTimings], run: RunSummary | None) -> None:
        """Report the last window, and print the run's summary if it ended well."""
        with warn_on_error(_WARNING):
            content = self._scores.content(ranks, timings)
            if all(view.state in (RankState.RUNNING, RankState.LEFT, RankState.EXITED) for view in ranks):
                self._terminal.print(console.render(_closing_summary(content, run), self._terminal.width), logging.INFO)
            result_within(self._report(content, final=True), WRITE)

    def log_again(self) -> Future[None]:
        """Queue the latest tables for the loggers, even if they say what the last did. Any thread may call this."""
        content = self._content
        return run_in_background(_WARNING, lambda: self._render(content, final=True)) if content else all_of([])

    def _report(self, content: Any, *, final: bool) -> Future[None]:
        self._content = content
        self._write_file(content)
        self._rendering = run_in_background(_WARNING, lambda: self._render(content, final=final))
        return self._rendering

    def _render(self, content: Any, *, final: bool) -> None:
        named = [(each["rank"], each["cause"]) for each in content["stragglers"]]
        windows = {(each["rank"], each["cause"]): each["windows"] for each in content["named"]}
        is_costly = content["time_lost"] >= _WORTH_SAYING
        if not final and is_costly and any(windows.get(straggler, 0) >= _WINDOWS_UNTIL_LOGGED for straggler in named):
            log_once(f"straggler {named[0]}", tables.findings(content)[0])
        metrics, now = self._metrics(), time.monotonic()
        texts, images, plain_tables = {}, {}, {}
        # Tables and pictures are large, so they thin out for as long as they say the same.
        due = metrics.takes_tables and (final or now >= self._tables_due or set(named) != self._shown_stragglers)
        if due:
            self._shown_stragglers = set(named)
            self._gap = min(2 * self._gap, _LONGEST_GAP)
            self._tables_due = now + self._gap
            if content["ranks"]:
                texts["stragglers"] = tables.ranks_markdown(content)
                plain_tables = tables.rank_values(content)
                with warn_on_error("cannot draw the heatmap"):
                    images["ranks_over_time"] = heatmap.draw(
                        self._scores.heatmap, [rank for rank, _ in named], tables.brief_rank_table(content)
                    )
        if due and content["phases"] not in ({}, self._shown_phases):
            self._shown_phases = content["phases"]
            texts["time_by_phase"] = markdown.render([tables.phase_table(content)])
            plain_tables["resume_and_save"] = tables.phase_values(content)
        metrics.write(LogEntry(content["step"], texts, tables.scalars(content), images, plain_tables))


def _closing_summary(report: tables.Report, run: RunSummary | None) -> Document:
    """Lay out the summary, given the content of ``stragglers.json`` and the run, if there is a record of it."""
    wall = run.wall if run else sum(report["wall_clock"].values())
    lost_to_ranks = tables.seconds_lost(report)
    least = max(_WORTH_SAYING * wall, 1.0)
    costs = {use: run.seconds[use] for use in _AVOIDABLE} if run else {}
    attempts = len(run.attempts) if run else 1
    if max([lost_to_ranks, *costs.values()]) < least:
        restarts = f" and {attempts} attempts" if attempts > 1 else ""
        return [Paragraph(f"collguard: reached step {report['step']:,} in {duration(wall)}{restarts}.", wraps=False)]
    restarts = f", over {attempts} attempts" if attempts > 1 else ""
    title = Heading(f"collguard: where the run's {duration(wall)} went{restarts}")
    document: Document = [title, run_tables.time_chart(run)] if run else []
    if lost_to_ranks >= least:
        return [*document, *tables.describe(report, brief=True, with_chart=run is None)]
    return [*document, *map(Paragraph, tables.late_in_phases(report))]
