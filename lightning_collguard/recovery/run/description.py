"""Describes a run as named texts, and says how two descriptions differ."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import numbers
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import Subset, SubsetRandomSampler

from lightning_collguard._internals.utils import locations
from lightning_collguard.resume.loaders import lightning_wrappers

Description = dict[str, str]

DEVICES = "number of devices"
SEED = "seed"
ORDER = "choice of samples"
CONTENT = "content"

_MAY_DIFFER = re.compile(
    r"(^|[._])("
    r"((max|min|num|n|nb|total|train|training)_)+(epochs?|steps?|iters?|iterations|time|tokens)|epochs|"
    r"devices?|gpus?|nodes|world_size|rank_?id|(local|global|node)_rank|accelerator|port|"
    r"api_?key|secret|password|(access|api|auth|hf|hub)_token|"
    r"workers|pin_memory|prefetch_factor|resume|"
    r"\w*(dir|dirs|directory|folder|path|paths|root|file)"
    r")$|^(trainer\.)?steps$"
)
"""Hyper-parameters for a run's length, its devices, its workers and its paths, and credentials. None is stored."""
_SCALES_WITH_DEVICES = re.compile(r"^(optimizer|loader|limit_train)|batch_?size|accum")
_HOW_NOT_WHAT = ("params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr")
_SCHEDULER_SETTINGS = ("gamma", "factor", "patience", "power", "eta_min")
_SAMPLED_VALUES = 256
_MAX_DEPTH = 6
_MAX_LISTED = 12


def of_process(devices: int) -> Description:
    seed = torch.initial_seed()  # one that nobody has set has 64 random bits
    return {DEVICES: str(devices), **({SEED: str(seed)} if seed < 2**32 else {})}


def of_model(label: str, model: Module) -> Description:
    """Describe the model's class, its parameters' shapes, and the settings of the layers that are torch's own."""
    shapes = {
        f"shape of {label}.{_unwrapped(name)}": str(list(parameter.shape))
        for name, parameter in model.named_parameters()
        if not torch.nn.parameter.is_lazy(parameter) and not _is_flattened(parameter)
    }
    layers = {
        f"layer {label}.{_unwrapped(name)}": f"{type(layer).__name__}({layer.extra_repr()})"
        for name, layer in model.named_modules()
        if type(layer).__module__.startswith(("torch.nn.modules.activation", "torch.nn.modules.dropout"))
    }
    return {f"class of {label}": type(model).__name__.removeprefix("FSDP"), **shapes, **layers}


def of_hyperparameters(label: str, values: object) -> Description:
    return {f"{label} {name}": text for name, text in _flattened(values, "", 0) if not _MAY_DIFFER.search(name.lower())}


def of_optimizers(
    optimizers: Sequence[Optimizer], groups_of: Callable[[Optimizer], Sequence[Mapping[str, Any]]]
) -> Description:
    """Describe optimizers that have made no step. A scheduler may have set the rate already, from the run's length."""
    described = {}
    for index, optimizer in enumerate(optimizers):
        label = f"optimizer {index}" if index else "optimizer"
        described[f"{label} class"] = type(optimizer).__name__
        for number, group in enumerate(groups_of(optimizer)):
            settings = {name: value for name, value in group.items() if name not in _HOW_NOT_WHAT}
            settings["lr"] = group.get("initial_lr", group.get("lr"))
            prefix = f"{label} group {number}" if number else label
            described.update({f"{prefix} {name}": text for name, text in _flattened(settings, "", 0)})
    return described


def of_schedulers(schedulers: Iterable[object]) -> Description:
    """Describe each scheduler by its class, and by those settings that do not follow from the run's length."""
    described = {}
    for index, scheduler in enumerate(schedulers):
        settings = {name: value for name, value in vars(scheduler).items() if name in _SCHEDULER_SETTINGS}
        texts = ", ".join(f"{name}={text}" for name, text in _flattened(settings, "", 0))
        described[f"optimizer's scheduler {index}"] = f"{type(scheduler).__name__}({texts})"
    return described


