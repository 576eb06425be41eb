"""The places in torch and Lightning where a step changes from one kind of work to another."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import Variable

Place = tuple[Any, str]

_COLLECTIVES = (
    "allreduce broadcast barrier allgather _allgather_base "
    "all_gather_single reduce reduce_scatter _reduce_scatter_base "
    "reduce_scatter_single alltoall alltoall_base all_to_all_single gather scatter"
)


def waits(*, on_device: bool) -> Iterator[Place]:
    """The calls in which a thread, or on a device its current stream, waits for other ranks."""
    yield dist.Work, "wait"
    yield dist, "_broadcast_coalesced"  # DDP's buffers
    if functional := sys.modules.get("torch.distributed._functional_collectives"):
        yield functional, "wait_tensor"
    if on_device:  # a synchronous collective runs on the current stream
        yield from ((dist.ProcessGroup, name) for name in _COLLECTIVES.split() if hasattr(dist.ProcessGroup, name))


def stream_wait() -> Place:
    """How FSDP makes the compute stream wait for its collectives. ``wait_stream`` calls this too."""
    return torch.cuda.Stream, "wait_event"


def fetches(strategy: object) -> Iterator[Place]:
    """Where a Trainer fetches from any iterable."""
    if fetchers := sys.modules.get(f"{_package(strategy)}.loops.fetchers"):
        yield fetchers._DataFetcher, "__next__"


def fabric_forward(strategy: object) -> Place:
    return sys.modules[f"{_package(strategy)}.wrappers"]._FabricModule, "forward"


def fabric_backward(strategy: object) -> Place:
    """Not the strategy's ``backward``: Fabric behaves differently when that is overridden."""
    return sys.modules[f"{_package(strategy)}.fabric"].Fabric, "backward"


def after_own_backward(loss: object, callback: Callable[[], None]) -> Any:
    """Call ``callback`` when this rank's gradients are done, before DDP or FSDP wait for the other ranks'.

    Returns a handle to remove, or ``None``.
    """
    dynamo = sys.modules.get("torch._dynamo.compiled_autograd")
    if (
        not isinstance(loss, torch.Tensor)
        or loss.grad_fn is None
        or getattr(dynamo, "compiled_autograd_enabled", False)
    ):
        return None
    # The engine runs final callbacks in the order in which they were queued, and the loss's node comes first.
    return loss.grad_fn.register_prehook(lambda _: Variable._execution_engine.queue_callback(callback))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _package(strategy: object) -> str:
    base = next(cls for cls in type(strategy).__mro__ if cls.__module__.endswith(".strategies.strategy"))
    return base.__module__.removesuffix(".strategies.strategy")
