"""With ``even_batches``, ranks with unequal data end each epoch together, say what they drop, and resume exactly."""

import pickle

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness import Rank, run
from harness.data import Numbers, StatefulStream, Stream, needs, rank_and_world, stateful, values
from harness.resuming import Loop, Run
from harness.training import hardware, line_up, make_strategy, train
from lightning_collguard import ResumableLoader, even_batches, fast_forward

pytestmark = pytest.mark.filterwarnings("ignore")


class Noisy(Stream):
    def __iter__(self):
        return (sample + torch.rand(()) for sample in super().__iter__())


def size():
    """Rank 0 has 9 batches of 2, and rank 1 has 5."""
    return (18, 10)[rank_and_world()[0]]


UNEVEN = {
    "stream": lambda: DataLoader(Noisy((size(),)), 2),
    "map": lambda: DataLoader(Numbers(size(), noise=True), 2, shuffle=True),
    "stateful stream": lambda: stateful(StatefulStream(size()), batch_size=2),
    "persistent": lambda: DataLoader(Noisy((size() - 4, 4)), 2, num_workers=2, persistent_workers=True),
    "list": lambda: [torch.tensor([float(index)]) for index in range(size() // 2)],
}


def launched():
    line_up()
    fabric = L.Fabric(strategy=make_strategy("fabric"), **hardware())
    fabric.launch()
    return fabric


class OwnShare(Loop):
    def set_up(self, loader):
        if not isinstance(loader, DataLoader):
            return loader
        return self.fabric.setup_dataloaders(loader, use_distributed_sampler=False)


def resumes_everywhere(api, name, every):
    def go(folder=None, checkpoint=None):
        if api == "fabric":
            saves = ("batch", "epoch") if folder else ()
            return OwnShare(make, ".", saves, checkpoint=checkpoint, epochs=2, fabric=fabric)
        settings = {"strategy": make_strategy("trainer"), "max_epochs": 2, "limit_val_batches": 0, **hardware()}
        return Run(make, folder, ("batch_end", "epoch_end") if folder else (), checkpoint=checkpoint, **settings)

    def make():
        return even_batches(UNEVEN[name]())

    fabric = launched()
    whole = go(".")
    for path, at in list(whole.saved.items())[::every]:
        go(checkpoint=path).continues(whole, at)
    Rank({}, {}).publish([record[0] for record in whole.seen if record[0] != "validation"])


@pytest.mark.parametrize("name", UNEVEN)
@pytest.mark.parametrize("loop", ["trainer", "fabric"])
@pytest.mark.sampled
def test_epochs_end_with_the_shortest_rank_and_resume_exactly(name, loop):
    needs(name)
    job = run(resumes_everywhere, api=loop, name=name, every=1, deadline=250).finished(quiet=True)
    assert job.result(0) == job.result(1) == [0] * 5 + [1] * 5
    assert "ends after batch 5, the last on rank 1. That drops 4 batches on rank 0." in job.output


def uneven_data(rank):
    batches = [(torch.ones(2, 8),)] * (9, 5)[rank.rank]
    loader = DataLoader(Batches(batches), batch_size=None)
    return even_batches(loader) if rank.evened else loader


class Batches(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("loop", ["trainer", "fabric"])
@pytest.mark.sampled
def test_a_guarded_job_goes_on_where_it_would_have_got_a_verdict(loop):
    run(train, api=loop, data=uneven_data, evened=True).finished(quiet=True)
    assert any(run(train, api=loop, data=uneven_data, evened=False).codes)


def looks_at_steps():
    def all_reduce(*args, async_op=False, **kwargs):
        blocking.append(not async_op)
        return own_all_reduce(*args, async_op=async_op, **kwargs)

    fabric = launched()
    blocking, own_all_reduce = [], dist.all_reduce
    dist.all_reduce = all_reduce
    batches = iter(even_batches(fabric.setup_dataloaders(UNEVEN["stream"]())))
    next(batches)
    blocking.clear()
    assert len([next(batches) for _ in range(4)]) == 4 and not any(blocking)
    assert next(batches, None) is None

    sharded = fabric.setup_dataloaders(even_batches(DataLoader(Numbers(8), 2)))
    assert len(sharded) == 2 and len(even_batches(UNEVEN["map"]())) == 5
    assert len(list(fast_forward(even_batches(UNEVEN["stream"]()), 3))) == 2
    long = DataLoader(Stream(((1000, 1)[fabric.global_rank],)), 1)
    assert len(list(even_batches(long))) == 1
    Rank({}, {}).publish([value for batch in sharded for value in values(batch)])


def test_no_step_blocks_and_lightning_still_adds_its_sampler():
    job = run(looks_at_steps).finished(quiet=True)
    assert sorted(job.result(0) + job.result(1)) == list(range(8))
    assert "drops at least 64 batches on rank 0" in job.output


def test_one_rank_sees_every_batch():
    loader = DataLoader(Numbers(), 4)
    for even in (even_batches(loader), pickle.loads(pickle.dumps(even_batches(loader)))):
        assert isinstance(even, DataLoader) and len(even) == 6 and list(map(values, even)) == list(map(values, loader))
    assert type(loader) is DataLoader and list(even_batches(range(3))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("loader", "said"), [(3, "got 3"), (ResumableLoader([1]), "Write Resumable"), ([DataLoader([1])], "each of them")]
)
def test_bad_input_to_even_batches(loader, said):
    with pytest.raises(TypeError, match=said):
        even_batches(loader)
