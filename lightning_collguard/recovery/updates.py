"""Follows the optimizers' updates, so that another thread can tell which of them the weights have had.

On a GPU the host runs ahead of a collective that hangs, and queues the update behind it. So an event is recorded
before each update, and the host waits for it once the update is queued. That leaves the device no gap, and keeps the
host from going on into steps that would never run.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_collguard.compat import backends
from lightning_collguard.timing import LOCAL_POLL, RecoveryBudget

_LONG_WAIT = 0.25
"""Aborting a collective takes longer than this, so only after such a wait are the backends asked for errors."""

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Reading:
    """Which updates the weights have had."""

    count: int
    queued: Optimizer | None = None
    """One more update of this optimizer is queued behind a collective. Its counters on the host include that one."""
    problem: str | None = None
    """Why the weights cannot be used, as the end of a sentence about the rank."""


class UpdateTracker:
    """Hooks the optimizers. The training thread writes every field, but for the gate."""

    def __init__(self, device: torch.device) -> None:
        self.count = 0
        """The updates that have been done, or that the device will do with no collective before them."""
        self.last_count_of: dict[Optimizer, int] = {}
        self.gate = threading.Event()
        """While it is clear, the training thread stops before its next update or boundary."""
        self.gate.set()
        self._device = device
        self._running: Optimizer | None = None
        self._can_be_queued: dict[Optimizer, bool] = {}
        self._queued_at: float | None = None
        """Since when the host has been waiting for the device to reach the update."""
        self._problem: str | None = None
        self._handles: list[Any] = []
        self._events = (torch.cuda.Event(), torch.cuda.Event()) if device.type == "cuda" else None
        """Before and after the latest update."""

    def follow(self, optimizers: Iterable[Optimizer]) -> None:
        """Hook these optimizers, and no others."""
        for handle in self._handles:
            handle.remove()
        self._handles = []
        self._can_be_queued.clear()
        for optimizer in optimizers:
            # Disabled for torch.compile, which would trace a hook once and then never call it.
            self._handles.append(optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step)))
            self._handles.append(optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)))

    def read(self) -> Reading:
        """Say, on any thread, which updates the weights have had.

        A healthy device gets a moment to catch up. That counts from when the host began to wait for it.
        """
        deadline = (self._queued_at or time.monotonic()) + RecoveryBudget().device
        while (reading := self.read_now()).problem or reading.queued:
            if self._problem or time.monotonic() >= deadline:
                break
            time.sleep(LOCAL_POLL)
        return reading

    def read_now(self) -> Reading:
        count, running = self.count, self._running
        if self._problem:
            return Reading(count, problem=self._problem)
        if running is not None and self._queued_at and self._events and not self._events[0].query():
            return Reading(count, queued=running)
        unfinished = self._events is not None and not self._events[1].query()
        if running is not None or unfinished or count != self.count:
            return Reading(count, problem="was in the middle of an optimizer's update")
        return Reading(count)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
        """A Trainer runs the forward and backward pass in a closure, so there the update begins when that returns."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin(optimizer)
            return None

        def run_then_begin(*arguments: object, **keywords: object) -> object:
            loss = closure(*arguments, **keywords)
            self._begin(optimizer)
            return loss

        wrapped: Callable[..., object] = run_then_begin
        return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": wrapped})

    def _begin(self, optimizer: Optimizer) -> None:
        if self._running is not None:  # LBFGS calls its closure again, and a subclass calls its base's step()
            return
        if self._events is not None and not torch.cuda.is_current_stream_capturing():
            self._events[0].record(torch.cuda.current_stream(self._device))
            if not self._can_be_queued.get(optimizer):
                self._wait_for_device()
        while True:
            self.gate.wait()
            self._running = optimizer
            if self.gate.is_set():  # a rescue that shuts the gate after this sees the update
                return
            self._running = None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._events is not None and not torch.cuda.is_current_stream_capturing():
            self._queued_at = time.monotonic()
            self._wait_for_device()
            self._queued_at = None
            self._events[1].record(torch.cuda.current_stream(self._device))
            if optimizer not in self._can_be_queued:
                self._can_be_queued[optimizer] = _has_only_counters_on_host(optimizer)
        self.count += 1
        self.last_count_of[optimizer] = self.count
        self._running = None

    def _wait_for_device(self) -> None:
        assert self._events is not None
        started = time.monotonic()
        self._events[0].synchronize()
        if time.monotonic() - started > _LONG_WAIT and backends.any_has_failed():
            self._problem = "had updated its weights after a collective was aborted"


def _has_only_counters_on_host(optimizer: Optimizer) -> bool:
    """Whether all that an update changes on the host is each parameter's ``step``, which a rescue can count back."""
    on_device = all(parameter.is_cuda for group in optimizer.param_groups for parameter in group["params"])
    return on_device and all(
        name == "step" or value is None or getattr(value, "is_cuda", False)
        for state in optimizer.state.values()
        for name, value in (state.items() if isinstance(state, dict) else [("", state)])
    )
