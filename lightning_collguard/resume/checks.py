"""Warns when a loader's resume was not exact, or could not be checked. Some signs show only in later fetches."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_collguard.resume.notices import ENDED_EARLY, ORDER_CHANGED, Notices
from lightning_collguard.resume.position import Position
from lightning_collguard.resume.restorer import Arrival
from lightning_collguard.resume.workers.draw_watch import DrawWatch

_SKIPPED_DRAWS = (
    "the loader's workers draw random numbers, and the skipped batches drew none. The samples are the right ones, but "
    "their augmentation differs, unless the dataset seeds each sample itself. Train with seed_batches=True, or resume "
    "with replay=True to repeat the draws"
)
_MISSED_EPOCHS = (
    "the loader's workers draw random numbers or count epochs, and as persistent workers they had done so in earlier "
    "epochs, of which the checkpoint has no record. Their order or augmentation differs. Train with seed_batches=True"
)
_REORDERED = (
    "batch {:,} is not the one that the checkpoint recorded, so the data or its order has changed, and the rest of "
    "this epoch may repeat or miss samples. Check the dataset's files and seeds; a shuffle needs a seeded generator of "
    "its own, and random augmentation in workers needs seed_batches=True"
)
_INCOMPLETE_STATE = (
    "after its state was loaded, the loader's batch {:,} is not the one that the checkpoint recorded. Either the data "
    "or its order has changed, or the state_dict() lacks something, such as a shuffle buffer or a generator. Then "
    "resume with replay=True, which does not use that state"
)
_UNREADABLE = (
    "the loader's batches hold nothing that can be compared with the checkpoint's record without waiting for a device. "
    "Put a CPU tensor, a number or a string among a batch's first parts, such as the samples' ids"
)
_FIX = "Derive each epoch's order from a seed and set_epoch(), or give the loader a state_dict()"


class ResumeCheck:
    """Judges one resume of one loader.

    Args:
        notices: Where to warn.
        position: Where the loader was taken.
        is_over: That pass will be asked for no more batches.
        workers: Watches the loader's workers for random draws, if theirs could differ.
        missed_epochs: Those are persistent workers that have missed earlier epochs.
    """

    def __init__(
        self, notices: Notices, position: Position, *, is_over: bool, workers: DrawWatch | None, missed_epochs: bool
    ) -> None:
        self._notices = notices
        self._position = position
        self._is_over = is_over
        self._workers = workers
        self._reason_if_workers_draw = _MISSED_EPOCHS if missed_epochs else _SKIPPED_DRAWS
        self._draws_matter = missed_epochs or not is_over
        self._doubts_next_pass = is_over and position.state is None
        """No batch was compared, so only the start of the next pass can show that something was lost."""

    def on_arrival(self, arrival: Arrival) -> None:
        """Warn of what the restorer found at the position."""
        position = self._position
        was_recorded = position.has_details and not position.adapted  # for this very rank and loader
        if arrival is Arrival.ENDED_EARLY:
            reason = f"the loader ended before batch {position.fetched:,}, so training goes on with the next epoch"
            self._notices.inexact(ENDED_EARLY, reason)
        elif arrival is Arrival.OTHER_BATCH:
            workers_drew = self.check_workers()  # first, since it would explain the difference
            reason = (_REORDERED if position.state is None else _INCOMPLETE_STATE).format(position.fetched)
            if not self._is_over:
                self._notices.inexact(ORDER_CHANGED, reason)
            elif not workers_drew:  # the next epoch may well be right
                self._notices.unchecked(reason)
        elif position.fetched and position.fingerprint is None and was_recorded and not self._is_over:
            self._notices.unchecked(_UNREADABLE)

    def check_workers(self) -> bool:
        """Warn if the workers have drawn other random numbers than before, and return whether they have drawn any."""
        drew = self._workers is not None and self._workers.drew
        if drew and self._draws_matter:
            self._draws_matter = False
            self._notices.inexact("augmented", self._reason_if_workers_draw)
        return drew

    def check_next_pass(self, number: int, first_fingerprints: Sequence[str]) -> None:
        """Look at the pass after the resumed one, which has just yielded its batch ``number``."""
        if not self._doubts_next_pass:
            return
        doubt = _doubt_about(self._position, tuple(first_fingerprints))
        if doubt:
            self._notices.unchecked(doubt)
        self._doubts_next_pass = not doubt and number <= len(first_fingerprints)


def _doubt_about(saved: Position, first_fingerprints: tuple[str, ...]) -> str | None:
    """Return why the pass after ``saved`` may not be the unbroken run's, given how it has begun so far."""
    if saved.reordered:
        return f"{saved.reordered[0]} is reordered in place, so an epoch's order depends on the earlier ones. {_FIX}"
    if not saved.run_fingerprints or first_fingerprints != saved.run_fingerprints:
        return None
    begins_again = "this epoch begins with the same batches as the run's first"
    if saved.first_fingerprints and saved.first_fingerprints[0] != saved.run_fingerprints[0]:
        return f"{begins_again}, though the previous one did not, so the loader seems to have started afresh. {_FIX}"
    if saved.counting:
        return f"{begins_again}, and {saved.counting[0]}, which seems to count epochs, was not restored. {_FIX}"
    return None
