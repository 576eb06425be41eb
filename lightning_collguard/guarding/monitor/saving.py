"""Provides the hooks of the saving stage, which keep what an ordinary exception would have kept."""

from __future__ import annotations

import gc
import io
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from lightning_collguard._internals.compat import calls
from lightning_collguard._internals.protocol.messages import RankState
from lightning_collguard._internals.utils.log import log
from lightning_collguard.guarding.monitor.runtime import Runtime
from lightning_collguard.guarding.monitor.shutdown import SavingHook
from lightning_collguard.guarding.probes import open_files, other_threads, stacks
from lightning_collguard.guarding.probes.file_io import IoProbe
from lightning_collguard.report import webhook
from lightning_collguard.timing import WRITE, ShutdownBudget

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

_POLL = 0.1
_QUIET_WRITER = 0.8
_ANNOUNCE_AFTER = 1.0


def hooks(runtime: Runtime, loggers: Iterable[Logger]) -> list[SavingHook]:
    """Return the hooks for a rank that has these loggers."""
    patience = runtime.shutdown.budget.silent_save
    return [
        SavingHook("cannot wait for checkpoints", lambda progress: _finish_saves(runtime, progress), patience),
        SavingHook("cannot wait for on_exception", lambda _: _finish_unwinding(runtime), patience),
        *output_hooks(loggers),
    ]


def output_hooks(loggers: Iterable[Logger]) -> list[SavingHook]:
    """Return the hooks that keep what the program has logged and written. A blocked logger holds up no other."""
    patience = ShutdownBudget().loggers

    def finalise(logger: Logger) -> SavingHook:
        return SavingHook(f"cannot finalise {type(logger).__name__}", lambda _: logger.finalize("failed"), patience)

    return [
        *map(finalise, loggers),
        SavingHook("cannot finish the wandb run", lambda _: _finish_wandb(), patience),
        SavingHook("cannot end the MLflow run", lambda _: _finish_mlflow(), patience),
        SavingHook("cannot flush open files", lambda _: _flush_files(), WRITE),
        SavingHook("cannot post the verdict", lambda _: webhook.flush(), webhook.DEADLINE),
    ]


def _finish_saves(runtime: Runtime, made_progress: Callable[[], None]) -> None:
    """Return once no thread is writing a checkpoint, or any other file in bulk.

    Only a thread that is known to be saving makes progress, which puts the exit off. Any other gets a few seconds.
    """
    of_savers, of_others = IoProbe(), IoProbe()
    started = busy_at = runtime.clock()
    stuck = _training_thread_is_stuck(runtime)
    announced = False
    while True:
        threads = other_threads.program_threads()
        if stuck:
            threads.pop(runtime.activity.thread, None)
        savers = [thread for thread in threads.values() if thread.is_saving]
        paths = [task.path for task in runtime.activity.tasks if task.is_checkpoint and task.path]
        if savers and of_savers.advanced(savers, next(iter(paths), "")):
            made_progress()
        may_write = bool(threads) and any(use.writing and use.size for use in open_files.open_now())
        if savers or (may_write and of_others.advanced(threads.values(), None)):
            busy_at = runtime.clock()
        elif runtime.clock() - busy_at >= (_QUIET_WRITER if may_write else _POLL):  # a queue of saves has gaps
            return
        if not announced and busy_at - started >= _ANNOUNCE_AFTER:
            announced = True
            log(f"rank {runtime.rank} is finishing a {'checkpoint' if savers else 'file'} before it exits")
        time.sleep(_POLL)


def _finish_unwinding(runtime: Runtime) -> None:
    """Return once a rank that raised is out of Trainer's ``on_exception`` hooks, or waits in a collective there."""
    while runtime.machine.state in (RankState.RAISED, RankState.FAILED):
        frame = calls.innermost_frame(runtime.activity.thread)
        names = [name for _, _, name in stacks.walk(frame)]
        if frame is None or "_interrupt" not in names or "wait_for_exit" in names or calls.blocking_call(frame):
            return
        time.sleep(_POLL)


def _training_thread_is_stuck(runtime: Runtime) -> bool:
    """Whether the training thread waits for other ranks, or has already had its time to make progress."""
    if (sample := runtime.sample) is None:
        return True
    heartbeat = sample.heartbeat
    limit = runtime.policy.standstill(runtime.timeouts.unguarded()).seconds or 0.0
    out_of_time = heartbeat.idle_seconds >= min(runtime.shutdown.budget.silent_save, 0.8 * limit)
    return out_of_time or (heartbeat.wait is not None and heartbeat.wait.error_after is None)


def _finish_wandb() -> None:
    """Finish the run as wandb's exit hook would. ``WandbLogger.finalize`` leaves that to the hook."""
    if (run := getattr(sys.modules.get("wandb"), "run", None)) is not None:
        run.finish(exit_code=1)


def _finish_mlflow() -> None:
    """End the runs that were started with ``mlflow.start_run``, as MLflow's exit hook would."""
    if (fluent := sys.modules.get("mlflow.tracking.fluent")) is not None:
        stack = fluent._active_run_stack  # one list in older releases, and then one for each thread
        for runs in [stack] if isinstance(stack, list) else stack.get_all_thread_values().values():
            for run in runs:
                fluent.MlflowClient().set_terminated(run.info.run_id, "FAILED")


def _flush_files() -> None:
    """Flush the files that the program has open for writing, as Python does when it exits."""
    for value in gc.get_objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(OSError, ValueError):
                value.flush()