def of_loaders(loaders: Iterable[Any]) -> Description:
    """Describe each loader's data, as far as that shows without loading a sample."""
    described = {}
    for index, wrapped in enumerate(loaders):
        label, loader = f"loader {index}" if index else "loader", lightning_wrappers.inside_fabric(wrapped)
        dataset: Any = getattr(loader, "dataset", loader)
        if size := getattr(loader, "batch_size", None) or getattr(
            getattr(loader, "batch_sampler", None), "batch_size", 0
        ):
            described[f"{label} batch size"] = str(size)
        with suppress(Exception):  # it may have no length, or hold anything
            described[f"{label} data length"] = str(len(dataset))
            sampler: Any = getattr(loader, "sampler", None)
            sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)  # inside Lightning's wrapper
            indices = [each.indices for each in (dataset, sampler) if isinstance(each, Subset | SubsetRandomSampler)]
            held = [dataset, *vars_of(dataset).get("tensors", ()), *vars_of(dataset).values()]
            arrays = [each for each in held if _is_plain_array(each) and len(each) == len(dataset)]
            described.update(
                {f"{label} {name}": _digest(own) for name, own in ((ORDER, indices), (CONTENT, arrays)) if own}
            )
    return described


def differences(recorded: Description, now: Description, *, ignored: Iterable[str] = ()) -> list[str]:
    """Say how ``now`` differs from ``recorded``, apart from names that end in one of ``ignored``."""
    is_rescaled = recorded.get(DEVICES) != now.get(DEVICES)
    found = []
    for name in {**recorded, **now}:
        before, after = recorded.get(name), now.get(name)
        if before == after or name.endswith((DEVICES, *ignored)) or (is_rescaled and _SCALES_WITH_DEVICES.search(name)):
            continue
        if name.endswith((ORDER, CONTENT)):
            found += [f"{name} is not the same"] if before and after else []
        elif not (_is_path(before) and _is_path(after)) and not (
            name.startswith("shape") and None in (before, after) and is_rescaled
        ):
            found.append(f"{name} was {before or 'not set'}, and is {after or 'not set'}")
    return found


def listed(found: Sequence[str]) -> str:
    lines = [*found[:_MAX_LISTED], *([f"and {len(found) - _MAX_LISTED:,} more"] if found[_MAX_LISTED:] else [])]
    return "".join(f"\n  - {line}" for line in lines)


def vars_of(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


_PATH = "a path"


def _is_path(text: str | None) -> bool:
    return text in (_PATH, "None", None)


def _flattened(value: Any, name: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield each setting in ``value``, as text that is the same in every process. Of an object, that is its class."""
    if isinstance(value, functools.partial):
        value = {"function": value.func, **value.keywords}
    elif isinstance(value, argparse.Namespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        value = vars_of(value)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key in value:
            with suppress(Exception):  # OmegaConf raises for a value that is missing, or cannot be resolved
                yield from _flattened(value[key], f"{name}.{key}" if name else str(key), depth + 1)
    elif isinstance(value, Sequence) and not isinstance(value, str | bytes) and depth < _MAX_DEPTH:
        texts = [text for item in value[:_SAMPLED_VALUES] for _, text in _flattened(item, "", depth + 1)]
        yield name, _PATH if set(texts) == {_PATH} else _shortened(f"[{', '.join(texts)}]")
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and _looks_like_path(value)):
        yield name, _PATH
    elif value is None or isinstance(value, numbers.Number | str | enum.Enum | torch.dtype):
        yield name, _shortened(repr(value) if isinstance(value, str) else str(value))
    elif isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0:
        yield name, str(value.item())
    else:
        yield name, str(getattr(value, "__name__", type(value).__name__))


def _looks_like_path(text: str) -> bool:
    return (
        text.startswith(("/", "./", "../", "~")) or locations.is_remote(text) or ("/" in text and os.path.exists(text))
    )


def _shortened(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:60]}... ({zlib.crc32(text.encode(errors='replace')):08x})"


def _is_plain_array(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.ndim > 0 and value.layout is torch.strided and not value.is_nested
    return isinstance(value, np.ndarray) and value.ndim > 0 and not value.dtype.hasobject


def _digest(arrays: Sequence[Any]) -> str:
    total = 0
    for array in arrays:
        rows = array[:: max(len(array) // _SAMPLED_VALUES, 1)]
        if isinstance(rows, torch.Tensor | np.ndarray):
            rows = rows[(slice(None), *(slice(size // 2, size // 2 + 2) for size in rows.shape[1:]))].tolist()
        total = zlib.crc32(repr(list(rows)).encode(), total)
    return f"{total:08x}"


def _unwrapped(name: str) -> str:
    return re.sub(r"(_forward_module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.", "", name)


def _is_flattened(parameter: torch.Tensor) -> bool:
    """Whether FSDP has made it a piece of a flat tensor, whose shape depends on the number of ranks."""
    return bool(getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False))
