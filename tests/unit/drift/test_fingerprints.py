"""When fingerprints are taken, and what they can tell apart."""

import dataclasses

import numpy as np
import pytest
import torch

from lightning_collguard.drift.probe import DriftProbe
from lightning_collguard.drift.schedule import Schedule
from lightning_collguard.guarding.probes import summaries
from lightning_collguard.guarding.probes.activity import Activity
from lightning_collguard.guarding.timeouts import Timeouts


def picked(steps, step_seconds, cost):
    schedule, counts = Schedule(world_size=8), []
    for count in range(steps):
        if not count % schedule.stride:
            counts.append(count)
            schedule.took(count, count * step_seconds, cost)
    return counts


def test_checks_are_dense_at_first_and_then_cheap():
    counts = picked(100_000, 0.1, 0.01)
    assert counts[:9] == [0, 1, 2, 3, 4, 6, 8, 12, 16]
    assert len(counts) * 0.01 < 0.0002 * 100_000 * 0.1 and counts[-1] > 95_000


def test_ranks_with_different_costs_keep_meeting():
    cheap, dear = picked(100_000, 0.1, 0.001), picked(100_000, 0.1, 0.02)
    assert set(dear) <= set(cheap) and len(dear) < len(cheap)


@dataclasses.dataclass
class Sample:
    tokens: torch.Tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda first: torch.arange(first, first + 5000),
        lambda first: {"ids": [torch.tensor([10**9 + first, 0])], "label": None},
        lambda first: Sample(torch.full((2, 3), first, dtype=torch.bfloat16).t()),
        lambda first: np.arange(first, first + 6, dtype=np.uint16).reshape(2, 3),
        lambda first: [f"text {first}"],
    ],
)
def test_batches_are_told_apart(make):
    one, again, other = (summaries.Readout(summaries.of_batch(make(first))).read() for first in (1, 1, 2))
    assert one == again != other


@pytest.mark.parametrize("batch", [(torch.ones(4), object()), torch.tensor([3]), 3, torch.eye(2).to_sparse(), []])
def test_a_batch_that_cannot_be_seen_or_is_a_counter_has_no_digest(batch):
    assert summaries.of_batch(batch) is None


def test_taking_a_summary_changes_nothing():
    weight = torch.nn.Parameter(torch.tensor([[3.0], [4.0]], dtype=torch.bfloat16))
    generator, version = torch.get_rng_state(), weight._version
    assert summaries.Readout(summaries.of_weight(weight)).read() == [7.0, 3.0, 5.0]
    assert weight._version == version and torch.equal(generator, torch.get_rng_state())


def test_an_error_switches_the_probe_off_and_ends_nothing():
    probe = DriftProbe(Activity(Timeouts(dict)), world_size=2)
    probe.before_update(["an optimizer that cannot be hashed"], None, True)
    assert not probe.is_on
