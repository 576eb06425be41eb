"""Writes the latest snapshot as an attempt ends: after a fault, or where no safe point has come.

On each host, whichever rank gets the lock first writes the parts of all the host's ranks, dead or alive.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace

from msgspec.structs import replace as with_fields

from lightning_collguard._internals.utils.log import log
from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard.recovery.checkpoints import failures
from lightning_collguard.recovery.checkpoints.folder import Facts, SaveKind
from lightning_collguard.recovery.saving import writing
from lightning_collguard.recovery.saving.saves import Saver
from lightning_collguard.recovery.saving.writing import OUTCOME, Mailbox, RefusedError, SaveResult
from lightning_collguard.recovery.snapshots.buffers import Snapshot
from lightning_collguard.recovery.snapshots.host import LockReason
from lightning_collguard.report import console
from lightning_collguard.runner import link
from lightning_collguard.timing import LOCAL_POLL, RecoveryBudget, ShutdownBudget

_BUDGET = RecoveryBudget()


class SnapshotRescuer:
    """Writes the latest snapshot when no further safe point will come. Any thread may call it.

    It is the guard's :class:`~lightning_collguard.guarding.monitor.shutdown.Rescuer`.
    """

    def __init__(self, saver: Saver) -> None:
        self.has_failed = False
        """An error has ended this rank's training."""
        self.rescue: Rescue | None = None
        """The rescue, once it has begun."""
        self._saver = saver
        self._is_reported = False
        self._lock = threading.Lock()

    def begin(self, kind: SaveKind, end: Facts | None = None, verdict: str = "") -> Rescue:
        """Begin the rescue, unless an earlier call has, and return it. :class:`Rescue` describes the arguments."""
        with self._lock:
            if self.rescue is None:
                self._saver.writer.stop_waiting_for_others()
                self.rescue = Rescue(self._saver, kind, end, verdict)
            return self.rescue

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
        return rescue.describe(rescue.outcome(made_progress))

    def has_rescued(self) -> bool:
        return self.rescue is not None and self.rescue.future.done()

    def save_after_warning(self, number: int) -> None:
        """Write the latest snapshot while the job stands still, since a person or a scheduler may kill it next."""
        if self.rescue is None:
            run_in_background("cannot save after a warning", lambda: self._write_while_waiting(number))

    def is_cheap_to_end(self) -> bool:
        """Whether a restart is sure to resume from a snapshot, and the last attempt has not stalled at this step."""
        context, saver = self._saver.context, self._saver
        has_snapshot = saver.snapshots.latest is not None and not saver.why_no_snapshots
        return has_snapshot and context.job.step != context.start.stalled_at and link.restart_is_certain()

    def _write_while_waiting(self, number: int) -> None:
        saver = self._saver
        if saver.snapshots.latest is None or not saver.lock.acquire(blocking=False):  # a save is under way
            return
        try:
            rescue = Rescue(saver, SaveKind.PERIODIC, name=f"wait-{number}")
            saver.extra_write = saver.writer.latest_write = rescue.future
        finally:
            saver.lock.release()
        if (outcome := rescue.future.result()).path and rescue.is_author and not outcome.was_there:
            log(f"saved step {outcome.step:,} to {console.relative_to_cwd(outcome.path)}, in case the job is killed")


