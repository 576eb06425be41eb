"""Reads the state of Python's and NumPy's global generators in a microsecond, where their own methods take 9 and 40.

Both methods build 624 Python numbers. The readers here look at the generator's memory instead, and call the method only
if that has changed. They never write to it. Each is first tried on a generator of its own, and is used only if it
agrees with the library there.
"""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_KEY_BYTES = 624 * 4
"""A Mersenne Twister's words. In NumPy a C ``int`` follows them, the position of the next one."""


def _view(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _fields_of(instance: object, cls: type) -> Any:
    """Return a view of the C fields that ``cls`` gives ``instance``, without the reference count in front of them."""
    return _view(id(instance) + object.__basicsize__, cls.__basicsize__ - object.__basicsize__)


class _PythonReader:
    """Returns ``generator.getstate()``."""

    def __init__(self, generator: random.Random) -> None:
        self._generator = generator
        self._memory = _fields_of(generator, random.Random.__mro__[1])
        self._latest: tuple[bytes, Any] = (b"", None)

    def __call__(self) -> Any:
        raw = self._memory.raw
        latest_raw, state = self._latest
        if raw != latest_raw or state[2] != self._generator.gauss_next:  # type: ignore[attr-defined]
            state = self._generator.getstate()
            self._latest = (raw, state)
        return state


class _NumpyReader:
    """Returns ``generator.get_state(legacy=False)``. The result is shared between calls, and must not be changed."""

    def __init__(self, generator: np.random.RandomState) -> None:
        self._generator = generator
        self._fields = _fields_of(generator, np.random.RandomState)
        """These hold the spare Gaussian, and the address of the bit generator."""
        self._latest: tuple[bytes, bytes, Any, Any, object] = (b"", b"", None, None, None)
        """The fields, the words, the state, a view of the words, and the bit generator that keeps that view valid."""

    def __call__(self) -> Any:
        fields = self._fields.raw
        latest_fields, latest_words, state, memory, bits = self._latest
        if fields != latest_fields or memory is None:
            return self._read_slowly(fields)
        words = memory.raw
        if words != latest_words:
            key = np.frombuffer(words, np.uint32, _KEY_BYTES // 4)
            state = {**state, "state": {"key": key, "pos": int.from_bytes(words[_KEY_BYTES:], sys.byteorder)}}
            self._latest = (fields, words, state, memory, bits)
        return state

    def _read_slowly(self, fields: bytes) -> Any:
        state = self._generator.get_state(legacy=False)
        bits: Any = self._generator._bit_generator
        if type(bits) is np.random.MT19937:
            memory = _view(bits.ctypes.state_address, _KEY_BYTES + ctypes.sizeof(ctypes.c_int))
            self._latest = (fields, memory.raw, state, memory, bits)
        return state


def _agrees(read: Callable[[], Any], slow: Callable[[], Any], draws: list[Callable[[], object]]) -> bool:
    """Whether ``read`` gives what ``slow`` does after each of ``draws``."""

    def plain(state: Any) -> Any:
        if isinstance(state, dict):
            return {name: plain(value) for name, value in state.items()}
        return state.tolist() if isinstance(state, np.ndarray) else state

    for draw in draws:
        draw()
        if plain(read()) != plain(slow()):
            return False
    return True


def _python_reader() -> Callable[[], Any]:
    trial = random.Random(0)
    gauss = partial(trial.gauss, 0, 1)
    draws: list[Callable[[], object]] = [trial.random, trial.random, gauss, gauss, partial(trial.seed, 1)]
    if _agrees(_PythonReader(trial), trial.getstate, draws):
        return _PythonReader(random.getstate.__self__)  # type: ignore[attr-defined]
    return random.getstate


def _numpy_reader() -> Callable[[], Any]:
    trial = np.random.RandomState(0)
    draws: list[Callable[[], object]] = [trial.rand, trial.rand, trial.randn, trial.randn, partial(trial.rand, 700)]
    if _agrees(_NumpyReader(trial), partial(trial.get_state, legacy=False), draws):
        return _NumpyReader(np.random.get_state.__self__)  # type: ignore[attr-defined]
    return _numpy_state


def _numpy_state() -> Any:
    return np.random.get_state(legacy=False)


def _choose(make_fast: Callable[[], Callable[[], Any]], slow: Callable[[], Any]) -> Callable[[], Any]:
    if sys.implementation.name != "cpython":  # only there is id() an address
        return slow
    try:
        return make_fast()
    except (AttributeError, LookupError, TypeError, ValueError):
        return slow


python_state = _choose(_python_reader, random.getstate)
"""Returns ``random.getstate()``."""
numpy_state = _choose(_numpy_reader, _numpy_state)
"""Returns ``np.random.get_state(legacy=False)``."""
