"""Which weights count as ruined, and which loss is named."""

import math

import pytest
import torch

from lightning_collguard.guarding.probes.nonfinite import LossLog, NonFiniteProbe, StepAndBatch


@pytest.mark.parametrize("is_on_a_device", [False, True])
@pytest.mark.parametrize(("bad", "first"), [([], None), ([3, *range(70, 90)], 70), ([31, 32, 33], 31)])
def test_the_first_of_the_latest_bad_losses_is_found(is_on_a_device, bad, first):
    log, loss = LossLog(), torch.zeros(1)
    for step in range(90):
        loss.fill_(math.nan if step in bad else 1.0)  # one tensor, as under a CUDA graph
        place = StepAndBatch(step, f"batch {step}")
        log.add_for_later(loss, place) if is_on_a_device else log.add(loss, lambda place=place: place)
    log.catch_up(wait=True)
    assert log.first_bad == (first and (first, f"batch {first}"))


@pytest.mark.parametrize(
    ("before", "after", "loss", "is_ruined"),
    [
        (0.0, math.nan, 1.0, True),
        (-math.inf, math.nan, 1.0, True),
        (0.0, math.inf, math.inf, True),
        (0.0, -math.inf, 1.0, False),
        (-math.inf, -math.inf, math.nan, False),
        (math.nan, math.nan, 1.0, False),
        (0.0, 0.0, math.nan, False),
    ],
)
def test_only_weights_that_were_finite_and_have_gone_bad_count(before, after, loss, is_ruined):
    model, probe = torch.nn.Linear(2, 2), NonFiniteProbe(lambda: StepAndBatch(0, ""))
    probe.add_model(model)
    model.bias.data[0] = before
    undo = probe.listen_to_backward()
    (model.weight.sum() * loss).backward()
    undo()
    model.bias.data[0] = after
    probe.after_step()
    assert probe.conclude() == is_ruined and probe.report.tensor == "bias" * is_ruined
