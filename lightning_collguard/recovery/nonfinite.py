"""Ends a job whose weights have turned NaN: by the guard's verdict, or by itself in a job of one process."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack

from lightning_collguard._internals.compat import dynamo
from lightning_collguard._internals.protocol.messages import TRAINING, Heartbeat, RankView
from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.log import log_text, warn_on_error
from lightning_collguard.diagnosis import nonfinite
from lightning_collguard.diagnosis.findings import Verdict
from lightning_collguard.exit_codes import EXIT_CODE
from lightning_collguard.guarding.monitor import monitor
from lightning_collguard.guarding.probes.nonfinite import NonFiniteProbe, StepAndBatch
from lightning_collguard.recovery.context import Context
from lightning_collguard.report import console, files, incidents, webhook
from lightning_collguard.runner import link
from lightning_collguard.runner.notes import EndReason
from lightning_collguard.timing import ExitBudget


class NonFiniteCheck:
    """Ends the job if its weights turn NaN.

    Every rank makes one as training begins, and calls it on the training thread.

    Args:
        context: The attempt.
        undo: Is closed as the attempt ends.
        end_alone: Writes the latest snapshot, and ends a job of one process.
    """

    def __init__(self, context: Context, undo: ExitStack, end_alone: Callable[[], None]) -> None:
        job, running = context.job, monitor.current()
        self._context, self._end_alone = context, end_alone
        self._is_alone = context.ranks.size == 1

        def place() -> StepAndBatch:
            return StepAndBatch(job.step, job.describe_batch())

        self._probe = running.nonfinite if running and not self._is_alone else NonFiniteProbe(place)
        self._probe.place, self._probe.is_fatal = place, True
        if self._is_alone:
            for module in job.modules():
                self._probe.add_model(module)
            with warn_on_error("cannot see losses, so NaN will go unreported"):
                dynamo.skip_guard_frames()
                undo.callback(self._probe.listen_to_backward())

    def at_safe_point(self) -> None:
        if self._is_alone:
            self._probe.after_step()
            if self._probe.report is not None and self._probe.report.has_lasted:
                self._end()

    def at_end_of_training(self, *, all_ranks_come: bool) -> None:
        """End the job here if its weights are NaN. Without ``all_ranks_come``, the guard does as the rank exits."""
        if self._is_alone:
            if self._probe.conclude():
                self._end()
        elif all_ranks_come and any(self._context.ranks.gather(self._probe.conclude())) and monitor.instance:
            monitor.instance.exit_hooks.wait_for_verdict(ExitBudget().for_nonfinite)

    def _end(self) -> None:
        assert self._probe.report is not None
        context, finding = self._context, nonfinite.describe({0: self._probe.report}, 1)
        own = RankView(Heartbeat(0, socket.gethostname(), phase=TRAINING, step=context.job.step))
        incident, path = incidents.build(Verdict(finding, fatal=True), [own]), None
        with warn_on_error("cannot write the incident"):
            files.write_json(name := locations.join(context.folder.path("collguard"), incidents.new_name()), incident)
            path = name
        webhook.post_verdict(incident)
        log_text(console.render_incident(incident, path).plain, logging.ERROR)
        link.tell_ending(EndReason.NONFINITE, finding.headline, EXIT_CODE)
        self._end_alone()
