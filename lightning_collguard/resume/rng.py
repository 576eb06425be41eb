"""Captures and restores what decides a loader's order: the global generators, its own, and its epoch counters."""

from __future__ import annotations

import hashlib
import random
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

from lightning_collguard.resume import attributes, epoch_counters
from lightning_collguard.resume.attributes import FoundAttribute
from lightning_collguard.resume.serialization import pack

RngStates = dict[str, Any]
"""Generators' states, each in its library's own form. The keys are part of the checkpoint format.

A global generator's key is ``torch``, ``python``, ``numpy`` or a device type. Any other's is the path at which it was
found, such as ``0.sampler.generator``, where 0 is the index of the root. ``seed`` stands for all the global
generators, newly seeded.
"""

_GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_GLOBAL_GENERATORS = (torch.default_generator, random._inst, np.random.mtrand._rand)
_WIDER_REACH = 8
_MAX_WIDELY_SEARCHED = 50_000
_DEVICES_WITH_A_GENERATOR = ("cuda", "mps", "xpu")


class RngSources:
    """Captures and restores the global generators, and the generators and epoch counters in the ``roots``' attributes.

    An integer with a vague name, such as ``calls``, is taken for an epoch counter while it has changed by no more than
    the number of passes; see :meth:`count_pass`.

    Args:
        roots: Where to search.
        counters: Include epoch counters.
        shared: Include those in shared memory, through which the main process tells its workers the epoch.
    """

    def __init__(self, *roots: object, counters: bool = True, shared: bool = True) -> None:
        self._roots = roots
        self._counters = counters
        self._shared = shared
        self._slots: dict[str, FoundAttribute] = {}
        """Where each source is kept. It is looked up at each use, since it may have been replaced."""
        self._maybe_counters: dict[str, FoundAttribute] = {}
        self._first_values: dict[str, int] = {}
        self._known_counters: set[str] = set()
        """These are the integers with a vague name for which a checkpoint had a value."""
        self._passes = 0
        self.search()

    def search(self) -> bool:
        """Look through the roots again, and return whether there is a new source. ``__iter__`` often makes one."""
        slots, maybe_counters = {}, {}
        for member in attributes.walk(self._roots, is_generator):
            if self._is_source(member):
                slots[member.path] = member
            elif self._counters and epoch_counters.may_count_epochs(member):
                maybe_counters[member.path] = member
                self._first_values.setdefault(member.path, member.value)
        found_more = bool(slots.keys() - self._slots.keys())
        self._slots, self._maybe_counters = slots, maybe_counters
        return found_more

    def add_root(self, root: object) -> None:
        """Search ``root`` too from now on."""
        self._roots = (*self._roots, root)
        self.search()

    def count_pass(self) -> None:
        """Note that a pass over the roots begins."""
        self._passes += 1

    def _is_source(self, member: FoundAttribute) -> bool:
        if is_generator(member.value):
            return True
        if not self._counters or not epoch_counters.is_integer(member, shared=self._shared):
            return False
        return epoch_counters.counts_epochs(member) or member.path in self._known_counters

    def _values(self) -> dict[str, Any]:
        """Return each source that is still there, by its path."""
        values = {}
        for path, container, key, _ in self._slots.values():
            with suppress(LookupError):
                values[path] = container[key]
        return values

    def torch_generators(self) -> list[torch.Generator]:
        """Return the roots' own torch generators."""
        return [value for value in self._values().values() if isinstance(value, torch.Generator)]

    def capture_own(self) -> RngStates:
        """Return the states of the roots' sources, without the global generators."""
        states = {}
        for path, container, key, _ in self._slots.values():
            try:  # not suppress(), which would double the time of this loop in every step
                states[path] = _get_state(container[key])
            except (LookupError, NotImplementedError):  # it has gone, or is a SystemRandom
                continue
        for path, container, key, _ in self._maybe_counters.values():
            value, first = container.get(key), self._first_values[path]
            if type(value) is int and value != first and (abs(value - first) <= self._passes or "seed" in str(key)):
                states[path] = value
        return states

    def capture(self) -> RngStates:
        """Return the states of all sources."""
        return {**capture_global(), **self.capture_own()}

    def seed_own(self, seed: int) -> None:
        """Seed each of the roots' generators from ``seed`` and its path."""
        for path, source in self._values().items():
            if isinstance(source, _GENERATOR_TYPES):
                _seed(source, derive_seed(seed, path))

    def restore(self, states: RngStates | None) -> None:
        """Set each source that ``states`` names. One that has gone, or has changed its type, is left alone."""
        if not states:
            return
        self.search()
        alias = f".{attributes.LIGHTNINGS_ALIAS}."  # the first release's paths may hold it
        states = {
            path if path in self._slots else path.replace(alias, ".dataset."): own for path, own in states.items()
        }
        if known := states.keys() & self._maybe_counters.keys():
            self._known_counters |= known
            self.search()
        for path in sorted(states.keys() & self._slots.keys()):
            if self._shared:
                epoch_counters.call_set_epoch(self._slots[path], states[path])
        self.put_back(states)

    def lacks(self, states: RngStates) -> list[str]:
        """Return the paths of the generators in ``states`` that are not there now."""
        self.search()
        return [path for path, state in states.items() if path not in self._slots and type(state) is not int]

    def first_out_of_reach(self) -> str | None:
        """Return the path of a generator that only a wider search finds. That is too slow to make in every pass."""
        self.search()
        known = {id(each) for each in (*self._values().values(), *_GLOBAL_GENERATORS)}
        members = islice(attributes.walk(self._roots, is_generator, reach=_WIDER_REACH), _MAX_WIDELY_SEARCHED)
        with suppress(Exception):  # it reaches objects that other threads may be changing
            for each in members:
                if is_generator(each.value) and id(each.value) not in known:
                    return each.path
        return None

    def put_back(self, states: RngStates) -> None:
        """Restore states that were captured since the latest search. This is much faster than :meth:`restore`."""
        restore_global(states)
        for path in states.keys() & self._slots.keys():
            with suppress(TypeError, ValueError, RuntimeError, LookupError):
                _set_state(self._slots[path], states[path])


