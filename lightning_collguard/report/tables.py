"""Present the content of ``stragglers.json`` to people: as text for a terminal, and in the loggers' forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from lightning_collguard.diagnosis.stragglers import MIN_STEPS, SECTIONS
from lightning_collguard.report import console, markdown
from lightning_collguard.report.loggers.entry import Table
from lightning_collguard.utils.text import counted, duration, name_ranks, sentence

Report = Mapping[str, Any]
"""The content of ``stragglers.json``, or one of its entries."""

_MAX_RANKS = 10
_MAX_RANKS_IN_BRIEF = 4
_MAX_RANKS_IN_LOGGERS = 64
_MAX_BARS = 8
_MAX_PHASES = 16
_MAX_RANKS_PER_PHASE = 3
_MAX_NAME_CHARS = 40
_MAX_HOST_CHARS = 32
_BAR_WIDTH = 30
_MIN_BAR_SHARE = 0.005
_MIN_MOVING_LOSS = 0.01
"""Slowness that moves between ranks is mentioned only if the run has lost this share of its time."""
_SECTION_NAMES = {
    "data": "data loading",
    "compute": "compute",
    "gc": "garbage collection",
    "host": "other host time",
    "wait": "waiting",
}


def findings(report: Report) -> list[str]:
    """Return what to tell the user, in a sentence or two for each finding."""
    by_cause: dict[str, list[Report]] = {}
    for straggler in report["stragglers"]:
        by_cause.setdefault(straggler["cause"], []).append(straggler)
    found = [_describe_stragglers(stragglers, report) for stragglers in by_cause.values()]

    if (moving := report["moving"]) and report["time_lost"] >= _MIN_MOVING_LOSS:
        found.append(
            f"Slowness in {_SECTION_NAMES[moving['cause']]} moves between ranks, and takes {moving['cost']:.0%} of a "
            f"step. No rank is to blame for that. {moving['advice']}"
        )
    current = {straggler["rank"] for straggler in report["stragglers"]}
    if earlier := [entry for entry in report["named"] if entry["rank"] not in current and entry["windows"] > 1]:
        ranks = name_ranks({entry["rank"] for entry in earlier})
        found.append(f"Earlier in the run, {ranks} lagged ({_SECTION_NAMES[earlier[0]['cause']]}).")

    if found:
        return [*found, f"Time lost: {report['time_lost']:.0%} of the run."]
    if report["world_size"] < 2:
        return []
    if report["steps_scored"] < MIN_STEPS:
        return ["Too few steps to compare the ranks."]
    return ["No rank holds the job back."]


def render(report: Report, width: int | None, *, brief: bool = False) -> Text:
    """Render the report for a terminal. ``brief`` leaves out the phases, and the ranks unless one is a straggler."""
    lines = _wall_clock_chart(report)
    if report["ranks"] and (report["stragglers"] or not brief):
        table = _rank_table(report, _MAX_RANKS_IN_BRIEF if brief else _MAX_RANKS)
        lines += _render_table(table, red_rows=len(report["stragglers"]))
    if report["phases"] and not brief:
        lines += _render_table(_phase_table(report))
    lines += [Text(console.wrap(console.plain(finding), width)) for finding in findings(report)]
    return Text("\n").join(lines)


def ranks_markdown(report: Report) -> str:
    """Return the findings and the table of the worst ranks, for TensorBoard."""
    table = markdown.table(_rank_table(report, _MAX_RANKS), bold=min(len(report["stragglers"]), _MAX_RANKS))
    note = f"Milliseconds per step, over {report['steps_scored']} recent steps. Own time is everything but waiting."
    return "\n\n".join([*map(markdown.escape, findings(report)), table, note])


def phases_markdown(report: Report) -> str:
    """Return the table of the longest phases, for TensorBoard."""
    return markdown.table(_phase_table(report))


def ranks_tables(report: Report) -> dict[str, Table]:
    """Return the worst ranks and the findings, with numbers that wandb and MLflow can sort by."""
    columns = ["rank", "host", "own time / median", *(f"{name} ms" for name in SECTIONS), "slow in"]
    rows = [
        [
            row["rank"],
            console.plain(row["hostname"]),
            row["ratio"],
            *(round(1000 * row[name], 2) for name in SECTIONS),
            row["cause"] or "",
        ]
        for row in report["ranks"][:_MAX_RANKS_IN_LOGGERS]
    ]
    found = [[console.plain(finding)] for finding in findings(report)]
    return {"stragglers": Table(columns, rows), "findings": Table(["finding"], found)}


def phases_table(report: Report) -> Table:
    """Return the longest phases, for wandb and MLflow."""
    rows = []
    for name, phase in _longest_phases(report):
        slowest = phase["slowest"][0]
        rows.append([console.plain(name), phase["count"], phase["median"], slowest["rank"], slowest["total"]])
    return Table(["phase", "runs", "median rank's seconds", "slowest rank", "its seconds"], rows)


def scalars(report: Report) -> dict[str, float]:
    """Return the values for the job's loggers; none until a window has been scored."""
    if not report["ranks"] or not report["step_time"]:
        return {}
    return {
        "collguard/slowest_rank_ratio": max(row["ratio"] for row in report["ranks"]),
        "collguard/waiting_share": report["median"]["wait"] / report["step_time"],
        "collguard/time_lost_share": report["time_lost"],
    }


