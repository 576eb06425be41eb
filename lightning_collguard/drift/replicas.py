"""Find what an optimizer trains in common with other ranks, and what differs between them by design."""

from __future__ import annotations

import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.compat.patches import Undo, wrap
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.drift.fingerprints import LEARNING_RATE, STEP_COUNT, UpdateRole

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_SETTINGS = {"lr": LEARNING_RATE, "weight_decay": "the weight decay", "momentum": "the momentum"}
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "mixed_precision_hooks")
"""The modules of torch's communication hooks that leave every rank with the same gradients."""


class WatchedDdp:
    """A module's ``DistributedDataParallel``, and the parameters that it was made with. It keeps none of them alive."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.follow(ddp)

    def follow(self, ddp: DistributedDataParallel) -> None:
        """Start afresh, since ``ddp`` has just been put around the module."""
        ignored = {name.lstrip(".") for name in ddp.parameters_to_ignore}
        shared = {name: each for name, each in ddp.module.named_parameters() if name not in ignored}
        self.ddp: Callable[[], Any] = weakref.ref(ddp)
        self.reduced = {id(each) for each in shared.values() if each.requires_grad}
        self.members = process_groups.members(ddp.process_group)
        self.used_no_sync = False
        """``no_sync()`` has been called since the last update."""
        self._module = weakref.ref(ddp.module)
        self._names = list(shared)
        self._updates_locally = False
        """The program has chosen to make an update with unreduced gradients, as local SGD does."""
        self._updates_follow_forward = False
        self._was_used = False
        self._updates = 0

    def parameters(self) -> dict[str, Tensor]:
        """Return the parameters that now have the names of the replicated ones."""
        present = dict(module.named_parameters()) if (module := self._module()) is not None else {}
        return {name: present[name] for name in self._names if name in present}

    def note_update(self, *, forward_is_done: bool) -> None:
        """Notice an update whose last forward pass was kept from syncing. This runs in every step."""
        if (ddp := self.ddp()) is not None:
            unsynced = self.used_no_sync and forward_is_done and not ddp.require_forward_param_sync
            self._updates_locally |= unsynced or not ddp.require_backward_grad_sync
        self.used_no_sync = False
        self._updates_follow_forward = forward_is_done
        self._updates += 1

    def differs_by_design(self) -> bool:
        """Return whether the program lets the replicas part: by local updates, a hook, ``Join``, or unwrapping."""
        if (ddp := self.ddp()) is None:  # dropping a wrapper that was never used is the mistake itself
            return self._was_used or self._updates_locally
        if self._updates_locally or ddp._join_config.enable:
            return True
        return any(
            is_a(state, "PostLocalSGDState") or not str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS)
            for hook, state in ddp._comm_hooks
        )

    def is_bypassed(self) -> bool:
        """Return whether updates follow forward passes that DDP has not seen. It logs those from its second on."""
        if not self._was_used and (ddp := self.ddp()) is not None:
            self._was_used = bool(ddp._get_ddp_logging_data().get("iteration"))
            # Where the forward pass is in the optimizer's closure, only one has run before the second update.
            if self._updates < 2 and getattr(ddp, "_lazy_init_ran", False):
                return False
        return self._updates_follow_forward and not self._was_used


class Models:
    """The models that the strategies of this process have set up."""

    def __init__(self) -> None:
        self._wrappers: weakref.WeakKeyDictionary[Module, WatchedDdp] = weakref.WeakKeyDictionary()
        """Each DDP wrapper, by the module inside it."""
        self._names: dict[int, str] = {}
        """The names of the sharded parameters, by id. ``swap_tensors`` refuses a tensor that has a weak reference."""

    def add(self, model: Module) -> None:
        """Note a model that has just been wrapped or sharded."""
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                if (wrapper := self._wrappers.get(module.module)) is None:
                    self._wrappers[module.module] = WatchedDdp(module)
                elif wrapper.ddp() is not module:
                    wrapper.follow(module)
        self._names.update({id(each): name for name, each in model.named_parameters() if _is_dtensor(each)})

    def listen_to_no_sync(self) -> Undo:
        """Have each wrapper told of calls of its ``no_sync``."""

        def around(original: Callable[..., object], ddp: DistributedDataParallel) -> object:
            if wrapper := self._wrappers.get(ddp.module):
                wrapper.used_no_sync = True
            return original(ddp)

        return wrap(DistributedDataParallel, "no_sync", around)

    def replicas_of(self, optimizer: Any, strategy: object, max_entries: int) -> Replicas | None:
        """Return what ``optimizer`` shares with other ranks, in up to ``max_entries`` parameters, or ``None``."""
        if not isinstance(getattr(optimizer, "param_groups", None), list):
            return None
        if is_a(optimizer, "PostLocalSGDOptimizer") or getattr(strategy, "_model_averager", None) is not None:
            return None
        own = {id(each): each for each in _parameters_of(optimizer)}
        wrappers = [each for each in self._wrappers.values() if own.keys() & map(id, each.parameters().values())]
        if wrappers:
            return DdpReplicas([each for each in wrappers if each.members == wrappers[0].members], own, max_entries)
        if any(map(_is_dtensor, own.values())):
            return MeshReplicas(optimizer, self._names, max_entries)
        return Replicas() if is_a(strategy, "FSDPStrategy", "DeepSpeedStrategy") else None


class Replicas:
    """What one optimizer shares with other ranks. In this class that is only its settings, as under FSDP."""

    def __init__(self) -> None:
        self.identity = ""
        """Tells this optimizer from the rank's others, in the same way on every rank."""
        self.members = list(range(dist.get_world_size()))
        self.part = 0
        """Members that hold the same values have the same number here."""
        self.names: list[str] = []
        self.wrappers: Sequence[WatchedDdp] = ()

    def weights(self, optimizer: Any) -> list[tuple[Tensor | None, UpdateRole]]:
        """Return this rank's tensor for each of ``names``; ``None`` for one that has gone."""
        return []

    def settings(self, optimizer: Any) -> dict[str, Tensor | float]:
        """Return the settings of the groups that hold a shared parameter, by the name that a verdict gives them."""
        is_shared = self._test_of_sharing()
        groups = [group for group in optimizer.param_groups if any(map(is_shared, group["params"]))]
        found: dict[str, object] = {}
        for index, group in enumerate(groups):
            suffix = f" of parameter group {index}" if len(groups) > 1 else ""
            found.update({f"{words}{suffix}": group.get(key) for key, words in _SETTINGS.items()})
        # A rank's share of a flat parameter may be empty, and is then not stepped. ZeRO keeps each state on one rank.
        if groups and self.identity and not hasattr(optimizer, "consolidate_state_dict"):
            state = getattr(optimizer, "state", {}).get(next(filter(is_shared, groups[0]["params"])), {})
            found[STEP_COUNT] = state.get("step", 0)
        return {
            name: value
            for name, value in found.items()
            if isinstance(value, int | float) or (type(value) is Tensor and value.numel() == 1)
        }

    def _test_of_sharing(self) -> Callable[[Tensor], bool]:
        return lambda _: True


