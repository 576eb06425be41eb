"""Defines ``guard``, which adds the guard to any Fabric or Trainer strategy."""

from __future__ import annotations

import functools
import re
import sys
import weakref
from abc import ABC
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from lightning_collguard._internals.compat import flight_recorder, launchers, logger_runs
from lightning_collguard._internals.compat.patches import mix_into
from lightning_collguard._internals.store import restarts
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.exit_codes import STOPPED_CODE
from lightning_collguard.guarding.callback import CollGuard, paths_of
from lightning_collguard.guarding.monitor import monitor, session, startup
from lightning_collguard.guarding.monitor.session import Session
from lightning_collguard.guarding.monitor.strategy_hooks import (
    SAVE,
    FabricStrategy,
    MarksTrainerSteps,
    MarksWaits,
    checkpoint_path,
)
from lightning_collguard.guarding.preflight import rendezvous
from lightning_collguard.guarding.probes import activity, stacks
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track
from lightning_collguard.options import Options, disabled
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.runner import link
from lightning_collguard.stragglers import step_hooks
from lightning_collguard.stragglers.step_timer import Section

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import Logger

S = TypeVar("S")

_COUNTER = re.compile(r"(global_|train_)?(step|iter|iteration|epoch)(s|_num|_count|_idx)?")


def guard(strategy: S, *, logger: Logger | Sequence[Logger] | None = None, **options: Any) -> S:
    """Guard any Fabric or Trainer strategy. Call it on every rank, before the strategy is launched.

    Args:
        strategy: A strategy instance, such as ``FSDPStrategy(...)``, or one of your own subclass.
        logger: Where the guard's TensorBoard output goes. A Fabric strategy cannot see Fabric's loggers, so without
            this it goes to ``report_dir``.
        options: Those of :class:`CollGuard`.

    Returns:
        ``strategy`` itself, still an instance of its class.
    """
    if isinstance(strategy, type) or not all(hasattr(strategy, name) for name in ("setup_environment", "barrier")):
        raise TypeError(f"guard() takes a strategy instance, such as guard(DDPStrategy()), got {strategy!r}.")
    loggers = [] if logger is None else list(logger) if isinstance(logger, list | tuple) else [logger]
    if not all(hasattr(each, "log_metrics") and not isinstance(each, type) for each in loggers):
        raise TypeError(f"logger must be a Lightning logger or None, got {logger!r}.")
    parsed = Options.parse(**options)
    if not disabled() and session.is_parallel(strategy):
        flight_recorder.switch_on()
        restarts.clear_error_at_start()
        fields = vars(strategy)
        fields["_collguard_options"] = parsed.over(fields.get("_collguard_options", Options()))
        fields["_collguard_loggers"] = loggers or fields.get("_collguard_loggers")
        mix_into(strategy, _GuardedForTrainer if session.belongs_to_trainer(strategy) else _GuardedForFabric)
    return strategy


class _GuardedForTrainer(MarksTrainerSteps):
    """Adds a ``CollGuard`` to the Trainer, and starts it as soon as the ranks have met."""

    _collguard_options: Options

    def setup_environment(self) -> None:
        start = None
        with warn_on_error(monitor.UNGUARDED):
            assert self.lightning_module is not None
            trainer = self.lightning_module.trainer
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            if not any(isinstance(callback, CollGuard) for callback in callbacks):
                callbacks.insert(0, CollGuard())
            callback = next(callback for callback in callbacks if isinstance(callback, CollGuard))
            start = functools.partial(callback._begin, trainer, paths_of(trainer))
        with rendezvous.watching(self, self._collguard_options.warn_after):
            super().setup_environment()
        if start is not None:
            start()


