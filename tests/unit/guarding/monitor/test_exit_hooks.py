"""The error that a peer's death causes is printed once, whether it comes before the verdict or after it."""

import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.fakes import runtime_of
from lightning_collguard.guarding.monitor import shutdown_steps
from lightning_collguard.guarding.monitor.exit_hooks import ExitHooks
from lightning_collguard.guarding.monitor.shutdown_steps import ShutdownSteps
from lightning_collguard.guarding.probes import stacks

RESET = RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer")


class Rank:
    """The exit hooks around a script's own ``sys.excepthook``, with the test in place of the watchdog."""

    def __init__(self, monkeypatch):
        self.runtime = runtime_of(0, 2, time.monotonic)
        self.shutdown = self.runtime.shutdown
        self.by_script, self.by_guard = [], []
        self.while_printing = lambda: None
        monkeypatch.setattr(sys, "excepthook", self._scripts_hook)
        monkeypatch.setattr(shutdown_steps, "log", self.by_guard.append)
        self.hooks = ExitHooks(self.runtime, lambda: True, self._will_exit)
        self.hooks.install_excepthook()
        self.steps = ShutdownSteps(self.runtime, SimpleNamespace(), SimpleNamespace(follow_host=list), list)

    def fails_with(self, error):
        sys.excepthook(type(error), error, None)

    def falls_silent(self):
        self.steps.after_decision(reporting=True)

    def _scripts_hook(self, kind, error, traceback):
        self.while_printing()
        self.by_script.append(error)

    def _will_exit(self):
        raise SystemExit  # where the rank would wait for the watchdog to end it


@pytest.fixture
def rank(monkeypatch):
    return Rank(monkeypatch)


def test_an_error_before_the_verdict_goes_to_the_scripts_hook(rank):
    rank.fails_with(RESET)
    rank.shutdown.decide(reporting=True)
    rank.falls_silent()
    assert (rank.by_script, rank.by_guard) == ([RESET], [])


def test_an_error_just_after_the_verdict_goes_there_too(rank):
    rank.shutdown.decide(reporting=True)
    with pytest.raises(SystemExit):
        rank.fails_with(RESET)
    rank.falls_silent()
    assert (rank.by_script, rank.by_guard) == ([RESET], [])


def test_the_guard_prints_an_error_that_it_holds_back_from_the_top_of_the_stack(rank):
    rank.shutdown.decide(reporting=True)
    with pytest.raises(SystemExit):
        rank.hooks.on_error(RESET)
    rank.falls_silent()
    assert not rank.by_script and len(rank.by_guard) == 1 and "Connection closed by peer" in rank.by_guard[0]


@pytest.mark.parametrize(("error", "is_silent"), [(RESET, True), (ValueError("from the clean-up"), False)])
def test_nothing_else_comes_after_the_verdict(rank, error, is_silent):
    rank.shutdown.decide(reporting=True)
    if is_silent:
        rank.falls_silent()
    with pytest.raises(SystemExit):
        rank.fails_with(error)
    assert (rank.by_script, rank.by_guard) == ([], [])


@pytest.mark.parametrize(("patience", "falls_silent"), [(60.0, False), (0.01, True)])
def test_a_traceback_that_is_being_printed_is_waited_for_but_not_for_ever(rank, patience, falls_silent):
    rank.shutdown.budget = replace(rank.shutdown.budget, own_error=patience)
    step = threading.Thread(target=rank.falls_silent)
    silent_meanwhile = []

    def a_verdict_comes():
        rank.shutdown.decide(reporting=True)
        step.start()
        step.join(30 if falls_silent else 0.1)
        silent_meanwhile.append(rank.shutdown.quiet)

    rank.while_printing = a_verdict_comes
    rank.fails_with(RESET)
    step.join(30)
    assert silent_meanwhile == [falls_silent] and rank.shutdown.quiet


def test_the_guards_own_failure_never_replaces_the_scripts_error(rank, monkeypatch):
    monkeypatch.setattr(stacks, "failure_of", None)
    rank.hooks.on_error(ValueError("the script's own"))
