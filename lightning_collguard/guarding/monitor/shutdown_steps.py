"""Does the work of each stage of a shutdown. All of it may block, so none of it runs on the watchdog's thread."""

from __future__ import annotations

import functools
import logging
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import IO, TYPE_CHECKING

from lightning_collguard._internals.protocol.messages import RankState
from lightning_collguard._internals.store import restarts
from lightning_collguard._internals.utils.log import WRITE_TIMEOUT, keep_screen, log, remove_progress_bar, warn_on_error
from lightning_collguard._internals.utils.threads import result_within, run_in_background, run_with_timeout
from lightning_collguard.diagnosis.findings import VerdictKind
from lightning_collguard.exit_codes import EXIT_CODE
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.monitor import saving
from lightning_collguard.guarding.monitor.fallback import FallbackJudge
from lightning_collguard.guarding.monitor.runtime import Runtime
from lightning_collguard.guarding.monitor.shutdown import Rescuer, SavingHook
from lightning_collguard.report import incidents, kept, tracebacks
from lightning_collguard.runner import link
from lightning_collguard.runner.notes import EndReason
from lightning_collguard.timing import LOCAL_POLL, WRITE

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

_MAX_LATE_OUTPUT = 64 * 1024
_END_REASONS = {
    VerdictKind.NONFINITE.value: EndReason.NONFINITE,
    VerdictKind.RAISED.value: EndReason.ERROR,
    VerdictKind.DIVERGED.value: EndReason.ERROR,
}