def _describe_stragglers(stragglers: Sequence[Report], report: Report) -> str:
    """Describe stragglers that have the same cause, the worst of which is first."""
    worst = stragglers[0]
    who = sentence(name_ranks(straggler["rank"] for straggler in stragglers))
    hosts = {straggler.get("host", "") for straggler in stragglers}
    whole_host = ""
    if len(hosts) == 1:
        (host,) = hosts
        who += f" on {host}"
        if host in report["slow_hosts"]:
            whole_host = " That is every rank of the host, so suspect the host."
    return (
        f"{who} {'is' if len(stragglers) == 1 else 'are'} steadily slow in {_SECTION_NAMES[worst['cause']]}: "
        f"{duration(worst['excess'])} a step more than the median.{whole_host} {worst['advice']}"
    )


def _longest_phases(report: Report) -> list[tuple[str, Report]]:
    return sorted(report["phases"].items(), key=lambda item: -item[1]["slowest"][0]["total"])[:_MAX_PHASES]


def _wall_clock_chart(report: Report) -> list[Text]:
    total = sum(report["wall_clock"].values())
    if not total:
        return []
    title = f"collguard: where {duration(total)} went, averaged over {counted(report['world_size'], 'rank')}"
    bars = [
        [
            console.plain(_SECTION_NAMES.get(name, name))[:_MAX_NAME_CHARS],
            f"{duration(seconds):>7}",
            f"{seconds / total:4.0%}",
            "#" * round(_BAR_WIDTH * seconds / total),
        ]
        for name, seconds in sorted(report["wall_clock"].items(), key=lambda item: -item[1])[:_MAX_BARS]
        if seconds >= _MIN_BAR_SHARE * total
    ]
    return [Text(title, "bold"), *map(Text, console.columns(bars))]


def _render_table(table: Sequence[Sequence[str]], red_rows: int = 0) -> list[Text]:
    header, *rows = console.columns([[console.plain(cell) for cell in row] for row in table])
    return [Text(header, "dim"), *(Text(row, "red" if index < red_rows else "") for index, row in enumerate(rows))]


def _rank_table(report: Report, max_ranks: int) -> list[list[str]]:
    def cells(label: str, host: str, row: Report) -> list[str]:
        milliseconds = [f"{1000 * row[name]:.1f}" for name in SECTIONS]
        return [label, host[:_MAX_HOST_CHARS], f"{row['ratio']:.2f}x", *milliseconds, row["cause"] or ""]

    rows = [cells(f"rank {row['rank']}", row["hostname"], row) for row in report["ranks"][:max_ranks]]
    if report["world_size"] > max_ranks:
        rows.append(cells(f"median of {report['world_size']:,}", "", report["median"]))
    return [["", "host", "own time", "data ms", "compute", "gc", "other", "waiting", "slow in"], *rows]


def _phase_table(report: Report) -> list[list[str]]:
    rows = [["phase", "runs", "median rank", "slowest"]]
    for name, phase in _longest_phases(report):
        slowest = [f"rank {each['rank']} {duration(each['total'])}" for each in phase["slowest"][:_MAX_RANKS_PER_PHASE]]
        rows.append([name[:_MAX_NAME_CHARS], str(phase["count"]), duration(phase["median"]), ", ".join(slowest)])
    return rows
