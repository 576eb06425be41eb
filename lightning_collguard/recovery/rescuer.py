"""Keeps the one rescue with which an attempt ends, whichever thread asks for it first."""

from __future__ import annotations

import threading
from collections.abc import Callable

from lightning_collguard._internals.utils.log import log
from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard.recovery.checkpoints.folder import Facts, SaveKind
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.saving.rescue import Rescue
from lightning_collguard.recovery.saving.saves import Saver
from lightning_collguard.recovery.saving.writing import SaveResult
from lightning_collguard.runner import link


class SnapshotRescuer:
    """Writes the latest snapshot when no further safe point will come. Any thread may call it.

    It is the guard's :class:`~lightning_collguard.guarding.monitor.shutdown.Rescuer`.
    """

    def __init__(self, context: Context, saver: Saver) -> None:
        self.has_failed = False
        """An error has ended this rank's training."""
        self.rescue: Rescue | None = None
        """The rescue, once it has begun."""
        self._context = context
        self._saver = saver
        self._is_reported = False
        self._lock = threading.Lock()

    def begin(self, kind: SaveKind, end: Facts | None = None, verdict: str = "") -> Rescue:
        """Begin the rescue, unless an earlier call has, and return it. :class:`Rescue` describes the arguments."""
        saver = self._saver
        with self._lock:
            if self.rescue is None:
                saver.writer.stop_waiting_for_others()
                self.rescue = Rescue(
                    self._context, saver.writer, kind, saver.why_no_snapshots, end or Facts(), saver.written, verdict
                )
            return self.rescue

    def wait(self, rescue: Rescue, made_progress: Callable[[], None] | None = None) -> SaveResult:
        """Wait for as long as ``rescue`` makes progress, and return what came of it."""
        outcome = rescue.outcome(made_progress)
        if outcome.path:
            self._saver.note_written(outcome.step, outcome.path)
        return outcome

    def report(self) -> None:
        """Say once what came of the rescue. Call this only where no verdict will say it."""
        if (rescue := self.rescue) is not None and not self._is_reported:
            self._is_reported = True
            if rescue.is_author:
                log(rescue.describe(rescue.outcome()))

    # What the guard calls, on its own threads

    def rescue_after_verdict(self, made_progress: Callable[[], None], kind: str) -> str:
        """Take part in the rescue after a verdict of this ``kind``, and return in words what came of it."""
        rescue = self.begin(SaveKind.RESCUE, verdict=kind)
        return rescue.describe(self.wait(rescue, made_progress))

    def has_rescued(self) -> bool:
        return self.rescue is not None and self.rescue.future.done()

    def save_after_warning(self, number: int) -> None:
        """Write the latest snapshot while the job stands still, since a person or a scheduler may kill it next."""
        if self.rescue is None:
            run_in_background("cannot save after a warning", lambda: self._saver.write_while_waiting(number))

    def is_cheap_to_end(self) -> bool:
        """Whether a restart is sure to resume from a snapshot, and the last attempt has not stalled at this step."""
        context, saver = self._context, self._saver
        has_snapshot = saver.snapshots.latest is not None and not saver.why_no_snapshots
        return has_snapshot and context.job.step != context.start.stalled_at and link.restart_is_certain()
