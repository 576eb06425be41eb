"""Present the content of ``stragglers.json`` to people: as a document, and in the loggers' forms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_collguard._internals.utils.text import duration, name_ranks, sentence
from lightning_collguard.report import console, markdown
from lightning_collguard.report.document import Document, Heading, Paragraph, Table, TimeChart
from lightning_collguard.stragglers.report_file import MAX_RANKS_PER_PHASE
from lightning_collguard.stragglers.scoring import MIN_STEPS, SECTIONS, is_more_than_noise

Report = Mapping[str, Any]
"""The content of ``stragglers.json``, or one of its entries."""

_MAX_RANKS = 10
_MAX_RANKS_IN_BRIEF = 4
_MAX_BARS = 8
_MAX_PHASES = 16
_RANKS_SHOWN_PER_PHASE = 3
_MAX_NAME_CHARS = 40
_MAX_HOST_CHARS = 32
_MIN_BAR_SHARE = 0.005
_MAX_RANKS_IN_LOGGERS = 64
_MIN_MOVING_LOSS = 0.01
"""Slowness that moves between ranks is mentioned only if the run has lost this share of its time."""
_MIN_PHASE_DELAY = 1.0
_MIN_PHASE_DELAY_SHARE = 0.1
_MAX_LATE_PHASES = 2
_PHASE_ADVICE = {
    "fast_forward": "Check that rank's storage. A loader that keeps its own state resumes with no replay.",
    "load_checkpoint": "Check that rank's connection to the checkpoint's storage.",
    "save_checkpoint": "A sharded or asynchronous save would not make the others wait.",
}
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

    if (moving := report["moving"]) and _is_worth_advice(moving, report):
        found.append(
            f"Slowness in {_SECTION_NAMES[moving['cause']]} moves between ranks, and adds "
            f"{duration(moving['cost'] * report['step_time'])} to a step of {duration(report['step_time'])}. "
            f"No rank is to blame for that. {moving['advice']}"
        )
    current = {straggler["rank"] for straggler in report["stragglers"]}
    if earlier := [entry for entry in report["named"] if entry["rank"] not in current and entry["windows"] > 1]:
        ranks = name_ranks({entry["rank"] for entry in earlier})
        found.append(f"Earlier in the run, {ranks} lagged ({_SECTION_NAMES[earlier[0]['cause']]}).")

    late = late_in_phases(report)
    if found or report["world_size"] < 2:
        return found + late
    if report["steps_scored"] < MIN_STEPS:
        return [*late, "Too few steps to compare the ranks' step times."]
    return [*late, "In the training steps, no rank is slow."] if late else ["No rank holds the job back."]


def describe(report: Report, *, brief: bool = False, with_chart: bool = True, max_ranks: int = _MAX_RANKS) -> Document:
    """Lay out the report.

    Args:
        report: The content of ``stragglers.json``.
        brief: Leave out the phases, and list only a few ranks, or none if no rank is a straggler.
        with_chart: Begin with where the time went. A run's record says that better, where there is one.
        max_ranks: How many ranks to list otherwise.
    """
    document = _wall_clock_chart(report) if with_chart else []
    if report["ranks"]:
        document.append(Paragraph(_describe_step(report)))
    if report["ranks"] and (report["stragglers"] or not brief):
        document.append(rank_table(report, _MAX_RANKS_IN_BRIEF if brief else max_ranks))
    if report["phases"] and not brief:
        document.append(phase_table(report))
    return [*document, *map(Paragraph, findings(report))]


def _describe_step(report: Report) -> str:
    """Say what the median rank's step consists of."""
    median = report["median"]
    total = sum(median[name] for name in SECTIONS)
    names = [name for name in sorted(SECTIONS, key=lambda name: -median[name]) if median[name] >= 0.02 * total]
    parts = ", ".join(f"{_SECTION_NAMES[name]} {_short_duration(median[name])}" for name in names)
    return f"A step takes {_short_duration(total)} on the median rank: {parts}."


def ranks_markdown(report: Report) -> str:
    """Return the findings and the table of the worst ranks, as Markdown."""
    note = f"Milliseconds per step, over {report['steps_scored']} recent steps. Own time is everything but waiting."
    return markdown.render([rank_table(report, _MAX_RANKS), Paragraph(note), *map(Paragraph, findings(report))])


def rank_values(report: Report) -> dict[str, Table]:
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


def phase_values(report: Report) -> Table:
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
        "collguard/time_lost_share": report["time_lost"],
    }


