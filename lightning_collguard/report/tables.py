"""The content of ``stragglers.json`` for people: in the terminal, and in TensorBoard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rich.text import Text

from lightning_collguard.diagnosis.stragglers import FEWEST_STEPS, SECTIONS
from lightning_collguard.report import console, markdown
from lightning_collguard.utils.text import duration, name_ranks, sentence

Report = Mapping[str, Any]
_MOST_ROWS, _MOST_PHASES = 10, 8
_NAMES = {
    "data": "data loading",
    "compute": "compute",
    "gc": "garbage collection",
    "host": "other host time",
    "wait": "waiting",
}


def findings(report: Report) -> list[str]:
    """What to tell the user, a sentence or two for each finding."""
    found = []
    by_cause: dict[str, list[Report]] = {}
    for each in report["stragglers"]:
        by_cause.setdefault(each["cause"], []).append(each)
    for cause, ranks in by_cause.items():
        hosts = list(dict.fromkeys(each.get("host", "") for each in ranks))
        where = f" on {hosts[0]}" if len(hosts) == 1 else ""
        whole = (
            " That is every rank of the host, so suspect the host."
            if where and hosts[0] in report["slow_hosts"]
            else ""
        )
        found.append(
            f"{sentence(name_ranks(each['rank'] for each in ranks))}{where} "
            f"{'is' if len(ranks) == 1 else 'are'} steadily "
            f"slow in {_NAMES[cause]}: {duration(ranks[0]['excess'])} a step more "
            f"than the median.{whole} {ranks[0]['advice']}"
        )
    if (moving := report["moving"]) and report["time_lost"] >= 0.01:
        found.append(
            f"Slowness in {_NAMES[moving['cause']]} moves between ranks, and takes {moving['cost']:.0%} of a step. "
            f"No rank is to blame for that. {moving['advice']}"
        )
    current = {each["rank"] for each in report["stragglers"]}
    if earlier := [each for each in report["named"] if each["rank"] not in current and each["windows"] > 1]:
        found.append(
            "Earlier in the run, "
            f"{name_ranks({each['rank'] for each in earlier})} lagged ({_NAMES[earlier[0]['cause']]})."
        )
    if found:
        return [*found, f"Time lost: {report['time_lost']:.0%} of the run."]
    if report["world_size"] < 2:
        return []
    return [
        "No rank holds the job back."
        if report["steps_scored"] >= FEWEST_STEPS
        else "Too few steps to compare the ranks."
    ]


def render(report: Report, width: int | None, *, brief: bool = False) -> Text:
    """``brief``: the ranks' table only where it shows something."""
    wall, lines = report["wall_clock"], []
    if total := sum(wall.values()):
        lines.append(
            Text(
                f"collguard: where {duration(total)} went, averaged over "
                f"{report['world_size']} rank{'s' * (report['world_size'] > 1)}",
                "bold",
            )
        )
        shown = [
            (name, seconds)
            for name, seconds in sorted(wall.items(), key=lambda item: -item[1])
            if seconds >= total / 200
        ]
        bars = [
            [
                console.plain(_NAMES.get(name, name))[:40],
                f"{duration(seconds):>7}",
                f"{seconds / total:4.0%}",
                "#" * round(30 * seconds / total),
            ]
            for name, seconds in shown[:_MOST_PHASES]
        ]
        lines += map(Text, console.columns(bars))
    if report["ranks"] and (report["stragglers"] or not brief):
        header, *rows = console.columns(
            [list(map(console.plain, row)) for row in _rank_table(report, 4 if brief else _MOST_ROWS)]
        )
        lines += [
            Text(header, "dim"),
            *(Text(row, "red" if index < len(report["stragglers"]) else "") for index, row in enumerate(rows)),
        ]
    if report["phases"] and not brief:
        header, *rows = console.columns([list(map(console.plain, row)) for row in _phase_table(report)])
        lines += [Text(header, "dim"), *map(Text, rows)]
    return Text("\n").join([*lines, *(Text(console.wrap(console.plain(line), width)) for line in findings(report))])


def ranks_markdown(report: Report) -> str:
    table = markdown.table(_rank_table(report, _MOST_ROWS), bold=min(len(report["stragglers"]), _MOST_ROWS))
    note = f"Milliseconds per step, over {report['steps_scored']} recent steps. Own time is everything but waiting."
    return "\n\n".join([*map(markdown.escape, findings(report)), table, note])


def phases_markdown(report: Report) -> str:
    return markdown.table(_phase_table(report))


def scalars(report: Report) -> dict[str, float]:
    if not report["ranks"] or not report["step_time"]:
        return {}
    return {
        "collguard/slowest_rank_ratio": max(row["ratio"] for row in report["ranks"]),
        "collguard/waiting_share": report["median"]["wait"] / report["step_time"],
        "collguard/time_lost_share": report["time_lost"],
    }


def _rank_table(report: Report, most: int) -> list[list[str]]:
    def cells(label: str, row: Report) -> list[str]:
        times = [f"{1000 * row[name]:.1f}" for name in SECTIONS]
        return [label, row["hostname"][:32], f"{row['ratio']:.2f}x", *times, row["cause"] or ""]

    rows = [cells(f"rank {row['rank']}", row) for row in report["ranks"][:most]]
    if report["world_size"] > most:
        rows.append(cells(f"median of {report['world_size']:,}", {**report["median"], "hostname": ""}))
    return [["", "host", "own time", "data ms", "compute", "gc", "other", "waiting", "slow in"], *rows]


def _phase_table(report: Report) -> list[list[str]]:
    phases = sorted(report["phases"].items(), key=lambda item: -item[1]["slowest"][0]["total"])[: 2 * _MOST_PHASES]
    rows = [
        [
            name[:40],
            str(phase["count"]),
            duration(phase["median"]),
            ", ".join(f"rank {each['rank']} {duration(each['total'])}" for each in phase["slowest"][:3]),
        ]
        for name, phase in phases
    ]
    return [["phase", "runs", "median rank", "slowest"], *rows]
