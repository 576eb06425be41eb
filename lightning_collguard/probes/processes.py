"""The job's other ranks on this host, as the process table shows them. Only these are ever signalled."""

from __future__ import annotations

import hashlib
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lightning_collguard.protocol.messages import ProcessStatus


@dataclass(frozen=True)
class ProcessId:
    """Identifies a rank's process, even after its pid has been reused."""

    rank: int
    pid: int
    born: float
    attempt: int = 0


def host_key() -> str:
    """Equal for processes that share a process table and a network."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        parts += [os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net")]
    return hashlib.blake2s(" ".join(parts).encode(), digest_size=8).hexdigest()


def own_card(rank: int, attempt: int) -> ProcessId:
    return ProcessId(rank, os.getpid(), _born(os.getpid()), attempt)


class LocalRanks:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.cards: dict[int, ProcessId] = {}
        """Includes this rank's. The link thread replaces it."""
        self.exit_codes: dict[int, int] = {}
        """By pid. Any thread adds to it."""
        self._oom_kills = _oom_kills()

    def meet(self, cards: Iterable[ProcessId], attempt: int) -> None:
        """Learn of the host's ranks. Under torchrun the store still holds the cards of earlier attempts."""
        known = dict(self.cards)
        for card in {card.rank: card for card in cards}.values():
            if card.attempt == attempt or _process(card) is not None:
                known[card.rank] = card
        self.cards = known

    def others(self) -> list[ProcessId]:
        """The next rank first."""
        cards = [card for card in self.cards.values() if card.rank != self._rank]
        return sorted(cards, key=lambda card: (card.rank < self._rank, card.rank))

    def look(self, *, at_all: bool = False) -> tuple[ProcessStatus, ...]:
        """Neighbours that are not running. By default up to the first that is, which in turn watches the rest."""
        found = []
        for card in self.others():
            if process_status := self._sight(card):
                found.append(process_status)
            elif not at_all:
                break
        return tuple(found)

    def kill(self, ranks: Iterable[int]) -> None:
        for rank in ranks:
            card = self.cards.get(rank)
            if card and rank != self._rank and (process := _process(card)):
                self.kill_helpers(process)
                with suppress(psutil.Error):
                    process.kill()

    def kill_helpers(self, parent: psutil.Process) -> None:
        """Kill what ``parent`` has started, loader workers above all; ranks that it launched end by themselves."""
        ranks = {card.pid for card in self.cards.values()}
        with suppress(psutil.Error):
            for child in parent.children():
                if child.pid not in ranks:
                    self.kill_helpers(child)
                    with suppress(psutil.Error):
                        child.kill()

    def _sight(self, card: ProcessId) -> ProcessStatus | None:
        process = _process(card)
        try:
            status = process.status() if process else psutil.STATUS_DEAD
        except psutil.NoSuchProcess:
            status = psutil.STATUS_DEAD
        except psutil.Error:
            return None
        if status == psutil.STATUS_ZOMBIE:
            with suppress(OSError, ValueError, IndexError):
                self.exit_codes.setdefault(card.pid, os.waitstatus_to_exitcode(int(_stat(card.pid)[49])))
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            code = self.exit_codes.get(card.pid)
            oom_kills = _oom_kills() - self._oom_kills if code in (None, -9) else 0
            return ProcessStatus(card.rank, card.pid, "gone", code, oom_kills)
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return ProcessStatus(card.rank, card.pid, "stopped" if status == psutil.STATUS_STOPPED else "traced")
        return None


def _process(card: ProcessId) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        if _born(card.pid) == card.born:
            return psutil.Process(card.pid)
    return None


def _born(pid: int) -> float:
    try:
        return float(_stat(pid)[19])  # ticks since boot: unlike create_time(), this survives a change of the clock
    except (OSError, IndexError):
        return psutil.Process(pid).create_time()


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _oom_kills() -> int:
    paths = ["/sys/fs/cgroup/memory.events", "/proc/vmstat"]
    with suppress(OSError):
        paths.insert(0, f"/sys/fs/cgroup{Path('/proc/self/cgroup').read_text().split('::')[-1].strip()}/memory.events")
    for path in paths:
        with suppress(OSError, ValueError, KeyError):
            return int(dict(line.split() for line in Path(path).read_text().splitlines())["oom_kill"])
    return 0
