"""Finding the few lines of a log that matter, at the speed of ``bytes.find``."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from lightning_collguard.diagnosis import known_errors
from lightning_collguard.diagnosis.known_errors import ErrorPattern
from lightning_collguard.report.console import plain

# Every sign, and every line that gives the job's size, holds one of these.
_WORDS = (
    b"rror|xception|Interrupt|imeout|imed out|NCCL WARN|ailed|Kill|-kill|_kill|OOM|exitcode|erminated|SIGTERM|by peer|"
    b"DUE TO|CANCELLED|n fault|Xid|f memory|d memory|f Memory|called by all|collguard:|"
    b"Duplicate GPU|no socket|MEMBER|Starting with|orld_size|nranks"
).split(b"|")
_PAIRS = {word: [np.frombuffer(word[at:], "<u2", (len(word) - at) // 2) for at in (0, 1)] for word in _WORDS}
_REACH, _CONTEXT = 1500, 24_000
"""How far a line is followed either side of a hit, and how far back its traceback."""
_SMALL = 256 * 1024
"""In a log this short, which may have been rewrapped, every line is read."""
_MOST_EVENTS, _MOST_RANKS = 60_000, 200_000
_PATIENCE, _PATIENCE_IN_FLOODS = 1000, 6
"""How many lines in a row may say nothing new, before the rest of a chunk is only skimmed."""
_DIGITS = bytes.maketrans(b"123456789\r", b"000000000\n")

_BREAK = re.compile(rb"[\r\n]")
_OWN_RANK = re.compile(r"\[rank:? ?(\d{1,6})\]")
_OTHER_RANKS = re.compile(
    r"^\s*(\d{1,6}): |\[(?:Rank|RANK) (\d{1,6})\]|default_pg\) Rank (\d{1,6})\]|\[default(\d{1,3})\]:|"
    r"^\[\d+,(\d{1,6})\]<std"
)
_VICTIM = re.compile(r"local_rank:(\d+)|process(\d+)terminated|task(\d+):")
_SUMMARY_RANK = re.compile(r"rank\s*: (\d+) \(local_rank")
_FILE_RANK = re.compile(r"rank[-_.]?(\d{1,6})(?!\d)[^/\\]*$|attempt_\d+[/\\](\d{1,3})[/\\]", re.IGNORECASE)
_WORLD = re.compile(
    r"MEMBER:\d+/(\d{1,6})|Startingwith(\d{1,6})processes|\d+/(\d{1,6})clientsjoined|[^_]world_size[=:](\d{1,6})|nranks(\d{1,6})"
)
_EXCEPTION = re.compile(r"(?:^|[\]):] ?)((?:\w+\.)*(?:\w*(?:Error|Exception)|KeyboardInterrupt))(?::\s|$)")
_WRAPPERS = re.compile(
    r"ChildFailedError|ProcessRaisedException|ProcessExitedException|SignalException|CalledProcessError"
)
_RECORD = re.compile(r"\[rank:? ?\d+\]|\b[EWI]\d{4} \d\d:")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)')
_WORK = re.compile(r"SeqNum=(\d+),OpType=(\w+)(?:,NumelIn=(\d+))?")
_GROUP = re.compile(r"PG ?ID ?(\d+)|\[PG (\d+) Rank")


@dataclass(frozen=True)
class Event:
    sign: ErrorPattern | None
    """``None``: a Python exception that the table does not know."""
    rank: int | None
    path: str
    line: int
    text: str
    frame: str | None = None
    work: tuple[int, str, str] | None = None
    """A watchdog's collective: its number, its type and its input's size."""


@dataclass
class Findings:
    """The first event of each kind on each rank, in the order of the input."""

    events: dict[object, Event] = field(default_factory=dict)
    world: int = 0
    ranks: set[int] = field(default_factory=set)
    lines: int = 0


class Scanner:
    """One file's."""

    def __init__(self, findings: Findings, path: str) -> None:
        self._findings, self._path = findings, path
        self._file_rank = _number(_FILE_RANK.search(path))
        self._shapes: set[int] = set()
        self._floods, self._refrains = 0, deque[bytes](maxlen=4)
        self._lines = 0
        self._counted = (0, 0)
        """An offset in the current buffer, and how many lines end before it."""
        if self._file_rank is not None:
            findings.ranks.add(self._file_rank)

    def scan(self, chunks: Iterable[bytes]) -> None:
        buffer, start = b"", 0
        for chunk in chunks:
            if len(buffer) > 2 * _REACH + start:
                # The end waits for the next chunk, in which its lines may go on.
                stop = len(buffer) - 2 * _REACH
                self._scan(buffer, start, stop, every_line=False)
                kept = max(stop - _CONTEXT, 0)
                self._lines += buffer.count(b"\n", 0, kept)
                buffer, start = buffer[kept:], stop - kept
            buffer += chunk
        self._scan(buffer, start, len(buffer), every_line=not start and len(buffer) <= _SMALL)
        self._findings.lines += self._lines + buffer.count(b"\n")

    def _scan(self, buffer: bytes, start: int, stop: int, *, every_line: bool) -> None:
        self._counted, found = (0, 0), len(self._findings.events)
        if every_line:
            for offset in [0, *(match.end() for match in _BREAK.finditer(buffer))]:
                self._read(buffer, offset, rewrapped=True)
            return
        flooded = []
        for word in _possible_words(buffer):
            stale, at = 0, buffer.find(word, start, stop + len(word) - 1)
            while at >= 0 and stale < (_PATIENCE if self._floods < 20 else _PATIENCE_IN_FLOODS):
                end = _BREAK.search(buffer, at, at + _REACH)
                stale = 0 if self._read(buffer, at) else stale + (1 if end else 100)  # an overlong line is dear
                at = buffer.find(word, end.end() if end else at + _REACH, stop + len(word) - 1)
            if at >= 0:
                flooded.append(word)
                self._note_refrain(buffer, at)
        self._floods = self._floods + 1 if flooded else 0
        for at in self._novelties(buffer, start, stop, flooded) if flooded else ():
            self._read(buffer, at)
        events = self._findings.events
        for key, _ in (
            sorted(list(events.items())[found:], key=lambda item: item[1].line) if len(events) > found else ()
        ):
            events[key] = events.pop(key)

    def _note_refrain(self, buffer: bytes, at: int) -> None:
        """Remember a line that has been read and said nothing new, less its digits."""
        begin, end = buffer.rfind(b"\n", max(at - _REACH, 0), at), buffer.find(b"\n", at, at + _REACH)
        refrain = buffer[begin + 1 : end + 1].translate(None, b"0123456789")
        if begin >= 0 and end >= 0 and refrain not in self._refrains and not self._read(buffer, at):
            self._refrains.append(refrain)

    def _novelties(self, buffer: bytes, start: int, stop: int, words: list[bytes]) -> Iterator[int]:
        """In a flood of lines that say nothing new, those that are new in more than their digits."""
        rest = buffer[buffer.rfind(b"\n", max(start - _REACH, 0), start) + 1 or start :].translate(None, b"0123456789")
        for refrain in self._refrains:
            rest = rest.replace(refrain, b"")
        if not any(word in rest.rpartition(b"\n")[0] or not self._refrains for word in words):
            return
        # Whole lines only: a part of one would look new, and match every line of the flood.
        first = buffer.rfind(b"\n", max(start - _REACH, 0), start) + 1 or start
        shapes, budget = b"\n" + buffer[first : stop + _REACH].translate(_DIGITS) + b"\n", 500
        if len(self._shapes) > 100_000:
            self._shapes.clear()
        for shape in dict.fromkeys(shapes.split(b"\n")):
            if budget and hash(shape) not in self._shapes:
                self._shapes.add(hash(shape))
                word, at = next((word for word in words if word in shape), b""), -1
                budget -= bool(word)
                for _ in range(_PATIENCE if word else 0):  # other ranks' lines have the same shape
                    if (at := shapes.find(b"\n" + shape + b"\n", at + 1)) < 0:
                        break
                    yield first + at + shape.find(word)

    def _read(self, buffer: bytes, at: int, *, rewrapped: bool = False) -> bool:
        """Read the line around ``at``. Returns whether it said anything new."""
        floor = max(at - _REACH, 0)
        begin = max(buffer.rfind(b"\n", floor, at) + 1, buffer.rfind(b"\r", floor, at) + 1, floor)
        line, *following = _split(buffer[begin : at + _REACH])
        rank, findings = _rank_of(line), self._findings
        news = rank is not None and rank not in findings.ranks and len(findings.ranks) < _MOST_RANKS
        if news and rank is not None:
            findings.ranks.add(rank)
        own = known_errors.squeeze(line)
        rest = _continuation(following) if rewrapped else []
        whole = own + known_errors.squeeze("".join(rest))
        if (size := _WORLD.search(f" {own}")) and (_number(size) or 0) > findings.world:
            findings.world, news = _number(size) or 0, True
        raised = _EXCEPTION.search(line)
        starts = [(each, match.start()) for each in known_errors.PATTERNS if (match := each.regex.search(whole))]
        sign = next((each for each, at in starts if at < len(own)), None)
        if sign is None and raised:  # an exception's message may go on in the next lines
            sign = next(
                (each for each, at in starts if at < len(own) + len(known_errors.squeeze("".join(rest[:3])))), None
            )
        if (
            (sign is None and (not raised or _WRAPPERS.search(line)))
            or 'File "' in line
            or re.search(r"^\W*raise |: +raise ", line)
        ):
            return news
        earlier = (
            _split(buffer[max(begin - _CONTEXT, 0) : begin]) if rank is None or raised or "exitcode" in own else []
        )
        if sign is not None and sign.name in ("killed", "crashed", "host-memory"):
            rank = _victim(whole, earlier, rank)
        elif rank is None and rewrapped:
            rank = next((found for text in earlier[:-6:-1] if (found := _rank_of(text)) is not None), None)
        rank = self._file_rank if rank is None else rank
        key = (sign.name if sign else raised and raised[1], rank)
        if key in findings.events or len(findings.events) >= _MOST_EVENTS:
            return news
        frames = _traceback(earlier, _rank_of(line)) if raised else None
        if sign is None and frames is None:
            return news  # a message that only mentions an error
        work = _WORK.search(whole) if sign and sign.name == "watchdog" and not _number(_GROUP.search(line)) else None
        cut = sign is not None and not sign.regex.search(own)
        text = " ".join(" ".join([line[max(line.find("[rank"), 0) :], *rest[: 3 * cut]]).split())[:400]
        collective = work and (int(work[1]), work[2], work[3] or "")
        findings.events[key] = Event(
            sign, rank, self._path, self._line_at(buffer, begin), text, _own_frame(frames), collective
        )
        return True

    def _line_at(self, buffer: bytes, offset: int) -> int:
        known, lines = self._counted if offset >= self._counted[0] else (0, 0)
        self._counted = (offset, lines + buffer.count(b"\n", known, offset))
        return self._lines + self._counted[1] + 1


