"""Standard error: messages, and one live table of progress that gives way to plain lines in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import rich
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from lightning_collguard.protocol.messages import Progress
from lightning_collguard.report.console import plain
from lightning_collguard.utils.text import duration, name_ranks

_MOST_ROWS = 8
_DOWN, _SAVE, _RESTORE, _ERASE_BELOW = "\x1bD", "\x1b7", "\x1b8", "\x1b[J"
_FIRST_GAP, _LONGEST_GAP = 4.0, 300.0


@dataclass(frozen=True)
class ProgressTable:
    """Who is still working, and who waits for them."""

    working: Mapping[int, Progress]
    waiting: Sequence[int] = ()
    waited: float = 0.0

    @property
    def slowest(self) -> list[int]:
        return sorted(self.working, key=lambda rank: (-(self.working[rank].eta or 0), self.working[rank].done))


class Terminal:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._drawn, self._hushed_until = False, 0.0
        self._line_due, self._gap = 0.0, _FIRST_GAP

    @property
    def width(self) -> int | None:
        """``None`` when output is not a terminal."""
        console = _console()
        return console.width if console.is_terminal else None

    def print(self, text: Text) -> None:
        with self._lock:
            self._clear()
            console = _console()
            with console.capture() as capture:
                console.print(text, soft_wrap=True)
            # One write, so that other ranks' output cannot land in the middle; a progress bar may hold the line.
            sys.stderr.write(("\r\x1b[K" if console.is_terminal else "") + capture.get())
            sys.stderr.flush()

    def show(self, board: ProgressTable | None, now: float) -> None:
        """Call this a few times a second, with ``None`` when there is nothing to show."""
        with self._lock:
            if board is None:
                self._clear()
                return
            console = _console()
            if console.is_terminal and not console.is_dumb_terminal and not _other_live_display():
                if now >= self._hushed_until:
                    self._draw(console, _table(board))
            elif now >= self._line_due:
                # Lines thin out over a long wait and over repeats, and start afresh after a calm spell.
                self._gap = _FIRST_GAP if now > self._line_due + _LONGEST_GAP else min(2 * self._gap, _LONGEST_GAP)
                self._line_due = now + self._gap
                sys.stderr.write(_line(board) + "\n")
                sys.stderr.flush()

    def hush(self) -> None:
        """The work is over on this rank, whose program may print at once. Beats will say so a moment later."""
        if self._drawn and self._lock.acquire(timeout=0.1):
            try:
                self._hushed_until = time.monotonic() + 0.75
                self._clear()
            finally:
                self._lock.release()

    def _draw(self, console: Console, table: Table) -> None:
        """Below the cursor, which goes back to its place. rich's ``Live`` would erase what other ranks have printed."""
        with console.capture() as capture:
            console.print(table, width=console.width - 1)
        lines = capture.get().splitlines()[: max(console.height - 2, 1)]
        room = _DOWN * len(lines) + f"\x1b[{len(lines)}A"
        sys.stderr.write(room + _SAVE + _ERASE_BELOW + "".join(f"\r\n{line}" for line in lines) + _RESTORE)
        sys.stderr.flush()
        self._drawn = True

    def _clear(self) -> None:
        if self._drawn:
            self._drawn = False
            with suppress(Exception):
                sys.stderr.write(_ERASE_BELOW)
                sys.stderr.flush()


def _console() -> Console:
    return Console(file=sys.stderr, force_jupyter=False, highlight=False, markup=False)


def _other_live_display() -> bool:
    """Lightning's RichProgressBar owns the bottom of the screen, and prints plain lines above itself."""
    return hasattr(sys.stderr, "rich_proxied_file") or bool(getattr(rich.get_console(), "_live_stack", None))


def _table(board: ProgressTable) -> Table:
    table = Table(box=None, padding=(0, 1), header_style="dim", caption=_waiting(board) or None, caption_justify="left")
    for header in ("collguard", "", "", "done", "rate", "ETA"):
        table.add_column(header, justify="right" if header in ("done", "rate", "ETA") else "left", no_wrap=True)
    for rank in sorted(board.slowest[:_MOST_ROWS]):
        progress = board.working[rank]
        bar = ProgressBar(progress.total, progress.done, width=20) if progress.total else ""
        eta = "" if progress.eta is None else duration(progress.eta)
        table.add_row(f"rank {rank}", Text(_name(progress)), bar, _done(progress), _rate(progress), eta)
    if len(board.working) > _MOST_ROWS:
        table.add_row(f"+{len(board.working) - _MOST_ROWS} faster")
    return table


def _line(board: ProgressTable) -> str:
    rank = board.slowest[0]
    progress = board.working[rank]
    who = f"rank {rank}" if len(board.working) == 1 else f"the slowest of {len(board.working)} ranks, rank {rank},"
    eta = "" if progress.eta is None else f", ETA {duration(progress.eta)}"
    waiting = f"; {_waiting(board)}" if board.waiting else ""
    return f"collguard: {_name(progress)}: {who} is at {_done(progress)}, {_rate(progress)}{eta}{waiting}"


def _name(progress: Progress) -> str:
    return plain(progress.name)[:40] or "fetching"


def _done(progress: Progress) -> str:
    total = f"/{progress.total:,.0f}" if progress.total else ""
    return f"{progress.done:,.0f}{total} {plain(progress.unit)}".rstrip()


def _rate(progress: Progress) -> str:
    return f"{progress.rate:,.0f}/s" if progress.rate >= 10 else f"{progress.rate:.2g}/s"


def _waiting(board: ProgressTable) -> str:
    return f"{name_ranks(board.waiting)} waiting for {duration(board.waited)}" if board.waiting else ""
