"""Warns when a Trainer's epochs after a resume have fewer batches than those before it."""

from __future__ import annotations

import math

from lightning_collguard._internals.utils.log import log

_EPOCHS_CHECKED = 2
_CLEARLY_SHORTER = 0.9
"""Epochs differ a little by themselves where samples are packed or bucketed."""
_SLACK = 1
"""Lightning's counts of a resumed epoch may be out by the batch that was under way, or by a prefetched one."""
_WARNING = (
    "warning: epoch {epoch} had {batches:,} batches, where epochs before the resume had {before:,}. The loader seems "
    "to go on from its restored state again, and so to leave out the start of the epoch.\n"
    "Fix: add ExactResume() to the Trainer's callbacks, or have the loader use a loaded state for one epoch only."
)


class ShortEpochProbe:
    """Compares the first whole epochs after a resume with the earlier ones, by the Trainer's own counts.

    Args:
        total_batches: How many batches all epochs had had as training resumed.
    """

    def __init__(self, total_batches: int) -> None:
        self._total_batches = total_batches
        self._before: float | None = None
        """How many batches an epoch had before the resume, as far as that is known."""
        self._tail = 0
        """How many batches of the interrupted epoch were run after the resume."""
        self._epochs_left = _EPOCHS_CHECKED

    def epoch_ended(self, epoch: int, batches: int, total_batches: int, length: float) -> None:
        """Check an epoch that has ended by itself, and was not cut short by ``max_steps`` or a stop.

        Args:
            epoch: Its number, counted from 0.
            batches: How many it has had, including any from before the resume.
            total_batches: How many all epochs have had, this one included.
            length: How many the Trainer now expects of an epoch; infinity for a loader without a length.
        """
        ran, self._total_batches = total_batches - self._total_batches, total_batches
        if self._before is None and epoch:
            self._before = (total_batches - batches) / epoch
        elif self._before is None:  # a stream may have started again, so only its batches before the resume count
            self._before = batches if math.isfinite(length) else batches - ran
        if batches > ran + _SLACK:
            self._tail = ran
        elif self._epochs_left:
            self._epochs_left -= 1
            if self._is_short(batches, self._before, length):
                self._epochs_left = 0
                log(_WARNING.format(epoch=epoch, batches=batches, before=round(self._before)))

    def _is_short(self, batches: int, before: float, length: float) -> bool:
        """Whether an epoch is short for no other reason in sight, such as a larger batch size or more ranks."""
        repeats_tail = abs(batches - self._tail) <= _SLACK
        is_clearly_shorter = batches < _CLEARLY_SHORTER * min(before, length)
        if not math.isfinite(length):
            return is_clearly_shorter and repeats_tail
        return is_clearly_shorter or (repeats_tail and before == length and batches < length - _SLACK)
