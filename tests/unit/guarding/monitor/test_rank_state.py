"""The legal moves between a rank's states."""

import pytest

from lightning_collguard._internals.protocol.messages import ErrorFate, Failure, RankState
from lightning_collguard.guarding.monitor.runtime import LEGAL_MOVES, StateMachine, Status


def raised(fate):
    machine = StateMachine()
    assert machine.move(Status(RankState.RAISED, Failure("ValueError", fate=fate)))
    return machine


def test_every_state_is_in_the_table():
    assert LEGAL_MOVES.keys() == set(RankState)


@pytest.mark.parametrize("later", [RankState.INTERRUPTED, RankState.FAILED, RankState.EXITED])
def test_what_follows_from_an_error_does_not_hide_it(later):
    machine = raised(ErrorFate.PENDING)
    assert not machine.move(Status(later))
    assert machine.status.failure.summary == "ValueError"


def test_a_rank_runs_again_only_if_its_error_may_have_been_caught():
    assert raised(ErrorFate.PENDING).move(Status(RankState.RUNNING))
    assert not raised(ErrorFate.UNCAUGHT).move(Status(RankState.RUNNING))


def test_a_move_from_an_outdated_reading_is_refused():
    machine = StateMachine()
    read = machine.status
    machine.move(Status(RankState.RAISED, Failure("ValueError")))
    assert not machine.move(Status(RankState.RUNNING), only_from=read)
