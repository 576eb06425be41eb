"""Reads the private parts of sharded modules and tensors, so that they can be gathered one tensor at a time."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import warn_on_error

if TYPE_CHECKING:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp._flat_param import FlatParamHandle
    from torch.distributed.tensor import DTensor

_WRAPPER_PREFIX = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True, eq=False)
class FlatPiece:
    """Gathers one parameter out of FSDP's flat parameter, whose equal shards lie on ``group``'s ranks in order."""

    shard: torch.Tensor
    """This rank's."""
    group: dist.ProcessGroup | None
    """``None`` if the flat parameter is not sharded."""
    device: torch.device
    start: int
    """The offset of the parameter's first element in the whole flat parameter."""
    shape: torch.Size

    def gather(self, keep: bool) -> torch.Tensor | None:
        """Return the whole parameter on the CPU, or without ``keep`` only help to send it. Every rank must call this.

        Each rank that holds a part broadcasts it, so the device never holds more than that part.
        """
        size = self.shard.numel()
        stop = self.start + math.prod(self.shape)
        whole = torch.empty(stop - self.start, dtype=self.shard.dtype, device="cpu") if keep else None
        ranks = [] if self.group is None else dist.get_process_group_ranks(self.group)
        for index in range(self.start // size, (stop + size - 1) // size):  # the shards that hold a part
            first = max(self.start, index * size)
            last = min(stop, (index + 1) * size)
            if not ranks or ranks[index] == dist.get_rank():
                part = self.shard[first - index * size : last - index * size].to(self.device)
            else:
                part = torch.empty(last - first, dtype=self.shard.dtype, device=self.device)
            if ranks:
                dist.broadcast(part, ranks[index], group=self.group)
            if whole is not None:
                whole[first - self.start : last - self.start].copy_(part)
            del part  # before the next one is allocated
        return None if whole is None else whole.view(self.shape)


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    return hasattr(value, "full_tensor") and hasattr(value, "placements")


def sharded_state_dict(module: Module) -> dict[str, object]:
    """Return the module's state dict, without wrappers in its keys. Its values are still sharded, if they can be."""
    module = _unwrap(module)
    if not (units := [child for child in module.modules() if _is_fsdp(child)]):
        return _without_wrapper_prefixes(module.state_dict(keep_vars=True))
    with warn_on_error("cannot read FSDP's shards, so full_state_dict gathers a whole FSDP unit at a time"):
        if (state := _flat_state_dict(module, units)) is not None:
            return state
    from torch.distributed import fsdp

    config = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=False)
    with fsdp.FullyShardedDataParallel.state_dict_type(module, fsdp.StateDictType.FULL_STATE_DICT, config):
        return _without_wrapper_prefixes(module.state_dict())


def full_tensor_by_all_gather(tensor: DTensor) -> torch.Tensor:
    """Return ``tensor.full_tensor()`` by a plain ``all_gather``. Torch's debugging wrapper lacks the usual one."""
    from torch.distributed import _functional_collectives as functional
    from torch.utils._python_dispatch import TorchDispatchMode

    class PlainAllGather(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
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

    with PlainAllGather():
        whole = tensor.full_tensor()
    return whole.wait() if isinstance(whole, functional.AsyncCollectiveTensor) else whole


def _unwrap(module: Module) -> Module:
    """Return the module inside Fabric's, DDP's and ``torch.compile``'s wrappers, with FSDP's root kept."""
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
    strategy = getattr(vars(module).get("_trainer"), "strategy", None)
    root = getattr(strategy, "model", None)
    return root if _is_fsdp(root) and root.module is module else module


def _is_fsdp(module: object) -> TypeGuard[FullyShardedDataParallel]:
    return is_a(module, "FullyShardedDataParallel")


def _without_wrapper_prefixes(state: dict[str, object]) -> dict[str, object]:
    return {plain_name(name): value for name, value in state.items()}


def plain_name(name: str) -> str:
    """Return a parameter's name without the wrappers of ``torch.compile``, FSDP and activation checkpointing."""
    return _WRAPPER_PREFIX.sub("", name)


def name_in_script(name: str) -> str:
    """Return the name of a set-up model's parameter as the script knows it, without Fabric's and DDP's wrappers too."""
    return plain_name(name).removeprefix("_forward_module.").removeprefix("module.")


def _flat_state_dict(module: Module, units: list[FullyShardedDataParallel]) -> dict[str, object] | None:
    """Return a state dict with a :class:`FlatPiece` for each of FSDP's parameters.

    ``None``: the layout is one that only FSDP itself can undo. This makes no collective, so falling back is safe.
    """
    pieces: dict[tuple[int, str], FlatPiece] = {}
    for unit in units:
        if unit._handle is None:
            continue
        if any(extension is not None for extension in unit._handle.flat_param._param_extensions):
            return None
        pieces.update(_pieces_of(unit._handle))

    state: dict[str, object] = {}
    for path, child in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        unflattened: dict[str, object] = {}
        child._save_to_state_dict(unflattened, prefix, keep_vars=True)
        unflattened.pop(f"{prefix}_flat_param", None)
        state.update({prefix + name: piece for (owner, name), piece in pieces.items() if owner == id(child)})
        state.update({name: value for name, value in unflattened.items() if name not in state})
    return _without_wrapper_prefixes(state)


def _pieces_of(handle: FlatParamHandle) -> dict[tuple[int, str], FlatPiece]:
    """Return the parameters in one flat parameter, by the ``id`` of their module and their name in it."""
    flat = handle.flat_param
    if flat.is_cuda:
        torch.cuda.synchronize(flat.device)  # FSDP may still be writing the shard on a stream of its own
    group = handle.process_group if handle.uses_sharded_strategy else None
    shard = getattr(flat, "_local_shard", flat.data).detach()
    parameters = zip(flat._param_infos, flat._shapes, strict=True)
    pieces = {}
    start = 0
    for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask, strict=True):
        if not is_padding:
            info, shape = next(parameters)
            pieces[id(info.module), info.param_name] = FlatPiece(shard, group, handle.device, start, shape)
        start += size
    for shared in flat._shared_param_infos:
        pieces[id(shared.module), shared.param_name] = pieces[id(shared.prim_module), shared.prim_param_name]
    return pieces
