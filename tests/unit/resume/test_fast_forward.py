"""``fast_forward`` on loaders that need no worker: its arguments, its cost and its messages."""

import itertools
import tracemalloc

import pytest
import torch
from torch.utils.data import DataLoader

from harness.data import LOADERS, Numbers, values
from lightning_collguard import fast_forward


@pytest.mark.parametrize("value", [-1, 1.5, "3", None, True])
def test_a_bad_count_is_quoted(value):
    with pytest.raises((TypeError, ValueError), match=repr(value)):
        fast_forward([1, 2, 3], value)


def test_any_iterable():
    assert next(fast_forward(itertools.count(), 200_000)) == 200_000
    assert list(fast_forward((n for n in range(5)), torch.tensor(3))) == [3, 4]
    assert list(fast_forward(range(10**12), 10**12 - 1)) == [10**12 - 1]


def test_no_skipped_sample_is_loaded_unless_replay_is_asked_for(capfd):
    for replay, loaded in ((False, 2), (True, 22)):
        loader = LOADERS["shuffled"]()
        list(fast_forward(loader, 5, replay=replay))
        assert len(loader.dataset.loaded) == loaded
    said = capfd.readouterr().err
    assert "5 batches skipped by index (rank 0 " in said and "5 batches replayed" in said


def test_memory_does_not_grow_with_the_number_skipped():
    peaks = []
    for count in (1_000, 30_000):
        tracemalloc.start()
        fast_forward((bytes(100) for _ in itertools.count()), count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 50_000


def test_an_epoch_that_cannot_be_recovered_is_reported(capfd):
    fast_forward(LOADERS["shuffled"](), 2, epoch=2)
    assert "cannot recover the order of epoch 2" in capfd.readouterr().err


def test_a_sampler_with_no_length():
    loader = DataLoader(Numbers(), 4, sampler=iter(range(10)))
    assert list(map(values, fast_forward(loader, 2))) == [[8, 9]]
