"""Writes a snapshot to ``dirpath`` on a thread: as one file, or as each rank's shards and an index of them.

It touches no device, collective, hook or live object, so it works whatever has become of the training thread.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import torch

from lightning_collguard._internals.compat.frames import current_frames
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.text import name_ranks
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.guarding.probes.file_io import IoProbe
from lightning_collguard.guarding.probes.other_threads import ThreadView
from lightning_collguard.recovery.checkpoints import failures, sharded_format
from lightning_collguard.recovery.checkpoints.folder import Checkpoint, SaveKind
from lightning_collguard.recovery.checkpoints.sharded_format import Item
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.snapshots.buffers import Label, Snapshot
from lightning_collguard.recovery.snapshots.host import LockReason
from lightning_collguard.timing import LOCAL_POLL, RecoveryBudget

T = TypeVar("T")

_PLAN = "plan"
"""The message in which the writer of rank 0's part names the checkpoint and the snapshot."""
OUTCOME = "outcome"
_LOOK_AT_PLUGIN_EVERY = 0.5
_SIGNS_PER_PATIENCE = 12
_SLOWEST_POLL = 0.2


class SaveResult(msgspec.Struct, frozen=True):
    """Says what came of a save. With neither ``path`` nor ``refusal``, there was nothing new to save."""

    path: str | None = None
    step: int = 0
    refusal: str | None = None
    was_there: bool = False
    """A rescue has found that ``path`` is as new as the latest snapshot."""


class Plan(msgspec.Struct, frozen=True):
    number: int
    name: str


class _Share(msgspec.Struct, frozen=True):
    """Says what has been written of one rank's part, or why it could not be."""

    items: list[Item] = []
    checksums: dict[str, int] = {}
    refusal: str | None = None


class RefusedError(Exception):
    """No checkpoint can be vouched for. The text says why."""


class Mailbox:
    """Lets the ranks talk through a folder while they write a snapshot, since the store may have gone with rank 0.

    Each message is a file, which appears whole. Any new file counts as a sign that some rank is at work.

    Args:
        context: The attempt.
        name: Tells this mailbox from the attempt's others, in the same way on every rank.
        patience: How long a wait goes on without a sign.
    """

    def __init__(self, context: Context, name: str, patience: float) -> None:
        self.path = context.folder.work_path(context.start.attempt, name)
        self.patience = patience
        """Another thread may lower this, to end a wait."""
        self.names: set[str] = set()
        """The messages that were there at the last look."""
        self._folder = context.folder
        self._on_progress = context.host.note_progress
        self._signed_at = self._progress_at = time.monotonic()

    def post(self, name: str, message: object) -> None:
        self._folder.write_bytes(locations.join(self.path, name), msgspec.msgpack.encode(message))

    def read(self, name: str, kind: type[T]) -> T:
        """Return a message that has been seen. On some remote filesystems a file appears before its content does."""
        path, deadline = locations.join(self.path, name), time.monotonic() + self.patience
        while not (content := self._folder.filesystem.cat_file(path)) and time.monotonic() < deadline:
            time.sleep(LOCAL_POLL)
        return msgspec.msgpack.decode(content, type=kind)

    def made_progress(self) -> None:
        """Say that this rank is at work. The others hear of it several times within their patience."""
        now = self._progress_at = time.monotonic()
        self._on_progress()
        if now - self._signed_at >= max(self.patience / _SIGNS_PER_PATIENCE, _SLOWEST_POLL):
            self._signed_at = now
            with suppress(Exception):  # a full disk is reported by the write that matters
                self.post(f"working-{os.urandom(4).hex()}", None)

    def look(self) -> set[str]:
        """Return the messages that are there now."""
        names = {name for name in self._folder.names_in(self.path) if not name.startswith(".")}
        if names - self.names:
            self._progress_at = time.monotonic()
            self._on_progress()
        self.names = names
        return names

    def wait(self, condition: Callable[[set[str]], object]) -> bool:
        """Look until ``condition`` holds for the messages, or the patience has run out. Return whether it holds."""
        pause, self._progress_at = LOCAL_POLL / 4, time.monotonic()
        while not condition(self.look()):
            if time.monotonic() - self._progress_at >= self.patience:
                return False
            time.sleep(pause)
            pause = min(1.5 * pause, _SLOWEST_POLL)
        return True

    def wait_for_plan(self) -> Plan | None:
        """Return which snapshot is being written; ``None`` if no word of that comes, or the writing is over."""
        has_heard = self.wait(lambda names: not names.isdisjoint({_PLAN, OUTCOME}))
        return self.read(_PLAN, Plan) if has_heard and OUTCOME not in self.names else None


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
        self._writes += 1
        mailbox = self._mailbox = Mailbox(self._context, f"write-{self._writes}", RecoveryBudget().silent_write)
        self.busy_with = label.number
        self.latest_write = in_background(lambda: self._write(label, kind, mailbox), self.worker)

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
            outcome = SaveResult(refusal=describe_failure(context, error))
        if context.ranks.rank == 0:
            self._on_written(label, kind, outcome, time.monotonic() - started)
        self.busy_with = None
        return outcome

    def _write_own_part(self, label: Label, kind: SaveKind, mailbox: Mailbox) -> SaveResult:
        context, rank = self._context, self._context.ranks.rank
        own = next((each.snapshot() for each in context.host.own_buffers if each.number == label.number), None)
        if own is None:
            return SaveResult()
        if rank != 0:
            if plan := mailbox.wait_for_plan():
                write_shares(context, {rank: own}, plan.name, mailbox)
            return SaveResult()
        outcome = write_checkpoint(context, {0: own}, kind, mailbox)
        with suppress(Exception):
            if outcome.refusal and label.is_sharded:  # for the ranks that still wait for the plan
                mailbox.post(OUTCOME, outcome)
            else:
                context.folder.remove(mailbox.path)
        return outcome


