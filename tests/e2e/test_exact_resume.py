"""A resumed Trainer sees the same batches as one that never stopped, and ends with the same weights."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import DataLoader

from harness import Rank, run
from harness.abilities import OLD_LIGHTNING
from harness.data import LOADERS, Numbers, StatefulStream, Stream, needs, stateful
from harness.resuming import Run
from harness.training import hardware, line_up, make_strategy

pytestmark = pytest.mark.filterwarnings("ignore")
EVERYWHERE = ("batch_end", "validation_end", "epoch_end")


def check_every_checkpoint(loader, folder, hooks=EVERYWHERE, every=1, **trainer):
    whole = Run(loader, folder, hooks, **trainer)
    assert whole.saved
    for path, at in list(whole.saved.items())[::every]:
        print(path.name)
        if path.stem.endswith(f"-{trainer.get('max_steps')}"):
            break
        Run(loader, checkpoint=path, **trainer).continues(whole, at)
    return whole


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.sampled
def test_every_loader_from_every_checkpoint(loader, tmp_path, capfd, pytestconfig):
    needs(loader)
    slow = any(word in loader for word in ("workers", "persistent", "uneven"))
    # An epoch has an odd number of checkpoints, so every second one still covers each place in an epoch.
    every = 2 if slow or not pytestconfig.option.all_cases else 1
    check_every_checkpoint(loader, tmp_path, ("batch_end", "epoch_end"), every=every, max_epochs=2 + (not slow))
    assert "warning" not in capfd.readouterr().err


SETTINGS = {
    "accumulation": {"accumulate_grad_batches": 4},
    "val_check_interval": {"val_check_interval": 2},
    "validation across epochs": {"val_check_interval": 4, "check_val_every_n_epoch": None},
    "every other epoch": {"check_val_every_n_epoch": 2},
    "no validation": {"limit_val_batches": 0},
    "limit_train_batches": {"limit_train_batches": 4},
    "max_steps": {"max_steps": 15, "max_epochs": -1},
    "reloaded": {"reload_dataloaders_every_n_epochs": 1},
    "reloaded rarely": {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 4},
}


@pytest.mark.parametrize("loader", ["random split", "stream", "stateful, shuffled", "own state", "litdata"])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.sampled
def test_every_setting(loader, setting, tmp_path):
    needs(loader)
    check_every_checkpoint(loader, tmp_path, every=1 if loader == "random split" else 3, **SETTINGS[setting])


@pytest.mark.parametrize("loader", ["shuffled", "stream", "stateful stream", "own state, sized", "cycle"])
@pytest.mark.sampled
def test_checkpoints_before_a_batch_or_an_epoch(loader, tmp_path):
    needs(loader)
    check_every_checkpoint(loader, tmp_path, ("batch_start", "epoch_start"), max_epochs=2)


def test_persistent_validation_workers(tmp_path):
    check_every_checkpoint("shuffled", tmp_path, every=5, model={"validation_workers": True})


def test_lightning_alone_gets_it_wrong(tmp_path):
    whole = Run("shuffled", tmp_path, ["batch_end"])
    path, at = list(whole.saved.items())[8]
    assert Run("shuffled", checkpoint=path, resume=()).seen != whole.seen[at:]


@pytest.mark.parametrize("loader", ["shuffled", "stream", "generator, persistent", "cycle"])
def test_saving_changes_nothing_that_is_trained(loader, tmp_path):
    Run(loader, tmp_path, EVERYWHERE).continues(Run(loader, resume=()), 0)


@pytest.mark.parametrize(
    "loader", ["shuffled", "uneven stream", "stateful, shuffled", "stateful stream", "litdata", "cycle"]
)
@pytest.mark.sampled
def test_a_resume_of_a_resume(loader, tmp_path):
    needs(loader)
    whole = Run(loader, tmp_path / "0", ["batch_end"], max_epochs=2)
    path, at = list(whole.saved.items())[1]
    for number in (1, 2, 3):
        resumed = Run(loader, tmp_path / str(number), ["batch_start", "batch_end"], checkpoint=path, max_epochs=2)
        resumed.continues(whole, at)
        path, more = list(resumed.saved.items())[2 + number]
        at += more


@functools.cache
def unbroken_run(loader):
    return Run(loader)


@pytest.mark.parametrize("loader", ["shuffled", "stream", "stateful, shuffled"])
@pytest.mark.parametrize("steps", [4, 6, 8])
@pytest.mark.parametrize("stop", ["max_steps", "should_stop"])
@pytest.mark.sampled
def test_a_run_that_stopped_goes_on_in_its_epoch(loader, steps, stop, tmp_path):
    needs(loader)

    def request_stop(trainer, *_):
        trainer.should_stop = trainer.global_step == steps

    how = (
        {"max_steps": steps}
        if stop == "max_steps"
        else {"callbacks": [LambdaCallback(on_train_batch_end=request_stop)]}
    )
    whole, stopped = unbroken_run(loader), Run(loader, tmp_path, ["epoch_end"], **how)
    torch.rand(3)
    stopped.trainer.save_checkpoint(tmp_path / "after.ckpt")
    for path in (list(stopped.saved)[-1], tmp_path / "after.ckpt"):
        resumed = Run(loader, checkpoint=path)
        resumed.continues(whole, steps + steps // 6)


def test_a_checkpoint_from_an_exception_repeats_the_step(tmp_path, capfd):
    def fail(trainer, *_):
        if trainer.global_step == 8:
            raise OSError("preempted")

    with pytest.raises(OSError, match="preempted"):
        Run("stream", callbacks=[LambdaCallback(on_before_backward=fail), OnExceptionCheckpoint(tmp_path)])
    Run("stream", checkpoint=tmp_path / "on_exception.ckpt").continues(Run("stream"), 9)
    assert "inside a training step" in capfd.readouterr().err


@settings(max_examples=40)
@given(
    stream=st.booleans(),
    size=st.integers(1, 20),
    batch=st.integers(1, 5),
    workers=st.sampled_from([0, 0, 0, 2]),
    persistent=st.booleans(),
    accumulate=st.integers(1, 3),
    limit=st.none() | st.integers(1, 4),
    data=st.data(),
)
def test_any_loader_settings_and_step(
    tmp_path_factory, stream, size, batch, workers, persistent, accumulate, limit, data
):
    persistent = persistent and workers > 0

    def make():
        dataset = Stream((size, size // 3), shuffle=workers and not persistent) if stream else Numbers(size)
        return DataLoader(dataset, batch, shuffle=not stream, num_workers=workers, persistent_workers=persistent)

    trainer = {"accumulate_grad_batches": accumulate, "limit_train_batches": limit, "max_epochs": 2}
    whole = Run(make, tmp_path_factory.mktemp("run"), EVERYWHERE, **trainer)
    paths = {path.name: path for path in whole.saved}
    path = paths[data.draw(st.sampled_from(list(paths)), label="checkpoint")]
    at = whole.saved[path]
    Run(make, checkpoint=path, **trainer).continues(whole, at)


def test_no_skipped_sample_is_loaded(tmp_path):
    needs("stateful")
    for make, loaded in (
        (lambda: DataLoader(Numbers(), 4, shuffle=True), lambda dataset: len(dataset.loaded)),
        (lambda: stateful(Numbers(), shuffle=True), lambda dataset: len(dataset.loaded)),
        (lambda: stateful(StatefulStream()), lambda dataset: dataset.made),
    ):
        path = list(Run(make, tmp_path, ["batch_end"], max_epochs=1).saved)[3]
        assert loaded(Run(make, checkpoint=path, max_epochs=1).trainer.train_dataloader.dataset) == 22 - 16


def test_a_resume_never_overwrites_its_checkpoint(tmp_path):
    def fit(resume, **trainer):
        saver = ModelCheckpoint(
            tmp_path, every_n_train_steps=1, save_top_k=-1, save_last=True, enable_version_counter=False
        )
        Run("shuffled", callbacks=[saver], accumulate_grad_batches=2, resume=resume, **trainer)

    for resume in ((False,), ()):
        fit(resume, max_steps=1)
        path = tmp_path / "epoch=0-step=1.ckpt"
        before = path.stat().st_mtime_ns
        fit(resume, max_steps=3, checkpoint=path)
        if resume or not OLD_LIGHTNING:  # Lightning 2.4 alone does not overwrite it either
            assert (path.stat().st_mtime_ns == before) == bool(resume)


def on_ranks(loader, kind="ddp", every=4):
    def settings():
        strategy = make_strategy("trainer", kind)
        return {"strategy": strategy, "max_epochs": 2, "model": {"sharded": kind == "fsdp2"}, **hardware()}

    line_up()
    Run("sequential", **settings())  # so that every run below starts with a process group, and a seed for each rank
    whole = Run(loader, ".", EVERYWHERE, use_distributed_sampler=loader == "shuffled", **settings())
    for path, at in list(whole.saved.items())[1::every]:
        Run(loader, checkpoint=path, use_distributed_sampler=loader == "shuffled", **settings()).continues(whole, at)
    Rank({}, {}).publish(whole.seen)


@pytest.mark.parametrize(
    ("loader", "kind"),
    [
        ("shuffled", "ddp"),
        ("uneven stream", "ddp"),
        ("stateful stream", "ddp"),
        ("litdata", "ddp"),
        ("own state", "fsdp2"),
    ],
)
@pytest.mark.sampled
def test_each_rank_resumes_its_own_data(loader, kind):
    needs(loader)
    LOADERS[loader]()
    job = run(on_ranks, loader=loader, kind=kind).finished(quiet=True)
    assert job.result(0) != job.result(1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp2"])
def test_on_nccl_with_the_devices_generator(kind):
    run(on_ranks, loader="shuffled", kind=kind, every=7, gpu=True, deadline=200).finished(quiet=True)
