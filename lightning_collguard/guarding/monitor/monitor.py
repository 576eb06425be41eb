"""Keeps the process's one monitor, which owns the guard's threads and patches. Trainers and Fabrics attach to it."""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.nn import Module

from lightning_collguard._internals.compat import calls, dataloader, dynamo, launchers, process_groups
from lightning_collguard._internals.compat.patches import PatchSet
from lightning_collguard._internals.protocol.messages import START_UP, RankState
from lightning_collguard._internals.store import client
from lightning_collguard._internals.utils.exits import at_exit, exit_now
from lightning_collguard._internals.utils.log import log, warn_on_error
from lightning_collguard._internals.utils.worker import SpareThreads
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.monitor import signals
from lightning_collguard.guarding.monitor.exit_hooks import ExitHooks
from lightning_collguard.guarding.monitor.fallback import FallbackJudge
from lightning_collguard.guarding.monitor.heartbeat import HeartbeatThread
from lightning_collguard.guarding.monitor.runtime import Runtime, Status, StoreIdentity
from lightning_collguard.guarding.monitor.sampling import SamplingThread
from lightning_collguard.guarding.monitor.session import Session
from lightning_collguard.guarding.monitor.shutdown_steps import ShutdownSteps
from lightning_collguard.guarding.monitor.watchdog import Watchdog
from lightning_collguard.guarding.probes import activity, open_files, workers
from lightning_collguard.guarding.probes.fetches import FetchHook
from lightning_collguard.report import console
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.runner import link
from lightning_collguard.stragglers import step_hooks
from lightning_collguard.timing import FIRST_HEARTBEAT, HURRY, LOCAL_POLL, ExitBudget

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

UNGUARDED = "the guard could not start, so this rank is unguarded"

instance: Monitor | None = None
"""The monitor, which outlives its last session. Only hooks that run in every step read this in place of ``current``."""

_lock = threading.RLock()
_identities: weakref.WeakKeyDictionary[dist.ProcessGroup, StoreIdentity] = weakref.WeakKeyDictionary()
_inherited: list[Monitor] = []


def current() -> Monitor | None:
    """Return the monitor, while some Trainer or Fabric in this process is guarded."""
    monitor = instance
    return monitor if monitor is not None and monitor.sessions else None


def attach(session: Session) -> Monitor | None:
    """Start guarding, on the training thread. Return ``None`` if there is no process group, or that fails."""
    global instance
    if not process_groups.initialized():
        return None
    with warn_on_error(UNGUARDED):
        while True:
            with _lock:
                if instance is None:
                    instance = Monitor.start(session)
                    return instance
                monitor = instance
                if not monitor.retired and (monitor.is_watched() or monitor.sessions):
                    monitor.attach(session)
                    return monitor
            monitor.dispose()  # it has retired or failed, so this run gets a new one
    return None


