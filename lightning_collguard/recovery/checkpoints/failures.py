"""Counts how often in a row a job has failed at one step, which shows that restarting it will not help."""

from __future__ import annotations

from contextlib import suppress

from lightning_collguard.recovery.checkpoints.folder import FORMAT, HIDDEN, CheckpointFolder
from lightning_collguard.report import files

_TOO_OFTEN = 3


def record(
    folder: CheckpointFolder, attempt: str, step: int, batch: str, to_avoid: str = "", verdict: str = ""
) -> None:
    """Note that ``attempt`` has failed in the step after the first ``step`` ones.

    ``batch`` names its batch, and ``to_avoid`` a checkpoint that the next attempt should not resume from. ``verdict``
    is the kind of the guard's verdict, if there is one.
    """
    if (last := _read(folder)).get("attempt") != attempt:
        times = last.get("times", 0) + 1 if last.get("step") == step else 1
        content = {
            "step": step,
            "batch": batch,
            "times": times,
            "attempt": attempt,
            "avoid": to_avoid,
            "verdict": verdict,
        }
        folder.write_json(_path(folder), {"format": FORMAT, **content})


def checkpoint_to_avoid(folder: CheckpointFolder) -> str:
    """Return the name of the checkpoint from which the last attempt could not go on, if there is one."""
    return str(_read(folder).get("avoid", ""))


def stalled_step(folder: CheckpointFolder) -> int | None:
    """Return the step at which the last attempt was ended for a standstill, if it was."""
    last = _read(folder)
    return last.get("step") if last.get("verdict") in ("stalled", "transport", "diverged") else None


def forget(folder: CheckpointFolder, step: int) -> None:
    """Drop the record if training, which stands at ``step``, has got past the failure."""
    if _read(folder).get("step", step) < step:
        folder.remove(_path(folder))


def warning(folder: CheckpointFolder) -> str | None:
    """Return what to tell the user, if the job has failed at one step too often."""
    last = _read(folder)
    if last.get("times", 0) < _TOO_OFTEN:
        return None
    return (
        f"this job has failed {last['times']} times in a row at the same step, after step {last['step']:,}, on "
        f"{last['batch']}. Another restart is unlikely to help: look at that batch, and at the code that runs there."
    )


def _read(folder: CheckpointFolder) -> files.Json:
    with suppress(Exception):
        return files.read_json(_path(folder))
    return {}


def _path(folder: CheckpointFolder) -> str:
    return folder.path(HIDDEN, "failures.json")
