"""The gather through the store, with the ranks as objects in one process."""

import threading
import time

import pytest
import torch.distributed as dist

from lightning_collguard._internals.store import gather
from lightning_collguard._internals.store.gather import GroupMember, StoreGather

SHORT = 0.02
"""The timeout of a gather that is expected to run into it."""


@pytest.fixture
def store():
    return dist.HashStore()


def attempt(store, world_size=2):
    """Start a job's ranks, as new processes on a store that may have been used before."""
    return [StoreGather("fit", GroupMember(rank, world_size, lambda: store)) for rank in range(world_size)]


def test_rank_0_gets_every_ranks_data_and_the_others_their_own(store, monkeypatch):
    monkeypatch.setattr(gather, "PART_BYTES", 4)
    first, second, third = attempt(store, 3)
    assert second.collect("save", "1", b"several parts", 5) == {1: b"several parts"}
    late = threading.Timer(0.05, third.collect, ("save", "1", b"late", 5))
    late.start()
    assert first.collect("save", "1", b"own", 5) == {0: b"own", 1: b"several parts", 2: b"late"}
    late.join()


def test_data_from_an_earlier_attempt_is_not_taken(store):
    attempt(store)[1].collect("save", "1", b"old", 5)
    first, _ = attempt(store)
    assert first.collect("save", "1", b"own", SHORT) == {0: b"own"}


def test_a_second_call_at_one_moment_does_not_get_the_firsts_data(store):
    first, second = attempt(store)
    second.collect("save", "1", b"first", 5)
    assert first.collect("save", "1", b"own", 5)[1] == b"first"
    assert first.collect("save", "1", b"own", SHORT) == {0: b"own"}


def test_a_rank_may_be_one_call_ahead(store):
    first, second = attempt(store)
    for data in (b"first", b"second"):
        second.collect("dump", "1", data, 5)
    assert [first.collect("dump", "1", b"own", 5)[1] for _ in range(2)] == [b"first", b"second"]


@pytest.mark.parametrize(("series", "moment"), [("save", "1"), ("dump", "2")])
def test_a_call_by_rank_0_alone_disturbs_no_other_series_or_moment(store, series, moment):
    first, second = attempt(store)
    second.collect(series, moment, b"theirs", 5)
    assert first.collect("dump", "1", b"own", SHORT) == {0: b"own"}
    assert first.collect(series, moment, b"own", 5)[1] == b"theirs"


def test_data_that_is_being_overwritten_is_not_taken(store):
    first, second = attempt(store)
    second.collect("save", "1", b"theirs", 5)
    store.set("collguard/gather/data/1/save/0/0", b"newer")
    assert first.collect("save", "1", b"own", SHORT) == {0: b"own"}


def test_a_message_is_logged_once_in_each_attempt(store, capfd):
    for world_size, speakers in ((3, [2, 0, 2]), (2, [1, 0]), (2, [0]), (2, [0, 1])):
        ranks = attempt(store, world_size)
        for rank in speakers:
            ranks[rank].log_once("topic", f"from rank {rank}")
        assert capfd.readouterr().err == f"collguard: from rank {speakers[0]}\n"


def test_a_store_that_has_stopped_holds_nobody_and_loses_no_message(capfd, monkeypatch):
    monkeypatch.setattr(gather, "STORE_TIMEOUT", SHORT)
    monkeypatch.setattr(gather, "_TRANSFER_GRACE", SHORT)
    released = threading.Event()

    def stopped():
        released.wait(30)

    started = time.monotonic()
    try:
        first = StoreGather("fit", GroupMember(0, 2, stopped))
        assert first.collect("save", "1", b"own", SHORT) == {0: b"own"}
        first.log_once("topic", "still said")
    finally:
        released.set()
    assert time.monotonic() - started < 5 and "still said" in capfd.readouterr().err
