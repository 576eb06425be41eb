"""Wrap torch and Lightning, to tell the :class:`StepTimer` when a step moves from one section to another.

None of them changes what runs, or in which order. They run in every step, so each first checks whether it is sampled.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch.autograd import Variable
from torch.compiler import is_compiling, is_dynamo_compiling

from lightning_collguard._internals.compat.patches import Undo, wrap
from lightning_collguard.stragglers.step_timer import Section, StepTimer

if TYPE_CHECKING:
    from lightning.fabric.strategies import Strategy
    from torch.utils.hooks import RemovableHandle

P = ParamSpec("P")
T = TypeVar("T")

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


def install(timer: StepTimer, strategy: object) -> Undo:
    """Patch torch and Lightning to time the steps of a Trainer's or Fabric's ``strategy``. Return the undo.

    If a function to be wrapped has moved, this raises and leaves nothing patched: with one kind of wait unseen, a rank
    that only waits would look slow.
    """
    device = cast("Strategy", strategy).root_device
    timer.device = device if device.type == "cuda" else None
    with ExitStack() as stack:

        def patch(owner: object, name: str, hook: Callable[..., object], *arguments: object) -> None:
            stack.callback(wrap(owner, name, partial(hook, timer, *arguments)))

        patch(dist.Work, "wait", _wait)
        patch(dist, "_broadcast_coalesced", _wait)  # DDP's buffers
        if functional := sys.modules.get("torch.distributed._functional_collectives"):
            patch(functional, "wait_tensor", _wait)
        if timer.device is not None:
            for name in _COLLECTIVE_METHODS:  # a synchronous collective runs on the current stream
                if hasattr(dist.ProcessGroup, name):
                    patch(dist.ProcessGroup, name, _wait)
            # FSDP makes the compute stream wait for a collective with this call. `wait_stream` uses it too.
            patch(torch.cuda.Stream, "wait_event", _stream_wait)
        package = _package_of(strategy)
        if hasattr(strategy, "lightning_module"):  # a Trainer's strategy, which times its own compute
            # The profiler hears of each fetch too, but a Trainer has only one profiler, and that is the user's.
            if fetchers := sys.modules.get(f"{package}.loops.fetchers"):
                patch(fetchers._DataFetcher, "__next__", during, Section.DATA)
        else:
            # A forward hook would be copied and pickled with the user's model, and a global one slows every module.
            patch(sys.modules[f"{package}.wrappers"]._FabricModule, "forward", _fabric_forward)
            # The strategy's `backward` would not do: Fabric behaves differently when that is overridden.
            patch(sys.modules[f"{package}.fabric"].Fabric, "backward", _fabric_backward)
        gc.callbacks.append(timer.on_gc)
        stack.callback(gc.callbacks.remove, timer.on_gc)
        timer.hooks_installed = True
        return stack.pop_all().close


def during(timer: StepTimer, section: Section, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call ``work``, and count its time as ``section``."""
    if not timer.measuring:
        return work(*args, **kwargs)
    previous = timer.switch(section)
    try:
        return work(*args, **kwargs)
    finally:
        timer.switch(previous)


def computing(timer: StepTimer, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a training step or an optimizer step, and count its time as compute."""
    was_in_step = timer.in_step
    timer.in_step = True
    try:
        return during(timer, Section.COMPUTE, work, *args, **kwargs)
    finally:
        timer.in_step = was_in_step


def backward(
    timer: StepTimer, loss: object, then: Section, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call the backward pass of a sampled step, and go on in the section ``then``.

    It counts as compute until this rank's own gradients are done, and from there as waiting for the other ranks'.
    """
    handle = _after_own_backward(loss, partial(timer.switch, Section.WAIT))
    timer.switch(Section.COMPUTE)
    try:
        return work(*args, **kwargs)
    finally:
        timer.switch(then)
        if handle is not None:
            handle.remove()


def _wait(timer: StepTimer, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Count a wait for a collective, if it holds up the step."""
    if is_compiling() or not timer.measuring or not _on_step_thread(timer):
        return work(*args, **kwargs)
    if timer.stream is not None and torch.cuda.current_stream() != timer.stream:
        return work(*args, **kwargs)  # only a side stream waits
    return during(timer, Section.WAIT, work, *args, **kwargs)


def _stream_wait(
    timer: StepTimer,
    work: Callable[Concatenate[torch.cuda.Stream, P], T],
    stream: torch.cuda.Stream,
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Count the compute stream's wait for another stream."""
    if is_compiling() or timer.stream is None or stream != timer.stream or not _on_step_thread(timer):
        return work(stream, *args, **kwargs)
    # During a fetch, the other stream is copying the batch. At any other time it runs a collective.
    section = Section.WAIT if timer.section >= Section.COMPUTE else Section.DATA
    return during(timer, section, work, stream, *args, **kwargs)


def _on_step_thread(timer: StepTimer) -> bool:
    """Return whether the caller is the training thread, or an autograd thread that the training thread waits for."""
    return get_ident() == timer.thread or torch._C._current_graph_task_id() != -1


def _fabric_forward(timer: StepTimer, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Start the compute section. It goes on through the loss, up to the end of the backward pass or the next fetch."""
    if not is_dynamo_compiling() and (timer.measuring or timer.awaiting_step) and get_ident() == timer.thread:
        timer.resume()
        if timer.section == Section.HOST:
            timer.switch(Section.COMPUTE)
    return work(*args, **kwargs)


def _fabric_backward(timer: StepTimer, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Time ``Fabric.backward(self, tensor, ...)``."""
    if is_dynamo_compiling() or not timer.measuring or get_ident() != timer.thread:
        return work(*args, **kwargs)
    loss = args[1] if len(args) > 1 else kwargs.get("tensor")
    return backward(timer, loss, Section.HOST, work, *args, **kwargs)


def _after_own_backward(loss: object, callback: Callable[[], object]) -> RemovableHandle | None:
    """Call ``callback`` when this rank's gradients are done, before DDP or FSDP wait for the other ranks'.

    Returns the hook's handle, or ``None`` if ``loss`` has no graph or compiled autograd would trace the hook.
    """
    if not isinstance(loss, torch.Tensor) or loss.grad_fn is None:
        return None
    if getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False):
        return None
    # The engine runs final callbacks in the order in which they were queued, and the loss's node comes first.
    return loss.grad_fn.register_prehook(lambda _: Variable._execution_engine.queue_callback(callback))  # type: ignore[arg-type]


def _package_of(strategy: object) -> str:
    """Return the Lightning package that defines the strategy's base class, such as ``lightning.fabric``."""
    base = next(cls for cls in type(strategy).__mro__ if cls.__module__.endswith(".strategies.strategy"))
    return base.__module__.removesuffix(".strategies.strategy")
