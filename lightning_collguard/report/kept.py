"""Say in a fatal incident what work was kept: the last checkpoint, and what came of a rescue."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_collguard._internals.utils.text import duration
from lightning_collguard.report import console
from lightning_collguard.report.files import Json


@dataclass(frozen=True)
class Kept:
    """The newest checkpoint that a rank has saved or loaded, and the work that it has done since."""

    checkpoint: str | None
    step: int
    """The step at which the checkpoint was saved."""
    steps_lost: int
    seconds_lost: float


def build(kept: Kept, *, rescuing: bool = False, rescue: str | None = None) -> Json:
    """Return an incident's ``kept``.

    Args:
        kept: What the reporting rank knows.
        rescuing: A rescue is about to be tried.
        rescue: What came of one, in words.
    """
    work = f"{kept.steps_lost:,} step{'' if kept.steps_lost == 1 else 's'} and {duration(kept.seconds_lost)}"
    are_lost = "are lost unless the rescue succeeds" if rescuing else "are lost"
    if kept.checkpoint is None:
        text = f"no checkpoint that the guard has seen. {work} of training {are_lost}."
    else:
        loss = f"The {work} since then {are_lost}" if kept.steps_lost else "No finished step is lost"
        text = f"{console.relative_to_cwd(kept.checkpoint)}, from step {kept.step:,}. {loss}."
    return {
        "checkpoint": kept.checkpoint,
        "step": kept.step,
        "steps_lost": kept.steps_lost,
        "minutes_lost": round(kept.seconds_lost / 60, 2),
        "text": text,
        "rescue": rescue,
        **({"is_rescuing": True} if rescuing else {}),
    }
