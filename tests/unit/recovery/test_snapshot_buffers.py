"""A snapshot holds a checkpoint by value, as ``torch.save`` would have written it."""

import io
import os

import numpy as np
import pytest
import torch

from harness.stateful_jobs import flattened
from lightning_collguard.recovery.checkpoints.folder import Facts
from lightning_collguard.recovery.snapshots import buffers
from lightning_collguard.recovery.snapshots.buffers import Buffer, Label
from lightning_collguard.recovery.snapshots.packing import Packed


class Tagged(torch.Tensor):
    pass


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


@pytest.fixture
def buffer():
    own = Buffer(buffers.new_memory_file("test"))
    yield own
    own.release()
    os.close(own.descriptor)


def fill(buffer, value, number=1):
    packed = Packed(value)
    if not buffer.has_room(size := buffers.size_of(packed)):
        buffer.grow(size, torch.device("cpu"))
    buffer.fill(Label(number, 0, False, True, Facts()), packed)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_later_changes_do_not_reach_it(buffer):
    state = {"weight": torch.ones(3), "array": np.ones(3), "list": [1], "generator": np.random.default_rng(0)}
    expected = dict(flattened(state))
    fill(buffer, state)
    state["weight"].data.zero_(), state["array"].fill(0), state["list"].append(2), state["generator"].random()
    assert dict(flattened(saved(Buffer(buffer.descriptor).snapshot().read()))) == expected


def test_tied_weights_and_views_still_share_their_memory(buffer):
    weight = torch.arange(12.0).reshape(3, 4)
    fill(buffer, [weight, weight.detach(), weight[1:].T, torch.ones(0)])
    first, tied, view, empty = saved(buffer.snapshot().read())
    first.neg_()
    assert torch.equal(tied, -weight) and torch.equal(view, -weight[1:].T) and empty.shape == (0,)


@pytest.mark.filterwarnings("ignore")
def test_tensors_of_every_kind_keep_their_kind(buffer):
    dense = torch.eye(3)
    kinds = [torch.nn.Parameter(dense), dense.to_sparse(), dense.bfloat16(), dense.bool(), dense.as_subclass(Tagged)]
    kinds += [torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8), (dense * 1j).conj(), torch.tensor(3)]
    fill(buffer, [*kinds, Holder(dense), torch.nn.BatchNorm1d(2).state_dict()])
    *tensors, holder, state = saved(buffer.snapshot().read())
    for ours, theirs in zip([*tensors, holder.tensor], [*kinds, dense], strict=True):
        assert (type(ours), ours.requires_grad) == (type(theirs), theirs.requires_grad)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert state._metadata == {"": {"version": 2}}


def test_a_reader_can_tell_that_it_has_been_replaced(buffer):
    assert buffer.snapshot() is None
    fill(buffer, torch.ones(3))
    first = buffer.snapshot()
    fill(buffer, torch.zeros(10**6), number=2)
    assert not first.is_intact() and buffer.snapshot().read().shape == (10**6,)


def test_releasing_it_frees_the_memory_of_every_process_that_has_it_open(buffer):
    fill(buffer, torch.ones(10**6))
    buffer.release()
    assert buffer.snapshot() is None and os.fstat(buffer.descriptor).st_blocks == 0
