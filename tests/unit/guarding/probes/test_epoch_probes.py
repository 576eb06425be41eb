"""The evidence on which the guard warns of a repeated order, and of short epochs after a resume."""

import math
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from harness.data import HidesItsSampler, Numbers
from lightning_collguard.guarding.probes.epochs import RepeatedOrderProbe, ShortEpochProbe

DATASET = Numbers(64)


class ShufflesAgain(HidesItsSampler):
    def __iter__(self):
        return iter(random.sample(list(self.inner), len(self)))


class Training:
    """A loop whose fetches go through the probe."""

    def __init__(self):
        self.steps = 0
        self.probe = RepeatedOrderProbe(lambda: self.steps)

    def run(self, loader, *, trains=True):
        iterator = iter(loader)
        for _ in range(len(loader)):
            self.probe.fetch(next, iterator)
            self.steps += trains


def make_loader(wrap=lambda sampler: sampler, shuffle=True, dataset=DATASET):
    return DataLoader(dataset, 4, sampler=wrap(DistributedSampler(dataset, 2, 0, shuffle=shuffle)))


def warnings(capfd):
    return capfd.readouterr().err.count("warning")


@pytest.mark.parametrize("loader", [make_loader(), make_loader(HidesItsSampler), make_loader(dataset=list(range(64)))])
def test_a_repeated_order_is_reported_once_and_in_the_second_epoch(loader, capfd):
    training = Training()
    for expected in (0, 1, 0):
        training.run(loader)
        assert warnings(capfd) == expected


def test_a_loader_that_is_made_anew_for_each_epoch_is_reported(capfd):
    training = Training()
    for _ in range(2):
        training.run(make_loader())
    assert warnings(capfd) == 1


@pytest.mark.parametrize("case", ["set_epoch", "no shuffle", "shuffled again", "new data", "load", "cycles"])
def test_a_healthy_loop_is_not_reported(case, capfd):
    training = Training()
    loader = make_loader(ShufflesAgain) if case == "shuffled again" else make_loader(shuffle=case != "no shuffle")
    training.probe.trainer_epoch = lambda: 0 if case == "cycles" else None
    for epoch in range(3):
        if case == "set_epoch":
            loader.sampler.set_epoch(epoch)
        if case == "load":
            training.probe.forget()
        training.run(make_loader(dataset=Numbers(64)) if case == "new data" else loader)
    assert not warnings(capfd)


@pytest.mark.parametrize("between_steps", [False, True])
def test_a_validation_loader_is_not_reported(between_steps, capfd):
    training, loader = Training(), make_loader()
    for _ in range(3):
        training.steps += 1
        with torch.set_grad_enabled(not between_steps):
            training.run(loader, trains=between_steps)
    assert not warnings(capfd)


@pytest.mark.parametrize(
    ("epoch", "done", "later", "length", "is_reported"),
    [
        pytest.param(0, 40, [60, 60, 60], 100, True, id="repeats the tail"),
        pytest.param(2, 4, [96, 96], 100, True, id="repeats a long tail"),
        pytest.param(2, 40, [60, 60], math.inf, True, id="repeats the tail of a stream"),
        pytest.param(1, 100, [0, 0], 100, True, id="skips an epoch"),
        pytest.param(2, 40, [60, 100, 100], 100, False, id="exact"),
        pytest.param(0, 40, [100, 100], math.inf, False, id="a stream starts again"),
        pytest.param(2, 40, [97, 97, 103], math.inf, False, id="a stream varies"),
        pytest.param(2, 40, [10, 50, 50], 50, False, id="more ranks"),
        pytest.param(2, 0, [50, 50], math.inf, False, id="more ranks on a stream"),
        pytest.param(2, 40, [60, 100], 400, False, id="a length that is too high"),
    ],
)
def test_short_epochs_after_a_resume(epoch, done, later, length, is_reported, capfd):
    """Epochs had 100 batches. ``done`` batches of ``epoch`` precede the resume, and ``later`` counts those after it."""
    total = 100 * epoch + done
    probe = ShortEpochProbe(total)
    for index, batches in enumerate(later):
        total += batches
        probe.epoch_ended(epoch + index, batches + (0 if index else done), total, length)
    assert warnings(capfd) == is_reported