def in_background(work: Callable[[], T], worker: Worker | None = None) -> Future[T]:
    """Run ``work`` on a daemon thread; or here and now, as Python 3.12 starts none while it exits."""
    future = (worker or Worker("checkpoint")).submit(work)
    if future.done() and isinstance(future.exception(), RuntimeError) and "thread" in str(future.exception()):
        future = Future()
        future.set_result(work())
    return future


def identity_of(context: Context, label: Label) -> str:
    """Return what the manifest of a checkpoint calls the snapshot that it was written from."""
    return f"{context.start.attempt}-{label.number}"


def describe_failure(context: Context, error: BaseException) -> str:
    if isinstance(error, RefusedError):
        return str(error)
    return context.folder.describe_write_error(error)


def commit(context: Context, checkpoint: Checkpoint, checksums: Mapping[str, int]) -> SaveResult:
    """Make a checkpoint that has been written count, and prune the older ones."""
    folder, attempt = context.folder, context.start.attempt
    folder.commit(attempt, checkpoint, checksums, context.host.note_progress)
    with suppress(Exception):  # they are tried again after the next save
        folder.prune(attempt, context.settings.keep, context.start.passed_over)
        failures.forget(folder, checkpoint.step)
    return SaveResult(folder.path(checkpoint.name), checkpoint.step)


def write_checkpoint(context: Context, parts: Mapping[int, Snapshot], kind: SaveKind, mailbox: Mailbox) -> SaveResult:
    """Write ``parts``, among which is rank 0's, wait for the other ranks' parts, and finish the checkpoint."""
    folder, label = context.folder, parts[0].label
    checkpoint = None
    try:
        checkpoint = folder.claim(label.step, kind, identity_of(context, label), label.facts)
        path = folder.partial_path(context.start.attempt, checkpoint.name)
        if label.is_sharded:
            mailbox.post(_PLAN, Plan(label.number, checkpoint.name))
            write_shares(context, parts, checkpoint.name, mailbox)
            checksums = _finish_folder(context, parts[0], path, mailbox)
        else:
            checksums = _write_file(context, parts[0], path, mailbox)
        _check_intact(parts[0])
        return commit(context, checkpoint, checksums)
    except Exception as error:
        refusal = describe_failure(context, error)
        if checkpoint is not None:
            folder.discard(context.start.attempt, checkpoint)
        return SaveResult(refusal=refusal)


