"""Keeps this rank's deadlines on one thread, which compares clocks, sets timeouts and exits. It does no I/O.

Every other thread of the guard may block, on the store, a disk or a pipe. This one stands in for torch's timeouts,
which are extended only while it runs.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from lightning_collguard._internals.compat import calls
from lightning_collguard._internals.protocol.messages import Wait
from lightning_collguard._internals.utils.exits import exit_now
from lightning_collguard._internals.utils.log import log_once, never_waiting, warn_on_error
from lightning_collguard.guarding.monitor.runtime import Runtime, Sample
from lightning_collguard.guarding.probes.collectives import Counts
from lightning_collguard.guarding.probes.waits import WaitProbe
from lightning_collguard.timing import LEADER_FIRST, LOCAL_POLL, TIMEOUT_RECHECK


class Watchdog:
    """Adapts the timeouts, enforces a wait's own timeout when the sampling thread cannot, and drives the shutdown.

    Args:
        runtime: The rank's shared state.
        on_timeout: Called, without blocking, with a wait that has reached its timeout while the sample is stale.
        find_wait: Returns the training thread's wait at a given time, without any I/O.
    """

    def __init__(
        self,
        runtime: Runtime,
        on_timeout: Callable[[Wait], None],
        find_wait: Callable[[float], Wait | None] | None = None,
    ) -> None:
        self.thread = threading.Thread(target=self._run, name="collguard-watchdog", daemon=True)
        self.watching = threading.Event()
        self.wake = runtime.shutdown.wake
        self._runtime = runtime
        self._on_timeout = on_timeout
        self._find_wait = find_wait or self._look_at_training_thread
        self._probe: WaitProbe | None = None
        self._stopping = False
        self._failed = False
        self._last_round = runtime.clock()
        self._last_sample: Sample | None = None
        self._sample_age = 0.0
        self._marks: tuple[object, float] = (None, self._last_round)
        self._recheck_at = 0.0
        self._settling: tuple[int, int, Counts] | None = None
        """When this rank became steady: its ``extended_at``, the leader's readings, and the device's counts."""

    def stop(self) -> None:
        """Restore the user's timeouts and end the thread, unless the job is being ended."""
        self._stopping = True
        self.wake.set()

    def check(self) -> None:
        """Do one round."""
        runtime = self._runtime
        if runtime.shutdown.begun:
            try:
                runtime.shutdown.poll()
            except Exception:
                exit_now()
            return
        now = runtime.clock()
        stale = self._sample_is_stale(now)
        # Two separate steps, because operations in flight still need the deadline when the first has failed.
        if not self._failed:
            self._failed = True
            with warn_on_error("the guard's watchdog has failed, so this rank's timeouts are the user's own again"):
                self._adapt_timeouts(now, waits_are_seen=not stale)
                self._failed = False
            if self._failed:
                runtime.timeouts.release()
        if stale:
            with warn_on_error("cannot see what this rank waits for, so an operation in flight may hang"):
                self._enforce_own_timeout(now)

    def _run(self) -> None:
        runtime = self._runtime
        with never_waiting(), runtime.timeouts.watched():
            self.watching.set()
            while not self._stopping or runtime.shutdown.begun:
                self.wake.clear()
                self.check()
                pause = runtime.intervals.calm if runtime.timeouts.tight else runtime.intervals.heartbeat
                self.wake.wait(LOCAL_POLL if runtime.shutdown.begun else min(pause, 1.0))

    def _sample_is_stale(self, now: float) -> bool:
        """Whether the sampling thread has failed, or has published nothing for too long.

        Time in which this thread did not run either does not count: the process was suspended, or a call held the GIL.
        """
        runtime = self._runtime
        sample = runtime.sample
        elapsed = min(now - self._last_round, 1.0)
        self._sample_age = self._sample_age + elapsed if sample is self._last_sample else 0.0
        self._last_round = now
        self._last_sample = sample
        stale = sample is None or self._sample_age > runtime.intervals.stale
        if not stale:
            self._probe = None
        return stale

    def _adapt_timeouts(self, now: float, *, waits_are_seen: bool) -> None:
        runtime = self._runtime
        recheck = now >= self._recheck_at
        if recheck:
            self._recheck_at = now + TIMEOUT_RECHECK
        runtime.timeouts.revise(runtime.policy, waits_are_seen=waits_are_seen, is_steady=self._is_steady, force=recheck)

    def _is_steady(self) -> bool:
        """Whether every rank has completed a step since this one last extended its timeouts."""
        runtime, sample = self._runtime, self._last_sample
        activity, control = runtime.activity, runtime.connection.control
        if sample is None or not activity.steady or runtime.cut_off:
            self._settling = None
            return False
        if self._settling is None or self._settling[0] != activity.extended_at:
            if not sample.heartbeat.steady or sample.heartbeat.steps <= activity.extended_at:
                return False  # the sample is from before the timeouts were extended
            self._settling = (activity.extended_at, control.readings, sample.device_counts)
        _, readings, counts_then = self._settling
        # An operation enqueued now would queue behind the extended ones on the device, and run out of time there.
        counts = sample.device_counts
        drained = all(counts[key][1] >= enqueued for key, (enqueued, _) in counts_then.items() if key in counts)
        # The leader's reading that was under way may have used heartbeats from before this rank's.
        return drained and control.steady and control.readings >= readings + 2

    def _enforce_own_timeout(self, now: float) -> None:
        """End the rank if its wait has lasted as long as it could have with no guard."""
        wait = self._find_wait(now)
        if wait is None or wait.timeout is None:
            return
        if wait.error_after is not None:  # the program may outlive this one, so it gets torch's own error
            if self._probe is not None and wait.age >= wait.error_after + LEADER_FIRST:
                self._probe.time_out(wait)
        elif wait.age >= wait.timeout + LEADER_FIRST:
            self._on_timeout(wait)

    def _look_at_training_thread(self, now: float) -> Wait | None:
        runtime = self._runtime
        activity = runtime.activity
        if self._probe is None:
            self._probe = WaitProbe(runtime.timeouts)
        if activity.ticks != self._marks[0]:
            self._marks = (activity.ticks, now)
        moved = self._probe.collectives.poll(now, activity.thread, self._marks[1])
        if moved or now == self._marks[1]:
            return None
        if now - self._probe.collectives.moved_at > runtime.intervals.stale and runtime.sample is not None:
            log_once(
                "sampling blocked",
                f"warning: the guard's sampling thread on rank {runtime.rank} is blocked, perhaps on a dead mount. "
                "Until it goes on, that rank's waits get the timeout that they would have had unguarded.",
            )
        frame = None
        with suppress(Exception):  # the recorder alone can show the wait
            frame = calls.innermost_frame(activity.thread)
        return self._probe.find(now, activity.thread, frame, thorough=True)
