"""``PassRestorer`` by itself: which way it takes to a position, and what it finds there."""

import pytest
import torch
from torch.utils.data import DataLoader

from harness.data import Numbers, OwnLoader, Stream, values
from lightning_collguard.resume import fingerprint
from lightning_collguard.resume.position import LoaderState, Position
from lightning_collguard.resume.restorer import Arrival, PassRestorer, SkipMethod
from lightning_collguard.resume.rng import capture_global
from lightning_collguard.resume.workers.pass_hooks import PassHooks


def restore(loader, position, **options):
    restorer = PassRestorer(loader, position, **options)
    return restorer, restorer.restore("test")


@pytest.mark.parametrize(
    ("dataset", "replay", "way"),
    [(Numbers, False, SkipMethod.BY_INDEX), (Numbers, True, SkipMethod.REPLAY), (Stream, False, SkipMethod.REPLAY)],
)
def test_a_count_is_enough(dataset, replay, way):
    restorer, arrival = restore(DataLoader(dataset(), 4), Position(5), replay=replay)
    assert (arrival, restorer.method, restorer.reached) == (Arrival.AS_RECORDED, way, 5)
    assert list(map(values, restorer.rest)) == [[20, 21]]


def test_only_the_batches_after_a_state_are_replayed(capfd):
    restorer, _ = restore(OwnLoader(), Position(4, state=LoaderState({"round": 7, "at": 3}, 3)))
    assert "at batch 3, 1 more replayed" in capfd.readouterr().err
    assert list(map(values, restorer.rest)) == [[75], [76]]


def test_a_state_that_the_user_has_loaded_is_not_loaded_again():
    loader = OwnLoader()
    loader.load_state_dict({"round": 7, "at": 5})
    assert list(map(values, restore(loader, Position(5, state=LoaderState(None, 5)))[0].rest)) == [[76]]


def test_a_prefetched_batch_is_made_again():
    restorer, _ = restore(DataLoader(Numbers(), 4), Position(5, prefetched=True))
    assert list(map(values, restorer.refetched)) == [[16, 17, 18, 19]]
    assert list(map(values, restorer.rest)) == [[20, 21]]


@pytest.mark.parametrize(
    ("indices", "expected"), [([4, 5, 6, 7], Arrival.AS_RECORDED), ([7, 6, 5, 4], Arrival.OTHER_BATCH)]
)
def test_the_last_batch_is_compared_with_the_record(indices, expected):
    assert restore(DataLoader(Numbers(), 4), Position(2, fingerprint=fingerprint.of(indices)))[1] is expected


@pytest.mark.parametrize("dataset", [Numbers, Stream])
def test_a_loader_that_ends_early_says_how_far_it_got(dataset):
    restorer, arrival = restore(DataLoader(dataset(), 4), Position(9))
    assert (arrival, restorer.reached, list(restorer.rest)) == (Arrival.ENDED_EARLY, 6, [])


def test_the_shuffle_is_drawn_from_the_positions_generators():
    rng = capture_global()
    whole = list(map(values, DataLoader(Numbers(), 4, shuffle=True)))
    torch.rand(3)
    restorer, _ = restore(DataLoader(Numbers(), 4, shuffle=True), Position(2, rng_at_iter=rng))
    assert list(map(values, restorer.rest)) == whole[2:]


def test_a_finished_pass_without_a_state_is_not_opened():
    loader = OwnLoader()
    restorer, _ = restore(loader, Position(6), pass_ended=True)
    assert list(restorer.rest) == [] and loader.round == -1


def test_the_pass_begins_after_the_state_is_loaded_and_before_a_fetch():
    def begin_pass():
        seen.append(loader.at)
        return PassHooks()

    loader, seen = OwnLoader(), []
    PassRestorer(loader, Position(4, state=LoaderState({"round": 0, "at": 3}, 3))).restore("test", begin_pass)
    assert seen == [3]
