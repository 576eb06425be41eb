"""Jobs that look wrong and are not, as settings for ``train``."""

import ctypes
import os
import pdb
import threading
import time
from datetime import timedelta

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.plugins import AsyncCheckpointIO

from harness.training import Module, hardware, make_strategy
from lightning_collguard import CollGuard, guard
from lightning_collguard.timing import Intervals

LATE = 2 * Intervals(4).proof + 0.5
"""Longer than the guard needs to prove that ranks have diverged."""


def late(rank, which=1):
    time.sleep(LATE if rank.rank == which else 0)


def barriers_differ(rank):
    if rank.at(3):
        late(rank)
        if rank.rank == 0:
            rank.strategy.barrier("one")
        else:
            rank.strategy.barrier("another")
    if rank.at(5):
        late(rank, 0)
        rank.strategy.barrier() if rank.rank == 0 else dist.barrier()


def rank_0_saves_through_the_strategy(rank):
    if rank.at(3, 0):
        late(rank, 0)
        rank.strategy.save_checkpoint(*(("a.ckpt", {"step": 3}) if rank.fabric else ({"step": 3}, "a.ckpt")))


def save_meets_barrier(rank):
    if rank.at(3):
        late(rank, 0)
        rank.save() if rank.rank == 0 else rank.fabric.barrier()


def prepares_silently(rank):
    time.sleep(7)


def rank_zero_first(rank):
    if rank.at(3):
        with rank.fabric.rank_zero_first():
            time.sleep(7 if rank.rank == 0 else 0)


def waits_on_a_longer_lived_group(rank):
    if rank.at(1):
        rank.group = dist.new_group(timeout=timedelta(minutes=5))
    if rank.at(8):
        time.sleep(11 if rank.rank == 0 else 0)
        dist.barrier(rank.group)


def sends_and_subgroups(rank):
    one = torch.ones(1, device=rank.device)
    if rank.at(1):
        rank.pair = dist.new_group([0, 1])
    if rank.at(3, 0, 1):
        late(rank)
        dist.all_reduce(one, group=rank.pair)
    if rank.at(5, 1, 2):
        late(rank, 2)
        dist.send(one, 2) if rank.rank == 1 else dist.recv(one, 1)
    if rank.at(7, 0, 2):
        late(rank, 0)
        (dist.isend(one, 2) if rank.rank == 0 else dist.irecv(one, 0)).wait()


def writes_in_the_background(rank):
    rank.strategy.checkpoint_io = AsyncCheckpointIO(rank.strategy.checkpoint_io)


def groups_in_opposite_order_asynchronously(rank):
    if rank.at(3):
        groups = [dist.new_group(), dist.new_group()][:: 1 if rank.rank else -1]
        first = dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)
        time.sleep(LATE)
        dist.all_reduce(torch.ones(1), group=groups[1])
        first.wait()


def second_thread_saves(rank):
    if rank.at(2):
        group = dist.new_group()

        def save():
            late(rank)
            dcp.save({"weights": torch.ones(2)}, checkpoint_id="async", process_group=group)

        rank.saver = threading.Thread(target=save)
        rank.saver.start()
    if rank.at(4):
        late(rank, 0)
    if rank.at(9):
        rank.saver.join()


def saves(rank):
    if rank.at(3):
        rank.save()


def holds_the_gil(rank):
    if rank.at(3, *rank.guilty):
        ctypes.PyDLL(None).sleep(7)


def compiles(rank):
    deadline = time.monotonic() + (5 if rank.at(0, 1) else 0)
    while time.monotonic() < deadline:
        pass


def catches_an_error(rank):
    try:
        if rank.at(3, 1):
            raise MemoryError("skipping a batch")
    except MemoryError:
        time.sleep(LATE)


def works_on_alone(rank):
    time.sleep(6 if rank.rank in rank.guilty else 0)


def leaves_without_a_word(rank):
    if rank.rank == 1:
        os._exit(0)
    time.sleep(5)


def destroys_its_group(rank):
    late(rank, 0)
    dist.destroy_process_group()


def evaluates_and_fits_again(rank):
    trainer, rank.hooks = rank.trainer, {}
    late(rank, 0)
    trainer.test(rank.model, verbose=False)
    late(rank, 1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(rank.model)


def second_trainer(rank):
    callbacks = [CollGuard()] * any(isinstance(callback, CollGuard) for callback in rank.trainer.callbacks)
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
    if rank.rank == 0:  # on one device, while the other rank waits in the next Trainer
        single = L.Trainer(accelerator="cpu", devices=1, callbacks=[CollGuard()] * len(callbacks), **settings)
        single.test(Alone(), torch.zeros(20, 1))
    L.Trainer(strategy=make_strategy("trainer"), callbacks=callbacks, **hardware(), **settings).fit(Module(rank))


class Alone(L.LightningModule):
    def test_step(self, batch, index):
        time.sleep(LATE / 20)


def second_fabric(rank):
    strategy = make_strategy("fabric")
    fabric = L.Fabric(strategy=guard(strategy) if rank.twice else strategy, **hardware())
    fabric.launch()
    late(rank)
    fabric.barrier()


class SlowTypist:
    def readline(self):
        time.sleep(7)
        return "continue\n"


def breakpoint_on_one_rank(rank):
    if rank.at(3, 1):
        debugger = pdb.Pdb(stdin=SlowTypist(), nosigint=True, readrc=False)
        debugger.use_rawinput = False
        debugger.set_trace()


CASES = {
    "barriers differ, fabric": {"after": barriers_differ},
    "barriers differ, trainer": {"api": "trainer", "after": barriers_differ},
    "strategy.save_checkpoint on rank 0, fabric": {"after": rank_0_saves_through_the_strategy},
    "strategy.save_checkpoint on rank 0, trainer": {"api": "trainer", "after": rank_0_saves_through_the_strategy},
    "fabric.save meets a barrier": {"after": save_meets_barrier},
    "prepare_data": {"api": "trainer", "prepare": prepares_silently, "timeout": 3, "guard": "strategy"},
    "rank_zero_first": {"after": rank_zero_first, "timeout": 3},
    "longer-lived subgroup": {"after": waits_on_a_longer_lived_group, "timeout": 3, "pause": 0.2},
    "sends and subgroups": {"after": sends_and_subgroups, "world": 3},
    "asynchronous collectives": {"after": groups_in_opposite_order_asynchronously},
    "checkpoint from a second thread": {"after": second_thread_saves},
    "AsyncCheckpointIO": {"api": "trainer", "start": writes_in_the_background, "after": saves},
    "GIL held by rank 0": {"step": holds_the_gil, "guilty": [0], "world": 3},
    "GIL held by rank 1": {"api": "trainer", "step": holds_the_gil},
    "long first step": {"api": "trainer", "step": compiles},
    "caught exception": {"step": catches_an_error},
    "rank 0 works on, fabric": {"end": works_on_alone, "guilty": [0]},
    "rank 0 works on, trainer": {"api": "trainer", "end": works_on_alone, "guilty": [0]},
    "rank 1 works on": {"end": works_on_alone},
    "os._exit(0)": {"end": leaves_without_a_word},
    "destroy_process_group": {"end": destroys_its_group},
    "fit, test, fit": {"api": "trainer", "end": evaluates_and_fits_again, "guard": "both"},
    "second Trainer": {"api": "trainer", "end": second_trainer},
    "second Fabric": {"end": second_fabric, "twice": True},
    "breakpoint": {"step": breakpoint_on_one_rank, "options": {"stall_timeout": 3}},
}
