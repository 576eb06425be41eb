"""The strategy's entrance, for Fabric and Trainer."""

from __future__ import annotations

import functools
import re
from abc import ABC
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from lightning_collguard.callbacks import CollGuard, places_of
from lightning_collguard.compat import flight_recorder, launchers
from lightning_collguard.compat.patches import mix_into
from lightning_collguard.monitor import monitor, session
from lightning_collguard.monitor.strategy_hooks import SAVE, Marking, Timed, path_in
from lightning_collguard.options import Options, disabled
from lightning_collguard.preflight import rendezvous
from lightning_collguard.probes import step_hooks
from lightning_collguard.probes.activity import Task, TaskKind, track
from lightning_collguard.probes.step_timer import Section
from lightning_collguard.report.paths import ReportPaths
from lightning_collguard.utils.log import warn_on_error

S = TypeVar("S")

_COUNTER = re.compile(r"(global_|train_)?(step|iter|iteration|epoch)(s|_num|_count|_idx)?")


def guard(strategy: S, *, logger: Any = None, **options: Any) -> S:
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
    loggers = None if logger is None else list(logger) if isinstance(logger, list | tuple) else [logger]
    if not all(hasattr(each, "log_metrics") and not isinstance(each, type) for each in loggers or ()):
        raise TypeError(f"logger must be a Lightning logger or None, got {logger!r}.")
    parsed = Options.parse(**options)
    if not disabled() and session.is_parallel(strategy):
        flight_recorder.switch_on()
        guarded: Any = strategy
        guarded._collguard_options = parsed.over(getattr(strategy, "_collguard_options", Options()))
        guarded._collguard_loggers = loggers or getattr(strategy, "_collguard_loggers", None)
        mix_into(strategy, _ForTrainer if hasattr(strategy, "lightning_module") else _ForFabric)
    return strategy


class _ForTrainer(Timed):
    def setup_environment(self: Any) -> None:
        callback = None
        with warn_on_error("the guard could not start, so this rank is unguarded"):
            trainer = self.lightning_module.trainer
            if not any(isinstance(callback, CollGuard) for callback in trainer.callbacks):
                trainer.callbacks.insert(0, CollGuard())
            places = places_of(trainer)
            callback = next(callback for callback in trainer.callbacks if isinstance(callback, CollGuard))
        with rendezvous.watching(self, self._collguard_options.warn_after):
            super().setup_environment()  # type: ignore[misc]
        if callback is not None:
            callback._begin(trainer, places)


class _ForFabric(Marking):
    _collguard_options: Options
    _collguard_loggers: list[Any] | None

    def _configure_launcher(self) -> None:
        super()._configure_launcher()  # type: ignore[misc]
        launcher = getattr(self, "launcher", None)
        with warn_on_error("cannot see errors in spawned ranks"):
            if launchers.starts_workers(launcher):
                mix_into(launcher, _ReportingLauncher)

    def setup_environment(self) -> None:
        places = None
        with warn_on_error("the guard could not start, so this rank is unguarded"):
            # Before the ranks meet: a logger picks its version by the folders that exist, and rank 0 will add one.
            places = ReportPaths.find(self._collguard_options, self._collguard_loggers)
        with rendezvous.watching(self, self._collguard_options.warn_after):
            super().setup_environment()  # type: ignore[misc]
        if places is not None and not disabled():
            lease = session.lease_for(self, self._collguard_options, places)
            if running := session.begin(lease):
                running.hold_sigterm()

    def teardown(self) -> None:
        super().teardown()  # type: ignore[misc]
        if running := monitor.current():
            for lease in [lease for lease in running.leases if lease.strategy() is self]:
                running.detach(lease)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        proceed = super().optimizer_step  # type: ignore[misc]
        if (running := monitor.instance) is None or not running.leases:
            return proceed(*args, **kwargs)
        step_timer = running.step_timer
        if is_dynamo_compiling() or not step_timer.measuring:
            result = proceed(*args, **kwargs)
        else:
            result = step_hooks.computing(step_timer, proceed, *args, **kwargs)
            step_timer.switch(Section.HOST)
        running.activity.resumed = running.activity.resumed or "the beginning"
        running.stepped()
        return result

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with track(Task(SAVE, kind=TaskKind.SAVING, path=path_in(args, kwargs))):
            return super().save_checkpoint(*args, **kwargs)  # type: ignore[misc]

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        remainder = super().load_checkpoint(*args, **kwargs)
        running = monitor.current()
        if running and not running.activity.steps:
            counters = {**_counters(remainder), **_counters(kwargs.get("state", args[1] if len(args) > 1 else None))}
            if counters:
                running.activity.resumed = ", ".join(f"{name} {value}" for name, value in sorted(counters.items()))
                running.activity.count_from(next((value for name, value in counters.items() if "step" in name), 0))
        return remainder


class _ReportingLauncher(ABC):  # noqa: B024
    """Sees Ctrl-C in a spawned rank too, which torch swallows before ``launchers.on_worker_error`` could."""

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return super().launch(functools.partial(_run_reporting, function), *args, **kwargs)  # type: ignore[misc]


def _run_reporting(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        if running := monitor.current():
            running.fail(error)
        raise


def _counters(state: object) -> dict[str, int]:
    """The entries of a loaded state that say how far training had got."""
    items = state.items() if isinstance(state, Mapping) else ()
    return {name: value for name, value in items if type(value) is int and _COUNTER.fullmatch(str(name))}
