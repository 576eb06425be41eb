"""Gathers sharded weights, with progress that the guard can see, and under ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` too."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn import Module

from lightning_collguard._internals.compat import process_groups, shards
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return ``DTensor.full_tensor()``, as a wait that the guard sees. Every rank of the tensor's mesh must call it.

    A plain tensor passes through.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"full_tensor() takes a tensor, got a {type(tensor).__name__}.")
    if not shards.is_dtensor(tensor):
        return tensor
    with track(Task("full_tensor", kind=TaskKind.WAIT)):
        return _gather(tensor)


def full_state_dict(module: Module, *, rank0_only: bool = True) -> dict[str, Any]:
    """Return the unsharded weights and buffers, on the CPU. Every rank must call it.

    Tensors are gathered one at a time, so GPU memory grows by about the largest one. The keys are those of the
    module without Lightning's, DDP's, FSDP's and ``torch.compile``'s wrappers, and the values are copies.

    Args:
        module: Sharded by FSDP, FSDP2 or tensor parallelism, or not at all.
        rank0_only: Return ``{}`` on the other ranks.
    """
    if not isinstance(module, Module):
        raise TypeError(f"full_state_dict() takes a torch.nn.Module, got a {type(module).__name__}.")
    keep = not rank0_only or not process_groups.initialized() or dist.get_rank() == 0
    full: dict[str, Any] = {}
    with track(Task("full_state_dict", unit="tensors")) as task, torch.no_grad():
        parts = shards.sharded_state_dict(module)
        task.total = len(parts)
        copies: dict[int, object] = {}
        for name, part in parts.items():
            if id(part) not in copies:  # tied weights are gathered once, and stay tied
                copies[id(part)] = _to_cpu(part, keep)
            full[name] = copies[id(part)]
            task.done += 1
    return full if keep else {}


def _to_cpu(part: object, keep: bool) -> object:
    """Return a whole copy of one entry of a state dict. Without ``keep``, only take part in its collectives."""
    if isinstance(part, shards.FlatPiece):
        return part.gather(keep)
    if not isinstance(part, torch.Tensor):
        return part
    whole = _gather(part) if shards.is_dtensor(part) else part
    return whole.detach().to("cpu", copy=True) if keep else None


def _gather(tensor: DTensor) -> torch.Tensor:
    if process_groups.detail_debugging():
        return shards.full_tensor_by_all_gather(tensor)
    return tensor.full_tensor()
