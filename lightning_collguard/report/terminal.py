"""Print verdicts and the live table of progress. In a log, the table gives way to plain lines."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import rich
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lightning_collguard._internals.protocol.messages import Progress
from lightning_collguard._internals.utils.log import log_text, on_console, write_to_screen
from lightning_collguard._internals.utils.text import duration, name_ranks
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.wait_graph import wait_of
from lightning_collguard.report.console import plain, width_of

_MAX_ROWS = 8
_DOWN = "\x1bD"
_SAVE = "\x1b7"
_RESTORE = "\x1b8"
_ERASE_BELOW = "\x1b[J"
_ERASE_LINE = "\r\x1b[K"
_FIRST_GAP = 4.0
_LONGEST_GAP = 300.0
_SHOW_AFTER = 1.0
_CLEAR_FOR = 0.75
"""How long the table stays away after this rank's work has ended, until the heartbeats say so too."""


@dataclass(frozen=True)
class ProgressTable:
    """Who is still working, and who waits for them."""

    working: Mapping[int, Progress]
    waiting: Sequence[int] = ()
    waited: float = 0.0

    @property
    def slowest(self) -> list[int]:
        """The working ranks, the one with the longest way to go first."""
        return sorted(self.working, key=lambda rank: (-(self.working[rank].eta or 0), self.working[rank].done))


def progress_table(job: JobView) -> ProgressTable | None:
    """Return the table for the ranks that have been at some counted work for a while; ``None`` if there are none."""
    waiters = [view for graph in job.graphs for view in graph.waiters]
    waited = max((wait_of(view).age for view in waiters), default=0.0)
    working = {}
    for view in job.ranks:
        progress = view.heartbeat.progress
        if not progress or not view.fresh or not (progress.done or progress.total) or progress.elapsed < _SHOW_AFTER:
            continue
        # Work with no name is a loop that fetches batches. It is shown if it holds others up, or delays the first step.
        matters = progress.name or waited >= _SHOW_AFTER or (progress.elapsed >= 5 and not view.heartbeat.step)
        if matters and not (view.wait and view.wait.age >= _SHOW_AFTER):
            working[view.rank] = progress
    return ProgressTable(working, [view.rank for view in waiters], waited) if working else None


class Terminal:
    """Standard error. Any thread may call this; the writing is done on the console thread, which may block."""

    def __init__(self) -> None:
        self._drawn = False
        self._clear_until = 0.0
        self._line_due = 0.0
        self._gap = _FIRST_GAP

    @property
    def width(self) -> int | None:
        """The terminal's width; ``None`` when the output is not a terminal."""
        return width_of(_console())

    def print(self, text: Text, level: int, before: Callable[[], None] = lambda: None) -> None:
        """Log ``text`` in one piece, so that no other rank's output lands in the middle. Call ``before`` just ahead."""
        if not text:
            return
        console = _console()
        with console.capture() as capture:
            console.print(text, soft_wrap=True, end="")
        styled = _ERASE_LINE + capture.get() if console.is_terminal else None  # a progress bar may hold the line
        self._clear()
        before()
        log_text(text.plain, level, styled)

    def show(self, table: ProgressTable | None, now: float) -> None:
        """Show the table, or with ``None`` remove it. Call this a few times a second."""
        if table is None:
            self._clear()
            return
        console = _console()
        if console.is_terminal and not console.is_dumb_terminal and not _other_live_display():
            if now >= self._clear_until:
                self._draw(console, _render(table))
        elif now >= self._line_due:
            # Lines thin out over a long wait and over repeats, and start afresh after a calm spell.
            self._gap = _FIRST_GAP if now > self._line_due + _LONGEST_GAP else min(2 * self._gap, _LONGEST_GAP)
            self._line_due = now + self._gap
            log_text(_line(table), logging.INFO)

    def clear_display(self) -> None:
        """Remove the table now, since this rank's work is over and its program may print at once."""
        if self._drawn:
            self._clear_until = time.monotonic() + _CLEAR_FOR
            self._clear()

    def _draw(self, console: Console, table: Table) -> None:
        """Draw below the cursor, and put the cursor back. rich's ``Live`` would erase what other ranks have printed."""
        with console.capture() as capture:
            console.print(table, width=console.width - 1)
        lines = capture.get().splitlines()[: max(console.height - 2, 1)]
        room = _DOWN * len(lines) + f"\x1b[{len(lines)}A"
        drawing = room + _SAVE + _ERASE_BELOW + "".join(f"\r\n{line}" for line in lines) + _RESTORE

        def write() -> None:
            if time.monotonic() >= self._clear_until:  # the training thread may have cleared the display since
                self._drawn = True
                write_to_screen(drawing)

        on_console(write)

    def _clear(self) -> None:
        if self._drawn:
            self._drawn = False
            on_console(lambda: write_to_screen(_ERASE_BELOW))


def _console() -> Console:
    return Console(file=sys.stderr, force_jupyter=False, highlight=False, markup=False)


def _other_live_display() -> bool:
    """Whether Lightning's RichProgressBar owns the bottom of the screen, which leaves only plain lines above it."""
    return hasattr(sys.stderr, "rich_proxied_file") or bool(getattr(rich.get_console(), "_live_stack", None))


def _render(work: ProgressTable) -> Table:
    table = Table(box=None, padding=(0, 1), header_style="dim", caption=_waiting(work) or None, caption_justify="left")
    for header in ("collguard", "", "", "done", "rate", "ETA"):
        table.add_column(header, justify="right" if header in ("done", "rate", "ETA") else "left", no_wrap=True)
    for rank in sorted(work.slowest[:_MAX_ROWS]):
        progress = work.working[rank]
        bar = ProgressBar(progress.total, progress.done, width=20) if progress.total else ""
        eta = "" if progress.eta is None else duration(progress.eta)
        table.add_row(f"rank {rank}", Text(_name(progress)), bar, _done(progress), _rate(progress), eta)
    if len(work.working) > _MAX_ROWS:
        table.add_row(f"+{len(work.working) - _MAX_ROWS} faster")
    return table


def _line(work: ProgressTable) -> str:
    rank = work.slowest[0]
    progress = work.working[rank]
    who = f"rank {rank}" if len(work.working) == 1 else f"the slowest of {len(work.working)} ranks, rank {rank},"
    eta = "" if progress.eta is None else f", ETA {duration(progress.eta)}"
    waiting = f"; {_waiting(work)}" if work.waiting else ""
    return f"collguard: {_name(progress)}: {who} is at {_done(progress)}, {_rate(progress)}{eta}{waiting}"


def _name(progress: Progress) -> str:
    return plain(progress.name)[:40] or "fetching"


def _done(progress: Progress) -> str:
    total = f"/{progress.total:,.0f}" if progress.total else ""
    return f"{progress.done:,.0f}{total} {plain(progress.unit)}".rstrip()


def _rate(progress: Progress) -> str:
    return f"{progress.rate:,.0f}/s" if progress.rate >= 10 else f"{progress.rate:.2g}/s"


def _waiting(work: ProgressTable) -> str:
    return f"{name_ranks(work.waiting)} waiting for {duration(work.waited)}" if work.waiting else ""
