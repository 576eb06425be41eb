"""The intervals and budgets keep their order."""

import pytest

from lightning_collguard.timing import CpuBudget, Intervals, ShutdownBudget


@pytest.mark.parametrize("world", [2, 64, 1024, 10_000, 100_000])
def test_a_calm_rank_is_never_silent_and_a_lost_one_is_before_an_error_is_judged(world):
    intervals = Intervals(world)
    assert intervals.quick <= intervals.heartbeat < intervals.calm < intervals.stale - 1
    assert intervals.stale < intervals.grace - intervals.heartbeat


def test_a_dear_reading_is_put_off_unless_there_is_an_alarm():
    budget = CpuBudget(10_000)
    budget.spend(0.0, 0.5)
    assert not budget.allows(100.0, CpuBudget.ROUTINE) and budget.allows(500.0, CpuBudget.ROUTINE)
    assert budget.allows(1.0, CpuBudget.ALARM)


def test_the_stages_of_a_shutdown_fit_in_order_into_15_seconds():
    budget = ShutdownBudget()
    assert budget.own_error < budget.others_quiet < budget.callback < budget.reported_by
    assert budget.callback_output < budget.callback
    assert max(budget.loggers, budget.silent_save, budget.reported_by) < budget.saved_by < budget.acknowledged_by
    assert budget.silent_local_peer < budget.silent_peer < budget.silent_save < budget.longest_save
    assert budget.local_ranks < budget.exit and budget.acknowledged_by + budget.exit < 15
