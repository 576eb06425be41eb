"""``LoaderTracker`` by itself: which position it gives out, and what it does with one that comes back."""

import random

import pytest
import torch
from torch.utils.data import DataLoader

from harness.data import LOADERS, Numbers, OwnLoader, values
from lightning_collguard._internals.store.gather import StoreGather, sole_member
from lightning_collguard.resume import stored
from lightning_collguard.resume.checks import Notices
from lightning_collguard.resume.loader_tracker import LoaderTracker, RunContext
from lightning_collguard.resume.position import LoaderShape, StateKind
from lightning_collguard.resume.state import Counters, NextAction, ResumeState

IN_EPOCH = Counters(NextAction.BATCH, 0, 0, 0, 0, is_last_batch=False)
BETWEEN_EPOCHS = Counters(NextAction.EPOCH_START, 1, 0, 0, 0, is_last_batch=False)


def track(loader, **options):
    gather = StoreGather("test", sole_member())
    return LoaderTracker(loader, RunContext(Notices(lambda: gather), lambda: 0, lambda: 0, **options))


def take(batches, count):
    return [values(next(batches)) for _ in range(count)]


def through_a_checkpoint(position):
    entry = stored.make_entry({0: stored.encode(ResumeState(IN_EPOCH, [position]))}, 1)
    return stored.StoredStates.read(entry).state_of(0).positions[0]


def resume(loader, position, counters=IN_EPOCH, **options):
    """Return a new tracker, and the rest of its resumed pass."""
    tracker = track(loader, **options)
    tracker.resume(position, counters)
    batches = iter(tracker)
    tracker.end_resume()
    tracker.sources.restore(position.rng_now)
    return tracker, list(map(values, batches))


@pytest.mark.parametrize("name", ["shuffled", "batch sampler", "stream", "own state"])
@pytest.mark.parametrize("prefetched", [False, True])
def test_a_position_leads_back_to_the_same_batches(name, prefetched, capfd):
    tracker = track(LOADERS[name]())
    batches = iter(tracker)
    first = take(batches, 3)
    position = through_a_checkpoint(tracker.mark(prefetched=prefetched)())
    expected = first[position.trained :] + list(map(values, batches))
    assert resume(LOADERS[name](), position)[1] == expected
    assert "warning" not in capfd.readouterr().err


def test_a_mark_keeps_its_moment_while_the_loop_goes_on():
    tracker = track(OwnLoader())
    batches = iter(tracker)
    take(batches, 2)
    early, at_once = tracker.mark(), tracker.mark()()
    take(batches, 3)
    assert (early().fetched, early().fingerprint, early().state) == (2, at_once.fingerprint, at_once.state)
    assert (early().state.batches, early().state.value) == (1, {"round": 0, "at": 1})


def test_a_mark_from_before_the_first_fetch_learns_how_that_began():
    tracker = track(OwnLoader())
    batches = iter(tracker)
    mark = tracker.mark()
    assert mark().state is None and mark().rng_at_first_fetch is None
    next(batches)
    assert mark().fetched == 0 and mark().state.value == {"round": -1, "at": 0} and mark().rng_at_first_fetch


def test_a_second_pass_in_one_epoch_is_a_cycle_and_begins_with_the_firsts_state():
    tracker = track(OwnLoader())
    list(tracker)
    batches = iter(tracker)
    position = tracker.mark()()
    assert position.cycle == 1 and position.state.is_from_previous_pass
    assert resume(OwnLoader(), through_a_checkpoint(position))[1] == list(map(values, batches))


def test_a_map_style_loader_needs_no_state_and_loads_no_skipped_sample():
    tracker = track(DataLoader(Numbers(), 4))
    take(iter(tracker), 5)
    position = tracker.mark()()
    assert (position.state_kind, position.shape) == (StateKind.NONE, LoaderShape(22, 4, 0))
    assert resume(DataLoader(Numbers(), 4), position)[0].loader.dataset.loaded == [20, 21]
    assert len(resume(DataLoader(Numbers(), 4), position, replay=True)[0].loader.dataset.loaded) == 22


class ConsumesItsState(OwnLoader):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        state.clear()


def test_a_resume_leaves_the_position_fit_for_another_checkpoint():
    tracker = track(OwnLoader())
    take(iter(tracker), 3)
    position = tracker.mark()()
    resume(ConsumesItsState(), position)
    assert position.state.value == {"round": 0, "at": 2}


class KeepsItsEpochUnderAnyName:
    def __init__(self):
        self.offset = 0

    def set_epoch(self, epoch):
        self.offset = 10 * epoch

    def __iter__(self):
        return iter(random.Random(self.offset).sample(range(50), 4))


def test_what_set_epoch_has_assigned_is_restored():
    tracker = track(KeepsItsEpochUnderAnyName())
    list(tracker)
    tracker.loader.set_epoch(1)
    position = tracker.mark(pass_ended=True)()
    resumed, rest = resume(KeepsItsEpochUnderAnyName(), position, BETWEEN_EPOCHS)
    assert rest == [] and list(resumed) == list(tracker)


@pytest.mark.parametrize(("now", "warning"), [([3, 2, 1, 0], "order has changed"), ([0], "ended before batch 2")])
def test_a_loader_that_has_changed_is_reported_once(now, warning, capfd):
    tracker = track([torch.tensor(number) for number in range(4)])
    take(iter(tracker), 2)
    resume([torch.tensor(number) for number in now], tracker.mark()())
    said = capfd.readouterr().err
    assert said.count("warning") == 1 and warning in said


def test_a_released_pass_yields_no_more():
    tracker = track(range(5))
    batches = iter(tracker)
    next(batches)
    tracker.release()
    assert list(batches) == []


def nested(depth):
    return [nested(depth - 1)] if depth else random.Random(0)


@pytest.mark.parametrize(
    ("transforms", "is_said"),
    [(nested(6), False), (nested(12), True), ([*range(40), nested(0)], True), ([*range(40), random.choice], False)],
    ids=["near", "deep", "in a long list", "the global one"],
)
def test_a_generator_that_is_out_of_reach_is_named(transforms, is_said, capfd):
    loader = DataLoader(Numbers(), 4)
    loader.dataset.transforms = transforms
    tracker = track(loader)
    take(iter(tracker), 2)
    resume(loader, tracker.mark()())
    assert ("could not be checked: the loader's generator dataset.transforms." in capfd.readouterr().err) is is_said


def test_workers_that_are_no_longer_persistent_go_unmentioned_if_nothing_is_drawn(capfd):
    tracker = track(DataLoader(Numbers(), 4))
    take(iter(tracker), 3)
    position = tracker.mark()()._replace(shape=LoaderShape(22, 4, 2), workers_rng_at_start={"0": [{}, {}]})
    assert len(resume(DataLoader(Numbers(), 4), position)[1]) == 3
    assert "warning" not in capfd.readouterr().err


class PosesAsItsLoader:
    """Passes ``isinstance(..., DataLoader)`` without being one, as Accelerate's wrappers do."""

    def __init__(self, loader):
        self.inner = loader

    __class__ = property(lambda self: DataLoader)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __iter__(self):
        return iter(self.inner)


def test_a_wrapper_that_poses_as_a_dataloader_resumes_with_other_workers():
    tracker = track(PosesAsItsLoader(DataLoader(Numbers(), 4)))
    take(iter(tracker), 5)
    position = tracker.mark()()._replace(shape=LoaderShape(22, 4, 2))
    assert resume(PosesAsItsLoader(DataLoader(Numbers(), 4)), position)[1] == [[20, 21]]
