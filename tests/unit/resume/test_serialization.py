"""What ``pack`` accepts, ``unpack`` returns; and ``unpack`` does a bounded amount of work on anything else."""

import base64
import json
import time
import tracemalloc
import zlib
from collections import OrderedDict, deque
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from lightning_collguard.resume import serialization
from lightning_collguard.resume.serialization import pack, unpack

KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.binary(max_size=5)
SHAPES = numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = numpy_strategies.arrays(st.sampled_from(["?", "u1", "<i8", ">i4", "<f4", "<U2", "<M8[s]"]), SHAPES)
TENSORS = st.builds(
    lambda array, dtype: torch.tensor(array).to(dtype),
    numpy_strategies.arrays("u1", SHAPES),
    st.sampled_from([torch.bool, torch.int64, torch.bfloat16, torch.float32]),
)
VALUES = st.recursive(
    KEYS | st.floats() | ARRAYS | TENSORS | st.frozensets(KEYS, max_size=3) | st.sets(KEYS, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(deque, st.lists(inner, max_size=3), st.none() | st.integers(0, 5)),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=6,
)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        assert getattr(found, "maxlen", None) == getattr(expected, "maxlen", None)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected or repr(found) == repr(expected) == "nan"


def nested(depth):
    value = 0
    for _ in range(depth):
        value = {"inner": value}
    return value


def forged(blobs, tree):
    return zlib.compress(json.dumps([[base64.b64encode(blob).decode() for blob in blobs], tree]).encode())


@settings(max_examples=60)
@given(VALUES)
@example([np.str_(""), np.bytes_(b""), np.float32(1.5), tuple(range(625))])
@example(nested(serialization.MAX_DEPTH))
def test_a_value_comes_back_the_same(value):
    assert_same(unpack(pack(value)), value)


def test_data_of_several_chunks_comes_back():
    value = [np.random.default_rng(0).bytes(3 * 2**20), bytes(3 * 2**20)]
    assert unpack(pack(value)) == value


@pytest.mark.parametrize(("value", "named"), [({"where": range(3)}, "a range"), (nested(300), "nested")])
def test_what_cannot_be_read_back_is_not_packed(value, named):
    with pytest.raises(TypeError, match=named):
        pack(value)


@given(text=st.integers(0, 1200), blob=st.integers(0, 1200), repeats=st.integers(0, 4))
def test_near_the_limit_whatever_is_packed_is_unpacked(text, blob, repeats):
    value = ["x" * text, [bytes(blob)] * repeats]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "MAX_BYTES", 1000)
        try:
            data = pack(value)
        except serialization.TooLargeError:
            assert text + blob * repeats > 600
        else:
            assert text < 1000 and blob * repeats <= 1000
            assert unpack(data) == value


def test_data_that_expands_without_end_is_refused_quickly():
    compressor = zlib.compressobj()
    head = compressor.compress(bytes(2**20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    mebibyte = compressor.compress(bytes(2**20)) + compressor.flush(zlib.Z_FULL_FLUSH)
    started = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="larger than the limit of 256 MiB"):
            unpack(head + mebibyte * 1024)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * serialization.MAX_BYTES and time.process_time() - started < 5


def test_a_blob_that_is_copied_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(serialization, "MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="larger than the limit"):
        unpack(forged([bytes(1000)], [{"array": [0, "u1", [1000]]}] * 11))


@pytest.mark.parametrize(
    "data",
    [b"", pack([1, 2, 3])[:-2], forged([b""], {"tensor": [0, "uint8", [2**30]]}), forged([], {"bytes": 0})],
    ids=["empty", "cut short", "a shape with no data", "no such blob"],
)
def test_damaged_data_is_a_value_error(data):
    with pytest.raises(ValueError, match="damaged"):
        unpack(data)


@given(st.binary(max_size=20))
def test_any_bytes_raise_nothing_but_a_value_error(data):
    with suppress(ValueError):
        unpack(zlib.compress(data))