class ShutdownSteps:
    """Keeps the verdict last on the screen, runs the saving hooks, and ends the rank's processes.

    Args:
        runtime: The rank's shared state.
        reporter: Writes the output that comes after the verdict.
        fallback: Keeps the ranks of a host in step when the store is lost.
        loggers: Returns the loggers that are in use.
    """

    def __init__(
        self, runtime: Runtime, reporter: Reporter, fallback: FallbackJudge, loggers: Callable[[], Iterable[Logger]]
    ) -> None:
        self._runtime = runtime
        self._reporter = reporter
        self._fallback = fallback
        self._loggers = loggers
        self._late_output: IO[bytes] | None = None
        self._lock = threading.Lock()
        reporter.divert_output = self.divert_output
        reporter.describe_kept = lambda: kept.build(
            self._kept(), rescuing=bool(runtime.rescuer and not runtime.rescuer.has_rescued())
        )

    def after_decision(self, *, reporting: bool) -> None:
        """Print this rank's own error, which would go with the process, and then fall silent."""
        runtime, shutdown = self._runtime, self._runtime.shutdown
        run_in_background("cannot follow the other ranks of this host", self._fallback.follow_host)
        deadline = runtime.clock() + shutdown.budget.own_error
        with warn_on_error("cannot read the process table"):
            self._wait_for_own_error(deadline)
        with ExitStack() as held:
            if shutdown.printing_error.acquire(timeout=max(deadline - runtime.clock(), 0)):
                held.callback(shutdown.printing_error.release)
            status = runtime.machine.status
            if status.failure and not status.printed and status.state is not RankState.RAISED:
                log("\n".join([f"rank {runtime.rank} had this error:", *tracebacks.fold(status.failure.traceback)]))
            if not reporting:
                self.divert_output()
            shutdown.quiet = True
        runtime.wake_heartbeat.set()

    def saving_hooks(self) -> Sequence[SavingHook]:
        """Return the hooks of the saving stage."""
        runtime = self._runtime
        hooks = saving.hooks(runtime, self._loggers())
        if runtime.shutdown.has_verdict:
            hooks.append(SavingHook("cannot report to `collguard run`", lambda _: self._tell_runner(), WRITE))
        else:
            runtime.activity.ledger.note_exit(runtime.shutdown.exit_code)
            hooks.append(SavingHook("cannot record the stop", lambda _: self._reporter.run.close().result(), WRITE))
        if (rescuer := runtime.rescuer) is not None and runtime.shutdown.has_verdict:
            rescue = functools.partial(self._rescue, rescuer)
            hooks.append(SavingHook("cannot rescue the state", rescue, runtime.shutdown.budget.silent_save))
        return hooks

    def before_exit(self, silent: Collection[int], *, kills_others: bool) -> None:
        """Kill the silent ranks and this rank's workers. With ``kills_others``, outstay the host's other ranks."""
        runtime = self._runtime
        local_ranks = runtime.local_ranks
        deadline = runtime.clock() + runtime.shutdown.budget.local_ranks
        # First, because a launcher may answer the first exit by killing this rank.
        local_ranks.kill(silent)
        local_ranks.kill_own_workers()
        recorded = self._reporter.run.close()
        run_with_timeout("cannot keep the output after the verdict", self._keep_late_output, 2 * WRITE_TIMEOUT)
        result_within(recorded, WRITE_TIMEOUT)
        while kills_others:
            left = {each.rank for each in local_ranks.others()} - {each.rank for each in local_ranks.gone()}
            if not left or runtime.clock() >= deadline:
                local_ranks.kill(left)
                self._fallback.host_lock.release()
                break
            time.sleep(LOCAL_POLL)
        restarts.clear_error_at_exit()

    def divert_output(self) -> None:
        """Send the process's further output to a temporary file, since NCCL prints pages of errors as peers exit."""
        with self._lock, warn_on_error("cannot keep the verdict at the end of the output"):
            if self._late_output is None:
                run_with_timeout("cannot flush the output", _flush, WRITE_TIMEOUT)
                self._late_output = tempfile.TemporaryFile()  # noqa: SIM115  (it is open until the process ends)
                keep_screen()
                for descriptor in (1, 2):
                    os.dup2(self._late_output.fileno(), descriptor)
                remove_progress_bar()

    def _verdict(self) -> tuple[str, str]:
        """Return the fatal verdict's kind and its headline, as far as this rank knows them."""
        incident = self._reporter.fatal_incident or {}
        return incident.get("kind", self._runtime.connection.control.fatal_kind), incident.get("headline", "")

    def _tell_runner(self) -> None:
        kind, headline = self._verdict()
        link.tell_ending(_END_REASONS.get(kind, EndReason.FAULT), headline, EXIT_CODE)

    def _kept(self) -> kept.Kept:
        activity = self._runtime.activity
        last = activity.last_checkpoint
        steps_lost = max(activity.global_step() - last.counted, 0)
        return kept.Kept(last.path, last.step, steps_lost, time.monotonic() - last.at)

    def _rescue(self, rescuer: Rescuer, made_progress: Callable[[], None]) -> None:
        """Take part in the rescue, and add its outcome to the verdict."""
        runtime = self._runtime
        outcome = rescuer.rescue_after_verdict(made_progress, self._verdict()[0])
        if runtime.shutdown.reporting:
            log(outcome, logging.ERROR)
        self._reporter.amend_kept(kept.build(self._kept(), rescue=outcome))

    def _keep_late_output(self) -> None:
        _flush()
        if self._late_output is not None and (data := os.pread(self._late_output.fileno(), _MAX_LATE_OUTPUT, 0)):
            incident = self._runtime.connection.control.fatal_incident or incidents.new_name()
            name = incident.replace("incident", "output").replace(".json", f"-rank-{self._runtime.rank}.log")
            self._reporter.write_output(name, data)

    def _wait_for_own_error(self, deadline: float) -> None:
        """On gloo a peer's death raises at once, but the process table can show it before the error has unwound."""
        runtime = self._runtime
        on_device = runtime.sample is not None and bool(runtime.sample.device_counts)
        if not on_device and any(status.exit_code != EXIT_CODE for status in runtime.local_ranks.gone()):
            while runtime.machine.state is RankState.RUNNING and runtime.machine.status.failure is None:
                if runtime.clock() >= deadline:
                    return
                time.sleep(LOCAL_POLL)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
