"""The one guard of a process. Trainers and Fabrics attach to it, and it lives until every rank has finished."""

from __future__ import annotations

import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from lightning_collguard.compat import dataloader, dynamo, launchers, process_groups
from lightning_collguard.coordinator.reporter import Reporter
from lightning_collguard.diagnosis import errors
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.monitor import exit_hooks
from lightning_collguard.monitor.heartbeat import StoreIdentity
from lightning_collguard.monitor.watchdog import Watchdog
from lightning_collguard.options import Options
from lightning_collguard.probes import stacks, step_hooks
from lightning_collguard.probes.activity import Activity, set_current
from lightning_collguard.probes.step_timer import Section
from lightning_collguard.probes.workers import WorkerStackProbe
from lightning_collguard.protocol.messages import START_UP
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.timeouts import Timeouts
from lightning_collguard.timing import Intervals
from lightning_collguard.utils.log import warn_on_error

_lock = threading.RLock()
instance: Monitor | None = None
"""The guard, which outlives its last lease. Only hooks that run in every step read this in place of ``current``."""
_memberships: weakref.WeakKeyDictionary[Any, StoreIdentity] = weakref.WeakKeyDictionary()
_inherited: list[Monitor] = []


@dataclass(frozen=True, eq=False)
class Session:
    """One Trainer call's, or one Fabric's, claim on the guard. The latest one sets the options."""

    options: Options
    places: ReportPaths
    timeout: float
    """The strategy's."""
    strategy: Callable[[], Any]
    """A weak reference."""
    facts: HostInfo | None = None
    new_run: bool = True


def current() -> Monitor | None:
    """The guard, while some Trainer or Fabric in this process is guarded."""
    monitor = instance
    return monitor if monitor is not None and monitor.leases else None


def attach(lease: Session) -> Monitor | None:
    """Call this on the training thread. ``None`` where there is no process group, or the guard cannot start."""
    global instance
    if not process_groups.initialized():
        return None
    with warn_on_error("the guard could not start, so this rank is unguarded"):
        while True:
            with _lock:
                monitor = instance
                if monitor is None:
                    monitor = Monitor(lease)
                    instance = monitor
                if not monitor.retired:
                    monitor.attach(lease)
                    return monitor
            monitor.dispose()
    return None


