"""Saves and restores what modules leave out of ``state_dict()``, such as metrics, train modes and frozen parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import prune

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard.resume.plain_values import copy_of, on_device, size_of

_COUNTS = ("_update_count", "_num_vals_seen")
"""What torchmetrics keeps beside a metric's declared states."""

Switches = dict[str, Any]
"""Holds, by name, each parameter's ``requires_grad``, each module's mode, and the numbers in torch's own layers."""


def size_limit() -> int:
    """Return how many bytes one rank's metrics may take, or its attributes. Rank 0 collects those of all ranks."""
    ranks = torch.distributed.get_world_size() if process_groups.initialized() else 1
    return min(32 * 2**20, 256 * 2**20 // ranks)


def metric_states(roots: Mapping[str, Module]) -> dict[str, Any]:
    """Return a copy of this rank's state of each torchmetrics ``Metric``; ``None`` for one that is over the limit."""
    states: dict[str, Any] = {}
    room = size_limit()
    for path, metric in _metrics(roots):
        values = {name: getattr(metric, name) for name in (*metric._defaults, *_COUNTS) if hasattr(metric, name)}
        size = size_of(values)
        states[path] = copy_of(values) if size <= room else None
        room -= int(size) if size <= room else 0
    return states


def restore_metrics(roots: Mapping[str, Module], states: Mapping[str, Any]) -> list[str]:
    """Put back the result of :func:`metric_states`, and return the names of the metrics that it lacks."""
    for path, metric in _metrics(roots):
        if values := states.get(path):
            for name in values.keys() & {*metric._defaults, *_COUNTS}:
                setattr(metric, name, on_device(values[name], metric.device))
            metric._computed = None
    return [path for path, values in states.items() if values is None]


def switches(roots: Mapping[str, Module]) -> Switches:
    return {key: getattr(owner, name) for key, owner, name in _switches(roots)}


def set_switches(roots: Mapping[str, Module], values: Switches) -> None:
    for key, owner, name in _switches(roots):
        if key in values and getattr(owner, name) != values[key]:
            setattr(owner, name, values[key])


def pruned_tensors(roots: Mapping[str, Module]) -> list[str]:
    """Return the paths of the tensors that ``torch.nn.utils.prune`` masks."""
    return [
        f"{path}.{hook._tensor_name}"
        for path, module in _modules(roots)
        for hook in module._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    ]


def prune_again(roots: Mapping[str, Module], paths: list[str]) -> None:
    """Mask the zeros in those tensors. ``ModelPruning`` saves each as a plain parameter, in which they would regrow."""
    modules = dict(_modules(roots)) if paths else {}
    for path, _, name in (each.rpartition(".") for each in paths):
        if path in modules and isinstance(weight := modules[path]._parameters.get(name), Tensor):
            prune.custom_from_mask(modules[path], name, weight != 0)  # type: ignore[no-untyped-call]


def _modules(roots: Mapping[str, Module]) -> Iterator[tuple[str, Module]]:
    for prefix, root in roots.items():
        yield from root.named_modules(prefix=prefix)


def _metrics(roots: Mapping[str, Module]) -> Iterator[tuple[str, Any]]:
    return (
        (path, module) for path, module in _modules(roots) if "_defaults" in vars(module) and is_a(module, "Metric")
    )


def _switches(roots: Mapping[str, Module]) -> Iterator[tuple[str, object, str]]:
    for path, module in _modules(roots):
        yield f"{path}.training", module, "training"
        for name, parameter in module._parameters.items():
            if isinstance(parameter, torch.Tensor):
                yield f"{path}.{name}.requires_grad", parameter, "requires_grad"
        if type(module).__module__.startswith("torch.nn."):
            for name, value in vars(module).items():
                if (value is None or type(value) is float) and not name.startswith("_"):
                    yield f"{path}.{name}", module, name
