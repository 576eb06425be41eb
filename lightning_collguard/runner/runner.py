"""Starts a command again and again, until its job has finished or another attempt would not help."""

from __future__ import annotations

import os
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from lightning_collguard._internals.utils.log import log
from lightning_collguard.report import webhook
from lightning_collguard.runner import decisions, notes, slurm
from lightning_collguard.runner.attempt import POLL, USER_SIGNALS, CommandRun
from lightning_collguard.runner.decisions import AttemptsSoFar, Result
from lightning_collguard.runner.notes import EndReason, Note
from lightning_collguard.runner.slurm import SlurmAction

_BEFORE_SLURM_KILLS = 20.0
"""SLURM kills a job 30 s after its time limit by default, so a job that is still saving by then is requeued early."""


class Runner:
    """Does the work of ``collguard run``, on the main thread.

    Args:
        command: The user's launcher, with its arguments.
        most_restarts: How often it may be started again.
        recover: The ``dirpath`` of a ``Recovery`` that is to be added to the script's Trainer.
    """

    def __init__(self, command: Sequence[str], most_restarts: int, recover: str | None) -> None:
        self._command = command
        self._most_restarts = most_restarts
        self._recover = recover
        self._progress = AttemptsSoFar()
        self._signalled: int | None = None
        self._has_tried_requeue = False
        self._is_first_of_job = not any(os.environ.get(name, "0") != "0" for name in ("SLURM_PROCID", "NODE_RANK"))
        """Each node may have a ``collguard run`` of its own. Only rank 0's requeues the job, and posts."""

    def run(self) -> int:
        """Return the job's exit code. Raises ``OSError`` if the command cannot be started."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *USER_SIGNALS):
            if signal.getsignal(number) is not signal.SIG_IGN or number in USER_SIGNALS:  # as under nohup
                signal.signal(number, self._on_signal)
        # Ranks on other hosts are likelier to see the working directory than the temporary one.
        parent = os.getcwd() if os.access(".", os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix=".collguard-run-", dir=parent, ignore_cleanup_errors=True) as folder:
            Path(folder, ".gitignore").write_text("*\n")
            while (exit_code := self._try_once(Path(folder, str(self._progress.attempts)))) is None:
                pass
        webhook.flush()
        return exit_code

    def _on_signal(self, number: int, _: object) -> None:
        if self._signalled is None or number not in USER_SIGNALS:
            self._signalled = number

    def _try_once(self, folder: Path) -> int | None:
        """Run one attempt. Return the exit code, or ``None`` if another is to follow."""
        attempt = CommandRun(self._command, folder, self._variables())
        code = self._wait_for_command(attempt)
        if attempt.result(code, self._signalled).ending is not None:
            attempt.wait_for_ranks(is_stopping=self._signalled is not None)
        found = attempt.read_notes()
        before, self._progress = self._progress, self._progress.after(found)
        if self._progress.starts_afresh and not before.starts_afresh:
            log("warning: this attempt had another dirpath than the last, so it did not resume. Use a fixed path.")
        if ranks := {note.rank for note in found} - {None}:
            self._is_first_of_job = 0 in ranks
        result = attempt.result(code, self._signalled)
        if self._recover and result.ending is None and not decisions.recovery_folders(found):
            log("warning: --recover had no effect, since no Trainer was fitted. With Fabric, call recover().")
        if result.ending in (None, EndReason.INTERRUPTED):
            return result.exit_code
        # In a pre-emption only the ranks are signalled, and those that were still importing have left no word of it.
        job = slurm.describe_job() if slurm.job_id() else slurm.SlurmJob()
        if job.fate is not SlurmAction.RUNNING:
            result = attempt.result(code, signal.SIGTERM)
        if result.ending is EndReason.STOPPED:
            self._requeue(job, found)
            return result.exit_code
        return self._restart_or_give_up(result)

    def _variables(self) -> dict[str, str]:
        return {
            notes.RESTART_COUNT: str(self._progress.attempts),
            notes.WILL_RESTART: str(int(decisions.will_restart(self._progress, self._most_restarts))),
            **({notes.RECOVER: self._recover} if self._recover else {}),
        }

    def _wait_for_command(self, attempt: CommandRun) -> int:
        terminated_at = None
        while (code := attempt.exit_code()) is None:
            if self._signalled is not None:
                attempt.pass_on(self._signalled)
            if self._signalled == signal.SIGTERM and slurm.job_id() and not self._has_tried_requeue:
                terminated_at = terminated_at or time.monotonic()
                if time.monotonic() - terminated_at >= _BEFORE_SLURM_KILLS:
                    terminated_at = None
                    if (job := slurm.describe_job()).fate is SlurmAction.TIMED_OUT:
                        self._requeue(job, attempt.read_notes())
            time.sleep(POLL)
        return code

    def _requeue(self, job: slurm.SlurmJob, found: Sequence[Note]) -> None:
        may_requeue = self._is_first_of_job and all(note.may_requeue for note in found)
        if slurm.job_id() and may_requeue and not self._has_tried_requeue:
            self._has_tried_requeue = True
            is_asked = self._signalled in USER_SIGNALS or any(note.asks_for_requeue for note in found)
            has_saved = self._progress.after(found).has_saved
            if objection := slurm.requeue_if_due(job, is_asked=is_asked, has_saved=has_saved):
                webhook.post("gave_up", objection)

    def _restart_or_give_up(self, result: Result) -> int | None:
        attempts = self._progress.attempts
        failed = f"attempt {attempts} failed: {result.reason.rstrip('.') or 'the guard ended the job'}."
        if objection := decisions.why_not_restart(result, self._progress, self._most_restarts):
            self._announce("gave_up", f"{failed} Giving up, because {objection}.")
            return result.exit_code
        self._announce("restart", f"{failed} Starting the command again (restart {attempts} of {self._most_restarts}).")
        return None

    def _announce(self, event: str, message: str) -> None:
        log(message)
        if self._is_first_of_job:
            webhook.post(event, message, attempt=self._progress.attempts)
