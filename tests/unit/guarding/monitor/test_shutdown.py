"""The stages of a shutdown, on a clock that the test moves. Steps and hooks run only when the test lets them."""

from concurrent.futures import Future

import pytest

from harness.fakes import Clock
from lightning_collguard.guarding.monitor.shutdown import SavingHook, Shutdown, ShutdownStage
from lightning_collguard.timing import ShutdownBudget

BUDGET = ShutdownBudget()


class Rank:
    """Everything that is started stays blocked, unless its name is in ``working``."""

    def __init__(self, *working):
        self.clock = Clock()
        self.started = []
        self.futures = {}
        self.exited_after = None
        self._working = working
        self.shutdown = Shutdown(BUDGET, self.clock, self._start, self._exit)
        self.shutdown.steps = self
        self.shutdown.decide(reporting=False)
        self._decided_at = self.clock.now

    def after_decision(self, *, reporting):
        self.started.append("print")

    def saving_hooks(self):
        return [
            SavingHook("checkpoint", self._save, BUDGET.silent_save),
            SavingHook("logger", lambda _: self.started.append("logger"), BUDGET.loggers),
        ]

    def before_exit(self, silent, *, kills_others):
        self.started.append("kill")
        self.killed = (silent, kills_others)

    def run(self, seconds, each=lambda: None):
        self.clock.run(seconds, lambda: (each(), self.exited_after is None and self.shutdown.poll()))

    def _save(self, made_progress):
        self.started.append("checkpoint")
        self.made_progress = made_progress

    def _start(self, warning, work):
        work()
        future = self.futures[self.started[-1]] = Future()
        if self.started[-1] in self._working:
            future.set_result(None)
        return future

    def _exit(self, code):
        self.exited_after = self.clock.now - self._decided_at


def test_nothing_is_saved_before_the_report_or_killed_before_all_have_acknowledged():
    rank = Rank("print", "checkpoint", "logger", "kill")
    rank.run(2)
    assert (rank.shutdown.stage, rank.started) == (ShutdownStage.DECIDED, ["print"])
    rank.shutdown.mark_reported({3}, kills_others=True)
    rank.run(1)
    assert (rank.shutdown.stage, rank.started) == (ShutdownStage.ACKNOWLEDGED, ["print", "checkpoint", "logger"])
    rank.shutdown.all_acknowledged = True
    rank.run(0.25)
    assert rank.killed == ({3}, True) and rank.exited_after == 3.25


@pytest.mark.parametrize("reported_after", [0, 4, 9, None])
def test_a_rank_exits_within_15_seconds_when_everything_blocks(reported_after):
    rank = Rank()
    if reported_after is not None:
        rank.run(reported_after)
        rank.shutdown.mark_reported()
    rank.run(20)
    assert rank.exited_after < 15 and rank.started == ["print", "checkpoint", "logger", "kill"]


def test_a_blocked_logger_costs_only_its_own_patience():
    rank = Rank("checkpoint", "kill")
    rank.shutdown.mark_reported()
    rank.shutdown.all_acknowledged = True
    rank.run(20)
    assert rank.exited_after == pytest.approx(BUDGET.loggers, abs=0.5)


def test_a_checkpoint_holds_the_exit_while_it_advances_and_no_longer():
    rank = Rank("logger", "kill")
    rank.shutdown.mark_reported()
    rank.run(0.25)
    rank.run(300, rank.made_progress)
    assert rank.shutdown.stage is ShutdownStage.SAVING
    rank.run(20)
    assert 300 + BUDGET.silent_save <= rank.exited_after < 300 + 15


def test_a_checkpoint_that_advances_for_ever_is_capped():
    rank = Rank("logger", "kill")
    rank.shutdown.mark_reported()
    rank.run(0.25)
    rank.run(BUDGET.longest_save + 20, rank.made_progress)
    assert BUDGET.longest_save < rank.exited_after < BUDGET.longest_save + 15


def test_a_rank_stays_while_another_saves():
    rank = Rank("checkpoint", "logger", "kill")
    rank.shutdown.mark_reported()
    rank.run(100, lambda: rank.shutdown.peer_is_saving(BUDGET.silent_peer))
    assert rank.shutdown.stage is ShutdownStage.ACKNOWLEDGED
    rank.run(20)
    assert rank.exited_after == pytest.approx(100 + BUDGET.silent_peer, abs=0.5)
