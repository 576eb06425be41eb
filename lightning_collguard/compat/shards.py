"""The insides of sharded modules and tensors."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_collguard.utils.classes import is_a
from lightning_collguard.utils.log import warn_on_error

_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True, eq=False)
class FlatPiece:
    """One parameter inside FSDP's flat parameter, whose equal shards lie on the ranks of ``group`` in order."""

    shard: torch.Tensor
    group: Any
    device: torch.device
    start: int
    shape: torch.Size

    def gather(self, keep: bool) -> torch.Tensor | None:
        """Each rank that holds a part broadcasts it, so the device never holds more than that part."""
        size, stop = self.shard.numel(), self.start + math.prod(self.shape)
        whole = torch.empty(stop - self.start, dtype=self.shard.dtype, device="cpu") if keep else None
        ranks = [] if self.group is None else dist.get_process_group_ranks(self.group)
        for index in range(self.start // size, -(-stop // size)):
            first, last = max(self.start, index * size), min(stop, (index + 1) * size)
            if not ranks or ranks[index] == dist.get_rank():
                part = self.shard[first - index * size : last - index * size].to(self.device)
            else:
                part = torch.empty(last - first, dtype=self.shard.dtype, device=self.device)
            if ranks:
                dist.broadcast(part, ranks[index], group=self.group)
            if whole is not None:
                whole[first - self.start : last - self.start].copy_(part)
            del part
        return None if whole is None else whole.view(self.shape)


def is_dtensor(value: object) -> bool:
    return hasattr(value, "full_tensor") and hasattr(value, "placements")


def state_of(module: Module) -> dict[str, Any]:
    """The module's state dict, with its values still sharded."""
    module = _unwrap(module)
    units = [child for child in module.modules() if _is_fsdp(child)]
    if not units:
        return _clean(module.state_dict(keep_vars=True))
    with warn_on_error("cannot read FSDP's shards, so full_state_dict gathers a whole FSDP unit at a time"):
        if (state := _flat_state(module, units)) is not None:
            return state
    from torch.distributed import fsdp

    config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=False)
    with fsdp.FullyShardedDataParallel.state_dict_type(module, fsdp.StateDictType.FULL_STATE_DICT, config):
        return _clean(module.state_dict())


def gather_plainly(tensor: Any) -> torch.Tensor:
    """``tensor.full_tensor()`` by the collectives that torch's debugging wrapper supports."""
    from torch.distributed import _functional_collectives as functional
    from torch.utils._python_dispatch import TorchDispatchMode

    class Plain(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(is_dtensor(argument) for argument in args):
                return NotImplemented  # DTensor turns it into operations on its shards, which come back here
            if op is not torch.ops._c10d_functional.all_gather_into_tensor.default:
                return op(*args, **(kwargs or {}))
            shard, size, group = args
            if isinstance(group, str):
                group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
            whole = shard.new_empty((size * shard.shape[0], *shard.shape[1:]))
            dist.all_gather(list(whole.view(size, *shard.shape).unbind()), shard.contiguous(), group=group)
            return whole

    with Plain():
        whole = tensor.full_tensor()
    return whole.wait() if isinstance(whole, functional.AsyncCollectiveTensor) else whole


def _unwrap(module: Module) -> Module:
    while True:
        if type(module).__name__ == "_FabricModule":
            module = module._forward_module  # type: ignore[assignment]
        elif isinstance(module, DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod  # type: ignore[assignment]
        else:
            break
    # Inside a Trainer, FSDP's root unit is wrapped around the LightningModule and holds its left-over parameters.
    root = getattr(getattr(vars(module).get("_trainer"), "strategy", None), "model", None)
    return root if _is_fsdp(root) and root.module is module else module  # type: ignore[union-attr,return-value]


def _is_fsdp(module: object) -> bool:
    return is_a(module, "FullyShardedDataParallel")


def _clean(state: dict[str, Any]) -> dict[str, Any]:
    return {_WRAPPER.sub("", name): value for name, value in state.items()}


def _flat_state(module: Module, units: list[Any]) -> dict[str, Any] | None:
    """``None`` for layouts that only FSDP itself can undo. Makes no collective, so falling back is safe."""
    pieces: dict[tuple[int, str], FlatPiece] = {}
    for unit in units:
        if unit._handle is None:
            continue
        flat = unit._handle.flat_param
        if any(extension is not None for extension in flat._param_extensions):
            return None
        if flat.is_cuda:
            torch.cuda.synchronize(flat.device)
        group = unit._handle.process_group if unit._handle.uses_sharded_strategy else None
        shard = getattr(flat, "_local_shard", flat.data).detach()
        infos, start = iter(zip(flat._param_infos, flat._shapes, strict=True)), 0
        for size, padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
            if not padding:
                info, shape = next(infos)
                pieces[id(info.module), info.param_name] = FlatPiece(shard, group, unit.compute_device, start, shape)
            start += size
        for shared in flat._shared_param_infos:
            pieces[id(shared.module), shared.param_name] = pieces[id(shared.prim_module), shared.prim_param_name]

    state: dict[str, Any] = {}
    for prefix, child in module.named_modules(remove_duplicate=False):
        prefix = f"{prefix}." if prefix else ""
        own: dict[str, Any] = {}
        child._save_to_state_dict(own, prefix, keep_vars=True)
        own.pop(f"{prefix}_flat_param", None)
        state.update({prefix + name: piece for (owner, name), piece in pieces.items() if owner == id(child)})
        state.update({name: value for name, value in own.items() if name not in state})
    return _clean(state)
