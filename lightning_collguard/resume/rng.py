"""Everything that decides a loader's order: the global generators, the loader's own, and its epoch counters."""

from __future__ import annotations

import random
import re
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from lightning_collguard.resume.serialization import pack
from lightning_collguard.utils.classes import is_a

RngStates = dict[str, Any]
"""States by the path at which each source was found."""

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_EPOCH = re.compile(r"_?(cur(rent)?_)?epoch(_idx|_index|_num|_count|_counter)?")
_OUTSIDE = frozenset({"Trainer", "Fabric", "LightningModule", "LightningDataModule", "_BaseDataLoaderIter"})
_DEPTH, _WIDTH, _MOST = 5, 16, 1000


class RngSources:
    """The global generators, and whatever is found among the attributes of ``roots``."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots
        self._found: dict[str, tuple[Any, Any]] = {}
        self.search()

    def search(self) -> None:
        """Look again: ``__iter__`` often makes a generator."""
        self._found = dict(_walk(self._roots))

    def torch_generators(self) -> list[torch.Generator]:
        return [value for holder, key in self._found.values() if isinstance(value := holder[key], torch.Generator)]

    def own(self) -> RngStates:
        states = {}
        for path, (holder, key) in self._found.items():
            with suppress(LookupError, NotImplementedError):  # it has gone, or is a SystemRandom
                states[path] = _state(holder[key])
        return states

    def capture(self) -> RngStates:
        return {**capture_global(), **self.own()}

    def restore(self, draws: RngStates | None) -> None:
        """RngSources that have gone, or changed their type, are left alone."""
        if draws:
            restore_global(draws)
            self.search()
            for path in draws.keys() & self._found.keys():
                with suppress(TypeError, ValueError, RuntimeError, LookupError):
                    _set_state(*self._found[path], draws[path])

    def draws_in(self, work: Callable[[], Any]) -> tuple[Any, bool]:
        """``work()``, and whether it moved any source."""
        before = pack(self.capture())
        return work(), pack(self.capture()) != before


def capture_global(device: torch.device | None = None) -> RngStates:
    """Reading a device's generator does not wait for the device."""
    draws = {"torch": _state(torch.default_generator), "python": random.getstate(), "numpy": np.random.get_state(False)}
    if device is not None and device.type in ("cuda", "mps", "xpu"):
        draws[device.type] = getattr(torch, device.type).get_rng_state(device).numpy().tobytes()
    return draws


def restore_global(draws: RngStates, device: torch.device | None = None) -> None:
    if "torch" in draws:
        torch.set_rng_state(_tensor(draws["torch"]))
        random.setstate(draws["python"])
        np.random.set_state(draws["numpy"])
    if device is not None and device.type in draws:
        getattr(torch, device.type).set_rng_state(_tensor(draws[device.type]), device)


def is_unused(generator: torch.Generator) -> bool:
    """Whether nothing has been drawn since it was seeded."""
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(seeded.get_state(), generator.get_state())


def _state(source: Any) -> Any:
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    if isinstance(source, np.random.RandomState):
        return source.get_state(False)
    return source if type(source) is int else None


def _set_state(holder: Any, key: Any, state: Any) -> None:
    source = holder[key]
    if isinstance(source, torch.Generator):
        source.set_state(_tensor(state))
    elif isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    elif isinstance(source, np.random.RandomState):
        source.set_state(state)
    elif type(state) is int:
        holder[key] = state


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _walk(roots: tuple[object, ...]) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Breadth first and bounded, since a dataset may hold millions of objects."""
    queue = deque((str(index), root, 0) for index, root in enumerate(roots))
    visited: set[int] = set()
    while queue and len(visited) < _MOST:
        path, value, depth = queue.popleft()
        if id(value) in visited:
            continue
        visited.add(id(value))
        holder, is_object = _members(value)
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            member = holder[key]
            counter = is_object and type(member) is int and _EPOCH.fullmatch(str(key))
            if counter or issubclass(type(member), _GENERATORS):
                yield f"{path}.{key}", (holder, key)
            elif depth < _DEPTH and not isinstance(member, str | bytes | int | float | None):
                queue.append((f"{path}.{key}", member, depth + 1))


def _members(value: Any) -> tuple[Any, bool]:
    if type(value) in (list, tuple, dict):
        return (value if len(value) <= _WIDTH else ()), False
    opaque = issubclass(type(value), (type, types.ModuleType, types.FunctionType, torch.Tensor))
    if not opaque and not is_a(value, *_OUTSIDE):
        with suppress(Exception):
            if type(fields := vars(value)) is dict:
                return fields, True
    return (), False