class Monitor:
    def __init__(self, lease: Session) -> None:
        self.leases: list[Session] = []
        self.retired = False
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.timeouts = Timeouts()
        self.activity = Activity(self.timeouts)
        self.step_timer = self.activity.step_timer
        self._membership = _memberships.setdefault(process_groups.world(), StoreIdentity())
        self._clerk = Reporter(lease.options, lease.places, self.timeouts.describe)
        self.watch = Watchdog(
            self.rank,
            self.world,
            self.activity,
            self.timeouts,
            self._clerk,
            self._membership,
            self._retire,
        )
        self.activity.request_heartbeat, self.activity.clear_display = self.watch.nudge, self._clerk.terminal.hush
        self._while_attached, self._while_alive = ExitStack(), ExitStack()
        self._while_following = ExitStack()

    def attach(self, lease: Session) -> None:
        first = not self.leases
        self.leases.append(lease)
        self.activity.thread = self.step_timer.thread = threading.get_ident()
        if lease.new_run or self.watch.state == "left":
            self.watch.state, self.watch.failure = "running", None
        if lease.new_run:
            self._membership.runs += 1
            self.activity.resumed = None
            self.activity.enter(START_UP)
        if first:
            self._install()
        self._follow(lease)
        if self.watch.ident is None:
            self._start()
        self.watch.nudge()

    def detach(self, lease: Session) -> None:
        """Give the user's timeouts back. The threads go on for as long as other ranks may need this one's beats."""
        with _lock:
            if lease not in self.leases:
                return
            self.leases.remove(lease)
            if self.leases:
                self._follow(self.leases[-1])
                self.activity.enter("between runs")
                return
            self._while_attached.close()
            self.timeouts.manage(None)
            if self.watch.state == "running":
                self._catch_up()
                self.watch.state = "left"
                self.activity.stage = "after the run"
        self.watch.nudge(1.5)
        self.watch.join(0.75 if self.watch.state == "left" else 0)
        if self.retired:
            self.dispose()
        self._clerk.dashboard.deliver()

    def stepped(self) -> None:
        self.activity.stepped()
        if self._clerk.dashboard.undelivered:
            self._clerk.dashboard.deliver()

    def fail(self, error: BaseException, *, printed: bool = False) -> None:
        """Tell the other ranks that ``error`` has ended this rank's training."""
        watch = self.watch
        if printed:
            watch.unprinted = False
        if watch.ending or watch.link.bulletin.closing:
            if errors.is_from_collective(cause := errors.origin(error)) and watch.state == "running":
                watch.failure, watch.unprinted = stacks.failure_of(cause), not printed
            exit_hooks.await_end()
        errors.annotate(error)
        if watch.state in ("raised", "failed", "interrupted"):
            return  # what follows from the first error is not the cause
        if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "SIGTERMException":
            self.last_words()
            watch.state = "interrupted"
        elif not isinstance(error, SystemExit) or error.code not in (0, None):
            cause = errors.origin(error)
            watch.failure, watch.unprinted = stacks.failure_of(cause), not printed
            watch.state = "failed" if errors.is_from_collective(cause) else "raised"
        watch.nudge(1.5)

    def last_words(self, exit_codes: dict[int, int] | None = None) -> None:
        """The launcher is about to kill this rank. If that is because a neighbour died, let the verdict out first."""
        watch = self.watch
        watch.neighbours.exit_codes.update(exit_codes or {})
        if watch.is_alive() and any(
            process_status.status == "gone" for process_status in watch.neighbours.look(at_all=True)
        ):
            watch.doomed = True
            exit_hooks.linger(watch, 3.5)
        elif watch.ending:
            exit_hooks.await_end()

    def finish(self) -> None:
        """This rank will enter no more collectives: its process, or its process group, is ending."""
        watch = self.watch
        if watch.is_alive() and not self.retired:
            # Trainer's SIGTERM handler can raise anywhere, and so keep an error from reaching on_exception.
            if watch.state == "running" and (error := sys.exc_info()[1]) is not None:
                self.fail(error, printed=True)
            if watch.state in ("running", "left"):
                exit_hooks.await_device(watch)
                self._catch_up()
                watch.state = "exited"
            watch.parting = True
            exit_hooks.linger(
                watch, {"exited": 1.5, "interrupted": 0.0}.get(watch.state, Intervals(self.world).grace + 1.5)
            )
        self.dispose()
        self._clerk.dashboard.deliver()

    def dispose(self) -> None:
        global instance
        with _lock:
            self.retired = True
            self.leases.clear()
            self._while_attached.close()
            self._while_alive.close()
        self.watch.stop()
        if self.watch.is_alive():
            self.watch.join(10.0)
        if self.watch.ending:
            exit_hooks.await_end()
        with _lock:
            if instance is self:
                instance = None

    def _catch_up(self) -> None:
        with warn_on_error("cannot read the last steps' times from the device"):
            self.step_timer.catch_up()

    def _retire(self) -> bool:
        with _lock:
            if not self.leases:
                self.retired = True
            return self.retired

    def _follow(self, lease: Session) -> None:
        self._clerk.move_to(lease.options, lease.places)
        self._while_following.close()
        self.step_timer.trusted = False
        if (strategy := lease.strategy()) is not None:
            with warn_on_error("cannot time a step's parts, so stragglers will go unreported"):
                dynamo.pass_over_guard()  # first, since the stopwatch's wrappers are not safe without it
                self._while_following.callback(step_hooks.install(self.step_timer, strategy))
        self.timeouts.floor = lease.timeout
        self.timeouts.manage(Policy(lease.options))

    def _start(self) -> None:
        alive = self._while_alive
        alive.callback(exit_hooks.on_exit(self.finish))
        alive.callback(exit_hooks.on_uncaught(self.watch, self.fail))
        alive.callback(launchers.on_worker_error(self.fail))
        # A multiprocessing child runs these finalizers, and no exit hooks.
        alive.callback(multiprocessing.util.Finalize(None, self.finish, exitpriority=100).cancel)
        self._hook(
            alive, "cannot notice destroy_process_group()", lambda: process_groups.on_world_destroyed(self.finish)
        )
        loss = "cannot hold Lightning's launcher back, so a dead rank may go unreported"
        self._hook(alive, loss, lambda: launchers.before_observer_kills(self.last_words))
        self.watch.link.facts = self.leases[-1].facts
        self.watch.link.start()
        self.watch.start()
        self.watch.link.joined.wait(2.0)  # a rank that dies before its first beat could not be told from a slow one

    def _install(self) -> None:
        attached, timeouts = self._while_attached, self.timeouts
        attached.callback(self._while_following.close)
        set_current(self.activity)
        attached.callback(set_current, None)
        loss = "cannot notice new process groups at once, so their first operation may time out as it would unguarded"
        self._hook(attached, loss, lambda: process_groups.on_new_group(timeouts.apply))
        self._hook(attached, loss, lambda: process_groups.connect_within(lambda: timeouts.floor, timeouts.asked_for))
        self._hook(attached, "cannot see batches being fetched", lambda: dataloader.around_fetch(self._fetch))
        self._hook(attached, "cannot see inside loader workers", lambda: dataloader.around_worker_init(_answering))

    def hold_sigterm(self) -> None:
        """For Fabric, where a launcher's SIGTERM would kill this rank before it could name a dead one."""
        loss = "cannot hold SIGTERM back, so a dead rank may go unreported"
        self._hook(self._while_alive, loss, lambda: exit_hooks.before_sigterm(self._terminated))

    def _terminated(self) -> None:
        self.last_words()
        # Where every rank has been sent the signal, none may vanish before the others have looked around.
        self.watch.state = "interrupted"
        self.watch.nudge()
        time.sleep(0.25)

    @staticmethod
    def _hook(stack: ExitStack, loss: str, install: Callable[[], Callable[[], None]]) -> None:
        with warn_on_error(loss):
            stack.callback(install())

    def _fetch(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        activity = self.activity
        if dataloader.is_fresh(iterator):
            activity.expect_skew()
        activity.fetching = iterator
        step_timer = (
            activity.step_timer if activity.step_timer.measuring and threading.get_ident() == activity.thread else None
        )
        section = step_timer.switch(Section.DATA) if step_timer else Section.DATA
        try:
            batch = fetch(iterator)
        except StopIteration:
            activity.ran_out()
            raise
        finally:
            activity.fetching = None
            if step_timer and section != Section.DATA:
                step_timer.switch(
                    Section.COMPUTE if section == Section.COMPUTE and step_timer.in_step else Section.HOST
                )
        activity.batches += 1
        activity.ticks += 1
        return batch


def _answering(init: dataloader.WorkerInit, workers: int) -> dataloader.WorkerInit:
    with warn_on_error("cannot see inside loader workers"):
        if workers and not isinstance(init, WorkerStackProbe):
            return WorkerStackProbe(init, workers)
    return init


def _forget_in_child() -> None:
    """A forked worker has none of the threads, and using the store's client would corrupt it for the parent."""
    global instance, _lock
    _lock = threading.RLock()
    if instance is not None:
        monitor, instance = instance, None
        _inherited.append(monitor)  # never collected: the store's destructor would wait for threads that are not here
        monitor._while_attached.close()
        monitor._while_alive.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