class _GuardedForFabric(MarksWaits, FabricStrategy):  # type: ignore[misc]
    """Starts the guard as soon as the ranks have met, and counts each optimizer step."""

    _collguard_options: Options
    _collguard_loggers: list[Logger] | None
    _collguard_saving: str | None = None
    """The checkpoint of the latest save, until the barrier that shows that rank 0 has written it."""

    def _configure_launcher(self) -> None:
        super()._configure_launcher()  # type: ignore[misc]
        with warn_on_error("cannot see errors in spawned ranks"):
            if launchers.starts_workers(self.launcher):
                mix_into(self.launcher, _ReportingLauncher)

    def setup_environment(self) -> None:
        paths = None
        with warn_on_error(monitor.UNGUARDED), logger_runs.leaving_versions_open(self._collguard_loggers or ()):
            # Before the ranks meet: a logger picks its version by the folders that exist, and rank 0 will add one.
            paths = ReportPaths.find(self._collguard_options, self._collguard_loggers)
        with rendezvous.watching(self, self._collguard_options.warn_after):
            super().setup_environment()
        if paths is not None and not disabled():
            with logger_runs.leaving_versions_open(self._collguard_loggers or ()):
                _begin(self, paths, _loggers_of_calling_fabric(self._collguard_loggers or []))

    def teardown(self) -> None:
        super().teardown()
        if running := monitor.current():
            for own in [each for each in running.sessions if each.strategy() is self]:
                running.detach(own)

    def setup_module(self, *args: Any, **kwargs: Any) -> Any:
        module = super().setup_module(*args, **kwargs)
        if running := monitor.current():
            running.add_model(module)
        return module

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        proceed = super().optimizer_step
        if (running := monitor.instance) is None or not running.sessions:
            return proceed(*args, **kwargs)
        timer = running.step_timer
        if not is_dynamo_compiling():
            running.drift.before_update(args[0] if args else kwargs.get("optimizer"), self, True)
        if is_dynamo_compiling() or not timer.measuring:
            result = proceed(*args, **kwargs)
        else:
            result = step_hooks.computing(timer, proceed, *args, **kwargs)
            timer.switch(Section.HOST)
        running.activity.resumed = running.activity.resumed or "the beginning"
        running.stepped()
        return result

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if (marks := activity.watched()) and any(task.kind is TaskKind.SAVING for task in marks.tasks):
            super().save_checkpoint(*args, **kwargs)  # part of a save by ``recover``, whose path is a passing one
            return
        with track(Task(SAVE, kind=TaskKind.SAVING, path=checkpoint_path(args, kwargs))) as task:
            super().save_checkpoint(*args, **kwargs)
        self._collguard_saving = task.path

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        super().barrier(*args, **kwargs)
        if self._collguard_saving and (running := monitor.current()):
            running.note_saved(self._collguard_saving)
        self._collguard_saving = None

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        remainder = super().load_checkpoint(*args, **kwargs)
        running = monitor.current()
        if running and not running.activity.steps:
            counters = {**_counters(remainder), **_counters(kwargs.get("state", args[1] if len(args) > 1 else None))}
            if counters:
                running.activity.resumed = ", ".join(f"{name} {value}" for name, value in sorted(counters.items()))
                running.activity.count_from(next((value for name, value in counters.items() if "step" in name), 0))
            running.activity.note_checkpoint(checkpoint_path(args, kwargs))
        return remainder


def guard_launched(fabric: Fabric, state: Iterable[object] = ()) -> None:
    """Start guarding a Fabric whose ranks have already met, unless its strategy is guarded. Every rank calls this.

    The modules among ``state``, which have been set up by now, are compared across the ranks.
    """
    strategy = fabric.strategy
    if not isinstance(strategy, _GuardedForFabric) and isinstance(guard(strategy), _GuardedForFabric):
        with warn_on_error(monitor.UNGUARDED):
            loggers = list(fabric.loggers)
            _begin(cast(_GuardedForFabric, strategy), ReportPaths.find(Options(), loggers or None), lambda: loggers)
        for module in state:
            if isinstance(module, Module) and (running := monitor.current()):
                running.add_model(module)


def _begin(strategy: _GuardedForFabric, paths: ReportPaths, loggers: Callable[[], Sequence[Logger]]) -> None:
    if running := startup.begin(Session.of(strategy, strategy._collguard_options, paths, loggers)):
        running.hold_sigterm()
        marks, runtime = running.activity, running.runtime
        follow = functools.partial(
            link.follow_steps, "", lambda: marks.steps and marks.global_step(), runtime.rank, runtime.world_size
        )
        if link.is_under_runner():
            running.while_alive.add("collguard run", "cannot report to `collguard run`", follow)


class _ReportingLauncher(ABC):  # noqa: B024
    """Sees Ctrl-C in a spawned rank. torch swallows that, so the rank would seem to have left its loop early."""

    def launch(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        try:
            return super().launch(functools.partial(_run_reporting, function), *args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            if launchers.worker_exit_code(error) == STOPPED_CODE:  # the ranks have stopped in order
                sys.exit(STOPPED_CODE)
            raise


def _run_reporting(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        if running := monitor.current():
            running.exit_hooks.on_error(error)
        raise


def _loggers_of_calling_fabric(given: Sequence[Logger]) -> Callable[[], Sequence[Logger]]:
    """Return a function that gives ``given``, and the loggers of the ``Fabric`` that is launching this strategy."""
    callers = (frame.f_locals.get("self") for frame in stacks.outwards(sys._getframe(1)))
    fabric = next((weakref.ref(caller) for caller in callers if is_a(caller, "Fabric")), lambda: None)
    return lambda: [*given, *getattr(fabric(), "loggers", ())]


def _counters(state: object) -> dict[str, int]:
    """Return the entries of a loaded state that say how far training had got."""
    items = state.items() if isinstance(state, Mapping) else ()
    return {name: value for name, value in items if type(value) is int and _COUNTER.fullmatch(str(name))}
