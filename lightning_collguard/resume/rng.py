"""Captures and restores what decides a loader's order: the global generators, its own, and its epoch counters."""

from __future__ import annotations

import hashlib
import random
import re
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from lightning_collguard.resume.serialization import pack
from lightning_collguard.utils.classes import is_a

T = TypeVar("T")

RngStates = dict[str, Any]
"""Generators' states, each in its library's own form. The keys are part of the checkpoint format.

A global generator's key is ``torch``, ``python``, ``numpy`` or a device type. Any other's is the path at which it was
found, such as ``0.sampler.generator``, where 0 is the index of the root. ``seed`` stands for all the global
generators, newly seeded.
"""

_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_EPOCH_ATTRIBUTE = re.compile(r"_?(cur(rent)?_)?epoch(_idx|_index|_num|_count|_counter)?|_num_iter_calls")
"""The last is how Fabric's wrapper counts epochs."""
_NOT_PART_OF_A_LOADER = ("Trainer", "Fabric", "LightningModule", "LightningDataModule", "_BaseDataLoaderIter")

# The search is bounded, because a dataset may hold millions of objects.
_MAX_DEPTH = 5
_MAX_CONTAINER_LENGTH = 16
_MAX_OBJECTS = 1000


class _Slot(NamedTuple):
    """Where a source is kept: ``container[key]``. It is looked up at each use, since it may have been replaced."""

    container: Any
    key: object

    @property
    def value(self) -> object:
        return self.container[self.key]


class RngSources:
    """The global generators, and the generators and epoch counters that are found in the attributes of ``roots``."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots
        self._slots: dict[str, _Slot] = {}
        self.search()

    def search(self) -> None:
        """Look through the roots again. A loader's ``__iter__`` often makes a new generator."""
        self._slots = dict(_find_sources(self._roots))

    def torch_generators(self) -> list[torch.Generator]:
        """Return the roots' own torch generators."""
        return [value for slot in self._slots.values() if isinstance(value := slot.value, torch.Generator)]

    def capture_own(self) -> RngStates:
        """Return the states of the roots' sources, without the global generators."""
        states = {}
        for path, slot in self._slots.items():
            with suppress(LookupError, NotImplementedError):  # it has gone, or is a SystemRandom
                states[path] = _get_state(slot.value)
        return states

    def capture(self) -> RngStates:
        """Return the states of all sources."""
        return {**capture_global(), **self.capture_own()}

    def restore(self, states: RngStates | None) -> None:
        """Set each source that ``states`` names. One that has gone, or has changed its type, is left alone."""
        if not states:
            return
        restore_global(states)
        self.search()
        for path in states.keys() & self._slots.keys():
            with suppress(TypeError, ValueError, RuntimeError, LookupError):
                _set_state(self._slots[path], states[path])

    def watch(self, work: Callable[[], T]) -> tuple[T, bool]:
        """Return ``work()``, and whether it drew from any source."""
        before = pack(self.capture())  # packed, because states hold arrays, which `==` does not compare
        result = work()
        return result, pack(self.capture()) != before


def capture_global(device: torch.device | None = None) -> RngStates:
    """Return the states of the global generators, and of ``device``'s. This does not wait for the device."""
    states: RngStates = {
        "torch": _get_state(torch.default_generator),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if device is not None and device.type in ("cuda", "mps", "xpu"):
        states[device.type] = getattr(torch, device.type).get_rng_state(device).numpy().tobytes()
    return states


def restore_global(states: RngStates, device: torch.device | None = None) -> None:
    """Set the global generators, and ``device``'s, where ``states`` has them or a seed for them."""
    if "seed" in states:
        torch.manual_seed(states["seed"])  # every device's too
        random.seed(states["seed"])
        np.random.seed(divmod(states["seed"], 2**32))
    if "torch" in states:
        torch.set_rng_state(_to_tensor(states["torch"]))
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
    if device is not None and device.type in states:
        getattr(torch, device.type).set_rng_state(_to_tensor(states[device.type]), device)


def current_device() -> torch.device | None:
    """Return the GPU that this process uses, if it has begun to use one."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def derive_seed(*parts: int | str | bytes) -> int:
    """Return a 63-bit seed that depends on all of ``parts``, and on nothing else."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def reseeded(states: RngStates | None, rank: int) -> RngStates:
    """Return global states for a rank that has lost its own: a seed of its own, derived from another's ``states``."""
    states = states or {}
    return {"seed": derive_seed(states.get("seed", 0), pack(states.get("torch")), rank)}


def without_global(states: RngStates | None) -> RngStates | None:
    """Return only the states of sources that were found at a path."""
    return None if states is None else {path: state for path, state in states.items() if "." in path}


def is_unused(generator: torch.Generator) -> bool:
    """Whether nothing has been drawn from ``generator`` since it was seeded."""
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return torch.equal(seeded.get_state(), generator.get_state())


def _get_state(source: object) -> object:
    if isinstance(source, torch.Generator):
        return source.get_state().numpy().tobytes()
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return source if type(source) is int else None


def _set_state(slot: _Slot, state: Any) -> None:
    source = slot.value
    if isinstance(source, torch.Generator):
        source.set_state(_to_tensor(state))
    elif isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    elif isinstance(source, np.random.RandomState):
        source.set_state(state)
    elif type(state) is int:
        slot.container[slot.key] = state


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _find_sources(roots: tuple[object, ...]) -> Iterator[tuple[str, _Slot]]:
    """Yield the path and slot of each generator and epoch counter, breadth first."""
    queue = deque((str(index), root, 0) for index, root in enumerate(roots))
    visited: set[int] = set()
    while queue and len(visited) < _MAX_OBJECTS:
        path, value, depth = queue.popleft()
        if id(value) in visited:
            continue
        visited.add(id(value))
        members, are_attributes = _members_of(value)
        keys = list(members) if isinstance(members, dict) else range(len(members))
        for key in keys:
            member = members[key]
            is_epoch_counter = are_attributes and type(member) is int and _EPOCH_ATTRIBUTE.fullmatch(str(key))
            if is_epoch_counter or issubclass(type(member), _GENERATOR_TYPES):
                yield f"{path}.{key}", _Slot(members, key)
            elif depth < _MAX_DEPTH and not isinstance(member, str | bytes | int | float | None):
                queue.append((f"{path}.{key}", member, depth + 1))


def _members_of(value: Any) -> tuple[Any, bool]:
    """Return the list, tuple or dict to search in ``value``, and whether that holds an object's attributes."""
    if type(value) in (list, tuple, dict):
        return (value if len(value) <= _MAX_CONTAINER_LENGTH else ()), False
    opaque = issubclass(type(value), (type, types.ModuleType, types.FunctionType, torch.Tensor))
    if not opaque and not is_a(value, *_NOT_PART_OF_A_LOADER):
        with suppress(Exception):
            if type(attributes := vars(value)) is dict:
                return attributes, True
    return (), False
