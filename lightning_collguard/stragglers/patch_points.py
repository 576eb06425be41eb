"""The functions of torch and Lightning that step timing wraps: where a step moves from one section to another."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd import Variable

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_COLLECTIVE_METHODS = (
    "allreduce",
    "broadcast",
    "barrier",
    "allgather",
    "_allgather_base",
    "all_gather_single",
    "reduce",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_single",
    "alltoall",
    "alltoall_base",
    "all_to_all_single",
    "gather",
    "scatter",
)
"""Methods of ``ProcessGroup``. No release of torch has all of them."""


class PatchPoint(NamedTuple):
    """A function, as the attribute ``name`` of a class or module."""

    owner: object
    name: str


def waits(*, on_device: bool) -> Iterator[PatchPoint]:
    """Yield the calls in which a thread, or ``on_device`` its current CUDA stream, waits for other ranks."""
    yield PatchPoint(dist.Work, "wait")
    yield PatchPoint(dist, "_broadcast_coalesced")  # DDP's buffers
    if functional := sys.modules.get("torch.distributed._functional_collectives"):
        yield PatchPoint(functional, "wait_tensor")
    if on_device:  # a synchronous collective runs on the current stream
        for name in _COLLECTIVE_METHODS:
            if hasattr(dist.ProcessGroup, name):
                yield PatchPoint(dist.ProcessGroup, name)


def stream_wait() -> PatchPoint:
    """Return the call with which FSDP makes the compute stream wait for a collective. ``wait_stream`` uses it too."""
    return PatchPoint(torch.cuda.Stream, "wait_event")


def fetches(strategy: object) -> Iterator[PatchPoint]:
    """Yield the call with which the Trainer of this ``strategy`` fetches a batch from any kind of iterable."""
    if fetchers := sys.modules.get(f"{_package_of(strategy)}.loops.fetchers"):
        yield PatchPoint(fetchers._DataFetcher, "__next__")


def fabric_forward(strategy: object) -> PatchPoint:
    """Return the forward pass of every module that Fabric has set up."""
    return PatchPoint(sys.modules[f"{_package_of(strategy)}.wrappers"]._FabricModule, "forward")


def fabric_backward(strategy: object) -> PatchPoint:
    """Return ``Fabric.backward``. The strategy's would not do: Fabric behaves differently when that is overridden."""
    return PatchPoint(sys.modules[f"{_package_of(strategy)}.fabric"].Fabric, "backward")


def after_own_backward(loss: object, callback: Callable[[], object]) -> RemovableHandle | None:
    """Call ``callback`` when this rank's gradients are done, before DDP or FSDP wait for the other ranks'.

    Returns the hook's handle, or ``None`` if ``loss`` has no graph or compiled autograd would trace the hook.
    """
    if not isinstance(loss, torch.Tensor) or loss.grad_fn is None:
        return None
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        return None
    # The engine runs final callbacks in the order in which they were queued, and the loss's node comes first.
    return loss.grad_fn.register_prehook(lambda _: Variable._execution_engine.queue_callback(callback))  # type: ignore[arg-type]


def in_backward() -> bool:
    """Whether the calling thread is running a backward pass, as autograd's device threads do."""
    return bool(torch._C._current_graph_task_id() != -1)


def _package_of(strategy: object) -> str:
    """Return the Lightning package that defines the strategy's base class, such as ``lightning.fabric``."""
    base = next(cls for cls in type(strategy).__mro__ if cls.__module__.endswith(".strategies.strategy"))
    return base.__module__.removesuffix(".strategies.strategy")
