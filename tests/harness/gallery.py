"""Every kind of hang, as a script for real ranks and the verdict that it must get."""

import os
import signal
import threading
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.data import DataLoader, TensorDataset

from lightning_collguard import full_state_dict


@dataclass(frozen=True)
class Fault:
    kind: str
    culprits: list
    line: str | None
    """Text in the source line that the report leads with."""
    settings: dict = field(default_factory=dict)
    proved: bool = True
    """The verdict comes at once, on default options."""
    says: tuple = ()
    """Texts that the summary and the advice hold between them."""
    never: tuple = ()
    """Texts that would be a false cause, or advice that does not fit."""
    source: str = ""
    """The public bug report that it is rebuilt from."""
    instead: "Fault | None" = None
    """What is expected when the job takes a second course, which torch leaves to chance."""

    def wrong_words(self, incident):
        """Return what the verdict should say and does not, and what it says and should not."""
        text = f"{incident['summary']} {incident['advice']}"
        return [each for each in self.says if each not in text] + [each for each in self.never if each in text]

    def job(self, **more):
        options = {} if self.proved else {"options": {"stall_timeout": 4}}
        return {**options, **self.settings, **more}


def ones(rank, size=1):
    return torch.ones(size, device=rank.device)


def saves_alone(rank):
    if rank.strikes():
        rank.trainer.save_checkpoint("alone.ckpt") if rank.trainer else rank.fabric.save(
            "alone.ckpt", {"m": rank.model}
        )


def saves_on_rank_0(rank):
    if rank.at(4) and rank.strategy.is_global_zero:
        rank.mark()
        rank.trainer.save_checkpoint("alone.ckpt")


def gathers_alone(rank):
    if rank.at(10) and rank.fabric.global_rank == 1:
        rank.mark()
        full_state_dict(rank.model)


def full_tensor_alone(rank):
    if rank.strikes():
        next(rank.model.parameters()).full_tensor().sum().item()


def gathers_by_hand(rank):
    mesh = init_device_mesh(rank.device.type, (rank.world,))
    DTensor.from_local(ones(rank), mesh, [Shard(0)]).full_tensor().sum().item()


def logs_alone(rank):
    if rank.strikes():
        rank.model.log("odd", rank.loss, sync_dist=True, prog_bar=True)


def computes_alone(rank):
    if rank.strikes():
        metric = torchmetrics.MeanMetric().to(rank.device)
        metric.update(1.0)
        metric.compute().item()


def reads_log_dir(rank):
    if rank.strikes():
        print(rank.trainer.log_dir)


def broadcasts_alone(rank):
    if rank.strikes():
        dist.broadcast_object_list(["path"], src=rank.guilty[0])


def stray_reduce(rank):
    """It pairs with the others' next reduction of the loss, and all run on."""
    if rank.strikes():
        dist.all_reduce(ones(rank))  # stray
    dist.all_reduce(ones(rank))
    dist.all_reduce(ones(rank))


def stray_barrier(rank):
    if rank.strikes():
        rank.strategy.barrier()  # stray
    rank.strategy.barrier("every step")


def fewer_batches(rank):
    return DataLoader(
        TensorDataset(torch.ones(10 if rank.rank in rank.guilty else 20, 8)),
        sampler=range(5 if rank.rank in rank.guilty else 10),
    )


def marks_step_4(rank):
    rank.strikes()


def barrier_at_end(rank):
    rank.strategy.barrier("epoch end")


def skips_backward(rank):
    return False if rank.strikes(9) else None


def leaves_early(rank):
    return False if rank.strikes() else None


def branches(rank):
    if rank.at(4):
        rank.mark()
        if rank.loss.item() * 0 + rank.rank % 2:
            dist.all_reduce(ones(rank))
        else:
            dist.all_gather([ones(rank) for _ in range(rank.world)], ones(rank))


def logs_unsynced_monitor(rank):
    rank.strikes()
    best = rank.step < 4 or rank.rank not in rank.guilty
    if rank.step % 2 == 0 and best:
        rank.save("best.ckpt")


class Synced(torch.nn.Module):
    def forward(self, inputs):
        dist.all_gather([inputs.clone() for _ in range(dist.get_world_size())], inputs)


def module_on_some(rank):
    if rank.strikes():
        Synced()(ones(rank))


def groups_in_opposite_order(rank):
    if rank.at(1):
        rank.groups = [dist.new_group(), dist.new_group()]
        for group in rank.groups:
            dist.all_reduce(ones(rank), group=group)
    if rank.at(4):
        rank.mark()
        for group in rank.groups[:: 1 if rank.rank else -1]:
            dist.barrier(group)


def sleeps_in_a_mesh(rank):
    if rank.at(1):
        rank.mesh = init_device_mesh(rank.device.type, (2, 2))
    if rank.step >= 1:
        if rank.strikes():
            time.sleep(1000)
        for dimension in range(2):
            dist.all_reduce(ones(rank), group=rank.mesh.get_group(dimension))


