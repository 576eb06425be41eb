"""The summary that ends a run: one line, unless something avoidable has cost a large share of its time."""

from __future__ import annotations

from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard._internals.utils.text import duration
from lightning_collguard.report.document import Document, Heading, Paragraph
from lightning_collguard.report.run import tables as run_tables
from lightning_collguard.report.run.summary import RunSummary
from lightning_collguard.stragglers import tables

WORTH_SAYING = 0.05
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


def describe(report: tables.Report, run: RunSummary | None) -> Document:
    """Lay out the summary, given the content of ``stragglers.json`` and the run, if there is a record of it."""
    wall = run.wall if run else sum(report["wall_clock"].values())
    lost_to_ranks = report["time_lost"] * sum(report["wall_clock"].values())
    least = max(WORTH_SAYING * wall, 1.0)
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
