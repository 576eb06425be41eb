"""``full_state_dict`` and ``full_tensor`` on real ranks equal the unsharded weights."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

from harness import Rank, run
from harness.training import hardware, line_up, make_strategy, shard
from harness.weights import make_model
from lightning_collguard import full_state_dict, full_tensor, guard

DETAIL = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}


def assert_gathers(model, expected):
    for rank0_only in (True, False):
        found = full_state_dict(model, rank0_only=rank0_only)
        if rank0_only and dist.get_rank():
            assert found == {}
        else:
            assert all(type(value) is torch.Tensor and value.is_cpu for value in found.values())
            torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def gathers(kind, **settings):
    line_up()
    fabric = L.Fabric(strategy=guard(make_strategy("fabric", "ddp")), **hardware())
    fabric.launch()
    if kind == "fsdp":
        policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({torch.nn.Sequential})
        model = FullyShardedDataParallel(make_model(), auto_wrap_policy=policy, device_id=fabric.device, **settings)
    elif kind == "fsdp2":
        model = shard(make_model().to(fabric.device), {"data_parallel": init_device_mesh(fabric.device.type, (3,))})
    else:
        model = fabric.setup_module(make_model())
    assert_gathers(model, make_model().state_dict())
    mesh = init_device_mesh(fabric.device.type, (fabric.world_size,))
    whole = torch.arange(35.0, device=fabric.device).view(5, 7)
    for placement in (Shard(0), Shard(1), Replicate()):
        assert torch.equal(full_tensor(distribute_tensor(whole, mesh, [placement])), whole)
    summed = torch.distributed.tensor.DTensor.from_local(whole, mesh, [Partial()])
    assert torch.equal(full_tensor(summed), whole * fabric.world_size)


CASES = [
    ("ddp", {}),
    ("fsdp2", {}),
    ("fsdp2", {"env": DETAIL}),
    ("fsdp", {"use_orig_params": True}),
    ("fsdp", {"use_orig_params": False}),
    ("fsdp", {"env": DETAIL}),
]


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_gathers_equal_the_unsharded_weights(kind, settings, gpu):
    job = run(gathers, kind=kind, gpu=gpu, world=3, **settings).finished()
    assert ("TORCH_DISTRIBUTED_DEBUG" in job.output) == ("env" in settings)


def measures_memory(kind):
    line_up()
    fabric = L.Fabric(strategy=guard(make_strategy("fabric", "ddp")), **hardware())
    fabric.launch()
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))
    if kind == "fsdp":
        model = FullyShardedDataParallel(model, device_id=fabric.device)
    else:
        torch.distributed.fsdp.fully_shard(model)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    full_state_dict(model)
    Rank({}, {}).publish((torch.cuda.max_memory_allocated() - before) / (2048 * 2048 * 4))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_gpu_memory_grows_by_the_largest_tensor_at_most(kind):
    assert run(measures_memory, kind=kind, gpu=True).finished().result() <= 1.01
