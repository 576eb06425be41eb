"""Works out how an attempt has ended, and whether to start another. These are pure functions."""

from __future__ import annotations

import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from lightning_collguard._internals.utils.text import counted, describe_exit
from lightning_collguard.exit_codes import EXIT_CODE, STOPPED_CODE
from lightning_collguard.runner.notes import EndReason, Note

MOST_WITHOUT_PROGRESS = 3
_SIGNAL_CODES = 128
"""Shells add this to the number of the signal that has killed a process."""
_INTERRUPTED_CODE = _SIGNAL_CODES + signal.SIGINT


@dataclass(frozen=True)
class Result:
    """How an attempt has ended. With no ``ending``, it has succeeded."""

    ending: EndReason | None
    reason: str
    exit_code: int


@dataclass(frozen=True)
class AttemptsSoFar:
    """What the attempts so far have come to."""

    attempts: int = 0
    steps: dict[str, int] = field(default_factory=dict)
    """The furthest that each count of steps has got."""
    without_progress: int = 0
    """How many attempts in a row have trained to no later step than before."""
    has_begun: bool = False
    has_saved: bool = False
    folders: frozenset[str] = frozenset()
    """Each ``dirpath`` of the last attempt that had any."""
    starts_afresh: bool = False
    """That attempt used none of the folders of the one before it, and so did not resume."""

    def after(self, notes: Sequence[Note]) -> AttemptsSoFar:
        """Return the progress with one more attempt, whose ranks have left ``notes``."""
        steps = dict(self.steps)
        folders = recovery_folders(notes)
        starts_afresh = bool(self.folders) and folders.isdisjoint(self.folders) if folders else self.starts_afresh
        for name, step in (item for note in notes for item in note.steps.items()):
            if step > steps.get(name, 0) and not (name and starts_afresh):
                steps[name] = step
        return AttemptsSoFar(
            attempts=self.attempts + 1,
            steps=steps,
            without_progress=self.without_progress + 1 if steps == self.steps else 0,
            has_begun=self.has_begun or bool(steps) or any(note.has_begun for note in notes),
            has_saved=self.has_saved or any(note.has_saved for note in notes),
            folders=folders or self.folders,
            starts_afresh=starts_afresh,
        )


def recovery_folders(notes: Sequence[Note]) -> frozenset[str]:
    """Return each ``dirpath`` that an attempt has used; none if ``Recovery`` has not been at work."""
    return frozenset(name for note in notes for name in note.steps if name)


def find_result(code: int, notes: Sequence[Note], signalled: int | None, gone: Collection[Note] = ()) -> Result:
    """Return how an attempt has ended.

    Args:
        code: The command's exit code; negative for a signal.
        notes: What its processes have said, the most recent last.
        signalled: The signal that has asked for the job to end, if any.
        gone: Those of ``notes`` whose processes are known to have ended.
    """
    if signalled in (signal.SIGUSR1, signal.SIGUSR2) and not recovery_folders(notes) and code != -signalled:
        signalled = None  # the job has ignored it
    latest = {note.rank: note for note in notes}.values()  # the launcher may have restarted ranks by itself
    # An error that the program has caught does not count, if the command then succeeds.
    ended = [note for note in latest if note.ending and (code or note.exit_code is not None)]
    order = {ending: index for index, ending in enumerate([*EndReason, None])}
    ended.sort(key=lambda note: (not note.reason, note.exit_code != EXIT_CODE, order[note.ending]))
    first = ended[0] if ended else None
    if first is not None and first.ending is EndReason.STOPPED:
        has_failed = any(note.exit_code == EXIT_CODE for note in ended)
        result = Result(EndReason.STOPPED, first.reason, EXIT_CODE if has_failed else STOPPED_CODE)
    elif first is not None:
        result = Result(first.ending, first.reason, first.exit_code or _as_shells_give(code))
    elif code == 0:
        killed = next((note for note in latest if note.is_fitting and note in gone), None)
        if killed is None or len(notes) > len(latest):  # a sweep may kill its own trials
            return Result(None, "", 0)
        result = Result(EndReason.FAULT, f"rank {killed.rank} died while it was training", EXIT_CODE)
    elif code == STOPPED_CODE:
        result = Result(EndReason.STOPPED, f"the command {describe_exit(code)}", code)
    elif 0 < code < _SIGNAL_CODES and _all_have_finished(latest):
        result = Result(EndReason.OWN_EXIT, f"the command {describe_exit(code)}", code)
    else:
        # With no note at all, the job has not come as far as starting the guard or ``Recovery``.
        ending = EndReason.FAULT if notes or code == EXIT_CODE else EndReason.ERROR
        result = Result(ending, f"the command {describe_exit(code)}", _as_shells_give(code))
    if signalled == signal.SIGINT or result.ending is EndReason.INTERRUPTED or code == -signal.SIGINT:
        return Result(EndReason.INTERRUPTED, "Ctrl-C", _INTERRUPTED_CODE)
    if signalled and first is None:
        return Result(EndReason.STOPPED, signal.Signals(signalled).name, STOPPED_CODE)
    if signalled and result.ending in (EndReason.FAULT, EndReason.ERROR):
        return replace(result, ending=EndReason.STOPPED)
    return result


def why_not_restart(result: Result, progress: AttemptsSoFar, most_restarts: int) -> str | None:
    """Return why a failed attempt is the last; ``None`` if another is to follow. ``progress`` includes it."""
    if result.ending is EndReason.NONFINITE:
        return "a restart would train to the same weights"
    if result.ending is EndReason.REFUSED:
        return "a restart would be refused too"
    if result.ending is EndReason.OWN_EXIT:
        return "its training had finished"
    if result.ending is EndReason.ERROR and not progress.has_begun:
        return "no training under CollGuard, guard() or Recovery had begun"
    if progress.without_progress >= MOST_WITHOUT_PROGRESS:
        step = max(progress.steps.values(), default=0)
        return f"{MOST_WITHOUT_PROGRESS} attempts in a row have trained to no later step than {step:,}"
    if progress.attempts > most_restarts:
        return f"it has been restarted {counted(most_restarts, 'time')}, which is all that --restarts allows"
    return None


def will_restart(progress: AttemptsSoFar, most_restarts: int) -> bool:
    """Whether a fault in the next attempt will be followed by one that resumes, however little it trains."""
    if progress.starts_afresh:
        return False
    return why_not_restart(Result(EndReason.FAULT, "", EXIT_CODE), progress.after([]), most_restarts) is None


def _all_have_finished(notes: Collection[Note]) -> bool:
    """Whether there are ranks, and each has exited in order. A process that only spawns them has no rank."""
    ranks = [note for note in notes if note.rank is not None]
    return bool(ranks) and all(note.has_finished for note in ranks)


def _as_shells_give(code: int) -> int:
    return _SIGNAL_CODES - code if code < 0 else code or 1
