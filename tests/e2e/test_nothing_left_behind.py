"""Each patch is listed in the docs and undone, and a rank is left with none of the guard's threads."""

import gc
import os
import signal
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.utils.data import dataloader

from harness import run, train
from harness.jobs import until_guard_threads_end
from lightning_collguard import CollGuard
from lightning_collguard.guarding.monitor import monitor

OWNERS = [
    sys,
    dist,
    dist.distributed_c10d,
    dist.Work,
    dist.ProcessGroup,
    functional,
    torch.serialization,
    torch.cuda.Stream,
    dataloader._BaseDataLoaderIter,
    L.Fabric,
    L.fabric.wrappers._FabricModule,
    L.pytorch.loops.fetchers._DataFetcher,
]


def global_state():
    """Return everything that the guard might replace, by name."""
    attributes = {
        f"{owner.__name__}.{name}": value
        for owner in OWNERS
        for name, value in vars(owner).items()
        if callable(value) or name == "_worker_init_fn"
    }
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    return {**attributes, "gc": list(gc.callbacks), "wakeup": wakeup, "environment": settings()}


def settings():
    return {name: value for name, value in os.environ.items() if name.startswith(("TORCH_", "NCCL_", "GLOO_"))}


def changes(rank):
    now = global_state()
    if now["sys.excepthook"].__code__.co_name == "_distributed_excepthook":  # torch's own, which names the rank
        now["sys.excepthook"] = rank.untouched["sys.excepthook"]
    return {name for name in now.keys() | rank.untouched.keys() if now.get(name) != rank.untouched.get(name)}


def notes_the_state(rank):
    CollGuard()  # on an older torch this switches the flight recorder on, for good
    rank.untouched = global_state()


def notes_the_patches(rank):
    if rank.at(3):
        running = monitor.current()
        sets = [running.while_alive, running.in_torch, running.while_timing]
        sets += [each._run.patches for each in getattr(rank.trainer, "callbacks", ()) if isinstance(each, CollGuard)]
        rank.notes["listed"] = [name for patches in sets for name in patches.names]
        rank.notes["during"] = changes(rank)


def notes_what_is_left(rank):
    dist.destroy_process_group()
    until_guard_threads_end(20)
    if rank.trainer:
        on_instances = [*vars(rank.trainer.fit_loop.epoch_loop.batch_progress), *vars(rank.trainer.callbacks[0])]
        assert not {"increment_processed", "on_train_batch_end"} & set(on_instances)
        assert type(rank.strategy) is L.pytorch.strategies.DDPStrategy
    assert "collguard" not in getattr(signal.getsignal(signal.SIGTERM), "__module__", "")
    rank.publish({**rank.notes, "after": changes(rank)})


@pytest.mark.parametrize("stragglers", [True, False])
def test_every_patch_is_listed_and_undone(api, stragglers):
    hooks = {"before": notes_the_state, "after": notes_the_patches, "end": notes_what_is_left}
    job = run(train, api=api, options={"stragglers": stragglers}, **hooks).finished(quiet=True)
    seen = job.result(1)
    assert seen["after"] == set() and "_BaseDataLoaderIter.__next__" in seen["during"]
    docs = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    assert [name for name in seen["listed"] if f"`{name}`" not in docs] == []
    assert ("torch.distributed._broadcast_coalesced" in seen["during"]) == ("gc" in seen["during"]) == stragglers
    assert bool(list(job.folder.rglob("stragglers.json"))) == stragglers
