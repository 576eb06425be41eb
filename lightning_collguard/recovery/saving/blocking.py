"""Saves through the strategy while training waits, for a state that cannot be held in memory."""

from __future__ import annotations

import os
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch

from lightning_collguard._internals.compat import backends, strategies
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track
from lightning_collguard.recovery.checkpoints.folder import Checkpoint, SaveKind
from lightning_collguard.recovery.context import Context
from lightning_collguard.recovery.job import StateDict
from lightning_collguard.recovery.saving import writing
from lightning_collguard.recovery.saving.writing import SaveResult
from lightning_collguard.recovery.snapshots import finite, ordinary_save
from lightning_collguard.recovery.snapshots.buffers import Label
from lightning_collguard.recovery.snapshots.meetings import Report


def save(context: Context, kind: SaveKind, label: Label, extras: StateDict) -> SaveResult:
    """Write a checkpoint, and prune the older ones. Every rank must call this. An error is returned, not raised."""
    job, folder, is_first = context.job, context.folder, context.ranks.rank == 0
    checkpoint: Checkpoint | None = None
    checksums: dict[str, int] = {}

    def on_all_ranks(work: Any) -> Report:
        try:
            report = work() or Report()
        except BaseException as error:  # torch's CheckpointException is no Exception
            if isinstance(error, KeyboardInterrupt | SystemExit) or backends.is_backend_error(error):
                raise
            report = Report(problem=folder.describe_write_error(error))
        return context.meetings.by_collective(report)

    def claim() -> Report:
        nonlocal checkpoint
        checkpoint = (
            folder.claim(label.step, kind, writing.identity_of(context, label), label.facts) if is_first else None
        )
        buffers = (buffer for module in job.modules() for buffer in module.buffers())
        return Report(nonfinite=finite.count_nonfinite(buffers), written=(0, checkpoint.name if checkpoint else ""))

    def commit() -> None:
        if checkpoint is not None:
            facts = replace(label.facts, nonfinite=claimed.nonfinite)
            writing.commit(context, replace(checkpoint, facts=facts), checksums)

    claimed = on_all_ranks(claim)
    name, problem = claimed.written[1], claimed.problem
    if not problem:
        partial = folder.partial_path(context.start.attempt, name)
        with (
            context.start.local_stand_in(name) as local,
            track(Task("save_checkpoint", kind=TaskKind.SAVING, path=partial)),
        ):
            problem = on_all_ranks(lambda: _write(context, local or partial, extras, checksums)).problem
            if local and not problem:
                problem = on_all_ranks(lambda: _upload(context, local, partial)).problem
    problem = problem or on_all_ranks(commit).problem
    if problem and checkpoint is not None:
        folder.discard(context.start.attempt, checkpoint)
    return SaveResult(refusal=problem) if problem else SaveResult(folder.path(name), job.step)


def _write(context: Context, path: str, extras: StateDict, checksums: dict[str, int]) -> None:
    plugin = context.start.plugin

    def write_file(checkpoint: object, file_path: str) -> None:
        if plugin is not None:
            plugin.save_checkpoint(checkpoint, file_path, storage_options=None)
            return
        with context.folder.new_file(file_path, context.host.note_progress) as file:
            torch.save(checkpoint, file)
        if file_path == path:
            checksums[""] = file.checksum

    with ExitStack() as stack:
        if not strategies.writes_by_itself(context.job.strategy):
            stack.enter_context(ordinary_save.saving_by(context.job.strategy, write_file))
        context.folder.make_parent(path)
        context.job.save(path, extras, lambda _: nullcontext())


def _upload(context: Context, local: str, partial: str) -> None:
    if context.job.strategy.local_rank == 0:  # type: ignore[union-attr]
        own = [os.path.join(root, name) for root, _, names in os.walk(local) for name in names]
        for file in own or [local] * os.path.isfile(local):
            context.folder.make_parent(target := partial + file.removeprefix(local))
            context.folder.filesystem.put_file(file, target)
