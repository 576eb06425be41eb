"""Carries the order of DDP's gradients from one attempt to the next, which makes a resume exact to the last bit.

DDP lays its buckets out anew after its first backward pass, in the order in which the gradients came. With three or
more ranks the layout decides the order of each sum, and so its last bit. A resumed job has a first pass again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch.nn import Embedding, EmbeddingBag, Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.recovery.job import Job, Ranks

_WARNING = "cannot read DDP's buckets, so a resumed run's weights may differ in their last bits"


class GradientOrder:
    """Knows the order for each DDP model of a job. Two ranks need none: their sum is the same either way round."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._orders: list[list[int]] = []
        self._job = job
        self._ranks = ranks
        self._first_step: int | None = None
        """The step at which this attempt began, until the order has been read."""

    def begin(self, saved: list[list[int]]) -> None:
        """Replay the orders of the checkpoint that has been loaded. Every rank must call this."""
        if self._ranks.size < 3:
            return
        self._orders, self._first_step = saved, self._job.step
        if not saved:
            return
        models, can_replay = _ddp_models(self._job.modules()), [False] * len(saved)
        if len(models) == len(saved):
            with warn_on_error(_WARNING):
                can_replay = list(map(_can_replay, models, saved))
        for index, answers in enumerate(zip(*self._ranks.gather(can_replay), strict=True)):
            if all(answers):
                _replay(models[index], saved[index])

    def read(self) -> list[list[int]]:
        """Return the orders for a manifest. They are read from DDP once, after the first step."""
        if self._first_step is not None and self._job.step != self._first_step:
            self._first_step = None
            with warn_on_error(_WARNING):
                self._orders = list(map(_read_order, _ddp_models(self._job.modules())))
        return self._orders


def _ddp_models(modules: Iterable[Module]) -> list[DistributedDataParallel]:
    """Return the DDP wrappers in ``modules``."""
    return [child for module in modules for child in module.modules() if isinstance(child, DistributedDataParallel)]


def _read_order(ddp: DistributedDataParallel) -> list[int]:
    """Return the indices of the parameters in the order of the last backward pass. It waits for the device."""
    assert ddp.logger is not None
    ddp.logger.set_runtime_stats_and_log()
    indices = ddp._get_ddp_logging_data().get("prev_iteration_grad_ready_order_indices", "")  # type: ignore[no-untyped-call]
    return [int(index) for index in indices.replace(",", " ").split()]


def _can_replay(ddp: DistributedDataParallel, order: Sequence[int]) -> bool:
    """Whether :func:`_replay` would set the layout, and nothing but DDP would see its gradients."""
    parameters = _parameters(ddp)
    has_hooks = ddp._comm_hooks or any(each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters)
    is_special = ddp.find_unused_parameters or ddp.static_graph or ddp._use_python_reducer or ddp.mixed_precision
    is_sparse = any(isinstance(child, Embedding | EmbeddingBag) and child.sparse for child in ddp.modules())
    is_new = not ddp._has_rebuilt_buckets and all(parameter.grad is None for parameter in parameters)
    fits = sorted(order) == list(range(len(parameters))) and not ddp._delay_all_reduce_params
    return bool(order) and is_new and fits and not (has_hooks or is_special or is_sparse)


def _replay(ddp: DistributedDataParallel, order: Sequence[int]) -> None:
    """Give DDP a first backward pass of zeros, in ``order``. This is a collective."""
    parameters = _parameters(ddp)
    ddp.reducer.prepare_for_backward([])
    for index in order:
        torch.autograd.backward(parameters[index], torch.zeros_like(parameters[index]))
    for parameter in parameters:
        parameter.grad = None


def _parameters(ddp: DistributedDataParallel) -> list[Parameter]:
    return [parameter for parameter in ddp._module_parameters if parameter.requires_grad]