def sleeps(rank):
    if rank.strikes():
        time.sleep(1000)


def waits_in_another_framework(rank):
    if rank.strikes():
        threading.Barrier(2).wait()


def raises(rank):
    if rank.strikes():
        raise ValueError("bad batch")


def is_killed(rank):
    if rank.strikes():
        os.kill(os.getpid(), signal.SIGKILL)


def disagree_on_the_source(rank):
    if rank.at(4):
        rank.mark()
        dist.broadcast(ones(rank), src=1 - rank.rank)


TRAINER, FSDP2 = {"api": "trainer"}, {"kind": "fsdp2"}
MAJORITY = {"world": 3, "guilty": [0, 2]}
GALLERY = {
    "rank 0 saves alone": Fault("diverged", [0], "save_checkpoint", {"after": saves_on_rank_0, "world": 3, **TRAINER}),
    "one of two saves alone": Fault("diverged", [1], "fabric.save", {"after": saves_alone}),
    "a majority saves alone": Fault(
        "diverged", [0, 2], "save_checkpoint", {"after": saves_alone, **TRAINER, **MAJORITY}
    ),
    "full_state_dict alone": Fault(
        "diverged", [1], "full_state_dict", {"after": gathers_alone, "epoch_end": barrier_at_end, **FSDP2}
    ),
    "full_tensor alone": Fault(
        "diverged", [0], "full_tensor", {"after": full_tensor_alone, "guilty": [0], **FSDP2, **TRAINER}
    ),
    "synced log alone": Fault("diverged", [1], "sync_dist", {"step": logs_alone, **TRAINER}),
    "metric alone, a majority": Fault("diverged", [0, 2], "compute", {"after": computes_alone, **MAJORITY}),
    "hidden broadcast": Fault("diverged", [0], "log_dir", {"step": reads_log_dir, "guilty": [0], **TRAINER}),
    "raw broadcast alone": Fault("diverged", [1], "broadcast_object_list", {"after": broadcasts_alone}),
    "stray all_reduce": Fault("diverged", [1], "# stray", {"after": stray_reduce, **TRAINER}),
    "stray barrier, a majority": Fault("diverged", [0, 2], "# stray", {"after": stray_barrier, **MAJORITY}),
    "out of batches, fabric": Fault(
        "diverged",
        [1],
        None,
        {"data": fewer_batches, "step": marks_step_4, "epoch_end": barrier_at_end, "own_sampler": True},
    ),
    "out of batches, trainer": Fault(
        "diverged",
        [0],
        None,
        {
            "data": fewer_batches,
            "step": marks_step_4,
            "guilty": [0],
            "trainer": {"use_distributed_sampler": False},
            **TRAINER,
        },
    ),
    "out of batches, a majority": Fault(
        "diverged",
        [0, 2],
        None,
        {"data": fewer_batches, "step": marks_step_4, "epoch_end": barrier_at_end, "own_sampler": True, **MAJORITY},
    ),
    "skipped backward": Fault("diverged", [1], None, {"step": skips_backward, "epoch_end": barrier_at_end}),
    "leaves the loop and exits": Fault("diverged", [1], None, {"after": leaves_early}),
    "leaves the loop, trainer": Fault(
        "diverged",
        [0],
        None,
        {"after": leaves_early, "guilty": [0], **TRAINER},
        says=("returning -1",),
        never=("skipped",),
    ),
    "branches on a value": Fault("diverged", [], "dist.all_", {"after": branches}),
    "branches, three ranks": Fault("diverged", [], "dist.all_", {"after": branches, "world": 3, **TRAINER}),
    "unsynced monitor": Fault("diverged", [], None, {"after": logs_unsynced_monitor, **TRAINER}),
    "module on some ranks": Fault("diverged", [0, 2], "all_gather", {"step": module_on_some, **MAJORITY}),
    "groups in opposite order": Fault(
        "diverged", [], "dist.barrier", {"after": groups_in_opposite_order}, says=("different process groups",)
    ),
    "sleeper in a 2x2 mesh": Fault(
        "stalled", [3], "time.sleep", {"after": sleeps_in_a_mesh, "world": 4, "guilty": [3]}, False
    ),
    "sleeper": Fault("stalled", [1], "time.sleep", {"step": sleeps}, False),
    "another framework's barrier": Fault(
        "stalled", [0], "Barrier", {"after": waits_in_another_framework, "guilty": [0], **TRAINER}, False
    ),
    "raises": Fault("raised", [1], "bad batch", {"step": raises}),
    "killed": Fault("dead", [1], None, {"step": is_killed, **TRAINER}),
    "operation never completes": Fault(
        "transport", [], "dist.broadcast", {"after": disagree_on_the_source}, False, never=("nvidia-smi", "NCCL")
    ),
}