def changed_since(before: RngStates, now: RngStates) -> RngStates:
    """Return the states in ``now`` that differ from those in ``before``."""
    return {name: state for name, state in now.items() if not _equal(before.get(name), state)}


def _equal(one: Any, other: Any) -> bool:
    """Compare two states. NumPy's hold arrays, which ``==`` does not compare."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_equal(value, other[key]) for key, value in one.items())
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def capture_global(device: torch.device | None = None) -> RngStates:
    """Return the states of the global generators, and of ``device``'s. This does not wait for the device."""
    states: RngStates = {
        "torch": _to_bytes(torch.default_generator.get_state()),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if device is not None and device.type in _DEVICES_WITH_A_GENERATOR:
        states[device.type] = _to_bytes(getattr(torch, device.type).get_rng_state(device))
    return states


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def restore_global(states: RngStates, device: torch.device | None = None) -> None:
    """Set the global generators, and ``device``'s, where ``states`` has them or a seed for them."""
    if "seed" in states:
        torch.manual_seed(states["seed"])  # every device's too
        seed_global(states["seed"])
    if "torch" in states:
        torch.set_rng_state(_to_tensor(states["torch"]))
    if "python" in states:
        random.setstate(states["python"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if device is not None and device.type in states:
        getattr(torch, device.type).set_rng_state(_to_tensor(states[device.type]), device)


def seed_global(seed: int) -> None:
    """Seed torch's, Python's and NumPy's global generators, and no device's."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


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


def is_generator(value: object) -> bool:
    return issubclass(type(value), _GENERATOR_TYPES)


def _get_state(source: Any) -> object:
    if type(source) is int:
        return source
    if isinstance(source, torch.Generator):
        return _to_bytes(source.get_state())
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.Generator):
        return source.bit_generator.state
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return epoch_counters.read(source)


def _set_state(slot: FoundAttribute, state: Any) -> None:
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
        epoch_counters.write(slot, state)


def _seed(source: Any, seed: int) -> None:
    if isinstance(source, torch.Generator):
        source.manual_seed(seed)
    elif isinstance(source, random.Random):
        source.seed(seed)
    elif isinstance(source, np.random.Generator):
        source.bit_generator.state = type(source.bit_generator)(seed).state
    else:
        source.set_state(np.random.RandomState(type(source._bit_generator)(seed)).get_state(legacy=False))


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
