"""Present a run as a document for people, as JSON, and as tables and scalars for loggers."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict

import msgspec

from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard._internals.utils.text import counted, duration, name_ranks
from lightning_collguard.report import console, markdown
from lightning_collguard.report.document import Document, Heading, Paragraph, Table, TimeChart
from lightning_collguard.report.files import Json
from lightning_collguard.report.loggers.entry import LogEntry
from lightning_collguard.report.run import advice
from lightning_collguard.report.run.record import PlainEnding
from lightning_collguard.report.run.summary import LABELS, AttemptSummary, RunSummary

MAX_ATTEMPTS = 12
"""How many of the latest attempts are listed, unless all are asked for."""

_MIN_SHARE = 0.0005
_MAX_HOSTS = 2
_MAX_HOST_CHARS = 32
_MAX_DETAIL_CHARS = 48
_HEADER = ["attempt", "started", "ran", "steps", "redone", "ended", "host"]
_VERBS = {"dead": "died", "transport": "stuck in transport", "stopped": "stopped in order"}


def describe(run: RunSummary, *, every_attempt: bool = False) -> Document:
    """Lay out the attempts, the shares of the time, and the advice."""
    shown = run.attempts if every_attempt else run.attempts[-MAX_ATTEMPTS:]
    document: Document = [Heading(headline(run)), attempt_table(shown)]
    if hidden := len(run.attempts) - len(shown):
        document.append(
            Paragraph(f"{counted(hidden, 'earlier attempt')} left out; `collguard show --all` lists them.", "dim")
        )
    document += [Paragraph(), *describe_time(run)]
    if sentences := advice.sentences(run):
        document += [Paragraph(), *(Paragraph(each, wraps="--exclude=" not in each) for each in sentences)]
    return document


def describe_time(run: RunSummary) -> Document:
    """Lay out where the time went, under a heading."""
    return [Heading(f"Where the {duration(run.wall)} went"), time_chart(run)]


def headline(run: RunSummary) -> str:
    """Sum the run up in one line."""
    failed = sum(attempt.failed for attempt in run.attempts)
    return (
        f"{counted(len(run.attempts), 'attempt')} in {duration(run.wall)}, {failed or 'none'} failed; "
        f"{run.shares[TimeUse.TRAINING]:.0%} of the time went into training"
    )


def attempt_table(attempts: Sequence[AttemptSummary]) -> Table:
    """Return a row for each attempt, with those that have failed marked."""
    rows = [
        [
            str(attempt.number),
            time.strftime("%b %d %H:%M:%S", time.localtime(attempt.record.met - attempt.before)),
            duration(attempt.duration),
            _steps(attempt),
            f"{attempt.redone_steps:,}" if attempt.redone_steps else "",
            describe_ending(attempt),
            _hosts(attempt),
        ]
        for attempt in attempts
    ]
    return Table(_HEADER, rows, {index for index, attempt in enumerate(attempts) if attempt.failed})


def describe_ending(attempt: AttemptSummary) -> str:
    """Say in a few words how an attempt ended."""
    ending = attempt.ending
    if ending.how == PlainEnding.KILLED:
        return "killed, with no verdict"
    words = "raised" if ending.how == PlainEnding.ERROR and ending.culprits else _VERBS.get(ending.how, ending.how)
    if ending.culprits:
        words = f"{name_ranks(ending.culprits, 2)} {words}"
    if ending.detail:
        words += f": {ending.detail}"
    return _one_line(words, _MAX_DETAIL_CHARS)


def time_chart(run: RunSummary) -> TimeChart:
    """Return the uses that took any time to speak of: training, and then the largest first."""
    seconds, shares = run.seconds, run.shares
    uses = [use for use in LABELS if use is TimeUse.TRAINING or shares[use] >= _MIN_SHARE]
    uses.sort(key=lambda use: (use is not TimeUse.TRAINING, -seconds[use]))
    return TimeChart([(LABELS[use], seconds[use], shares[use]) for use in uses])


def as_json(run: RunSummary) -> Json:
    """Return the run as ``collguard show --json`` prints it. docs/runs.md describes the fields."""
    suspects, interval = advice.find_suspects(run), advice.best_interval(run)
    return {
        "started": round(run.started, 3),
        "wall": round(run.wall, 3),
        "failures": sum(attempt.failed for attempt in run.attempts),
        "seconds": {use.value: round(seconds, 3) for use, seconds in run.seconds.items()},
        "shares": {use.value: round(share, 5) for use, share in run.shares.items()},
        "attempts": [_attempt_as_json(attempt) for attempt in run.attempts],
        "suspect_hosts": [asdict(suspect) for suspect in suspects],
        "exclude": advice.exclude_flag(suspects),
        "checkpoint_interval": asdict(interval) if interval else None,
        "advice": advice.sentences(run),
    }


def for_loggers(run: RunSummary, step: int, *, with_tables: bool) -> LogEntry:
    """Return the share of training as a scalar, and with ``with_tables`` the whole summary."""
    scalars = {"collguard/time/training": run.shares[TimeUse.TRAINING]}
    if not with_tables:
        return LogEntry(step, scalars=scalars)
    header, *attempts = console.cells_of(attempt_table(run.attempts))
    uses = [(name, round(seconds, 1), round(share, 4)) for name, seconds, share in time_chart(run).uses]
    tables = {
        "time": Table(["use", "seconds", "share"], uses),
        "attempts": Table(header, [[int(number), *cells] for number, *cells in attempts]),
    }
    if sentences := advice.sentences(run):
        tables["advice"] = Table(["advice"], [[sentence] for sentence in sentences])
    return LogEntry(step, {"time": markdown.render(describe(run))}, scalars, tables=tables)


def _attempt_as_json(attempt: AttemptSummary) -> Json:
    record = attempt.record
    first_step, last_step = attempt.steps or (None, None)
    return {
        "number": attempt.number,
        "id": record.id,
        "started": round(record.met - attempt.before, 3),
        "duration": round(attempt.duration, 3),
        "world_size": record.world_size,
        "hosts": list(record.hosts),
        "first_step": first_step,
        "last_step": last_step,
        "steps_estimated": attempt.steps_estimated,
        "redone_steps": attempt.redone_steps,
        "ending": msgspec.to_builtins(attempt.ending),
        "stragglers": msgspec.to_builtins(record.stragglers),
        "seconds": {use.value: round(seconds, 3) for use, seconds in attempt.seconds.items()},
    }


def _steps(attempt: AttemptSummary) -> str:
    if attempt.steps is None:
        return "none"
    first, last = attempt.steps
    return f"{'about ' * attempt.steps_estimated}{first:,}-{last:,}"


def _hosts(attempt: AttemptSummary) -> str:
    """Name the culprits' hosts, or the job's only one."""
    hosts = attempt.ending.hosts or (attempt.record.hosts if len(attempt.record.hosts) == 1 else ())
    if len(hosts) > _MAX_HOSTS:
        return f"{len(hosts)} hosts"
    return ", ".join(_one_line(host, _MAX_HOST_CHARS) for host in hosts)


def _one_line(text: str, most: int) -> str:
    line = " ".join(console.plain(text).split())
    return line if len(line) <= most else f"{line[: most - 3]}..."
