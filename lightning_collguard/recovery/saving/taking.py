"""Takes snapshots: runs an ordinary save on every rank, and copies what it would write into host memory."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from msgspec.structs import replace as with_fields

from lightning_collguard._internals.compat import backends, strategies
from lightning_collguard._internals.utils.text import size_in_bytes
from lightning_collguard.recovery.checkpoints.folder import Facts
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.job import StateDict
from lightning_collguard.recovery.saving.writing import Writer
from lightning_collguard.recovery.snapshots import buffers, finite, host, ordinary_save
from lightning_collguard.recovery.snapshots.buffers import Buffer, Label
from lightning_collguard.recovery.snapshots.meetings import Report
from lightning_collguard.recovery.snapshots.ordinary_save import HookOutput, NotCapturedError
from lightning_collguard.recovery.snapshots.packing import NotPicklableError, Packed

SMALL_STATE = 32 * 2**20
"""A rank's part of a state up to this size gets a second buffer."""

Exchange = Callable[[Report], Report | None]
"""Gives this rank's report to the others, and returns the combined one."""


class Snapshots:
    """Takes one rank's snapshots. The training thread calls its methods."""

    def __init__(self, context: Context, writer: Writer) -> None:
        self.latest: Label | None = None
        """The label of the latest snapshot. It is the same on every rank, whether or not the rank holds a part."""
        self.growing_seconds = 0.0
        """The time that went into making and pinning buffers, which later snapshots do not take."""
        self._context = context
        self._writer = writer
        self._hook_output = HookOutput()

    @property
    def is_small(self) -> bool:
        return self.latest is not None and self.latest.is_small

    def free_buffer(self) -> Buffer | None:
        """Return the buffer for the next snapshot; ``None`` while the only one is being written."""
        usable = self._context.host.own_buffers[: 2 if self.is_small else 1]
        free = [buffer for buffer in usable if buffer.number != self._writer.busy_with]
        return min(free, key=lambda buffer: buffer.number, default=None)

    def take(self, extras: StateDict, facts: Facts, exchange: Exchange, keep_latest: Callable[[], None]) -> Report:
        """Take a snapshot, on every rank. The result says why not, if :attr:`latest` has not changed.

        Args:
            extras: For the checkpoint's entry.
            facts: For its manifest.
            exchange: The way to the other ranks.
            keep_latest: Writes the latest snapshot. It is called before one with more non-finite values replaces that.
        """
        context, buffer = self._context, self.free_buffer()
        assert buffer is not None
        packed, report = self._capture(extras, buffer)
        # From before the ranks agree on the copy, so that a rank that then fails waits for it with its rescue.
        with context.host.try_lock(host.LockReason.COPY) as is_locked:
            combined = exchange(with_fields(report, not_yet=not is_locked))
            if combined is not None and combined.must_grow and not (combined.problem or combined.cannot_hold):
                grown = context.meetings.by_collective(self._grow(buffer, report))
                combined = with_fields(combined, cannot_hold=grown.cannot_hold)
            if combined is None or combined.not_yet or combined.problem or combined.cannot_hold:
                return combined or Report(not_yet=True)
            if self.latest is not None and combined.nonfinite > self.latest.facts.nonfinite:
                keep_latest()
            is_sharded, is_small = strategies.saves_shards(context.job.strategy), combined.size <= SMALL_STATE
            facts = replace(facts, nonfinite=combined.nonfinite)
            label = Label(self.latest.number + 1 if self.latest else 1, context.job.step, is_sharded, is_small, facts)
            if packed is not None:
                buffer.fill(label, packed)
        self.latest = label
        return combined

    def _capture(self, extras: StateDict, buffer: Buffer) -> tuple[Packed | None, Report]:
        job, output = self._context.job, self._hook_output
        output.begin_save()
        try:
            state = ordinary_save.capture(job.strategy, lambda path: job.save(path, extras, output.watch))
            if state.is_empty:
                return None, Report(noisy_hook=output.noisy_hook)
            packed = Packed(state)
            nonfinite = finite.count_nonfinite(packed.tensors)
        except (NotCapturedError, NotPicklableError) as error:
            return None, Report(cannot_hold=str(error))
        except Exception as error:
            # Outside a hook, an error may have left the other ranks in a collective, so there it must show.
            has_collectives = strategies.shards_model(job.strategy) and self._context.ranks.size > 1
            if backends.is_backend_error(error) or (has_collectives and not output.has_raised):
                raise
            return None, Report(problem=f"saving it raised {strategies.describe_error(error)}")
        size = buffers.size_of(packed)
        report = Report(size=size, noisy_hook=output.noisy_hook, nonfinite=nonfinite)
        if buffer.has_room(size):
            return packed, report
        holders = len(self._context.host.buffers) if state.shards is not None else 1
        allowed, limit = host.memory_for_snapshots()
        # What the buffer holds already is no longer free, but need not be found again.
        if holders * size <= allowed or (buffer.number and holders * size <= host.SHARE_OF_LIMIT * limit):
            return packed, with_fields(report, must_grow=True)
        cannot_hold = (
            f"a copy of the state would take {size_in_bytes(holders * size)} of host memory, and only "
            f"{size_in_bytes(allowed)} can be spared of the {size_in_bytes(limit)} that the job may use"
        )
        return packed, with_fields(report, cannot_hold=cannot_hold)

    def _grow(self, buffer: Buffer, report: Report) -> Report:
        started = time.monotonic()
        try:
            if report.must_grow:
                buffer.grow(report.size, self._context.job.strategy.root_device)
        except (OSError, MemoryError) as error:
            return Report(cannot_hold=f"{size_in_bytes(report.size)} of host memory were refused ({error})")
        finally:
            self.growing_seconds += time.monotonic() - started
        return Report()
