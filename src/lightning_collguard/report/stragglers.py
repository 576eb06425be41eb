"""``stragglers.json``, and its tables for the terminal and for TensorBoard."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from lightning_collguard.diagnosis.evidence import TRAINING, Ledger, Seen, Sheet, Timing
from lightning_collguard.diagnosis.stragglers import FEWEST_STEPS, SECTIONS, Score
from lightning_collguard.diagnosis.text import duration, name_ranks, sentence
from lightning_collguard.report import console, markdown
from lightning_collguard.report.files import FORMAT

Report = Mapping[str, Any]

_MOST_ROWS, _MOST_STORED, _MOST_PHASES = 10, 1024, 8
_NAMES = {
    "data": "data loading",
    "compute": "compute",
    "gc": "garbage collection",
    "host": "other host time",
    "wait": "waiting",
}
_STEADY = {
    "data": "Check its storage and CPU, and whether its shard of the data is dearer; more loader workers may hide it.",
    "compute": "Check its GPU's clocks, temperature and other users (nvidia-smi), and whether its batches are larger.",
    "gc": "It holds more Python objects than the others. Call gc.freeze() after set-up, or find what accumulates.",
    "host": "Look at the hooks and logging that only it runs, and at what else uses its CPU.",
}
_MOVING = {
    "data": "Add loader workers or raise prefetch_factor, so that a slow batch is ready in time.",
    "compute": (
        "Batches differ in cost. Pack sequences, or bucket them by length, so that each step's ranks get equal work."
    ),
    "gc": "Ranks collect at different steps. Call gc.disable(), and gc.collect() on all ranks at the same steps.",
    "host": "Run periodic hooks and logging at the same steps on all ranks, and give each rank its own CPU cores.",
}


def build(
    job: Sequence[Seen],
    ledgers: Mapping[int, Ledger],
    sheets: Sequence[Sheet],
    score: Score | None,
    named: Mapping[tuple[int, str], int],
    windows: int,
    lost: float,
) -> dict[str, Any]:
    """``named``: in how many of the ``windows`` each rank and cause was. ``lost``: seconds, over the run."""
    hosts, wall = [seen.beat.host for seen in job], sheets[0].wall if sheets else 0.0
    content: dict[str, Any] = {
        "format": FORMAT,
        "updated": time.time(),
        "world_size": len(job),
        "step": max(seen.beat.step for seen in job),
        "steps_scored": score.steps if score else 0,
        "stragglers": [],
        "slow_hosts": [],
        "moving": None,
        "ranks": [],
        "phases": phases(ledgers),
        "wall_clock": _wall_clock(sheets, ledgers),
        "time_lost": round(min(lost / wall, 1.0), 4) if wall else 0.0,
        "windows": windows,
        "named": [
            {"rank": rank, "cause": cause, "windows": count}
            for (rank, cause), count in sorted(named.items(), key=lambda item: -item[1])[:64]
        ],
    }
    if score is None:
        return content
    causes = {each.rank: each.cause for each in score.stragglers}
    content["step_time"], content["stragglers_cost"] = round(score.step_time, 6), round(score.lost, 4)
    content["stragglers"] = [
        {
            "rank": each.rank,
            "cause": each.cause,
            "host": hosts[each.rank],
            "excess": round(each.excess, 6),
            "ratio": round(float(score.ratios[each.rank]), 3),
            "advice": _STEADY[each.cause],
        }
        for each in score.stragglers
    ]
    healthy_hosts = {host for rank, host in enumerate(hosts) if rank not in causes}
    slow = [host for host in dict.fromkeys(hosts[rank] for rank in causes) if host not in healthy_hosts]
    content["slow_hosts"] = [host for host in slow if hosts.count(host) > 1]
    if score.moving_cause:
        content["moving"] = {
            "cause": score.moving_cause,
            "cost": round(score.moving_lost, 4),
            "advice": _MOVING[score.moving_cause],
        }
    worst = sorted(range(len(job)), key=lambda rank: (rank not in causes, -score.ratios[rank]))
    content["ranks"] = [_row(rank, hosts[rank], score, causes.get(rank)) for rank in worst[:_MOST_STORED]]
    content["median"] = _row(worst[len(job) // 2], hosts[worst[len(job) // 2]], score, None)
    return content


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


def _row(rank: int, host: str, score: Score, cause: str | None) -> dict[str, Any]:
    times = {name: round(float(seconds), 6) for name, seconds in zip(SECTIONS, score.means[rank], strict=True)}
    return {"rank": rank, "hostname": host, "ratio": round(float(score.ratios[rank]), 3), "cause": cause, **times}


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


def _by_phase(ledgers: Mapping[int, Ledger]) -> dict[str, dict[int, Timing]]:
    timings: dict[str, dict[int, Timing]] = {}
    for rank, ledger in ledgers.items():
        for name, timing in ledger.phases.items():
            if name != TRAINING:
                timings.setdefault(name, {})[rank] = timing
    return timings


def phases(ledgers: Mapping[int, Ledger]) -> dict[str, Any]:
    return {
        name: {
            "count": max(timing.count for timing in by_rank.values()),
            "median": round(statistics.median_low(timing.total for timing in by_rank.values()), 3),
            "slowest": [
                {
                    "rank": rank,
                    "total": round(timing.total, 3),
                    "last": round(timing.last, 3),
                    "longest": round(timing.longest, 3),
                }
                for rank, timing in sorted(by_rank.items(), key=lambda item: -item[1].total)[:16]
            ],
        }
        for name, by_rank in _by_phase(ledgers).items()
    }


def _wall_clock(sheets: Sequence[Sheet], ledgers: Mapping[int, Ledger]) -> dict[str, float]:
    """Seconds, averaged over the ranks."""
    if not sheets:
        return {}
    stepping, wall = statistics.fmean(s.stepping for s in sheets), statistics.fmean(s.wall for s in sheets)
    means = [sum(column) for column in zip(*(sheet.means for sheet in sheets), strict=False)]
    parts = (
        {name: stepping * mean / sum(means) for name, mean in zip(SECTIONS, means, strict=False)}
        if sum(means)
        else {"steps": stepping}
    )
    rest = max(wall - stepping, 0.0)
    phases = {
        name: sum(t.total for t in by_rank.values()) / len(sheets) for name, by_rank in _by_phase(ledgers).items()
    }
    scale = min(1.0, rest / sum(phases.values())) if sum(phases.values()) else 1.0  # phases may lie inside each other
    parts.update({f"{name} (phase)" if name in parts else name: scale * seconds for name, seconds in phases.items()})
    parts["outside steps"] = rest - scale * sum(phases.values())
    return {name: round(seconds, 3) for name, seconds in parts.items()}