def write_shares(context: Context, parts: Mapping[int, Snapshot], name: str, mailbox: Mailbox) -> None:
    """Write each of ``parts`` to its file in the checkpoint ``name``, and post where its items lie."""
    folder = context.folder

    def write(rank: int) -> None:
        file_name = f"__{rank}_0{sharded_format.SHARDS_SUFFIX}"
        path = f"{folder.partial_path(context.start.attempt, name)}/{file_name}"
        try:
            with folder.new_file(path, mailbox.made_progress) as file:
                items = list(sharded_format.write_shards(parts[rank].read().shards or {}, file, file_name))
            _check_intact(parts[rank])
            share = _Share(items, {file_name: file.checksum})
        except Exception as error:
            share = _Share(refusal=describe_failure(context, error))
            folder.remove(path)  # or a full disk would have no room for the message
        mailbox.post(f"share-{rank}", share)

    for future in [in_background(lambda rank=rank: write(rank)) for rank in parts]:  # type: ignore[misc]
        future.result()


def _finish_folder(context: Context, first: Snapshot, path: str, mailbox: Mailbox) -> dict[str, int]:
    names = {f"share-{rank}": rank for rank in range(context.ranks.size)}
    if not mailbox.wait(lambda posted: posted >= names.keys()):
        silent = name_ranks(rank for name, rank in names.items() if name not in mailbox.names)
        raise RefusedError(f"the model is sharded, and the shards of {silent} were not written")
    shares = [mailbox.read(name, _Share) for name in names]
    if refusal := next(filter(None, (share.refusal for share in shares)), None):
        raise RefusedError(refusal)
    checksums = {name: checksum for share in shares for name, checksum in share.checksums.items()}
    with context.folder.new_file(f"{path}/{sharded_format.REST_FILE}", mailbox.made_progress) as rest:
        torch.save(first.read().file, rest)
    with context.folder.new_file(f"{path}/{sharded_format.INDEX_FILE}", mailbox.made_progress) as index:
        sharded_format.write_index([item for share in shares for item in share.items], index)
    return {**checksums, sharded_format.REST_FILE: rest.checksum, sharded_format.INDEX_FILE: index.checksum}


def _write_file(context: Context, snapshot: Snapshot, path: str, mailbox: Mailbox) -> dict[str, int]:
    state = snapshot.read()
    if state.uses_plugin and context.start.plugin is not None:
        context.folder.make_parent(path)
        _save_by_plugin(context.start.plugin, state.file, path, mailbox)
        return {}
    # Lightning's own plugin would make two more copies in memory, and pass the file through TMPDIR.
    with context.folder.new_file(path, mailbox.made_progress) as file:
        torch.save(state.file, file)
    return {"": file.checksum}


def _save_by_plugin(plugin: Any, checkpoint: object, path: str, mailbox: Mailbox) -> None:
    """Call the user's ``CheckpointIO``. It reports no progress, so its thread is watched as the guard watches any."""
    threads: list[threading.Thread] = []

    def save() -> None:
        threads.append(threading.current_thread())
        plugin.save_checkpoint(checkpoint, path, storage_options=None)

    future, probe = in_background(save), IoProbe()
    while not wait([future], _LOOK_AT_PLUGIN_EVERY).done:
        frames = current_frames()
        views = [ThreadView(t.ident, t.native_id or 0, frames[t.ident]) for t in threads if t.ident in frames]
        with suppress(Exception):
            if probe.advanced(views, path):
                mailbox.made_progress()
    future.result()


def _check_intact(snapshot: Snapshot) -> None:
    if not snapshot.is_intact():
        raise RefusedError("its snapshot was given up while it was being written")
