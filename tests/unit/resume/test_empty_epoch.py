"""The errors of reducing nothing, as the installed libraries word them, are told from all others."""

import functools
import operator
import statistics
from collections import deque

import numpy as np
import pytest
import torch
from torchmetrics.utilities.data import dim_zero_cat

from lightning_collguard.resume.empty_epoch import comes_from_no_batches


def unzip(outputs):
    _predictions, _targets = zip(*outputs, strict=True)


REDUCTIONS = {
    "last": lambda outputs: outputs[-1],
    "pop": list.pop,
    "popleft": lambda outputs: deque(outputs).popleft(),
    "mean": lambda outputs: sum(outputs) / len(outputs),
    "statistics": statistics.mean,
    "max": max,
    "reduce": functools.partial(functools.reduce, operator.add),
    "unzip": unzip,
    "torch.stack": torch.stack,
    "torch.cat": torch.cat,
    "torch.vstack": torch.vstack,
    "tensor.max": lambda outputs: torch.tensor(outputs).max(),
    "tensor[0]": lambda outputs: torch.tensor(outputs)[0],
    "np.concatenate": np.concatenate,
    "np.stack": np.stack,
    "np.max": np.max,
    "np.argmax": np.argmax,
    "torchmetrics": dim_zero_cat,
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reducing_nothing_is_excused_except_in_a_save(name):
    with pytest.raises((ArithmeticError, LookupError, RuntimeError, TypeError, ValueError)) as caught:
        REDUCTIONS[name]([])
    assert comes_from_no_batches(caught.value, saves_checkpoints=False)
    assert not comes_from_no_batches(caught.value, saves_checkpoints=True)


@pytest.mark.parametrize(
    "error",
    [
        OSError(39, "Directory not empty"),
        torch.distributed.DistBackendError("NCCL communicator was aborted"),
        RuntimeError("Connection closed by peer"),
        ValueError("not enough values to unpack (expected 3, got 2)"),
        IndexError("index 7 is out of bounds for dimension 0 with size 4"),
        KeyError("los"),
        AttributeError("'Model' object has no attribute 'ouputs'"),
    ],
    ids=repr,
)
def test_other_errors_are_not(error):
    assert not comes_from_no_batches(error, saves_checkpoints=False)
