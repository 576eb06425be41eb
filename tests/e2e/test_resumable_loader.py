"""A hand-written loop over a ``ResumableLoader`` resumes exactly with plain ``fabric.save`` and ``fabric.load``."""

import gc
import multiprocessing
import weakref

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from harness import Rank, run
from harness.data import LOADERS, Numbers, OwnLoader, needs, values
from harness.resuming import Loop, draw
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import ResumableLoader

pytestmark = pytest.mark.filterwarnings("ignore")
SINGLE = [name for name in LOADERS if not name.startswith(("cycle", "min_size", "max_size"))]


@pytest.mark.parametrize("loader", [*SINGLE, "min_size"])
@pytest.mark.sampled
def test_every_loader_from_every_save(loader, tmp_path, capfd):
    needs(loader)
    slow = any(word in loader for word in ("workers", "persistent", "uneven"))
    whole = Loop(loader, tmp_path, ("start", "batch", "epoch"), epochs=3 - slow)
    for path, at in list(whole.saved.items())[:: 1 + slow]:
        print(path.name)
        Loop(loader, checkpoint=path, epochs=3 - slow).continues(whole, at)
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["shuffled", "stream", "own state"])
def test_it_iterates_like_its_loader(name):
    def epochs(wrap):
        L.seed_everything(1, verbose=False)
        loader = wrap(LOADERS[name]())
        return [values(next(iter(loader))), *([(values(batch), draw()) for batch in loader] for _ in range(2))]

    assert epochs(ResumableLoader) == epochs(lambda loader: loader)


class GrowsEachEpoch(Numbers):
    def set_epoch(self, epoch):
        self.size = 8 + 4 * epoch


def test_a_dataset_whose_length_follows_the_epoch_resumes_with_no_warning(capfd):
    first, second = (ResumableLoader(DataLoader(GrowsEachEpoch(8), 2)) for _ in range(2))
    list(first)
    first.loader.dataset.set_epoch(1)
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    second.loader.dataset.set_epoch(second.epoch)
    assert values(list(second)) == values(list(batches)) and "warning" not in capfd.readouterr().err


class HasABadSample(Numbers):
    def __getitem__(self, index):
        if index == 2:
            raise OSError("corrupt")
        return super().__getitem__(index)


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_loop_that_goes_on_after_the_loaders_error_is_told_that_it_may_repeat_a_batch(goes_on, capfd):
    first, second = ResumableLoader(DataLoader(HasABadSample(), 2)), ResumableLoader(DataLoader(Numbers(), 2))
    next(batches := iter(first))
    with pytest.raises(OSError, match="corrupt"):
        next(batches)
    if goes_on:
        next(batches)
    second.load_state_dict(first.state_dict())
    following = values(next(iter(second)))
    assert ("a batch may be repeated" in capfd.readouterr().err) == goes_on
    assert goes_on or following == [2, 3]


def test_length_and_epoch():
    loader = ResumableLoader(DataLoader(Numbers(8), 4))
    assert len(loader) == 2
    assert [[loader.epoch for _ in loader] for _ in range(2)] == [[0, 0], [1, 1]] and loader.epoch == 2
    with pytest.raises(TypeError, match="len"):
        len(ResumableLoader(OwnLoader()))


@pytest.mark.parametrize("loader", ["shuffled", "own state", "litdata"])
@pytest.mark.parametrize("stop", [6, 8])
def test_a_save_after_a_break_goes_on_in_its_epoch(loader, stop, tmp_path):
    needs(loader)
    ((path, at),) = Loop(loader, tmp_path, stop=stop).saved.items()
    Loop(loader, checkpoint=path).continues(Loop(loader), at)


def test_a_break_stops_the_workers():
    before = set(multiprocessing.active_children())
    loader = ResumableLoader(DataLoader(Numbers(), 4, num_workers=1))
    for _ in loader:
        assert set(multiprocessing.active_children()) - before
        break
    assert not set(multiprocessing.active_children()) - before


@pytest.mark.parametrize("name", ["shuffled, persistent", "stream, persistent", "stateful, shuffled, workers"])
@pytest.mark.parametrize("seed_batches", [False, True])
@pytest.mark.sampled
def test_a_dropped_loader_takes_its_workers_with_it(name, seed_batches):
    """Left to the garbage collector, it could be collected in another loader's forked worker, with a traceback."""
    needs(name)
    before, saved = set(multiprocessing.active_children()), None
    gc.disable()
    try:
        for _ in ("fresh", "resumed"):
            loader = ResumableLoader(LOADERS[name](), seed_batches=seed_batches)
            if saved is not None:
                loader.load_state_dict(saved)
            next(iter(loader))
            saved, inner = loader.state_dict(), weakref.ref(loader.loader)
            assert set(multiprocessing.active_children()) - before
            del loader
            assert inner() is None and not set(multiprocessing.active_children()) - before
    finally:
        gc.enable()


