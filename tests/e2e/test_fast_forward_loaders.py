"""``fast_forward`` yields what a plain replay would, for every kind of loader and on real ranks."""

import random
import traceback

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ChainDataset, DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

from harness import Rank, economy, run, train
from harness.data import LOADERS, Numbers, Stream, needs, values
from harness.training import hardware, line_up, make_model, make_strategy
from lightning_collguard import fast_forward, guard

pytestmark = pytest.mark.filterwarnings("ignore")
SINGLE = [name for name in LOADERS if not name.startswith("cycle") and name != "augmented"]


def fresh(name):
    needs(name)
    economy.prepare()
    L.seed_everything(3, verbose=False)
    return LOADERS[name]()


def epochs(loader, count):
    return [[repr(batch) for batch in loader] for _ in range(count)]


@pytest.mark.parametrize("name", SINGLE)
@pytest.mark.sampled
def test_the_rest_of_the_epoch_and_the_next_are_unchanged(name, capfd):
    first, second = epochs(fresh(name), 2)
    for count in (0, 1, 4, len(first)):
        loader = fresh(name)
        assert [repr(batch) for batch in fast_forward(loader, count)] == first[count:]
        assert epochs(loader, 1) == [second]
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "name", ["shuffled", "stream", "uneven stream", "any iterable", "own state", "distributed, workers"]
)
@pytest.mark.parametrize("epoch", [None, 0])
def test_too_many_batches_is_an_error_with_both_numbers(name, epoch):
    length = len(epochs(fresh(name), 1)[0])
    with pytest.raises(ValueError, match=rf"skip 50 batches.* only {length} .*epoch="):
        fast_forward(fresh(name), 50, epoch=epoch)


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 14), min_size=1, max_size=3),
    st.sampled_from([None, 1, 3]),
    st.booleans(),
    st.data(),
)
def test_workers_discard_uneven_shares(shares, batch_size, drop_last, data):
    def make():
        return DataLoader(Stream(shares), batch_size, num_workers=len(shares), drop_last=drop_last and bool(batch_size))

    whole = list(map(values, make()))
    count = data.draw(st.integers(0, len(whole)), label="batches skipped")
    assert list(map(values, fast_forward(make(), count))) == whole[count:]


class Breaks(Stream):
    def __iter__(self):
        if torch.utils.data.get_worker_info().id == 1:
            raise OSError("shard is missing")
        return super().__iter__()


def breaks_at_start(worker):
    if worker == 1:
        raise OSError("shard is missing")


@pytest.mark.parametrize(
    "settings", [{"dataset": Breaks((50, 50))}, {"dataset": Stream((50, 50)), "worker_init_fn": breaks_at_start}]
)
def test_a_workers_error_comes_through(settings):
    with pytest.raises(OSError, match="shard is missing") as caught:
        fast_forward(DataLoader(num_workers=2, **settings), 40)
    traceback.clear_frames(caught.tb)  # frees the iterator now; the garbage collector would wait 5 s for each worker


def test_spawned_workers():
    stream = ChainDataset([IterableWrapper(range(9))])  # torch's own classes, so the worker imports no Lightning
    loader = DataLoader(stream, 2, num_workers=1, multiprocessing_context="spawn")
    assert list(map(values, fast_forward(loader, 3))) == [[6, 7], [8]]


def masks(samples):
    return torch.stack(samples) * random.random()


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Numbers(noise=True), 4),
        lambda: DataLoader(Numbers(noise=True), 4, num_workers=2),
        lambda: DataLoader(Stream((12, 12)), 4, num_workers=2, collate_fn=masks),
    ],
)
def test_random_augmentation_is_reported_and_a_replay_is_exact(make, capfd):
    def seeded():
        L.seed_everything(1, verbose=False)
        return make()

    whole = list(map(values, seeded()))
    assert list(map(values, fast_forward(seeded(), 3))) != whole[3:]
    assert capfd.readouterr().err.count("not exact") == 1
    assert list(map(values, fast_forward(seeded(), 3, replay=True))) == whole[3:]
    assert "not exact" not in capfd.readouterr().err


@pytest.mark.parametrize("name", [name for name in SINGLE if name.startswith(("stateful", "own", "litdata"))])
def test_a_restored_loader_is_not_skipped_twice(name):
    loader = fresh(name)
    batches = iter(loader)
    for _ in range(2):
        next(batches)
    state = torch.utils._pytree.tree_map(lambda leaf: leaf, loader.state_dict())
    rest = list(map(values, batches))
    restored = fresh(name)
    restored.load_state_dict(state)
    assert list(map(values, fast_forward(restored, 2))) == rest


@pytest.mark.parametrize("name", ["distributed", "shuffled by a generator", "generator, persistent", "litdata"])
def test_epoch_gives_that_order_and_the_next_follows(name):
    def set_up():
        loader = fresh(name)
        return loader if name == "litdata" else L.Fabric(accelerator="cpu").setup_dataloaders(loader)

    *_, third, fourth = epochs(set_up(), 4)
    loader = set_up()
    assert [repr(batch) for batch in fast_forward(loader, 2, epoch=2)] == third[2:]
    assert epochs(loader, 1) == [fourth] != [third]


def fabric_job(stop=None, resume=False):
    line_up()
    fabric = L.Fabric(strategy=guard(make_strategy("fabric")), **hardware())
    fabric.launch()
    model = make_model()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    loader = fabric.setup_dataloaders(DataLoader(Numbers(), 2, shuffle=True))
    torch.manual_seed(fabric.global_rank)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    rng = fabric.load("state.ckpt", state)["rng"][fabric.global_rank].clone() if resume else None
    first, done = divmod(state["step"], len(loader))
    for epoch in range(first, 3):
        batches = loader
        if resume and epoch == first:
            batches = fast_forward(loader, done, epoch=epoch)
            torch.set_rng_state(rng)
        for batch in batches:
            fabric.backward(model(batch.expand(-1, 8)).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] == stop:
                fabric.save("state.ckpt", {**state, "rng": fabric.all_gather(torch.get_rng_state())})
    Rank({}, {}).finish(model)


def test_a_fabric_job_resumes_to_the_same_weights():
    whole = run(fabric_job, stop=8).finished(quiet=True)
    expected = whole.result(1)
    assert run(fabric_job, resume=True, folder=whole.folder).finished(quiet=True).result(1) == expected


def overshoots_on_one_rank(rank):
    rank.mark()
    return fast_forward(rank.loader, 500 if rank.rank == 1 else 5)


def test_an_overshoot_strands_no_other_rank():
    assert "epoch=" in run(train, start=overshoots_on_one_rank).verdict("raised", [1], within=5)["summary"]
