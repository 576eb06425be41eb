"""The summary that ends a run: one line, unless something avoidable has cost a large share of its time."""

from __future__ import annotations

from rich.text import Text

from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard._internals.utils.text import counted, duration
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


def render(report: tables.Report, run: RunSummary | None, width: int | None) -> Text:
    """Render the summary, given the content of ``stragglers.json`` and the run, if there is a record of it."""
    wall = run.wall if run else sum(report["wall_clock"].values())
    lost_to_ranks = report["time_lost"] * sum(report["wall_clock"].values())
    least = max(WORTH_SAYING * wall, 1.0)
    costs = {use: run.seconds[use] for use in _AVOIDABLE} if run else {}
    if max([lost_to_ranks, *costs.values()]) < least:
        attempts = f" and {counted(len(run.attempts), 'attempt')}" if run and len(run.attempts) > 1 else ""
        return Text(f"collguard: reached step {report['step']:,} in {duration(wall)}{attempts}.")
    parts = [run_tables.render_shares(run)] if run else []
    if lost_to_ranks >= least:
        parts.append(tables.render(report, width, brief=True, with_chart=run is None))
    else:
        parts += map(Text, tables.late_in_phases(report))
    return Text("\n").join(parts)