class Rescue:
    """Does one rank's part in a rescue, which begins at once on the writer's thread. Any thread may wait for it.

    Args:
        saver: This rank's. A write that it has begun is finished first.
        kind: ``RESCUE`` after a fault, ``STOP`` for a stop, or ``FINAL`` where a Fabric script has ended. ``PERIODIC``
            is for a job that stands still, and may yet go on.
        end: For ``FINAL``: what has happened since the last epoch's batches ran out.
        verdict: The kind of the verdict that ends the job, if one does.
        name: Tells this rescue from the attempt's others, in the same way on every rank.
    """

    def __init__(
        self, saver: Saver, kind: SaveKind, end: Facts | None = None, verdict: str = "", name: str = "rescue"
    ) -> None:
        self.is_author = False
        """This rank has found out what came of the rescue, and has not only been told."""
        self._saver = saver
        self._context = context = saver.context
        self._kind = kind
        self._end = end or Facts()
        self._verdict = verdict
        self._written = saver.written
        self._step, self._batch = context.job.step, context.job.describe_batch()
        self._warning: str | None = None
        self._to_avoid = ""
        loaded = context.start.checkpoint
        if kind is SaveKind.RESCUE and loaded and loaded.step == self._step and loaded.facts.repeats_epoch_end:
            self._to_avoid = loaded.name
            self._warning = (
                f"{loaded.name} is from the end of an epoch's batches, so the rest of that epoch has run with no batch "
                "before it. In case your code cannot do that, the next attempt goes back to before that checkpoint."
            )
        self._mailbox = Mailbox(context, name, _BUDGET.before_verdict)
        self.future = writing.in_background(self._run, saver.writer.worker)

    def outcome(self, made_progress: Callable[[], None] | None = None) -> SaveResult:
        """Wait for as long as the rescue shows progress. ``made_progress`` is given only after a verdict."""
        host, started = self._context.host, time.monotonic()
        if made_progress is not None:
            self._mailbox.patience = _BUDGET.for_writers
        seen = started
        while not wait([self.future], 5 * LOCAL_POLL).done:
            if host.progress_at > seen:
                seen = host.progress_at
                (made_progress or time.monotonic)()
            patience = self._mailbox.patience + 1 if made_progress else _BUDGET.silent_write
            if time.monotonic() - seen >= patience or time.monotonic() - started >= ShutdownBudget().longest_save:
                return SaveResult(refusal="its writing made no progress")
        return self.future.result()

    def describe(self, outcome: SaveResult) -> str:
        if outcome.refusal:
            text = f"nothing was rescued, because {outcome.refusal}."
        elif outcome.path is None:
            text = "nothing needed rescuing: no step had been made since the last checkpoint."
        elif outcome.was_there:
            text = f"nothing was rescued, because no snapshot is newer than {console.relative_to_cwd(outcome.path)}."
        else:
            path = console.relative_to_cwd(outcome.path)
            then = "Fix the cause, and run the command" if self._verdict == "nonfinite" else "Run the same command"
            text = f"rescued step {outcome.step:,} to {path}. {then} to resume."
        return f"{text} Note that {self._warning}" if self._warning else text

    def _run(self) -> SaveResult:
        context, mailbox = self._context, self._mailbox
        try:
            outcome = self._under_lock()
            if outcome is None and 0 not in context.start.peers:
                raise RefusedError("rank 0 holds the snapshot, on a host with another dirpath")
            if outcome is None and not mailbox.wait(lambda names: OUTCOME in names):
                raise RefusedError("nothing was heard from the host of rank 0, which holds the snapshot")
            outcome = outcome or mailbox.read(OUTCOME, SaveResult)
        except Exception as error:
            return SaveResult(refusal=writing.describe_failure(context, error))
        self._saver.note_result(outcome)
        return outcome

    def _under_lock(self) -> SaveResult | None:
        """Write this host's parts, unless another of its ranks has. Return the outcome, if it is known by then."""
        host, started = self._context.host, time.monotonic()
        while True:
            with host.try_lock(LockReason.RESCUE) as is_locked:
                is_stuck = time.monotonic() - max(started, host.progress_at) >= _BUDGET.for_writers / 2
                if is_locked or (is_stuck and host.has_frozen_rank()):  # which keeps the lock, and does nothing
                    return self._write_parts()
            time.sleep(LOCAL_POLL)

    def _write_parts(self) -> SaveResult | None:
        context, mailbox = self._context, self._mailbox
        if self._kind is SaveKind.RESCUE:
            with suppress(Exception):
                failures.record(
                    context.folder, context.start.attempt, self._step, self._batch, self._to_avoid, self._verdict
                )
            self._warning = self._warning or failures.warning(context.folder)
        if OUTCOME in mailbox.look():
            return mailbox.read(OUTCOME, SaveResult)
        held = self._whole_snapshots()
        if 0 in context.host.buffers:
            self.is_author = True
            outcome = self._lead(held)
            with suppress(Exception):
                mailbox.post(OUTCOME, with_fields(outcome, path=outcome.path and redact(outcome.path)))
            return outcome
        if held and (plan := mailbox.wait_for_plan()):
            parts = held.get(plan.number, {})
            unwritten = {rank: part for rank, part in parts.items() if f"share-{rank}" not in mailbox.names}
            writing.write_shares(context, unwritten, plan.name, mailbox)
        return None

    def _whole_snapshots(self) -> dict[int, dict[int, Snapshot]]:
        """Return the snapshots of which this host has all of its parts: by number, and then by rank."""
        buffers = self._context.host.buffers
        found: dict[int, dict[int, Snapshot]] = {}
        for rank, own in buffers.items():
            for snapshot in filter(None, (buffer.snapshot() for buffer in own)):
                found.setdefault(snapshot.label.number, {})[rank] = snapshot
        return {
            number: parts
            for number, parts in found.items()
            if len(parts) == len(buffers) or not next(iter(parts.values())).label.is_sharded
        }

    def _lead(self, held: dict[int, dict[int, Snapshot]]) -> SaveResult:
        """Choose the snapshot, and write it unless a checkpoint already holds it or a later one."""
        context, kind = self._context, self._kind
        labels = [held[number][0].label for number in sorted(held)]
        # A resume from an epoch's end runs that end with no batch before it. That is worth it only for a large state,
        # whose one buffer holds nothing else.
        if kind is not SaveKind.FINAL or not self._end.is_epoch_end:
            labels = [label for label in labels if not (label.facts.is_epoch_end and label.is_small)]
        newest = next((each for each in context.folder.checkpoints() if context.start.can_use(each)), None)
        step, path = (newest.step, context.folder.path(newest.name)) if newest else (0, "")
        if self._written[0] > step and not self._written[1].startswith(context.folder.path("step-")):
            step, path = self._written
        if not labels:
            is_behind = self._step > step and kind is not SaveKind.FINAL
            return SaveResult(
                refusal=(self._saver.why_no_snapshots or "no whole snapshot was in memory") if is_behind else None
            )
        label = labels[-1]
        is_final = self._end.is_epoch_end and label.facts.is_epoch_end and label.step == self._step
        if path and step >= label.step + is_final:
            return SaveResult(path, step, was_there=True)
        parts = held[label.number]
        facts = replace(
            label.facts, epoch_is_over=is_final and self._end.epoch_is_over, lacks_draws=self._end.lacks_draws
        )
        parts[0] = replace(parts[0], label=label._replace(facts=facts))
        kind = SaveKind.PERIODIC if kind is SaveKind.FINAL and not is_final else kind
        return writing.write_checkpoint(context, parts, kind, self._mailbox)
