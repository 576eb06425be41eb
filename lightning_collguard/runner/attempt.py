"""Runs the command once: starts it, passes signals on, and waits until all of its ranks have gone."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_collguard.runner import notes
from lightning_collguard.runner.decisions import Result, find_result
from lightning_collguard.runner.notes import Note
from lightning_collguard.timing import ShutdownBudget

USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
POLL = 0.1
_FOR_A_VERDICT = 30.0
"""How long a rank that has outlived the command gets to notice that the job is over."""
_AFTER_SIGTERM = 10.0


class CommandRun:
    """Runs the command once, in this process's own group, so that a terminal's keys reach it as they always do.

    Raises:
        OSError: The command cannot be started.
    """

    def __init__(self, command: Sequence[str], folder: Path, variables: Mapping[str, str]) -> None:
        self._folder = folder
        self._passed_on: set[int] = set()
        self._left_for_ranks: signal.Signals | None = None
        # With these, srun lets the survivors of a fault finish their rescue, and passes the first Ctrl-C on.
        for_srun = {"SLURM_KILL_BAD_EXIT": "0", "SLURM_DISABLE_STATUS": "1"}
        folder.mkdir(parents=True)  # the command may have cleaned the working directory
        self._process = subprocess.Popen(
            command,
            env={**for_srun, **os.environ, **variables, notes.FOLDER: str(folder), notes.HOST: socket.gethostname()},
            close_fds=False,  # a launcher around this one, such as mpirun, may have passed descriptors
            preexec_fn=_ignore_user_signals,
        )

    def exit_code(self) -> int | None:
        return self._process.poll()

    def read_notes(self) -> list[Note]:
        return notes.read_all(self._folder)

    def result(self, code: int, signalled: int | None) -> Result:
        """Return how the attempt has ended, given the command's exit code."""
        found = self.read_notes()
        gone = [note for note in found if note.host == socket.gethostname() and not _local_processes([note])]
        return find_result(code, found, signalled, gone)

    def pass_on(self, number: int) -> None:
        """Ask the job to end. Call this again and again, since the way to the job depends on how far it has started.

        A rank under ``Recovery`` takes the signal from a file, so no launcher hears of it and cuts the save short.
        """
        if number == signal.SIGINT:
            if not _is_in_foreground():  # or else the terminal has sent it to the command too
                self._send_once(number)
            return
        stop = signal.SIGUSR1 if number in USER_SIGNALS else signal.SIGTERM
        if stop is not self._left_for_ranks:
            with suppress(OSError):
                (self._folder / notes.SIGNAL_FILE).write_text(str(int(stop)))
                self._left_for_ranks = stop
        found, is_srun = self.read_notes(), self._is_srun()
        is_ending = [note for note in found if note.takes_signals or note.exit_code is not None]
        is_left_to_ranks = is_ending if is_srun else _local_processes(is_ending)
        # srun's tasks do not inherit that the user signals are ignored, so these would kill them.
        if not is_left_to_ranks and not (is_srun and number in USER_SIGNALS):
            self._send_once(number)

    def wait_for_ranks(self, *, is_stopping: bool) -> None:
        """After the command has failed, let its ranks on this host finish saving. Then end whatever is left of it."""
        started = time.monotonic()
        while time.monotonic() - started < ShutdownBudget().longest_save:
            may_notice = time.monotonic() - started < _FOR_A_VERDICT
            found = self.read_notes()
            awaited = [
                note for note in found if note.ending or (may_notice and (note.takes_signals or not is_stopping))
            ]
            if not _local_processes(awaited):
                break
            time.sleep(POLL)
        ranks = _local_processes(self.read_notes())
        _signal_all(ranks, signal.SIGTERM)
        _wait_until_gone(ranks)
        left = [*ranks, *self._undetached_processes()]
        _signal_all(left, signal.SIGKILL)
        _wait_until_gone(left)
        with suppress(ChildProcessError):  # as process 1 of a container, this has inherited the orphans
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    def _send_once(self, number: int) -> None:
        if number not in self._passed_on:
            self._passed_on.add(number)
            self._process.send_signal(number)

    def _is_srun(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).name() == "srun"
        return False

    def _undetached_processes(self) -> list[psutil.Process]:
        """Return the attempt's processes, but for those that the program has detached, such as an upload."""
        groups = {os.getpgrp(), *(note.pid for note in self.read_notes() if note.host == socket.gethostname())}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) in groups and process.environ().get(notes.FOLDER) == str(self._folder):
                    found.append(process)
        return found


def _ignore_user_signals() -> None:
    """Have the command inherit that these are ignored. They would kill torchrun, and a rank that is still importing."""
    for number in USER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _local_processes(found: Sequence[Note]) -> list[psutil.Process]:
    """Return the live processes on this host that have written ``found``."""
    processes = []
    for note in found:
        with suppress(psutil.Error):
            process = psutil.Process(note.pid)
            # The id may have been used again since, or may be one from another host or from inside a container.
            if note.host == socket.gethostname() and abs(process.create_time() - note.started) < 2:
                processes.append(process)
    return list(filter(_is_alive, processes))


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _signal_all(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _wait_until_gone(processes: Sequence[psutil.Process]) -> None:
    deadline = time.monotonic() + _AFTER_SIGTERM
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(POLL / 5)
