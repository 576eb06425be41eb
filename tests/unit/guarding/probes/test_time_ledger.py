"""Booking a rank's time, and the leader's record of an attempt, on a clock that the test moves."""

import pytest

from harness.fakes import Clock
from lightning_collguard._internals.protocol.messages import Heartbeat, RankView, TimeUse, Wait
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.wait_graph import find_wait_graphs
from lightning_collguard.guarding.leader.attempt import AttemptTracker
from lightning_collguard.guarding.probes.activity import Activity
from lightning_collguard.guarding.probes.time_ledger import MAX_SPANS, TimeLedger
from lightning_collguard.guarding.timeouts import Timeouts
from lightning_collguard.options import Options
from lightning_collguard.stragglers.windows import Slowness


def test_a_save_counts_inside_a_phase_and_a_phase_around_steps_is_training():
    ledger = TimeLedger(clock := Clock())
    ledger.stepped()
    with ledger.doing(TimeUse.PHASES):
        clock.now += 1
        with ledger.doing(TimeUse.SAVES):
            clock.now += 2
        clock.run(100, ledger.stepped, step=1)
    assert ledger.spent.totals == {TimeUse.START_UP: 0, TimeUse.PHASES: 2, TimeUse.SAVES: 2} and ledger.spent.saves == 1


def test_a_long_run_keeps_its_totals_and_its_longest_spans():
    ledger = TimeLedger(clock := Clock())
    for seconds in range(200):
        ledger.stepped()
        with ledger.doing(TimeUse.SAVES):
            clock.now += seconds
    assert ledger.spent.totals[TimeUse.SAVES] == sum(range(200))
    assert [span.end - span.start for span in ledger.spent.spans] == list(range(200 - MAX_SPANS, 200))


def test_an_exit_that_was_caught_is_forgotten():
    ledger = TimeLedger()
    ledger.note_exit(2)
    assert ledger.exit_code == 2
    ledger.stepped()
    assert ledger.exit_code is None


def test_a_record_that_is_closed_late_keeps_its_last_step_when_the_next_call_begins():
    activity = Activity(Timeouts(dict))
    tracker = AttemptTracker(activity.ledger, 0, 0.0)
    activity.count_from(100)
    for _ in range(30):
        activity.stepped()
    activity.restart_counts()
    activity.stepped()
    assert tracker.record("id", "", 0).last_step == 130


@pytest.mark.parametrize(("pause", "use"), [(10, "stragglers"), (100, "hangs")])
def test_a_standstill_that_ends_is_not_training(pause, use):
    ledger = TimeLedger(clock := Clock())
    tracker = AttemptTracker(ledger, 0, 0.0, clock)

    def read():
        idle = ledger.elapsed - ledger.last_step_ended
        wait = Wait("all_reduce", "0", ((0, 2, 1),), idle, 1800.0, seq=1, blocked=True) if idle else None
        ranks = [RankView(Heartbeat(0, idle_seconds=idle, wait=wait)), RankView(Heartbeat(1, idle_seconds=idle))]
        tracker.follow(JobView(ranks, find_wait_graphs(ranks), Policy(Options())), {}, Slowness())

    def step():
        ledger.stepped()
        read()

    clock.run(50, step)
    clock.run(pause, read)
    clock.run(50, step)
    spent = tracker.record("id", "", 0).spent
    assert spent.pop(use) == pytest.approx(pause, abs=0.3) and sum(spent.values()) < 0.3
