"""A verdict is fatal at once only when every assumption of its proof holds."""

import pytest
from msgspec.structs import replace

from lightning_collguard._internals.protocol.messages import (
    TRAINING,
    ErrorFate,
    Evidence,
    Failure,
    Heartbeat,
    Occupation,
    ProcessState,
    ProcessStatus,
    RankState,
    RankView,
    Site,
    Wait,
)
from lightning_collguard.diagnosis import judge
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.diagnosis.wait_graph import ERROR_GRACE, find_wait_graphs
from lightning_collguard.options import Options

TIMEOUT = 600.0
BOTH = ((0, 2, 1),)


def job_of(*ranks, **options):
    views = [each if isinstance(each, RankView) else RankView(each) for each in ranks]
    return JobView(views, find_wait_graphs(views), Policy(Options.parse(**options)))


def outcome(*ranks, **options):
    return [(verdict.kind.value, verdict.fatal) for verdict in judge.judge(job_of(*ranks, **options))]


def waiting(rank, group, age=3.0, *, op="barrier", blocked=True, error_after=None, **fields):
    wait = Wait(op, group, BOTH, age, TIMEOUT, seq=1, blocked=blocked, error_after=error_after)
    return Heartbeat(rank, wait=wait, idle_seconds=age, entered={group: 1}, **fields)


def test_a_cycle_of_blocked_ranks_is_a_proof_unless_the_user_wants_only_warnings():
    assert outcome(waiting(0, "a"), waiting(1, "b")) == [("diverged", True)]
    assert outcome(waiting(0, "a"), waiting(1, "b"), on_stall="warn") == [("diverged", False)]


def test_a_cycle_that_another_thread_could_break_is_printed_at_once_and_ends_at_the_timeout():
    assert outcome(waiting(0, "a"), waiting(1, "b", other_threads=True)) == [("diverged", False)]
    assert outcome(waiting(0, "a", TIMEOUT), waiting(1, "b", TIMEOUT, other_threads=True)) == [("diverged", True)]


def test_an_operation_in_flight_is_not_a_blocked_rank():
    assert outcome(waiting(0, "a", blocked=False), waiting(1, "b")) == []


def test_a_probe_with_a_short_timeout_gets_torchs_error_and_no_verdict():
    assert outcome(waiting(0, "a", 1.9, error_after=2.0), waiting(1, "b", 1.9)) == []
    assert judge.waits_to_time_out(job_of(waiting(0, "a", 1.9, error_after=2.0), waiting(1, "b", 1.9))) == []
    assert judge.waits_to_time_out(job_of(waiting(0, "a", error_after=2.0), waiting(1, "b"))) == [0]


def test_an_extended_explicit_timeout_waits_for_a_late_rank_and_then_fails_as_it_would_unguarded():
    def late_by(seconds):
        return waiting(0, "a", seconds, error_after=2.0), Heartbeat(1, idle_seconds=seconds)

    assert judge.waits_to_time_out(job_of(*late_by(20))) == []
    assert judge.waits_to_time_out(job_of(*late_by(TIMEOUT))) == [0]
    assert outcome(*late_by(TIMEOUT)) == [("stalled", False)]
    assert outcome(*late_by(TIMEOUT + ERROR_GRACE)) == [("stalled", True)]


def test_a_mismatch_that_nobody_waits_for_ends_nothing():
    loose = {"blocked": False, "error_after": TIMEOUT}
    assert outcome(waiting(0, "a", op="broadcast", **loose), waiting(1, "a", **loose)) == []
    assert outcome(waiting(0, "a", op="broadcast", **loose), waiting(1, "a")) == [("diverged", True)]


def errored(fate, age=3.0):
    state = RankState.RUNNING if fate is ErrorFate.CAUGHT else RankState.RAISED
    return Heartbeat(1, run=2, state=state, idle_seconds=age, failure=Failure("ValueError: bad", fate=fate))