def _possible_words(buffer: bytes) -> list[bytes]:
    """One pass notes the pairs of bytes at even offsets. That rules out most words, each of which would cost a pass."""
    present = np.zeros(1 << 16, bool)
    present[np.frombuffer(buffer, "<u2", len(buffer) // 2)] = True
    return [word for word, alignments in _PAIRS.items() if any(present[pairs].all() for pairs in alignments)]


def _split(data: bytes) -> list[str]:
    return [plain(line) for line in re.split(r"\r*\n|\r", data.decode(errors="replace").rstrip("\r\n"))]


def _continuation(lines: list[str]) -> list[str]:
    """The lines that may be the rest of the one before them."""
    starts = (
        re.match(r"\s*$|\[(default|[EWI][\d ])|Traceback|\s+File |\S+:\d+:\d+ |[EWI]\d{4} |\d+: ", line)
        or _RECORD.search(line)
        for line in lines[:12]
    )
    return lines[: next((index for index, start in enumerate(starts) if start), 12)]


def _rank_of(line: str) -> int | None:
    """The last prefix, since a line may begin with another rank's unfinished one."""
    own = _OWN_RANK.findall(line)
    return int(own[-1]) if own else _number(_OTHER_RANKS.search(line))


def _victim(squeezed: str, earlier: list[str], rank: int | None) -> int | None:
    """A launcher reports the kill, and names the rank on that line or the one before."""
    summary = next((found for text in earlier[:-4:-1] if (found := _SUMMARY_RANK.search(text))), None)
    named = _number(_VICTIM.search(squeezed) or summary)
    return rank if named is None else named


def _traceback(earlier: list[str], rank: int | None) -> list[tuple[str, ...]] | None:
    """The frames above an exception's line, innermost first. ``None`` if it ends no traceback, or an ignored one."""
    own = [line for line in earlier if rank is None or _rank_of(line) in (rank, None)]
    start = next((index for index in reversed(range(len(own))) if "Traceback (most recent" in own[index]), None)
    if not any("File " in line for line in own[-8:]) or (start and "Exception ignored" in own[start - 1]):
        return None
    return _FRAME.findall("\n".join(own[start or 0 :]))[::-1]


def _own_frame(frames: list[tuple[str, ...]] | None) -> str | None:
    own = [
        frame
        for frame in frames or ()
        if not re.search(r"-packages[/\\]|lib[/\\]python\d|<frozen|lightning_collguard[/\\]", frame[0])
    ]
    return next((f"{path}:{line} in {name}" for path, line, name in [*own, *(frames or ())]), None)


def _number(match: re.Match[str] | None) -> int | None:
    return next((int(group) for group in match.groups() if group), None) if match else None