def rank_table(report: Report, max_ranks: int) -> Table:
    """Return the worst ranks for people to read, with the stragglers marked."""

    def cells(label: str, host: str, row: Report) -> list[str]:
        milliseconds = [f"{1000 * row[name]:.1f}" for name in SECTIONS]
        return [label, host[:_MAX_HOST_CHARS], f"{row['ratio']:.2f}x", *milliseconds, row["cause"] or ""]

    rows = [cells(f"rank {row['rank']}", row["hostname"], row) for row in report["ranks"][:max_ranks]]
    if report["world_size"] > max_ranks:
        rows.append(cells(f"median of {report['world_size']:,}", "", report["median"]))
    columns = ["", "host", "own time", "data ms", "compute", "gc", "other", "waiting", "slow in"]
    return Table(columns, rows, marked=range(min(len(report["stragglers"]), max_ranks)))


def brief_rank_table(report: Report) -> Table:
    """Return the worst few ranks, in few enough columns for a small picture."""
    whole = rank_table(report, _MAX_RANKS_IN_BRIEF)
    header, *rows = ([label, host[:12], ratio, cause] for label, host, ratio, *_, cause in console.cells_of(whole))
    return Table(header, rows[:_MAX_RANKS_IN_BRIEF], whole.marked)


def phase_table(report: Report) -> Table:
    """Return the longest phases for people to read."""
    rows = []
    for name, phase in _longest_phases(report):
        slowest = [
            f"rank {each['rank']} {duration(each['total'])}" for each in phase["slowest"][:_RANKS_SHOWN_PER_PHASE]
        ]
        rows.append([name[:_MAX_NAME_CHARS], str(phase["count"]), duration(phase["median"]), ", ".join(slowest)])
    return Table(["phase", "runs", "median rank", "slowest"], rows)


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


def _is_worth_advice(moving: Report, report: Report) -> bool:
    """Return whether slowness that moves between ranks is large, and has been there for most of the run."""
    in_steps = sum(report["wall_clock"].get(name, 0.0) for name in SECTIONS)
    lasting = seconds_lost(report) >= moving["cost"] * in_steps / 2
    beyond_noise = is_more_than_noise(moving["cost"], report["step_time"], seconds_lost(report))
    return lasting and beyond_noise and report["time_lost"] >= _MIN_MOVING_LOSS


def seconds_lost(report: Report) -> float:
    """Return the time that slow ranks have cost over the run."""
    return float(report["time_lost"] * sum(report["wall_clock"].values()))


def late_in_phases(report: Report) -> list[str]:
    """Name the ranks for which the others waited long outside the steps, as in a resume."""
    least = max(_MIN_PHASE_DELAY, _MIN_PHASE_DELAY_SHARE * sum(report["wall_clock"].values()))
    found = []
    for name, phase in _longest_phases(report) if report["world_size"] > 1 else ():
        slowest = phase["slowest"]
        only_some_entered = len(slowest) < min(report["world_size"], MAX_RANKS_PER_PHASE)
        usual = 0.0 if only_some_entered else phase["median"]
        if slowest[0]["total"] - usual >= max(least, usual / 2):
            late = [each["rank"] for each in slowest if each["total"] - usual >= (slowest[0]["total"] - usual) / 2]
            others = "only some ranks enter it" if only_some_entered else f"the median rank took {duration(usual)}"
            found.append(
                f"{sentence(name_ranks(late))} held the job back in {name[:_MAX_NAME_CHARS]}, for "
                f"{duration(slowest[0]['total'])}; {others}. {_PHASE_ADVICE.get(name.partition(' ')[0], '')}".rstrip()
            )
    return found[:_MAX_LATE_PHASES]


def _longest_phases(report: Report) -> list[tuple[str, Report]]:
    return sorted(report["phases"].items(), key=lambda item: -item[1]["slowest"][0]["total"])[:_MAX_PHASES]


def _short_duration(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms" if seconds < 0.00995 else duration(seconds)


def _wall_clock_chart(report: Report) -> Document:
    """Chart the seconds by section and phase. The steps are the median rank's, which waits for any straggler."""
    wall_clock = dict(report["wall_clock"])
    total = sum(wall_clock.values())
    if not total:
        return []
    if (median := report.get("median")) and (step := sum(median[name] for name in SECTIONS)):
        in_steps = sum(wall_clock.get(name, 0.0) for name in SECTIONS)
        wall_clock |= {name: in_steps * median[name] / step for name in SECTIONS}
    title = f"collguard: where {duration(total)} went, on a typical rank of {report['world_size']:,}"
    uses = [
        (console.plain(_SECTION_NAMES.get(name, name))[:_MAX_NAME_CHARS], seconds, seconds / total)
        for name, seconds in sorted(wall_clock.items(), key=lambda item: -item[1])[:_MAX_BARS]
        if seconds >= _MIN_BAR_SHARE * total
    ]
    document: Document = [Heading(title), TimeChart(uses)]
    if report["stragglers"]:
        saved = duration(seconds_lost(report))
        document.append(Paragraph(f"Equally fast ranks would have saved {saved} of the waiting."))
    return document
