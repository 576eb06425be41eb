"""Sees backward passes and updates in a loop that makes them by hand: one with Fabric, or manual optimization."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_collguard._internals.compat import strategies
from lightning_collguard._internals.compat.patches import wrap
from lightning_collguard.recovery.job import Job
from lightning_collguard.recovery.snapshots import finite


class UpdateWatcher:
    """Counts updates: any optimizer's ``step()``, even inside a wrapper such as SAM, and one that a scaler skips.

    Until it has seen one of those, it also compares the weights after each backward pass, which waits for the device.

    Args:
        job: The loop.
        scalers: Objects among which are the loop's gradient scalers.
    """

    def __init__(self, job: Job, scalers: Iterable[object]) -> None:
        self.on_backward: Callable[[], None] = lambda: None
        self.on_update: Callable[[], None] = lambda: None
        self.on_step: Callable[[Optimizer], None] = lambda _: None
        self.updates_so_far = 0
        """The number of updates, as of the last :meth:`count` or the last ``step()``."""
        self.is_after_update = False
        """No backward pass has begun since the last update."""
        self.thread = threading.get_ident()
        """The one that makes the updates."""
        self._job = job
        self.backward_passes = 0
        self._stepped_at: dict[Optimizer, int] = {}
        """The number of backward passes that had begun by each optimizer's last update in this step."""
        self._scalers = strategies.ScalerUpdates(scalers)
        self._weights: list[float] | None = self._norms()
        self._compared_at = 0
        self._undo = ExitStack()
        # Disabled for torch.compile, which would trace the hook once and then never call it.
        self._undo.enter_context(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)))
        self._undo.callback(wrap(torch.autograd, "backward", self._around_backward))

    def close(self) -> None:
        self._undo.close()

    def count(self) -> int:
        """Return how many updates there have been."""
        if threading.get_ident() != self.thread:
            return self.updates_so_far
        if self._scalers.take_update():
            self._weights = None
            self._stepped_at.update(dict.fromkeys(self._job.optimizers(), self.backward_passes))
            self.note_update()
        elif self._weights is not None and self._compared_at != self.backward_passes:
            self._compared_at = self.backward_passes
            before, self._weights = self._weights, self._norms()
            if repr(before) != repr(self._weights):  # as text, in which NaN equals NaN
                self.note_update()
        return self.updates_so_far

    def note_update(self) -> None:
        self.updates_so_far += 1
        self.is_after_update = True
        self.on_update()

    def begin_step(self) -> None:
        """Forget which optimizers have made an update. Call this after a safe point, and any save there."""
        self._stepped_at.clear()

    def pending_gradients(self) -> tuple[dict[int, Tensor], bool]:
        """Return the gradients that a later update may use, by their places in :func:`optimized_parameters`.

        Also return whether that is likely: some belong to an optimizer that has made no update in this step.
        """
        updated_at = {id(parameter): at for each, at in self._stepped_at.items() for parameter in _parameters(each)}
        pending, is_likely = {}, False
        for index, parameter in enumerate(optimized_parameters(self._job)):
            if parameter.grad is not None and updated_at.get(id(parameter)) != self.backward_passes:
                pending[index] = parameter.grad
                is_likely |= id(parameter) not in updated_at and self._weights is None
        return pending, is_likely

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self.thread = threading.get_ident()
        self._weights = None
        self._stepped_at[optimizer] = self.backward_passes
        if len(self._stepped_at) > 64:  # a loop without safe points may make an optimizer for each batch
            del self._stepped_at[next(iter(self._stepped_at))]
        self.on_step(optimizer)
        self.note_update()

    def _around_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._scalers.take_update():
            self.note_update()
        self.backward_passes += 1
        self.is_after_update = False
        self.on_backward()
        backward(*args, **kwargs)

    def _norms(self) -> list[float]:
        return finite.norms([each for module in self._job.modules() for each in module.parameters()])


def optimized_parameters(job: Job) -> list[Tensor]:
    """Return the parameters of the job's optimizers, or else of its modules, in an order that a restart keeps."""
    optimized = [parameter for optimizer in job.optimizers() for parameter in _parameters(optimizer)]
    return optimized or [parameter for module in job.modules() for parameter in module.parameters()]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
