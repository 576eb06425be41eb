"""Finds the job's other ranks on this host in the process table. Only these and their children get signals."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import signal
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_collguard._internals.protocol.messages import ProcessId, ProcessState, ProcessStatus

INIT_PID = 1
"""The first process of a container. From inside, it gets only the signals for which it has a handler."""
INIT_EXIT_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGTERM) - 2
"""A rank that is process 1 exits on this signal, since it ignores SIGKILL."""

# Fields of /proc/<pid>/stat, counted from the one after the process's name.
_START_TIME = 19
_EXIT_STATUS = 49


def host_key() -> str:
    """Return a key that is equal for processes that share a process table and a network."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        parts += [os.readlink("/proc/self/ns/pid"), os.readlink("/proc/self/ns/net")]
    return hashlib.blake2s(" ".join(parts).encode(), digest_size=8).hexdigest()


def own_process_id(rank: int, attempt: int) -> ProcessId:
    """Return what lets the other ranks of this host find this process."""
    return ProcessId(rank, os.getpid(), _start_time(os.getpid()), attempt)


class LocalRanks:
    """Watches and, when the job is ended, kills the processes of the ranks on this host."""

    def __init__(self, rank: int) -> None:
        self.by_rank: dict[int, ProcessId] = {}
        """The processes of this host's ranks, this one included. The heartbeat thread replaces it."""
        self.exit_codes: dict[int, int] = {}
        """The exit codes that are known, by process id. Any thread adds to it."""
        self._rank = rank
        self._oom_kills_at_start = _oom_kills()

    def add(self, processes: Iterable[ProcessId], attempt: int) -> None:
        """Learn of the host's ranks. Under torchrun the store still lists those of earlier attempts."""
        known = dict(self.by_rank)
        for process in {each.rank: each for each in processes}.values():
            if process.attempt == attempt or _find(process) is not None:
                known[process.rank] = process
        self.by_rank = known

    def others(self) -> list[ProcessId]:
        """Return the other ranks, the next higher one first."""
        others = [process for process in self.by_rank.values() if process.rank != self._rank]
        return sorted(others, key=lambda process: (process.rank < self._rank, process.rank))

    def not_running(self, *, check_all: bool = False) -> tuple[ProcessStatus, ...]:
        """Return the ranks that are gone or stopped. By default stop at one that runs, which watches the next."""
        found = []
        for process in self.others():
            if status := self._status(process):
                found.append(status)
            elif not check_all:
                break
        return tuple(found)

    def gone(self) -> list[ProcessStatus]:
        """Return all the ranks whose process has ended."""
        return [status for status in self.not_running(check_all=True) if status.state is ProcessState.GONE]

    def kill(self, ranks: Iterable[int]) -> None:
        """Kill those of ``ranks`` that are on this host, with their workers. This rank is left out."""
        for rank in ranks:
            known = self.by_rank.get(rank)
            if known and rank != self._rank and (process := _find(known)):
                self._kill_children(process)
                with suppress(psutil.Error):
                    if process.pid == INIT_PID:
                        process.send_signal(INIT_EXIT_SIGNAL)
                        process.resume()
                    else:
                        process.kill()

    def kill_own_workers(self) -> None:
        """Kill this rank's loader workers and other children, but none that the user has detached."""
        self._kill_children(psutil.Process())
        ranks = {process.pid for process in self.by_rank.values()}
        for child in multiprocessing.active_children():
            if child.daemon and child.pid not in ranks:  # Python would end it at exit, whatever its process group
                child.kill()

    def _kill_children(self, parent: psutil.Process) -> None:
        """Kill what ``parent`` has started in its own process group. Ranks that it launched end by themselves."""
        ranks = {process.pid for process in self.by_rank.values()}
        with suppress(psutil.Error):
            for child in parent.children():
                with suppress(psutil.Error, OSError):
                    if child.pid not in ranks and _same_group(child.pid, parent.pid):
                        self._kill_children(child)
                        child.kill()

    def _status(self, known: ProcessId) -> ProcessStatus | None:
        process = _find(known)
        try:
            status = process.status() if process else psutil.STATUS_DEAD
        except psutil.NoSuchProcess:
            status = psutil.STATUS_DEAD
        except psutil.Error:
            return None
        if status == psutil.STATUS_ZOMBIE:
            with suppress(OSError, ValueError, IndexError):
                self.exit_codes.setdefault(known.pid, os.waitstatus_to_exitcode(int(_stat(known.pid)[_EXIT_STATUS])))
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            code = self.exit_codes.get(known.pid)
            oom_kills = _oom_kills() - self._oom_kills_at_start if code in (None, -9) else 0
            return ProcessStatus(known.rank, known.pid, ProcessState.GONE, code, oom_kills)
        if status == psutil.STATUS_STOPPED:
            return ProcessStatus(known.rank, known.pid, ProcessState.STOPPED)
        if status == psutil.STATUS_TRACING_STOP:
            return ProcessStatus(known.rank, known.pid, ProcessState.TRACED)
        return None


def _same_group(one: int, other: int) -> bool:
    return not hasattr(os, "getpgid") or os.getpgid(one) == os.getpgid(other)


def _find(known: ProcessId) -> psutil.Process | None:
    with suppress(psutil.NoSuchProcess):
        if _start_time(known.pid) == known.started:
            return psutil.Process(known.pid)
    return None


def _start_time(pid: int) -> float:
    try:
        return float(_stat(pid)[_START_TIME])  # ticks since boot, which unlike create_time() survive a clock's change
    except (OSError, IndexError):
        return psutil.Process(pid).create_time()


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _oom_kills() -> int:
    """Return how many processes the kernel has killed for memory: in this cgroup if that is known, else on the host."""
    paths = ["/sys/fs/cgroup/memory.events", "/proc/vmstat"]
    with suppress(OSError):
        paths.insert(0, f"/sys/fs/cgroup{Path('/proc/self/cgroup').read_text().split('::')[-1].strip()}/memory.events")
    for path in paths:
        with suppress(OSError, ValueError, KeyError):
            return int(dict(line.split() for line in Path(path).read_text().splitlines())["oom_kill"])
    return 0
