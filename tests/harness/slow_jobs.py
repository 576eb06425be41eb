"""Jobs that are slow but healthy, as settings for ``train``."""

import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from lightning.fabric.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader, IterableDataset

from lightning_collguard import fast_forward, phase

TIMEOUT, DELAY = 3, 10


def work(rank, each=lambda: None):
    for _ in range(40):
        time.sleep(rank.delay / 40)
        each()


class Stream(IterableDataset):
    def __init__(self, pause):
        self.pause = pause

    def __iter__(self):
        for index in range(46):
            time.sleep(self.pause if index < 40 else 0)
            yield (torch.full((8,), index / 46 + dist.get_rank()),)


def one_slow_stream(rank):
    return DataLoader(Stream(rank.delay / 40 if rank.rank in rank.guilty else 0))


def forwarded(rank):
    return fast_forward(rank.loader, 40)


def skipped_by_hand(rank):
    batches = iter(rank.loader)
    for _ in range(40):
        next(batches)
    rank.fabric.barrier()
    return batches


class SlowDisk(TorchCheckpointIO):
    """Moves a megabyte at a time, on rank 0 when saving and on rank 1 when loading."""

    def __init__(self, delay):
        super().__init__()
        self.delay = delay

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with open(path, "wb", buffering=0) as file:
            work(self, lambda: file.write(bytes(2**20)))
        super().save_checkpoint(checkpoint, path)

    def load_checkpoint(self, path, *args, **kwargs):
        if dist.get_rank() == 1:
            with open("/dev/zero", "rb", buffering=0) as file:
                work(self, lambda: file.read(2**20))
        return super().load_checkpoint(path, *args, **kwargs)


def use_slow_disk(rank):
    rank.strategy.checkpoint_io = SlowDisk(rank.delay)


def save_midway(rank):
    if rank.at(5):
        rank.save()


def save_then_load(rank):
    if rank.at(5):
        rank.save()
        use_slow_disk(rank)
        rank.fabric.load("model.ckpt", {"model": rank.model})


def upload_after_save(rank):
    if rank.at(5):
        rank.save()
        if rank.rank == 0:
            with open("upload", "wb", buffering=0) as file:
                work(rank, lambda: file.write(bytes(2**20)))
            os.unlink("upload")


def evaluate_on_rank_0(rank):
    with phase("evaluate", total=40) as progress:
        if rank.rank == 0:
            work(rank, progress.advance)


def all_enter_between_steps(rank):
    if rank.at(8):
        evaluate_on_rank_0(rank)


def rank_0_enters_alone(rank):
    if rank.rank == 0 and rank.step <= rank.steps:
        evaluate_on_rank_0(rank)


def rank_0_enters_after_save(rank):
    if rank.at(8):
        rank.save()
        rank_0_enters_alone(rank)


def own_gather_loop(rank):
    if rank.at(8):
        with phase("export") as progress:
            for index, parameter in enumerate(rank.model.parameters()):
                parameter.full_tensor()
                if rank.rank == 0 and index == 1:
                    work(rank, progress.advance)


def short_lived_subgroup(rank):
    if rank.at(2):
        rank.group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    if rank.at(8):
        rank.save()
        time.sleep(rank.delay if rank.rank == 1 else 0)
        dist.all_reduce(torch.ones(1), group=rank.group)


STEADY = {"pause": 0.25}  # long enough for the timeouts to close
CASES = {
    "fast_forward": ("fabric", {"data": one_slow_stream, "start": forwarded}),
    "fast_forward, rank 0 of 3": ("fabric", {"data": one_slow_stream, "start": forwarded, "guilty": [0], "world": 3}),
    "skip loop": ("fabric", {"data": one_slow_stream, "start": skipped_by_hand}),
    "write, fabric": ("fabric", {"start": use_slow_disk, "after": save_midway}),
    "write, trainer": ("trainer", {"start": use_slow_disk, "after": save_midway, **STEADY}),
    "read": ("fabric", {"after": save_then_load}),
    "work after a save": ("trainer", {"after": upload_after_save}),
    "phase on all ranks, fabric": ("fabric", {"after": all_enter_between_steps, **STEADY}),
    "phase on all ranks, trainer": ("trainer", {"after": all_enter_between_steps, **STEADY}),
    "lone phase at start-up": ("trainer", {"start": rank_0_enters_alone}),
    "lone phase at epoch end, fabric": ("fabric", {"epoch_end": rank_0_enters_alone, "epochs": 2, **STEADY}),
    "lone phase at epoch end, trainer": ("trainer", {"epoch_end": rank_0_enters_alone, "epochs": 2, **STEADY}),
    "lone phase after a save": ("fabric", {"after": rank_0_enters_after_save, **STEADY}),
    "own gather loop": ("fabric", {"after": own_gather_loop, "kind": "fsdp2"}),
    "subgroup with a short timeout, after a save": ("fabric", {"after": short_lived_subgroup, "timeout": 60}),
}