@pytest.mark.parametrize("fate", [ErrorFate.PENDING, ErrorFate.CAUGHT])
def test_an_error_that_may_be_caught_proves_nothing_to_a_rank_outside_that_fit(fate):
    assert outcome(waiting(0, "a", run=2), errored(fate)) == []
    assert outcome(waiting(0, "a", TIMEOUT, run=2), errored(fate, TIMEOUT)) == [("stalled", True)]


def test_an_uncaught_error_is_a_proof():
    assert outcome(waiting(0, "a", run=2), errored(ErrorFate.UNCAUGHT)) == [("raised", True)]


def test_a_caught_error_strands_a_rank_in_that_fits_step_but_not_in_a_collective_of_the_users():
    in_step = waiting(0, "a", run=2, in_trainer=True, phase=TRAINING)
    assert outcome(in_step, errored(ErrorFate.CAUGHT)) == [("raised", True)]
    own_call = RankView(in_step, evidence=Evidence(current_call=Site("barrier", via="barrier()")))
    assert outcome(own_call, errored(ErrorFate.CAUGHT)) == []


def test_a_rank_that_left_without_a_word_is_not_blamed_for_a_receive_from_another():
    receives = Heartbeat(0, wait=Wait("wait", "0", (), 3.0, TIMEOUT), idle_seconds=3.0)
    gone = RankView(Heartbeat(2, pid=7), 3.0, fresh=False, process=ProcessStatus(2, 7, ProcessState.GONE))
    assert outcome(receives, Heartbeat(1, idle_seconds=3.0), gone) == []


def test_a_report_says_why_a_cycle_does_not_end_the_job():
    (verdict,) = judge.judge(job_of(waiting(0, "a"), waiting(1, "b", other_threads=True)))
    assert "Another thread of rank 1 could still join" in verdict.finding.summary


def test_a_finished_rank_is_not_blamed_for_a_transfer_between_two_others():
    transfers = [Heartbeat(rank, wait=Wait("wait", "0", (), 3.0, TIMEOUT), idle_seconds=3.0) for rank in (0, 1)]
    assert outcome(*transfers, Heartbeat(2, state=RankState.EXITED, idle_seconds=3.0)) == []


def test_an_emergency_save_holds_a_verdict_only_while_it_advances():
    def saving(idle):
        return replace(errored(ErrorFate.UNCAUGHT, idle), occupation=Occupation.SAVING)

    assert outcome(waiting(0, "a", 20.0), saving(2.0)) == []
    assert outcome(waiting(0, "a", 20.0), saving(20.0)) == [("raised", True)]


@pytest.mark.parametrize("survivor", [Heartbeat(0, step=24), waiting(0, "a", step=24)], ids=["at work", "waiting"])
def test_the_step_of_a_death_is_not_that_of_an_old_heartbeat(survivor):
    killed = ProcessStatus(1, 7, ProcessState.GONE, exit_code=-9)
    dead = RankView(Heartbeat(1, pid=7, step=1), 0.4, fresh=False, process=killed)
    verdicts = judge.judge(job_of(survivor, dead))
    assert {verdict.finding.headline for verdict in verdicts} == {"rank 1 died at step 24"}


def test_the_step_of_a_divergence_is_not_that_of_a_rank_that_was_never_heard():
    finished = ProcessStatus(1, 7, ProcessState.GONE, exit_code=0)
    unheard = RankView(Heartbeat(1, pid=7), fresh=False, heard=False, process=finished)
    verdicts = judge.judge(job_of(waiting(0, "a", step=24), unheard))
    assert {verdict.finding.headline for verdict in verdicts} == {"ranks diverged at step 24"}


def test_a_rank_that_handles_a_collectives_timeout_is_not_said_to_have_raised():
    def kind_with(failure):
        return outcome(waiting(0, "a", failure=failure), waiting(1, "b"))[0][0]

    assert kind_with(Failure("ValueError: bad batch")) == "raised"
    assert kind_with(Failure("RuntimeError: Timed out waiting 5000ms", from_collective=True)) == "diverged"
