"""The thread that writes this rank's snapshots to ``dirpath`` while training goes on."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress

from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.recovery.checkpoints.folder import SaveKind
from lightning_collguard.recovery.checkpoints.mailbox import Mailbox
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.saving import writing
from lightning_collguard.recovery.saving.writing import OUTCOME, PLAN, Plan, SaveResult
from lightning_collguard.recovery.snapshots.buffers import Label
from lightning_collguard.recovery.snapshots.host import LockReason
from lightning_collguard.timing import LOCAL_POLL, RecoveryBudget

_BUDGET = RecoveryBudget()


class Writer:
    """Writes one snapshot at a time. Every rank must start the same writes. Only rank 0 learns what came of them.

    Args:
        context: The attempt.
        on_written: Called on the thread with each write's snapshot, kind and outcome, and the seconds that it took.
    """

    def __init__(self, context: Context, on_written: Callable[[Label, SaveKind, SaveResult, float], None]) -> None:
        self.worker = Worker("checkpoint")
        self.busy_with: int | None = None
        """The number of the snapshot that is being written."""
        self._context = context
        self._on_written = on_written
        self._writes = 0
        self._mailbox: Mailbox | None = None
        self.latest_write: Future[SaveResult] | None = None

    def start(self, label: Label, kind: SaveKind) -> None:
        """Begin to write a snapshot. The last write must be over."""
        context = self._context
        self._writes += 1
        path = context.folder.work_path(context.start.attempt, f"write-{self._writes}")
        mailbox = self._mailbox = Mailbox(context.folder, path, _BUDGET.silent_write, context.host.note_progress)
        self.busy_with = label.number
        self.latest_write = writing.in_background(lambda: self._write(label, kind, mailbox), self.worker)

    def wait(self, patience: float) -> SaveResult | None:
        """Return what came of the last write; ``None`` if it has shown no progress for ``patience`` seconds."""
        started = time.monotonic()
        while self.latest_write is not None and not wait([self.latest_write], 5 * LOCAL_POLL).done:
            if time.monotonic() - max(started, self._context.host.progress_at) >= patience:
                return None
        return SaveResult() if self.latest_write is None else self.latest_write.result()

    def stop_waiting_for_others(self) -> None:
        """Have the write that is under way give up on the other ranks' shards, since one of them may be dead."""
        if self._mailbox is not None:
            self._mailbox.patience = 0.0

    def _write(self, label: Label, kind: SaveKind, mailbox: Mailbox) -> SaveResult:
        context, started = self._context, time.monotonic()
        try:
            with context.host.try_lock(LockReason.WRITE) as is_locked:  # if not, a rescue has begun
                outcome = self._write_own_part(label, kind, mailbox) if is_locked else SaveResult()
        except Exception as error:
            outcome = SaveResult(refusal=writing.describe_failure(context, error))
        if context.ranks.rank == 0:
            self._on_written(label, kind, outcome, time.monotonic() - started)
        self.busy_with = None
        return outcome

    def _write_own_part(self, label: Label, kind: SaveKind, mailbox: Mailbox) -> SaveResult:
        context, rank = self._context, self._context.ranks.rank
        own = next((each.snapshot() for each in context.host.buffers[rank] if each.number == label.number), None)
        if own is None:
            return SaveResult()
        if rank != 0:
            if mailbox.wait(lambda names: not names.isdisjoint({PLAN, OUTCOME})) and OUTCOME not in mailbox.names:
                writing.write_shares(context, {rank: own}, mailbox.read(PLAN, Plan).name, mailbox)
            return SaveResult()
        outcome = writing.write_checkpoint(context, {0: own}, kind, mailbox)
        with suppress(Exception):
            if outcome.refusal and label.is_sharded:  # for the ranks that still wait for the plan
                mailbox.post(OUTCOME, outcome)
            else:
                context.folder.remove(mailbox.path)
        return outcome
