"""Which timeout each group gets, and when."""

import pytest

from harness.fakes import NotedBackend, timeouts_of
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.options import Options

EXTENDED = pytest.approx(12 * 3600, abs=10)
JUST_ABOVE = pytest.approx(1800 * 1.02, abs=10)


def revise(timeouts, *, steady, seen=True, **options):
    timeouts.revise(Policy(Options.parse(**options)), waits_are_seen=seen, is_steady=lambda: steady, force=True)


def test_timeouts_are_extended_only_while_a_watchdog_holds_them():
    group = NotedBackend("1", 1800.0)
    timeouts = timeouts_of(group)
    timeouts.follow(Policy())
    timeouts.extend(explicit=True)
    assert group.timeout == 1800
    with pytest.raises(MemoryError), timeouts.watched():
        timeouts.apply()
        assert group.timeout == EXTENDED
        raise MemoryError
    assert group.timeout == 1800
    timeouts.follow(Policy())
    assert group.timeout == 1800


def test_they_tighten_in_steady_steps_extend_again_and_return_after_the_run():
    group = NotedBackend("1", 1800.0)
    timeouts = timeouts_of(group)
    with timeouts.watched():
        timeouts.follow(Policy())
        revise(timeouts, steady=True)
        assert group.timeout == JUST_ABOVE
        timeouts.extend()
        assert group.timeout == EXTENDED
        timeouts.follow(None)
        revise(timeouts, steady=False)
        assert group.timeout == 1800


def test_the_users_values_apply_while_waits_cannot_be_seen():
    group = NotedBackend("1", 1800.0)
    timeouts = timeouts_of(group)
    with timeouts.watched():
        timeouts.follow(Policy())
        revise(timeouts, steady=False, seen=False)
        timeouts.extend(explicit=True)
        assert group.timeout == 1800
        revise(timeouts, steady=False)
        assert group.timeout == EXTENDED


def test_a_backend_that_cannot_be_seen_is_left_alone_and_named():
    seen, unseen = NotedBackend("1", 1800.0), NotedBackend("2", 1800.0, unseen="it is opaque")
    timeouts = timeouts_of(seen, unseen)
    with timeouts.watched():
        timeouts.follow(Policy())
        assert (seen.timeout, unseen.timeout) == (EXTENDED, 1800)
    (cause,) = timeouts.left_alone
    assert cause.startswith("it is opaque")


@pytest.mark.parametrize("on_device", [False, True])
def test_an_explicit_timeout_is_extended_only_around_tasks(on_device):
    group = NotedBackend("1", 2.0, on_device=on_device)
    timeouts = timeouts_of(group)
    with timeouts.watched():
        timeouts.follow(Policy())
        timeouts.restore_explicit()
        assert group.timeout == (EXTENDED if on_device else 2)  # a device may still be behind
        revise(timeouts, steady=True)
        timeouts.extend()
        assert group.timeout == 2
        timeouts.extend(explicit=True)
        assert group.timeout == EXTENDED


def test_a_shorter_stall_timeout_shortens_an_explicit_timeout_and_a_longer_one_does_not():
    short, long = NotedBackend("1", 2.0), NotedBackend("2", 500.0)
    timeouts = timeouts_of(short, long)
    with timeouts.watched():
        timeouts.follow(Policy())
        revise(timeouts, steady=True, stall_timeout=20)
        assert short.timeout == 2 and 20 < long.timeout < 30


def test_a_value_that_the_user_sets_meanwhile_is_the_one_that_returns():
    group = NotedBackend("1", 1800.0)
    timeouts = timeouts_of(group)
    with timeouts.watched():
        timeouts.follow(Policy())
        group.timeout = 77.0
        revise(timeouts, steady=False)
    assert group.timeout == 77


def test_only_a_group_with_torchs_default_gets_longer_to_connect():
    timeouts = timeouts_of(strategy_timeout=7200.0)
    with timeouts.watched():
        timeouts.follow(Policy())
        assert timeouts.connect_timeout("1", "nccl", 600.0) == timeouts.connect_timeout("2", "gloo", 1800.0) == 7200
        assert timeouts.connect_timeout("3", "gloo", 2.0) == 2
