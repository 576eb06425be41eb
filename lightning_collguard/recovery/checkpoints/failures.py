"""Counts how often in a row a job has failed at one step, which shows that restarting it will not help."""

from __future__ import annotations

from contextlib import suppress

import msgspec

from lightning_collguard.recovery.checkpoints.folder import FORMAT, HIDDEN, CheckpointFolder
from lightning_collguard.report import files

_FILE = "failures.json"
_TOO_OFTEN = 3


class Failure(msgspec.Struct, frozen=True):
    """Says where the last attempt that failed did so. The defaults stand for no failure."""

    format: int = FORMAT
    step: int = -1
    """How many steps had been made before the one that failed."""
    batch: str = ""
    times: int = 0
    attempt: str = ""
    avoid: str = ""
    """The name of a checkpoint that the next attempt should not resume from."""
    verdict: str = ""
    """The kind of the guard's verdict, if there was one."""


def record(folder: CheckpointFolder, attempt: str, step: int, batch: str, avoid: str = "", verdict: str = "") -> None:
    """Note that ``attempt`` has failed, unless another of its ranks has. :class:`Failure` describes the arguments."""
    if (before := last(folder)).attempt != attempt:
        times = before.times + 1 if before.step == step else 1
        failure = Failure(FORMAT, step, batch, times, attempt, avoid, verdict)
        folder.write_json(folder.path(HIDDEN, _FILE), msgspec.to_builtins(failure))


def last(folder: CheckpointFolder) -> Failure:
    with suppress(Exception):
        return msgspec.convert(files.read_json(folder.path(HIDDEN, _FILE)), Failure)
    return Failure()


def forget(folder: CheckpointFolder, step: int) -> None:
    """Drop the record if training, which stands at ``step``, has got past the failure."""
    if 0 <= last(folder).step < step:
        folder.remove(folder.path(HIDDEN, _FILE))


def warning(folder: CheckpointFolder) -> str | None:
    """Return what to tell the user, if the job has failed at one step too often."""
    if (failure := last(folder)).times < _TOO_OFTEN:
        return None
    return (
        f"this job has failed {failure.times} times in a row at the same step, after step {failure.step:,}, on "
        f"{failure.batch}. Another restart is unlikely to help: look at that batch, and at the code that runs there."
    )
