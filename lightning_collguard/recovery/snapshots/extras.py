"""Saves what an ordinary checkpoint loses of the optimizers: pending gradients, and never having stepped."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_collguard._internals.compat import strategies
from lightning_collguard.recovery.job import Job, StateDict
from lightning_collguard.recovery.snapshots import finite
from lightning_collguard.recovery.snapshots.meetings import Report
from lightning_collguard.recovery.snapshots.updates import optimized_parameters


def report_gradients(job: Job, report: Report) -> None:
    """Describe this rank's pending gradients in ``report``. They can be saved if whole, and the same on every rank."""
    pending, is_likely = job.updates.pending_gradients() if job.updates else ({}, False)
    if pending:
        report.gradients = zlib.crc32(repr([*pending, *finite.norms(list(pending.values()))]).encode()) + 1
        report.minus_gradients = 0 if strategies.shards_model(job.strategy) else -report.gradients
        report.needs_gradients = is_likely


def can_save_gradients(combined: Report) -> bool:
    return combined.gradients == -combined.minus_gradients


@contextmanager
def for_a_save(job: Job, combined: Report) -> Iterator[StateDict]:
    """Give the extras for the save that the block makes. ``combined`` has all ranks' reports of their gradients."""
    extras: StateDict = {}
    if job.updates and combined.gradients and can_save_gradients(combined):
        extras["gradients"] = job.updates.pending_gradients()[0]
    # To save an FSDP2 optimizer that has no state, torch makes it take a step, which would then count in Adam's bias.
    optimizers = job.optimizers() if strategies.shards_model(job.strategy) else []
    if unstepped := [index for index, optimizer in enumerate(optimizers) if not optimizer.state]:
        extras["unstepped"] = unstepped
    try:
        yield extras
    finally:
        for index in unstepped:
            optimizers[index].state.clear()


def restore(job: Job, entry: StateDict) -> None:
    """Put back the extras in a checkpoint's entry, once the optimizers have been loaded."""
    for index in entry.get("unstepped", ()):
        job.optimizers()[index].state.clear()
    parameters = optimized_parameters(job) if "gradients" in entry else []
    for index, gradient in entry.get("gradients", {}).items():
        parameters[index].grad = gradient.to(parameters[index].device)
