"""Lets a resumed DDP model sum its gradients in the order of the run before it.

DDP lays its buckets out anew after its first backward pass, in the order in which the gradients came. With three or
more ranks the layout decides the order of each sum, and so its last bit. A resumed job has a first pass again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch.nn import Embedding, EmbeddingBag, Module, Parameter
from torch.nn.parallel import DistributedDataParallel


def find(modules: Iterable[Module]) -> list[DistributedDataParallel]:
    """Return the DDP wrappers in ``modules``."""
    return [child for module in modules for child in module.modules() if isinstance(child, DistributedDataParallel)]


def gradient_order(ddp: DistributedDataParallel) -> list[int]:
    """Return the indices of the parameters in the order of the last backward pass. It waits for the device."""
    assert ddp.logger is not None
    ddp.logger.set_runtime_stats_and_log()
    indices = ddp._get_ddp_logging_data().get("prev_iteration_grad_ready_order_indices", "")  # type: ignore[no-untyped-call]
    return [int(index) for index in indices.replace(",", " ").split()]


def can_replay(ddp: DistributedDataParallel, order: Sequence[int]) -> bool:
    """Whether :func:`replay` would set the layout, and nothing but DDP would see its gradients."""
    parameters = _parameters(ddp)
    has_hooks = ddp._comm_hooks or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters)
    is_special = ddp.find_unused_parameters or ddp.static_graph or ddp._use_python_reducer or ddp.mixed_precision
    is_sparse = any(isinstance(child, Embedding | EmbeddingBag) and child.sparse for child in ddp.modules())
    is_new = not ddp._has_rebuilt_buckets and all(parameter.grad is None for parameter in parameters)
    fits = sorted(order) == list(range(len(parameters))) and not ddp._delay_all_reduce_params
    return bool(order) and is_new and fits and not (has_hooks or is_special or is_sparse)


def replay(ddp: DistributedDataParallel, order: Sequence[int]) -> None:
    """Give DDP a first backward pass of zeros, in ``order``. This is a collective."""
    parameters = _parameters(ddp)
    ddp.reducer.prepare_for_backward([])
    for index in order:
        torch.autograd.backward(parameters[index], torch.zeros_like(parameters[index]))
    for parameter in parameters:
        parameter.grad = None


def _parameters(ddp: DistributedDataParallel) -> list[Parameter]:
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