class DdpReplicas(Replicas):
    """The parameters that DDP keeps equal, other than those that it was told to ignore."""

    def __init__(self, wrappers: Sequence[WatchedDdp], own: dict[int, Tensor], max_entries: int) -> None:
        super().__init__()
        self.wrappers = wrappers
        self.members = wrappers[0].members
        self.identity = ",".join(name for name, each in self._parameters().items() if id(each) in own)
        self.names = _spread(list(self._parameters()), max_entries)

    def weights(self, optimizer: Any) -> list[tuple[Tensor | None, UpdateRole]]:
        present = self._parameters()
        trained = {id(each) for each in _parameters_of(optimizer) if each.requires_grad}
        reduced = set().union(*(wrapper.reduced for wrapper in self.wrappers))
        roles = {key: UpdateRole.TRAINED if key in reduced else UpdateRole.UNREDUCED for key in trained}
        return [(present.get(name), roles.get(id(present.get(name)), UpdateRole.UNTRAINED)) for name in self.names]

    def _test_of_sharing(self) -> Callable[[Tensor], bool]:
        shared = set(map(id, self._parameters().values()))
        return lambda parameter: id(parameter) in shared

    def _parameters(self) -> dict[str, Tensor]:
        several = len(self.wrappers) > 1
        return {
            f"{name} of module {index}" if several else name: each
            for index, wrapper in enumerate(self.wrappers)
            for name, each in wrapper.parameters().items()
        }


class MeshReplicas(Replicas):
    """The ``DTensor`` parameters that are replicated along some dimension of their mesh, as under HSDP."""

    def __init__(self, optimizer: Any, names: dict[int, str], max_entries: int) -> None:
        super().__init__()
        sharded = {index: each for index, each in enumerate(_parameters_of(optimizer)) if _is_dtensor(each)}
        named = {index: names.get(id(each), f"parameter {index}") for index, each in sharded.items()}
        meshes = {id(each.device_mesh): each.device_mesh for each in sharded.values()}
        self.identity = ",".join(named.values())
        self.members = sorted(max(meshes.values(), key=lambda mesh: mesh.size()).mesh.flatten().tolist())
        self._indices = _spread([index for index, each in sharded.items() if _is_replicated(each)], max_entries)
        self.names = [named[index] for index in self._indices]
        self.part = zlib.crc32(repr([_first_replica(sharded[index]) for index in self._indices]).encode())

    def weights(self, optimizer: Any) -> list[tuple[Tensor | None, UpdateRole]]:
        present = dict(enumerate(_parameters_of(optimizer)))
        chosen = [present.get(index) for index in self._indices]
        roles = [
            UpdateRole.TRAINED if getattr(each, "requires_grad", False) else UpdateRole.UNTRAINED for each in chosen
        ]
        with torch.no_grad():  # otherwise `to_local` adds a node to the autograd graph
            pieces = [each.to_local() if _is_dtensor(each) else None for each in chosen]
        return list(zip(pieces, roles, strict=True))

    def _test_of_sharing(self) -> Callable[[Tensor], bool]:
        return _is_dtensor


def _parameters_of(optimizer: Any) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _spread(items: list[Any], max_entries: int) -> list[Any]:
    """Return ``max_entries`` of ``items`` or fewer, evenly spaced, with the first and the last among them."""
    if len(items) <= max_entries:
        return items
    return [items[index * (len(items) - 1) // (max_entries - 1)] for index in range(max_entries)]


def _is_dtensor(tensor: object) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def _is_replicated(tensor: Any) -> bool:
    return any(each.is_replicate() and tensor.device_mesh.size(dim) > 1 for dim, each in enumerate(tensor.placements))


def _first_replica(tensor: Any) -> int:
    """Return the first of the ranks that hold the same piece of a ``DTensor`` as this one."""
    mesh = tensor.device_mesh
    place = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    return int(mesh.mesh[tuple(0 if placement.is_replicate() else index for placement, index in place)])
