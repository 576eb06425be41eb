"""Looks for NaN and infinite values, so that a ruined state takes the place of no good one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_collguard._internals.compat import shards
from lightning_collguard.guarding.probes.nonfinite import local_values, start_norms
from lightning_collguard.guarding.probes.summaries import Readout, is_readable
from lightning_collguard.recovery.job import Job


def digest(tensors: Sequence[Tensor]) -> str:
    """Return a text that all but surely changes if one of ``tensors`` does. This waits for the device."""
    local = (each if type(each) is Tensor and not each.is_floating_point() else local_values(each) for each in tensors)
    return repr([norms(tensors), [each.detach().sum().item() for each in local if each is not None]])


def norms(values: Sequence[object]) -> list[float]:
    """Return the 2-norm of this rank's part of each value, or 0. This waits for the device, and takes no memory."""
    # A readout takes only what is on a CPU or a CUDA device.
    found = [each if isinstance(each, Tensor) and is_readable(each) else float(each) for each in start_norms(values)]
    return Readout(found).read(wait=True) or []


def nonfinite(values: Sequence[object]) -> Iterator[tuple[int, str]]:
    """Yield the index of each tensor that is not finite, with ``"NaN"`` or ``"infinite"``."""
    for index, norm in enumerate(norms(values)):
        if math.isnan(norm):
            yield index, "NaN"
        elif math.isinf(norm) and _has_infinity(local_values(values[index])):  # or else only the norm has overflowed
            yield index, "infinite"


def _has_infinity(tensor: Tensor | None) -> bool:
    return tensor is not None and any(bound.isinf() for bound in torch.aminmax(tensor.detach()))


def count_nonfinite(tensors: Iterable[Tensor]) -> int:
    """Count the tensors that are not finite. Single numbers are left out, since a best score begins as infinite."""
    return sum(1 for _ in nonfinite([tensor for tensor in tensors if tensor.numel() > 1]))


class TrainedValues:
    """Checks the trained parameters and the optimizers' state. Some are not finite from the start, such as a mask."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._first_seen = dict.fromkeys(self._scan(), -1)
        """The step at which each tensor was first found to hold NaN, or an infinite value."""

    def check(self) -> tuple[str, bool]:
        """Name a tensor that has turned NaN. Also return whether one is newly infinite, which a step may turn NaN."""
        step, found = self._job.step, self._scan()
        ruined = (name for name, kind in found if kind == "NaN" and (name, kind) not in self._first_seen)
        if name := next(ruined, None):
            return f"{name} has values that are not finite", False
        return "", step in [self._first_seen.setdefault(each, step) for each in found]

    def _scan(self) -> list[tuple[str, str]]:
        values = [each for module in self._job.modules() for each in module.parameters() if each.requires_grad]
        owners: list[tuple[str, Tensor]] = [("the parameter", parameter) for parameter in values]
        for optimizer in self._job.optimizers():
            for parameter, state in getattr(optimizer, "state", {}).items():
                for value in state.values() if isinstance(state, dict) else ():
                    values.append(value)
                    owners.append(("the optimizer's state for", parameter))
        if not (found := list(nonfinite(values))):
            return []
        names = {id(each): name for module in self._job.modules() for name, each in module.named_parameters()}
        described = [(*owners[index], kind) for index, kind in found]
        return [(f"{what} {shards.name_in_script(names.get(id(each), '?'))}", kind) for what, each, kind in described]
