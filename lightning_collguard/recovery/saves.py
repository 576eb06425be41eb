"""Ordinary saves and loads, which all ranks make together through the strategy."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from lightning_collguard.compat import strategies
from lightning_collguard.probes import activity
from lightning_collguard.probes.activity import Task, TaskKind, track
from lightning_collguard.recovery import failures, tensors
from lightning_collguard.recovery.agreement import Cause, first_cause
from lightning_collguard.recovery.folder import Checkpoint, Kind
from lightning_collguard.recovery.rescue import Context
from lightning_collguard.utils.text import name_ranks

_TASK = "Recovery's save"


class Saved(NamedTuple):
    """What came of a save. It is the same on every rank, but for ``seconds``."""

    path: str | None
    error: str | None
    stop: Cause | None
    """Why some rank wanted to stop by the end of the save."""
    seconds: float


class Saver:
    """Saves and loads for one attempt. Every rank must call each method, on the training thread."""

    def __init__(self, context: Context) -> None:
        self.is_saving = False
        """All ranks have come to a save, which has yet to end."""
        self._context = context
        self._is_staged = context.folder.is_remote and strategies.needs_local_paths(context.job.strategy)
        """Checkpoints pass through a local folder on their way to and from a URL."""

    def save(self, kind: Kind, wants_stop: Callable[[], Cause | None], *, stopped_early: bool = False) -> Saved:
        """Write a checkpoint, and prune the older ones. An error of the disk is returned, and not raised."""
        context, started = self._context, time.monotonic()
        ranks, folder, step = context.ranks, context.folder, context.job.step
        marks = activity.current()
        last_checkpoint = marks and marks.last_checkpoint
        with track(Task(_TASK, kind=TaskKind.WAIT)):
            checkpoint = None
            error = self._find_bad_weight()
            with self._noting_errors() as errors:
                if ranks.rank == 0:
                    orders = context.gradient_order.orders
                    checkpoint = folder.claim(step, kind, stopped_early=stopped_early, gradient_orders=orders)
            answers = ranks.gather((checkpoint, error or next(iter(errors), None)))
            self.is_saving = True
            try:
                checkpoint, error = answers[0][0], _first_error([error for _, error in answers])
                error = error or _first_error(ranks.gather(self._write(checkpoint)))
                if ranks.rank == 0:
                    error = self._finish(checkpoint, error)
                answers = ranks.gather((error, wants_stop()))
            finally:
                self.is_saving = False
        error = answers[0][0]
        path = None if error else folder.path(checkpoint.name)
        if marks and last_checkpoint:  # the strategy's own save has noted the passing name
            marks.last_checkpoint = last_checkpoint
            if path:
                marks.note_checkpoint(path, step)
        return Saved(path, error, first_cause([stop for _, stop in answers]), time.monotonic() - started)

    @contextmanager
    def readable(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Give a path from which the strategy can load ``checkpoint``."""
        folder = self._context.folder
        if not self._is_staged:
            yield folder.path(checkpoint.name)
            return
        with self._local_path(checkpoint) as path:
            with track(Task("downloading the checkpoint", kind=TaskKind.LOADING, path=folder.path(checkpoint.name))):
                if self._context.job.strategy.local_rank == 0:  # type: ignore[union-attr]
                    folder.filesystem.get(folder.path(checkpoint.name), path, recursive=checkpoint.is_folder)
                self._context.ranks.gather(None)
            yield path

    def _find_bad_weight(self) -> str | None:
        """Name a trained parameter that is not finite. Saving it would push the good checkpoints out."""
        names, sums = [], []
        for module in self._context.job.modules().values():
            for name, parameter in module.named_parameters():
                if parameter.requires_grad and (values := tensors.local_values(parameter)) is not None:
                    names.append((name, values))
                    sums.append(values.sum().abs().float().to(self._context.job.strategy.root_device))
        suspects = torch.stack(sums).isfinite().logical_not().nonzero().flatten().tolist() if sums else []
        bad = [names[index][0] for index in suspects if not tensors.is_finite(names[index][1])]
        return f"the parameter {bad[0]} has values that are not finite" if bad else None

    def _write(self, checkpoint: Checkpoint) -> str | None:
        context = self._context
        partial = context.folder.partial_path(context.start.run, checkpoint.name)
        if not self._is_staged:
            return self._write_to(partial)
        with self._local_path(checkpoint) as path:
            if error := self._write_to(path):
                return error
            with self._noting_errors() as errors, track(Task(_TASK, kind=TaskKind.SAVING, path=partial)):
                if context.job.strategy.local_rank == 0:  # type: ignore[union-attr]
                    own = [os.path.join(root, name) for root, _, names in os.walk(path) for name in names]
                    for file in own or [path] * os.path.isfile(path):
                        context.folder.filesystem.put_file(file, partial + file.removeprefix(path))
            return next(iter(errors), None)

    def _write_to(self, path: str) -> str | None:
        job = self._context.job
        with self._noting_errors() as errors, strategies.saving_synchronously(job.strategy):
            job.save(path)
        if errors:
            job.strategy.barrier()  # the one that the failed save did not get to, and in which the other ranks wait
        return next(iter(errors), None)

    def _finish(self, checkpoint: Checkpoint | None, error: str | None) -> str | None:
        """On rank 0, make the checkpoint count and prune the older ones, or else delete it."""
        context = self._context
        folder, run = context.folder, context.start.run
        if checkpoint is not None and error is None:
            with self._noting_errors() as errors:
                folder.commit(run, checkpoint)
            error = next(iter(errors), None)
        if checkpoint is not None and error is not None:
            folder.abandon(run, checkpoint)
        elif checkpoint is not None:
            with suppress(OSError):  # they are tried again after the next save
                folder.prune(run, context.keep)
                failures.forget(folder, checkpoint.step)
        return error

    @contextmanager
    def _local_path(self, checkpoint: Checkpoint) -> Iterator[str]:
        """Give a path in each host's temporary folder. It is the same on all, since strategies broadcast rank 0's."""
        ranks = self._context.ranks
        folder = ranks.broadcast(os.path.join(tempfile.gettempdir(), f"collguard-{self._context.start.run}"), 0)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        ranks.gather(None)
        yield os.path.join(folder, checkpoint.name)
        ranks.gather(None)
        shutil.rmtree(folder, ignore_errors=True)
        ranks.gather(None)

    @contextmanager
    def _noting_errors(self) -> Iterator[list[str]]:
        """Give a list that holds, after the block, the error of the disk that ended it."""
        errors: list[str] = []
        try:
            yield errors
        except BaseException as error:  # torch's CheckpointException is no Exception
            if not strategies.is_write_error(error):
                raise
            errors.append(
                f"{self._context.folder.dirpath} could not be written: {strategies.describe_write_error(error)}"
            )


def _first_error(errors: list[str | None]) -> str | None:
    """Return the first rank's error, with the ranks that have it unless all do or only rank 0 writes."""
    error = next(filter(None, errors), None)
    ranks = [rank for rank, each in enumerate(errors) if each == error]
    return error if error is None or len(ranks) == len(errors) or ranks == [0] else f"on {name_ranks(ranks)}, {error}"
