"""Ranks agree on a step through a real store. Here each rank is a thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from harness.jobs import free_port, until
from lightning_collguard.recovery.stops.agreement import Agreement, StopCause


@pytest.fixture
def ranks():
    store, stops = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False), []
    agreements = [Agreement("attempt", 3, store, stops.append) for _ in range(3)]
    yield agreements, stops
    for agreement in agreements:
        agreement.close()


def test_the_step_of_a_save_is_one_that_no_rank_has_passed(ranks):
    agreements, stops = ranks
    for agreement, step in zip(agreements, (4, 6, 5), strict=True):
        assert agreement.arrive(step) is None
    agreements[0].ask(save=True)
    until(lambda: all(each._round == 1 for each in agreements), 30)
    for agreement in agreements:
        assert [bool(agreement.arrive(step)) for step in (6, 7, 8)] == [False, True, False]
    assert not stops


def test_one_ranks_stop_reaches_all_and_the_most_urgent_cause_counts(ranks):
    agreements, stops = ranks
    agreements[1].stop, agreements[2].stop = StopCause.TIME_LIMIT, StopCause.SIGTERM
    with ThreadPoolExecutor() as pool:
        assert pool.submit(agreements[0].find_stop).result(30) is StopCause.SIGTERM
    until(lambda: len(stops) == 3, 30)
    assert [each.arrive(0).stop for each in agreements] == [StopCause.SIGTERM] * 3


def test_no_rank_waits_for_one_that_has_left(ranks):
    agreements, _ = ranks
    agreements[2].close()
    until(lambda: all(each.is_broken for each in agreements), 30)
    agreements[0].stop = StopCause.SIGTERM
    assert agreements[0].arrive(3) is None
