"""Recovery's arguments, its clock, its notes of the state, and the geometry of shards."""

import math
import pickle
from datetime import timedelta

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_collguard import Recovery, recover
from lightning_collguard.compat.strategies import ScalerUpdates
from lightning_collguard.recovery import notes
from lightning_collguard.recovery.agreement import Cause, Request, combine
from lightning_collguard.recovery.clock import Clock
from lightning_collguard.recovery.tensors import boxes


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"every": 0}, ValueError),
        ({"every": 1.5}, TypeError),
        ({"every": True}, TypeError),
        ({"every": timedelta(0)}, ValueError),
        ({"keep": 0}, ValueError),
        ({"stop_after": -1}, ValueError),
        ({"stop_after": "1h"}, ValueError),
        ({"dirpath": None}, TypeError),
        ({"dirpath": ""}, ValueError),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        Recovery(**{"dirpath": "ckpts", **arguments})


def test_recover_points_a_trainers_user_to_the_callback():
    with pytest.raises(TypeError, match="use the Recovery callback"):
        recover(object(), {}, "ckpts")


def test_a_spawned_rank_gets_its_parents_deadline():
    callback = Recovery("ckpts", stop_after=timedelta(hours=1))
    assert pickle.loads(pickle.dumps(callback))._settings == callback._settings


def test_a_stop_is_due_in_time_for_two_steps_and_two_saves():
    clock = Clock(0, {Cause.TIME_LIMIT: 3600}, every=None)
    clock.at_boundary(0, has_trained=False)
    assert clock.due_stop(3599) is None
    clock.at_boundary(10, has_trained=True)
    clock.saved(110, seconds=100)
    assert (clock.due_stop(3319), clock.due_stop(3320)) == (None, Cause.TIME_LIMIT)


def test_the_interval_between_saves_runs_from_the_end_of_the_last():
    clock = Clock(0, {}, every=60)
    clock.at_boundary(1, has_trained=True)
    assert [clock.take_due_save(now) for now in (59, 60, 61)] == [False, True, False]
    clock.saved(100, seconds=40)
    assert [clock.take_due_save(now) for now in (159, 160)] == [False, True]


def test_the_ranks_stop_at_a_boundary_that_none_has_passed():
    requests = [Request(7, stop=Cause.STOP_AFTER), Request(8, save=True), Request(7, stop=Cause.SIGTERM)]
    assert combine(requests) == Request(8, save=True, stop=Cause.SIGTERM)


def test_a_note_gives_the_state_as_it_was():
    state = {"count": 1, "rates": [0.1], "best": torch.ones(2), "history": [0.5] * 100}
    note = notes.NoteTaker().take({"state": lambda: state})["state"]
    state["count"], state["rates"][0] = 2, 0.2
    state["best"].zero_()
    state["history"].append(0.4)
    restored = notes.restore(note)
    assert restored.pop("best").tolist() == [1, 1]
    assert restored == {"count": 1, "rates": [0.1], "history": [0.5] * 100}


def test_a_large_tensor_is_not_copied_and_a_change_to_it_is_noticed():
    average = torch.zeros(10_000)
    note = notes.NoteTaker().take({"average": lambda: average})["average"]
    assert notes.restore(note) is average
    average.add_(1)
    with pytest.raises(notes.ChangedError):
        notes.restore(note)


@settings(max_examples=100)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_cover_a_range_of_a_flattened_tensor_in_order(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    whole, covered = torch.arange(math.prod(shape)).reshape(shape), []
    for offsets, sizes in boxes(shape, start, stop):
        covered += whole[tuple(slice(a, a + n) for a, n in zip(offsets, sizes, strict=True))].flatten().tolist()
    assert covered == list(range(start, stop))


def test_only_the_scalers_steps_of_the_given_optimizers_count():
    scaler = torch.amp.GradScaler("cpu")
    weight = torch.ones(1, requires_grad=True)
    ours, other = (torch.optim.SGD([weight], lr=0.1) for _ in range(2))
    updates = ScalerUpdates([None, scaler, torch.amp.GradScaler("cpu", enabled=False)])
    counted = []
    for optimizer in (ours, other, None, ours):
        updates.reset()
        scaler.scale(weight.sum() * torch.inf).backward()
        if optimizer is not None:
            scaler.step(optimizer)
            scaler.update()
        counted.append(updates.has_updated([ours]))
    assert counted == [True, False, False, True] and weight.item() == 1
