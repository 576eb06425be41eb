"""With the guard alone, a job is told once that its epochs repeat their order, or are short after a resume."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from harness import run, train
from harness.abilities import OLD_LIGHTNING
from harness.data import HidesItsSampler, needs
from harness.pipelines import Pipeline
from harness.resuming import Run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import CollGuard

SAME_ORDER = "each epoch has the same order"
SHORT = "where epochs before the resume had"


class PassesOnTheEpoch(HidesItsSampler):
    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)


def wrapped_loader(rank):
    dataset = TensorDataset(torch.ones(64, 8))
    wrapper = PassesOnTheEpoch if rank.is_healthy else HidesItsSampler
    sampler = wrapper(DistributedSampler(dataset, rank.world, rank.rank))
    return DataLoader(dataset, 2, sampler=sampler, num_workers=rank.workers, persistent_workers=rank.workers > 0)


@pytest.mark.parametrize("is_healthy", [False, True])
def test_a_sampler_that_a_wrapper_hides(api, is_healthy):
    settings = {"own_sampler": True, "trainer": {"use_distributed_sampler": False}, "workers": int(api == "trainer")}
    job = run(train, api=api, epochs=3, data=wrapped_loader, is_healthy=is_healthy, **settings)
    assert job.finished(quiet=is_healthy).output.count(SAME_ORDER) == (not is_healthy), job.gist


def uses_a_raw_loader(rank):
    dataset = TensorDataset(torch.ones(64, 8))
    raw = DataLoader(dataset, 2, sampler=DistributedSampler(dataset))
    if rank.is_healthy:
        rank.validation_loader = raw
    else:
        rank.loader = raw


def validates(rank):
    if rank.is_healthy:
        list(rank.validation_loader)


@pytest.mark.parametrize("is_healthy", [False, True])
def test_a_loader_that_fabric_has_not_set_up(is_healthy):
    job = run(train, epochs=3, start=uses_a_raw_loader, epoch_end=validates, is_healthy=is_healthy)
    assert job.finished(quiet=is_healthy).output.count(SAME_ORDER) == (not is_healthy), job.gist


def resumes(loader, is_exact):
    def fit(**settings):
        parallel = {"strategy": make_strategy("trainer"), "use_distributed_sampler": True, **hardware()}
        resume = (False,) if is_exact else ()
        return Run(loader, resume=resume, callbacks=[CollGuard()], limit_val_batches=0, **parallel, **settings)

    line_up()
    fit(checkpoint=list(fit(folder=".", hooks=["batch_end"], max_epochs=1).saved)[1], max_epochs=3)


@pytest.mark.parametrize(
    ("loader", "is_exact", "is_reported"),
    [("litdata", False, True), ("litdata", True, False), ("shuffled", False, False)],
)
def test_epochs_after_a_resume(loader, is_exact, is_reported):
    needs(loader)
    if is_reported and OLD_LIGHTNING:
        pytest.skip("with Lightning 2.4 these epochs are not short")
    if loader == "litdata":
        loader = Pipeline("litdata")
        loader()  # this writes the files, which the ranks must not do together
    job = run(resumes, loader=loader, is_exact=is_exact).finished(quiet=not is_reported)
    assert job.output.count(SHORT) == is_reported, job.gist