@pytest.mark.parametrize("loader", ["shuffled", "stream", "own state", "stateful stream", "litdata"])
@pytest.mark.sampled
def test_a_resume_of_a_resume(loader, tmp_path):
    needs(loader)
    whole = Loop(loader, tmp_path / "0", ["batch"])
    path, at = list(whole.saved.items())[1]
    for number, choice in enumerate((0, 4, 1, 0, 1, 0, 2), 1):
        resumed = Loop(loader, tmp_path / str(number), ["start", "batch", "epoch"], checkpoint=path)
        resumed.continues(whole, at)
        path, more = list(resumed.saved.items())[choice]
        at += more


def test_a_look_at_the_first_batch_is_no_epoch():
    loader = ResumableLoader([1, 2, 3])
    next(iter(loader))
    assert [(epoch, loader.epoch) for epoch in range(loader.epoch, 2) for _ in loader] == [(0, 0)] * 3 + [(1, 1)] * 3


def test_bad_input():
    with pytest.raises(TypeError, match="got 3"):
        ResumableLoader(3)
    with pytest.raises(TypeError, match="only once"):
        ResumableLoader(ResumableLoader([1]))
    with pytest.raises(TypeError, match="replay must be"):
        ResumableLoader([1], replay="yes")
    loader = ResumableLoader([1, 2, 3])
    with pytest.raises(ValueError, match="cannot use this state"):
        loader.load_state_dict({"at": 3})
    with pytest.raises(ValueError, match="upgrade"):
        loader.load_state_dict({**loader.state_dict(), "format": 99})
    old = iter(loader)
    next(old)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="out of date"):
        next(old)
    assert list(loader) == [2, 3]


def launched(kind="ddp", **strategy):
    line_up()
    fabric = L.Fabric(strategy=make_strategy("fabric", kind, **strategy), **hardware())
    fabric.launch()
    return fabric


def loops_on_ranks(kind, strategy):
    fabric = launched(kind, **strategy)
    whole = Loop("shuffled", ".", ("batch", "epoch"), epochs=2, fabric=fabric)
    for path, at in list(whole.saved.items())[2:5]:
        resumed = Loop("shuffled", checkpoint=path, epochs=2, fabric=fabric)
        resumed.continues(whole, at)
        assert resumed.state["loader"] is resumed.loader
    Rank({}, {}).publish(whole.seen)


@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        ("fsdp2", {"save_distributed_checkpoint": True}),
        ("fsdp2", {"save_distributed_checkpoint": False}),
        ("ddp", {}),
    ],
)
@pytest.mark.sampled
def test_each_rank_resumes_its_own_place(kind, strategy):
    job = run(loops_on_ranks, kind=kind, strategy=strategy).finished(quiet=True)
    assert job.result(0) != job.result(1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "strategy"), [("ddp", {}), ("fsdp", {}), ("fsdp", {"state_dict_type": "sharded"}), ("fsdp2", {})]
)
def test_loops_on_nccl(kind, strategy):
    run(loops_on_ranks, kind=kind, strategy=strategy, gpu=True, deadline=200).finished(quiet=True)


def loses_two_ranks():
    fabric = launched()
    whole = Loop("shuffled", ".", ["batch"], epochs=2, fabric=fabric)
    path, at = list(whole.saved.items())[2]  # after the first of the second epoch's two batches
    content = torch.load(path, weights_only=True)
    del content["loader"]["ranks"][0], content["loader"]["ranks"][1]
    torch.save(content, own := f"rescued-{fabric.global_rank}.ckpt")
    resumed = Loop("shuffled", checkpoint=own, epochs=2, fabric=fabric)
    assert [record for record in resumed.seen if record[0] == 1] == whole.seen[at:-1]
    Rank({}, {}).publish((resumed.seen[-1], whole.seen[-1]))


def test_ranks_that_are_missing_take_anothers_position_and_are_reseeded():
    job = run(loses_two_ranks, world=3).finished()
    resumed, whole = zip(*map(job.result, range(3)), strict=True)
    assert len(set(resumed)) == 3 and [ours == theirs for ours, theirs in zip(resumed, whole, strict=True)] == [0, 0, 1]
    assert job.output.count("not exact") == 1 and "ranks 0-1 took no part" in job.output and "reseeded" in job.output
