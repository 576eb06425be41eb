"""Which state a rescue writes, and when it refuses."""

import pytest

from lightning_collguard.recovery.plan import NothingNewError, Offer, RefusedError, choose


def holds(rank, updates=5, **fields):
    return Offer(rank, **{"updates": updates, "boundary": updates + 1, "step": updates, "checksum": updates, **fields})


def shard(rank, part, **fields):
    return holds(rank, part=str(part), parts=2, checksum=part, **fields)


def test_one_survivor_is_enough_for_replicated_state():
    plan = choose([holds(2)], world_size=4, saved_updates=0)
    assert (plan.step, plan.writers) == (5, (2,))


def test_a_rank_that_is_ahead_of_a_live_one_is_not_trusted():
    assert choose([holds(0, 6), holds(1, 5)], 2, 0).writers == (1,)


def test_a_rank_in_the_middle_of_its_update_is_left_out():
    assert choose([Offer(0, problem="was in an update"), holds(1)], 2, 0).writers == (1,)


def test_a_replica_stands_in_for_a_lost_shard():
    assert choose([shard(0, 0), shard(2, 0), shard(3, 1)], 4, 0).writers == (0, 3)


@pytest.mark.parametrize("offers", [[holds(0), holds(1)], [holds(0, 6), holds(1)]])
def test_nothing_is_written_if_the_newest_checkpoint_has_the_step(offers):
    with pytest.raises(NothingNewError):
        choose(offers, 2, saved_updates=5)


@pytest.mark.parametrize(
    ("offers", "reason"),
    [
        ([holds(0), holds(1, checksum=9), holds(2)], "the weights of rank 1 differ from those of ranks 0"),
        ([holds(0), holds(1, 20)], "from 5 to 20 updates"),
        ([holds(0), holds(1, 4, boundary=6)], "drifted"),
        ([Offer(0, problem="was busy"), Offer(1, problem="was busy")], "was busy"),
        ([holds(0, can_write=False)], "could stay to write"),
        ([shard(0, 0), shard(2, 0)], "the shards of rank 1 are gone"),
        ([shard(0, 0), Offer(1, problem="was busy"), shard(2, 0)], "sharded, and rank 1 was busy"),
        ([shard(0, 0), shard(1, 1, updates=6), shard(2, 0)], "only rank 1 had made the last update"),
    ],
)
def test_a_refusal_gives_its_reason(offers, reason):
    with pytest.raises(RefusedError, match=reason):
        choose(offers, 3, 0)