class Monitor:
    """Guards one rank, from its first session until its process or its process group ends.

    Between sessions it only watches: the timeouts are the user's, and no routine report is written.
    """

    def __init__(self, session: Session) -> None:
        runtime = self.runtime = Runtime(dist.get_rank(), dist.get_world_size())
        runtime.identity = _identities.setdefault(process_groups.world(), StoreIdentity())
        self.sessions: list[Session] = []
        self.retired = False
        self.activity = runtime.activity
        self.step_timer = runtime.activity.step_timer
        self.drift = runtime.drift
        self.nonfinite = runtime.nonfinite
        self.fetches = FetchHook(self.activity, self.drift, runtime.rank)
        self.while_alive = PatchSet()
        """Patches that last as long as the threads."""
        self.in_torch = PatchSet()
        """Patches that show new groups, fetches and saves. They last as long as the threads too."""
        self.while_timing = PatchSet()
        """Patches that time the steps of the latest session."""
        self._timing_is_off = False
        self._failed_session: Session | None = None
        """The last session, if an error ended it. Lightning may not get as far as finalising its loggers."""
        self._spare_threads = SpareThreads()
        self._run_is_over = False
        """Every rank has left the last session, and no new one is attached. It changes only under the lock."""
        self._reports_written = threading.Event()
        """The run is over, and its last reports are written."""

        self._reporter = Reporter(
            session.options, session.paths, runtime.timeouts.describe, self.activity.ledger, runtime.rank
        )
        fallback = FallbackJudge(runtime, self._reporter)
        store = process_groups.default_store()
        self._watchdog = Watchdog(runtime, fallback.end_unsampled)
        self._sampling = SamplingThread(runtime, fallback, self._on_idle, self._disconnect)
        self._heartbeat = HeartbeatThread(
            runtime, lambda: client.connect(store, runtime.world_size), self._reporter, session.host_info
        )
        self.exit_hooks = ExitHooks(runtime, self.is_watched, self._watchdog.thread.is_alive)
        runtime.shutdown.steps = ShutdownSteps(runtime, self._reporter, fallback, self._loggers)
        self.activity.clear_display = self._reporter.terminal.clear_display

    @classmethod
    def start(cls, session: Session) -> Monitor:
        """Make a monitor with ``session`` attached and its threads running. If any part fails, all is undone."""
        monitor = cls(session)
        with ExitStack() as on_failure:
            on_failure.callback(monitor.dispose)
            on_failure.callback(monitor.runtime.timeouts.follow, None)
            monitor._watchdog.thread.start()
            monitor._watchdog.watching.wait(FIRST_HEARTBEAT)
            monitor._spare_threads.start()
            monitor._patch_exits()
            monitor.patch_torch()
            monitor.attach(session)
            monitor._heartbeat.thread.start()
            monitor._sampling.thread.start()
            on_failure.pop_all()
        monitor._heartbeat.joined.wait(FIRST_HEARTBEAT)
        return monitor

    def is_watched(self) -> bool:
        """Whether the threads that see a wait and enforce its deadline are at work."""
        return self._watchdog.thread.is_alive() and self._sampling.thread.is_alive()

    def attach(self, session: Session) -> None:
        """Add a session, whose options apply from now on."""
        runtime = self.runtime
        if self._run_is_over:
            self.activity.restart_counts()
            self._reporter.begin_attempt(self.activity.ledger, session.paths)
            self.step_timer = self.activity.step_timer
            self._timing_is_off = False
            if session.new_run:
                self.activity.note_checkpoint(None)
        self._run_is_over = False
        self._reports_written.clear()
        self.sessions.append(session)
        self.activity.thread = self.step_timer.thread = threading.get_ident()
        if session.new_run or runtime.machine.state is RankState.LEFT:
            runtime.machine.move(Status(RankState.RUNNING))
        if session.new_run:
            runtime.identity.runs += 1
            self.drift.begin_run(runtime.identity.runs)
            self.nonfinite.begin_run()
            self.activity.resumed = None
            self.activity.enter(START_UP)
        self.activity.strategy = session.strategy
        self.activity.in_session = True
        self.follow(session)
        runtime.wake()

    def detach(self, session: Session) -> None:
        """End a session. After the last, the user's timeouts return; the threads go on watching the script."""
        runtime = self.runtime
        with _lock:
            if session not in self.sessions:
                return
            self.sessions.remove(session)
            self.drift.end_run()
            self._failed_session = session if runtime.machine.status.failure else None
            if self.sessions:
                self.follow(self.sessions[-1])
                self.activity.enter("between runs")
                return
            self.while_timing.undo()
            self.activity.in_session = runtime.in_trainer = self.fetches.feeds_fabric = False
            runtime.timeouts.follow(None)
            if runtime.machine.state is RankState.RUNNING:
                self._read_last_steps()
                runtime.machine.move(Status(RankState.LEFT))
                self.activity.stage = "after the run"
            runtime.wake(HURRY)
        if runtime.machine.state is RankState.LEFT and self.is_watched():
            self._reports_written.wait(ExitBudget().for_other_ranks)
        if self.retired or not self.is_watched():
            self.dispose()
        self._reporter.metrics.deliver()

    def add_model(self, model: Module) -> None:
        """Compare a model that the strategy has just set up across the ranks, and check it for NaN."""
        self.drift.add_model(model)
        if self.runtime.world_size > 1:
            self.nonfinite.add_model(model)

    def stepped(self) -> None:
        """Mark the end of a step, on the training thread. If the job is being ended, the thread stops here."""
        self.activity.stepped()
        if self.activity.steps == 1:
            self.runtime.wake()
        self.nonfinite.after_step()
        self.drift.after_step()
        if self._reporter.metrics.undelivered:
            self._reporter.metrics.deliver()
        if self.runtime.connection.control.fatal_incident or self.runtime.shutdown.stage:
            self.exit_hooks.wait_for_exit()

    def note_saved(self, path: str | None) -> None:
        """Note the program's own checkpoint as its last. Under ``Recovery``, only that knows what a restart uses."""
        if not self.runtime.rescuer:
            self.activity.note_checkpoint(path)
            link.tell(has_saved=True)

    def hold_sigterm(self) -> None:
        """Hold SIGTERM back for a moment.

        Under Fabric, a launcher's SIGTERM would kill this rank before it could name a dead one.
        """
        warning = "cannot hold SIGTERM back, so a dead rank may go unreported"
        self.while_alive.add("SIGTERM", warning, lambda: signals.before_sigterm(self.exit_hooks.on_sigterm))

    def finish(self) -> None:
        """Say that this rank will enter no more collectives, and stop the threads."""
        if self.is_watched() and not self.retired:
            self.exit_hooks.on_exit(self._read_last_steps)
        self.dispose()
        self._reporter.metrics.deliver()

    def dispose(self) -> None:
        """Undo every patch, and stop the threads."""
        global instance
        self.exit_hooks.wait_for_exit()
        with _lock:
            self.retired = True
            self.sessions.clear()
            self.activity.in_session = False
            self.unpatch_torch()
            self.while_alive.undo()
        self._sampling.stop()
        if self._sampling.thread.is_alive():
            self._sampling.thread.join(ExitBudget().for_threads)
        self.exit_hooks.wait_for_exit()
        self._heartbeat.stop()
        self._watchdog.stop()
        if self._watchdog.thread.is_alive():
            self._watchdog.thread.join(ExitBudget().for_threads)
        self._spare_threads.stop()
        with _lock:
            if instance is self:
                instance = None

    def follow(self, session: Session) -> None:
        """Take the options, the paths and the strategy of ``session``."""
        runtime = self.runtime
        runtime.options = session.options
        runtime.in_trainer = session.is_trainer and session.new_run
        self._reporter.move_to(session.options, session.paths)
        self.fetches.feeds_fabric = not session.is_trainer
        self._time_steps(session)
        runtime.timeouts.strategy_timeout = session.strategy_timeout
        # A lone rank gets no verdict, so nothing would end a hang in place of torch's timeout.
        runtime.timeouts.follow(runtime.policy if runtime.world_size > 1 else None)

    def describe_attempt(self) -> tuple[str, list[str]]:
        """Return, on rank 0, the id of this attempt's record, and the folders of its reports."""
        paths = self.sessions[-1].paths
        return self._reporter.run.lead(), [paths.report_dir, os.path.dirname(paths.history)]

    def follow_moved_loggers(self, *, is_old_folder_unused: bool) -> None:
        """Keep the reports in the first logger's folder, which has changed. Remove the old one if it is unused."""
        session = self.sessions[-1]
        paths = ReportPaths.find(session.options, session.paths.loggers)
        self.sessions[-1] = replace(session, paths=paths)
        self._reporter.move_to(session.options, paths)
        if paths.report_dir == session.paths.report_dir:
            return
        if self.runtime.rank == 0 and self.runtime.world_size > 1:  # that rank has printed the old folder
            log(f"the logger continues the earlier run, so reports are in {console.relative_to_cwd(paths.report_dir)}")
        if is_old_folder_unused:
            self._reporter.remove_version(session.paths.report_dir)

    def patch_torch(self) -> None:
        """Install the patches that show new groups, fetches and saves."""
        add, timeouts = self.in_torch.add, self.runtime.timeouts
        activity.set_watched(self.activity)
        warning = "cannot notice new process groups at once, so their first operation keeps its own timeout"
        add("_register_process_group", warning, lambda: process_groups.on_new_group(timeouts.apply))
        add(
            "_new_process_group_helper",
            warning,
            lambda: process_groups.choose_connect_timeout(timeouts.connect_timeout),
        )
        add("__next__", "cannot see batches being fetched", lambda: dataloader.around_fetch(self.fetches))
        add(
            "_worker_init_fn", "cannot see in loader workers", lambda: dataloader.around_worker_init(workers.with_probe)
        )
        add("_open_zipfile_writer", "cannot see which files torch.save writes", open_files.listen_to_torch_save)
        add("Work.wait", "cannot see work.wait(), so a rank in one is taken to be busy", calls.listen_to_work_wait)
        add("backward", "cannot see losses, so NaN will go unreported", self.nonfinite.listen_to_backward)
        warning = "cannot tell local SGD from drift, so drift will go unreported"
        self.drift.is_on &= add("no_sync", warning, self.drift.models.listen_to_no_sync)

    def unpatch_torch(self) -> None:
        """Undo :meth:`patch_torch`, and the patches that time steps."""
        self.while_timing.undo()
        self.in_torch.undo()
        self.runtime.in_trainer = False
        if activity.watched() is self.activity:
            activity.set_watched(None)

    def _patch_exits(self) -> None:
        add, hooks = self.while_alive.add, self.exit_hooks
        errors = "cannot tell the other ranks of an error"
        add("atexit", "cannot notice this rank's exit", lambda: at_exit(self.finish))
        add("sys.excepthook", errors, hooks.install_excepthook)
        add("sys.exit", errors, lambda: calls.listen_to_sys_exit(hooks.on_sys_exit))
        warning = "cannot notice destroy_process_group()"
        add("_update_default_pg", warning, lambda: process_groups.on_world_destroyed(self.finish))
        warning = "cannot hold Lightning's launcher back, so a dead rank may go unreported"
        add("_terminate_all", warning, lambda: launchers.around_observer_kill(hooks.before_kill, exit_now))
        add("SIGRTMAX-2", "cannot let the other ranks end process 1", signals.let_init_be_killed)

    def _time_steps(self, session: Session) -> None:
        self.while_timing.undo()
        self.step_timer.hooks_installed = False
        hidden = False
        with warn_on_error("cannot hide the guard from torch.compile, so stragglers will go unreported"):
            dynamo.skip_guard_frames()  # first, since the wrappers that time steps are not safe without it
            hidden = True
        if self._timing_is_off == session.options.stragglers:
            self._timing_is_off = not self._timing_is_off
            (self.step_timer.suspend if self._timing_is_off else self.step_timer.unsuspend)()
        if hidden and session.options.stragglers and (strategy := session.strategy()) is not None:
            warning = "cannot time a step's parts, so stragglers will go unreported"
            self.while_timing.add("step timing", warning, lambda: step_hooks.install(self.step_timer, strategy))

    def _loggers(self) -> list[Logger]:
        sessions = [*self.sessions, *filter(None, [self._failed_session])]
        by_id = {id(logger): logger for session in sessions for logger in session.loggers()}
        return list(by_id.values())

    def _read_last_steps(self) -> None:
        with warn_on_error("cannot read the last steps' times from the device"):
            self.step_timer.catch_up()
        self.nonfinite.conclude()
        self.drift.end_run()

    def _on_idle(self) -> bool:
        """Finish the run's reports, since no rank is running. Return whether the threads may end.

        The sampling thread calls this.
        """
        with _lock:
            watches = self._watches_between_runs()  # first, so that a collective that fails right now gets its verdict
            if self.sessions or not self.runtime.is_idle:
                return self.retired
            self.retired = self.retired or not watches
            if self.retired or self._run_is_over:
                return self.retired
            self._run_is_over = True
            self._reporter.begin_closing()
        with warn_on_error("the guard could not write its last reports"):
            self._reporter.close()
        with _lock:
            if self._run_is_over:
                self._reports_written.set()
            else:  # the next session has begun in the meantime, and the leader has had no heartbeat of it
                self.runtime.wake(HURRY)
        return self.retired

    def _watches_between_runs(self) -> bool:
        """Whether a hang is still possible, and a verdict on it would be welcome."""
        runtime = self.runtime
        # At a prompt or in a notebook, a rank is late until somebody types, and a fatal verdict would cost the kernel.
        interactive = hasattr(sys, "ps1")
        ending = runtime.machine.state in (RankState.FAILED, RankState.INTERRUPTED)
        return runtime.world_size > 1 and not interactive and not ending

    def _disconnect(self) -> None:
        """Send the last heartbeats, write the last reports, and stop the other threads, from the sampling thread."""
        runtime = self.runtime
        # Only ranks that are between runs are sure to answer soon, and they would be the ones to see the store go.
        answering = runtime.disconnecting and runtime.connection.control.idle and not launchers.agent_holds_store()
        deadline = runtime.clock() + (4 if answering else 1.5) * runtime.intervals.heartbeat
        if runtime.disconnecting and self._reports_written.is_set() and launchers.agent_holds_store():
            deadline = 0.0  # the store stays, and the reports are written
        self._sampling.publish_last(disconnecting=runtime.disconnecting or runtime.rank != 0)
        # Rank 0 may hold the store, and a call to a store that has gone prints a page of C++ frames.
        while runtime.rank == 0 and not runtime.connection.control.others_disconnected:
            if not self._heartbeat.thread.is_alive() or runtime.clock() > deadline:
                break
            time.sleep(LOCAL_POLL)
            self._sampling.publish_last(disconnecting=runtime.disconnecting)
        self._watchdog.stop()
        self._heartbeat.stop()
        self._reporter.close()
        self._spare_threads.stop()
        self._reports_written.set()


def _forget_in_child() -> None:
    """Drop the monitor in a forked child, which has none of its threads and would corrupt its store client."""
    global instance, _lock
    _lock = threading.RLock()
    with warn_on_error("cannot give a child process its signals back"):
        signals.close_all_in_child()
    if instance is not None:
        monitor, instance = instance, None
        _inherited.append(monitor)  # never collected: the store's destructor would wait for threads that are not here
        monitor.unpatch_torch()
        monitor.while_alive.undo()
    signals.release_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=signals.hold_during_fork, after_in_parent=signals.release_after_fork, after_in_child=_forget_in_child
    )
