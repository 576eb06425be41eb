"""Takes a snapshot on all ranks at a safe point, and has it written if a save is due."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import ExitStack

from lightning_collguard._internals.compat import strategies
from lightning_collguard.guarding.probes import activity
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track
from lightning_collguard.recovery.checkpoints.folder import Facts, SaveKind
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.job import StateDict
from lightning_collguard.recovery.run import loggers
from lightning_collguard.recovery.saving import blocking
from lightning_collguard.recovery.saving.taking import Snapshots
from lightning_collguard.recovery.saving.writing import SaveResult, Writer
from lightning_collguard.recovery.snapshots import extras
from lightning_collguard.recovery.snapshots.buffers import Label
from lightning_collguard.recovery.snapshots.finite import TrainedValues
from lightning_collguard.recovery.snapshots.meetings import Report
from lightning_collguard.recovery.stops.clock import UNKNOWN_PAUSE, Clock
from lightning_collguard.resume import rng
from lightning_collguard.resume.loaders import torchdata
from lightning_collguard.runner import link
from lightning_collguard.timing import RecoveryBudget

_BUDGET = RecoveryBudget()
_REMEMBERED_SNAPSHOTS = 64
NOT_YET = SaveResult(refusal="this is no safe point")
NOT_MET = SaveResult(refusal="the ranks did not come to the same safe point")


class Saver:
    """Saves for one attempt. Every rank must call each method, on the training thread."""

    def __init__(self, context: Context, clock: Clock) -> None:
        self.writer = Writer(context, self._on_written)
        self.snapshots = Snapshots(context, self.writer)
        self.is_saving = False
        """All ranks have come to a save, which has yet to end."""
        self.why_blocking = ""
        """Why the state cannot be held in memory, if it cannot."""
        self.noisy_hook = ""
        self.ends_epochs_apart = False
        """The ranks' loaders run out at different steps, as streams of unequal length do."""
        self.news = Report(pause=UNKNOWN_PAUSE, spare_seconds=math.inf)
        """What the ranks told each other when they last met."""
        self.context = context
        self._clock = clock
        self._trained: TrainedValues | None = None
        self.written = (0, "")
        """The step and the path of the newest checkpoint."""
        self._last_written: Label | None = None
        self._taken: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_SNAPSHOTS)
        """The step and the time of the latest snapshots."""
        self.lock = threading.Lock()
        """This lock is held through a save, and while another thread starts a write."""
        self.extra_write: Future[SaveResult] | None = None
        """A write that another thread has started while the job stood still."""

    @property
    def why_no_snapshots(self) -> str:
        """Why snapshots are taken only for files, or never; empty if they are taken."""
        return self.why_blocking or (self.noisy_hook and f"{self.noisy_hook} prints or writes files")

    @property
    def has_saved(self) -> bool:
        """Whether a checkpoint has been written for a later step than the one that was loaded."""
        return self.written[0] > (loaded.step if (loaded := self.context.start.checkpoint) else 0)

    def begin_training(self) -> None:
        """Note the state that training starts from."""
        job = self.context.job
        self._trained = TrainedValues(job)
        if strategies.writes_by_itself(job.strategy):
            self._block(f"{type(job.strategy).__name__} writes its checkpoints by itself")

    def save(self, kind: SaveKind | None, facts: Facts) -> SaveResult:
        """Take a snapshot, and with a ``kind`` write it. Only a periodic save returns before it is written."""
        context, started, before = self.context, time.monotonic(), self.snapshots.latest
        growing, device = self.snapshots.growing_seconds, context.job.strategy.root_device
        name = "Recovery's snapshot" if kind is None else "Recovery's save"
        is_routine = kind in (None, SaveKind.PERIODIC)
        with ExitStack() as stack:
            stack.enter_context(
                track(Task(name, kind=TaskKind.SAVING, poll=lambda: context.host.progress_at, is_routine=is_routine))
            )
            stack.callback(rng.restore_global, rng.capture_global(device), device)  # a hook may draw random numbers
            stack.callback(torchdata.leave_unopened_loaders_alone())
            stack.callback(setattr, self, "is_saving", False)
            if context.ranks.rank == 0:
                loggers.flush(context.job.loggers)
            report = self._own_report(may_be_skipped=kind is None)
            with self.lock:
                if self.extra_write is not None and not self.extra_write.done():  # it may be reading either buffer
                    report.is_writing = report.has_no_free_buffer = True
                outcome = self._meet_and_save(kind, facts, report)
        seconds = time.monotonic() - started - (self.snapshots.growing_seconds - growing)
        self._clock.held_up(time.time(), seconds, is_snapshot=kind is None and self.snapshots.latest is not before)
        return outcome

    def decline(self) -> SaveResult:
        """Tell the ranks that have come for a save here that this rank is at no safe point."""
        met = self.context.meetings.at(f"{self.context.job.step}/False", Report(not_yet=True))
        return NOT_MET if met is None else NOT_YET

    def write_latest(self) -> SaveResult:
        """Write the latest snapshot unless that has been done, and wait until the writer is idle."""
        outcome, latest = self._wait_for_writer(math.inf), self.snapshots.latest
        if latest is not None and latest is not self._last_written:
            self._start_writing(latest, SaveKind.PERIODIC)
            outcome = self._wait_for_writer(math.inf)
        return outcome

    def is_ruined(self) -> bool:
        """Whether this rank's weights or optimizers have turned NaN. This waits for the device."""
        return self._trained is not None and bool(self._trained.check()[0])

    def has_part(self) -> bool:
        """Whether this rank holds a part of the snapshots, and so has to see that the last of them is written."""
        latest = self.snapshots.latest
        return latest is not None and (latest.is_sharded or self.context.ranks.rank == 0)

    def _meet_and_save(self, kind: SaveKind | None, facts: Facts, report: Report) -> SaveResult:
        context, meetings = self.context, self.context.meetings
        place = f"{context.job.step}/{facts.is_epoch_end}"
        patience = _BUDGET.meeting if facts.is_epoch_end else None
        all_come = kind in (SaveKind.FINAL, SaveKind.MANUAL)
        news = meetings.by_collective(report) if all_come else meetings.at(place, report, patience)
        self.ends_epochs_apart |= facts.is_epoch_end if news is None else news.ends_epochs_apart
        if news is None:
            return NOT_MET
        self.is_saving, self.news = True, news
        if news.written > self.written:
            self.note_written(*news.written)
        if news.problem:
            self.write_latest()
            return SaveResult(refusal=news.problem)
        if not all_come and (news.not_yet or (news.needs_gradients and not extras.can_save_gradients(news))):
            return NOT_YET
        if kind is None and news.has_no_free_buffer:
            return SaveResult()
        if news.has_no_free_buffer or (kind is not None and news.is_writing):
            earlier = self._wait_for_writer(_BUDGET.silent_write if kind in (None, SaveKind.PERIODIC) else math.inf)
            if earlier is NOT_YET:
                return SaveResult(refusal="the writing of the last checkpoint has stalled")
        with extras.for_a_save(context.job, news) as entry:
            outcome = None if self.why_blocking else self._by_snapshot(kind, facts, entry, place)
            return outcome if outcome is not None else self._by_blocking(kind, facts, entry)

    def _own_report(self, *, may_be_skipped: bool) -> Report:
        context, clock = self.context, self._clock
        report = Report(is_writing=self.writer.busy_with is not None, written=self.written, pause=clock.pause)
        report.ends_epochs_apart = self.ends_epochs_apart
        report.has_no_free_buffer = self.snapshots.free_buffer() is None
        if context.ranks.rank == 0:
            report.spare_seconds = clock.spare_seconds(time.time())
        if not (report.has_no_free_buffer and may_be_skipped):
            # This waits for the device, so a rank whose last collective hangs never comes to the meeting.
            report.problem, report.not_yet = self._trained.check() if self._trained else ("", False)
            extras.report_gradients(context.job, report)
        return report

    def _by_snapshot(self, kind: SaveKind | None, facts: Facts, entry: StateDict, place: str) -> SaveResult | None:
        """Return ``None`` if a blocking save has to be tried."""
        meetings, before = self.context.meetings, self.snapshots.latest
        exchange = meetings.by_collective if kind else functools.partial(meetings.at, f"{place}/captured")
        result = self.snapshots.take(entry, facts, exchange, self.write_latest)  # type: ignore[arg-type]
        if result.cannot_hold:
            self._block(result.cannot_hold)
        if (latest := self.snapshots.latest) is None or latest is before:
            if kind is not None and (result.problem or result.cannot_hold):
                return None
            return NOT_MET if result.not_yet else SaveResult(refusal=result.problem or None)
        self._taken.append((latest.step, time.monotonic()))
        self.noisy_hook = result.noisy_hook
        if result.noisy_hook:
            self.context.ranks.say_once(
                f"note: {result.noisy_hook} prints or writes files, so Recovery calls it only when it saves a "
                "checkpoint, and takes no snapshots in between. A fault then costs the work since the last checkpoint."
            )
        if kind is None and not (result.noisy_hook and not self.news.is_writing and not facts.is_epoch_end):
            return SaveResult()
        self._start_writing(latest, kind or SaveKind.PERIODIC)
        return SaveResult() if kind in (None, SaveKind.PERIODIC) else self._wait_for_writer(math.inf)

    def _by_blocking(self, kind: SaveKind | None, facts: Facts, entry: StateDict) -> SaveResult:
        if kind is None:
            return SaveResult()
        context, started = self.context, time.monotonic()
        latest = self.snapshots.latest
        label = Label(latest.number + 1 if latest else 1, context.job.step, False, False, facts)
        self.snapshots.latest = self._last_written = label
        outcome = blocking.save(context, kind, label, entry)
        self._clock.saved(time.time(), time.monotonic() - started)
        return self.note_result(outcome)

    def _start_writing(self, label: Label, kind: SaveKind) -> None:
        self._last_written = label
        self._clock.began_writing(time.time())
        self.writer.start(label, kind)

    def _wait_for_writer(self, patience: float) -> SaveResult:
        """Return rank 0's outcome on every rank; ``NOT_YET`` if some rank's write has stalled."""
        outcomes = self.context.ranks.gather(self.writer.wait(patience))
        return NOT_YET if None in outcomes else self.note_result(outcomes[0])

    def _on_written(self, label: Label, kind: SaveKind, outcome: SaveResult, seconds: float) -> None:
        """Rank 0's writer calls this on its own thread."""
        self._clock.saved(time.time(), seconds)
        self.note_result(outcome)
        if outcome.refusal and kind is SaveKind.PERIODIC:
            self.warn_of_failure(label.step, outcome.refusal)

    def warn_of_failure(self, step: int, cause: str) -> None:
        self.context.ranks.say(
            f"warning: step {step:,} was not saved, because {cause}. The earlier checkpoints are untouched, and "
            "training goes on."
        )

    def note_result(self, outcome: SaveResult) -> SaveResult:
        """Note the checkpoint that a write has made, if any, and return ``outcome``. Any thread may call this."""
        if outcome.path:
            self.note_written(outcome.step, outcome.path)
        return outcome

    def note_written(self, step: int, path: str) -> None:
        if step < self.written[0]:  # ModelCheckpoint has overtaken the writer
            return
        self.written = (step, path)
        if self.has_saved:
            link.tell(has_saved=True)
        if marks := activity.watched():
            age = next((time.monotonic() - at for taken, at in tuple(self._taken) if taken == step), 0.0)
            marks.note_checkpoint(path, step, behind=self.context.job.step - step, age=age)

    def _block(self, reason: str) -> None:
        self.why_blocking = reason
        self.context.ranks.say_once(
            f"note: Recovery takes no snapshots, because {reason}. Training waits for each save, and a fault costs "
            "the work since the last checkpoint."
        )
