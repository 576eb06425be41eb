"""Runs the probes on one thread, and publishes a sample of this rank. That may block; the watchdog notices."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from lightning_collguard._internals.compat import calls, dynamo
from lightning_collguard._internals.protocol.control import ControlMessage, EvidenceLevel
from lightning_collguard._internals.protocol.messages import (
    ErrorFate,
    Evidence,
    Heartbeat,
    ProcessStatus,
    RankState,
    RankTimings,
)
from lightning_collguard._internals.utils.log import log_once, warn_on_error
from lightning_collguard._internals.utils.text import from_spans
from lightning_collguard.guarding.monitor.fallback import FallbackJudge
from lightning_collguard.guarding.monitor.runtime import Runtime, Sample, Status
from lightning_collguard.guarding.probes import evidence
from lightning_collguard.guarding.probes.sampler import Sampler
from lightning_collguard.timing import CAUGHT_AFTER, PROGRESS_CHECK, SETTLING

_BRIEF_PAUSE = 1.0


class SamplingThread:
    """Samples the rank, answers the leader's requests, and judges alone when the store is lost.

    Args:
        runtime: The rank's shared state.
        fallback: The judge for when the store is lost.
        on_idle: Called in each round in which no rank is running. Returns whether the guard's threads may end.
        on_end: Called on this thread as its last act, unless it has failed.
    """

    def __init__(
        self, runtime: Runtime, fallback: FallbackJudge, on_idle: Callable[[], bool], on_end: Callable[[], None]
    ) -> None:
        self._compiled_in_step: int | None = None
        self.thread = threading.Thread(target=self._run, name="collguard-sampling", daemon=True)
        self._runtime = runtime
        self._fallback = fallback
        self._on_idle = on_idle
        self._on_end = on_end
        self._sampler = Sampler(runtime.rank, runtime.activity, runtime.timeouts)
        self._stopping = False
        self._stalls_seen = 0
        self._sampled_at = self._awake_from = runtime.clock()
        self._calm_from = 0.0
        self._timings = RankTimings()
        self._timings_at = 0.0
        self._timings_version = time.time_ns() // 1000  # differs from that of an earlier Trainer call
        self._step_window: object = None
        self._evidence: Evidence | None = None
        self._answered = (0, 0.0)
        """The last request that was met, and when the rank had last made progress by then."""
        self._error_seen: tuple[Status, float, int, float] | None = None
        """The status with an error, when that was last being handled, and the steps and progress time by then."""
        self._heartbeat = self._sample(self._sampled_at, runtime.connection.control)
        runtime.sample = Sample(self._heartbeat)

    def stop(self) -> None:
        """End the thread after its current round."""
        self._stopping = True
        self._runtime.wake(1.0)

    def publish_last(self, *, disconnecting: bool) -> None:
        """Publish one more sample. Only ``on_end`` calls this."""
        heartbeat = self._sample(self._runtime.clock(), self._runtime.connection.control)
        self._publish(replace(heartbeat, disconnecting=disconnecting), awake=True)

    def _run(self) -> None:
        runtime = self._runtime
        with warn_on_error("the guard has failed on this rank, which is now unguarded"):
            try:
                while not self._stopping:
                    runtime.wake_sampling.clear()
                    if self._round():
                        break
                    self._rest()
            except BaseException:
                runtime.sample = None
                runtime.shutdown.wake.set()
                raise
            with warn_on_error("the guard could not write its last reports"):
                self._on_end()

    def _round(self) -> bool:
        """Take and publish one sample. Return whether the thread's work is over."""
        runtime = self._runtime
        now, control = runtime.clock(), runtime.connection.control
        if now - self._sampled_at > 2 * runtime.intervals.stale:  # the whole job may have been suspended
            self._awake_from = now + runtime.intervals.stale
        self._sampled_at = now
        self._notice_caught_error(now)
        heartbeat = self._heartbeat = self._answer(self._sample(now, control), control)
        awake = now >= self._awake_from
        self._publish(heartbeat, awake=awake)
        if runtime.rank == 0:
            for cause in tuple(runtime.timeouts.left_alone):
                log_once(cause, f"note: {cause}")
        if runtime.shutdown.begun:
            return False
        if control.stalls_warned_of > self._stalls_seen:
            self._stalls_seen = control.stalls_warned_of
            if (rescuer := runtime.rescuer) is not None:
                rescuer.save_after_warning(self._stalls_seen)

        time_out = runtime.rank in from_spans(control.time_out)
        if runtime.cut_off:
            time_out = awake and self._fallback.check(heartbeat, self._sampler.waits.collectives.moved_at)
        wait = heartbeat.wait
        if time_out and wait and wait.error_after is not None and wait.age >= wait.error_after:
            self._sampler.waits.time_out(wait)

        has_left = heartbeat.state is not RankState.RUNNING and not runtime.disconnecting
        return has_left and runtime.is_idle and self._on_idle()

    def _rest(self) -> None:
        """Wait for the next round. Each takes the GIL from a step, so there are few while steps advance."""
        runtime, heartbeat = self._runtime, self._heartbeat
        activity, intervals, wake = runtime.activity, runtime.intervals, runtime.wake_sampling
        started = runtime.clock()
        if started < runtime.hurry_until:
            wake.wait(intervals.quick)
            return
        if not heartbeat.steady:
            self._calm_from = started + SETTLING
        calm = started >= self._calm_from and not (heartbeat.idle_seconds or runtime.connection.control.someone_waits)
        ticks = activity.ticks
        while not wake.wait(PROGRESS_CHECK if calm else intervals.heartbeat):
            advancing = calm and activity.ticks != ticks and activity.steady
            ticks = activity.ticks
            if runtime.clock() - started >= (intervals.calm if advancing else intervals.heartbeat):
                return

    def _sample(self, now: float, control: ControlMessage) -> Heartbeat:
        runtime = self._runtime
        status = runtime.machine.status
        heartbeat = self._sampler.sample(now, status.state, status.failure, someone_waits=control.someone_waits)
        self._update_timings(now, control.step_times_until, over=status.state is not RankState.RUNNING)
        local_processes: tuple[ProcessStatus, ...] = ()
        with warn_on_error("cannot read the process table, so a dead or frozen rank will show only as silent"):
            local_processes = runtime.local_ranks.not_running()
        return replace(
            heartbeat,
            run=runtime.identity.runs,
            in_trainer=runtime.in_trainer,
            strategy_timeout=runtime.timeouts.strategy_timeout,
            timings_version=self._timings_version,
            fingerprints_version=runtime.drift.latest.version,
            is_cheap_to_end=self._is_cheap_to_end(heartbeat),
            nonfinite=runtime.nonfinite.report,
            kill_pending=runtime.kill_pending,
            ranks_on_host=len(runtime.local_ranks.by_rank),
            local_processes=local_processes,
        )

    def _is_cheap_to_end(self, heartbeat: Heartbeat) -> bool:
        """Whether the short limit on a standstill may apply. A step that is compiled anew can take minutes."""
        runtime, rescuer = self._runtime, self._runtime.rescuer
        if not (runtime.activity.is_between_steady_steps and rescuer and rescuer.is_cheap_to_end()):
            return False
        if heartbeat.idle_seconds >= _BRIEF_PAUSE and dynamo.some_thread_compiles():
            self._compiled_in_step = heartbeat.steps
        return self._compiled_in_step != heartbeat.steps

    def _publish(self, heartbeat: Heartbeat, *, awake: bool) -> None:
        counts, fingerprints = self._sampler.waits.collectives.device_counts, self._runtime.drift.latest
        self._runtime.sample = Sample(heartbeat, self._timings, self._evidence, awake, counts, fingerprints)
        self._runtime.wake_heartbeat.set()

    def _answer(self, heartbeat: Heartbeat, control: ControlMessage) -> Heartbeat:
        """Gather the evidence that the leader has asked for, and return the heartbeat that says so."""
        runtime, sampler = self._runtime, self._sampler
        if control.request != self._answered[0] and runtime.rank in from_spans(control.asked):
            self._evidence = evidence.gather(
                runtime.activity, heartbeat.wait, control.evidence_level, control.request, runtime.failed_call
            )
            self._answered = (control.request, sampler.progress_at)
            self._sampled_at = runtime.clock()
        # Histories are worthless once the rank has moved. Stacks for a verdict that is on its way are still of use.
        kept = control.incident_pending and control.evidence_level is not EvidenceLevel.HISTORIES
        if kept or self._answered[1] == sampler.progress_at:
            return replace(heartbeat, answered=self._answered[0])
        return heartbeat

    def _notice_caught_error(self, now: float) -> None:
        """Take the rank out of an error state when the program has caught the error, and forget it after progress."""
        runtime = self._runtime
        status, activity = runtime.machine.status, runtime.activity
        if status.failure is None or status.uncaught:
            return
        if self._error_seen is None or self._error_seen[0] is not status:
            self._error_seen = (status, now, activity.steps, now)
        _, handled_at, steps, since = self._error_seen
        going_on = RankState.RUNNING if activity.in_session else RankState.LEFT
        if status.failure.fate is ErrorFate.CAUGHT:
            if self._sampler.progress_at > since:
                runtime.machine.move(Status(status.state), only_from=status)
        elif activity.steps != steps:
            runtime.machine.move(Status(going_on), only_from=status)
        elif calls.handled_exception(activity.thread) is not None:
            self._error_seen = (status, now, steps, since)
        elif now - handled_at >= CAUGHT_AFTER and self._heartbeat.state is not RankState.FAILED:
            # A failed collective stays on record, because its group is broken for good.
            runtime.machine.move(Status(going_on, replace(status.failure, fate=ErrorFate.CAUGHT)), only_from=status)

    def _update_timings(self, now: float, step_times_until: int, *, over: bool) -> None:
        """Renew the phase and step times: when the leader asks for another window, and at the end of the run."""
        activity = self._runtime.activity
        phases, step_times = activity.timings, self._timings.step_times
        window = (None, activity.steps, activity.step_timer) if over else (step_times_until, 0, activity.step_timer)
        if window != self._step_window and window[0] != 0:
            self._step_window = window
            step_times = activity.step_timer.step_times(window[0])
        rested = now - self._timings_at > 2 * self._runtime.intervals.heartbeat
        spent = activity.ledger.spent
        changed = phases is not self._timings.phases or spent is not self._timings.time_spent
        if (changed and (over or rested)) or step_times is not self._timings.step_times:
            self._timings = RankTimings(phases, step_times, spent)
            self._timings_at = now
            self._timings_version += 1
