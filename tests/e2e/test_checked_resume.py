"""With a loader of an unknown kind, a resume is exact, or says once that it is not or that it could not be checked."""

import random
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader

from harness.data import Numbers, OwnLoader, Stream, values
from harness.resuming import Loop
from lightning_collguard import ResumableLoader

pytestmark = pytest.mark.filterwarnings("ignore")


class Counts:
    """Shuffles by a count of its passes, under a name that may or may not say so."""

    def __init__(self, name):
        self.name = name
        setattr(self, name, 0)

    def __iter__(self):
        yield from random.Random(getattr(self, self.name)).sample(range(50), 4)
        setattr(self, self.name, getattr(self, self.name) + 1)


class ShufflesInPlace:
    def __init__(self):
        self.items = list(range(4))

    def __len__(self):
        return 4

    def __iter__(self):
        self.items.append(self.items.pop(0))
        return iter(self.items)


class KeepsItInAClosure:
    def __init__(self):
        passes = iter(range(100))
        self.next_pass = lambda: next(passes)

    def __iter__(self):
        return iter(random.Random(self.next_pass()).sample(range(50), 4))


class ForgetsItsOffset(OwnLoader):
    """Its state lacks something that changes with every batch."""

    def __init__(self):
        super().__init__()
        self.history = []

    def __iter__(self):
        for batch in super().__iter__():
            self.history.append(0)
            yield batch + len(self.history)


class SetsItsOrder(Stream):
    wants_epoch = True

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.order = random.Random(epoch).sample(range(50), 4)

    def __iter__(self):
        return iter(self.order)


class DrawsInPersistentWorkers(Stream):
    def __iter__(self):
        return (sample + random.random() for sample in super().__iter__())


def resume_everywhere(make, folder, capfd, which=slice(None)):
    """Yield, for each checkpoint: its name, whether the samples were right, and the warnings."""
    whole = Loop(make, folder, ("batch", "epoch"))
    for path, at in list(whole.saved.items())[which]:
        capfd.readouterr()
        is_exact = Loop(make, checkpoint=path).seen == whole.seen[at:]
        yield path.stem, is_exact, [line for line in capfd.readouterr().err.splitlines() if "warning" in line]


@pytest.mark.parametrize(
    ("make", "which"),
    [
        (lambda: Counts("num_passes"), slice(None)),
        (lambda: DataLoader(SetsItsOrder(), 1), slice(None)),
        (lambda: DataLoader(DrawsInPersistentWorkers((8,)), 2, num_workers=1, persistent_workers=True), slice(4, 7)),
    ],
)
def test_what_can_be_found_is_restored(make, which, tmp_path, capfd):
    for name, is_exact, warnings in resume_everywhere(make, tmp_path, capfd, which):
        assert is_exact and not warnings, name


@pytest.mark.parametrize(
    ("make", "which", "cause"),
    [
        (lambda: Counts("n"), slice(None), "Counts.n"),
        (ShufflesInPlace, slice(None), "ShufflesInPlace.items"),
        (lambda: DataLoader(Numbers(4), sampler=ShufflesInPlace()), slice(None), "ShufflesInPlace.items"),
        (KeepsItInAClosure, slice(5, None), "started afresh"),
        (ForgetsItsOffset, slice(None), "state_dict() lacks"),
    ],
)
def test_what_cannot_be_restored_is_never_silent(make, which, cause, tmp_path, capfd):
    outcomes = list(resume_everywhere(make, tmp_path, capfd, which))
    for name, is_exact, warnings in outcomes:
        assert len(warnings) == 1 or (is_exact and not warnings), name
    assert any(cause in warning for _, _, warnings in outcomes for warning in warnings)


@dataclass
class Record:
    tokens: torch.Tensor


def resume(before, after):
    first = ResumableLoader(before)
    iterator = iter(first)
    next(iterator)
    second = ResumableLoader(after)
    second.load_state_dict(first.state_dict())
    return list(second)


def test_batches_that_are_objects_are_compared(capfd):
    records = [Record(torch.tensor([index])) for index in range(3)]
    assert [values(record.tokens) for record in resume(records, records)] == [[1], [2]]
    assert "warning" not in capfd.readouterr().err
    resume(records, records[::-1])
    assert "order has changed" in capfd.readouterr().err


def test_batches_that_cannot_be_read_are_reported(capfd):
    batches = [torch.empty(2, device="meta")] * 3
    assert len(resume(batches, batches)) == 2
    assert capfd.readouterr().err.count("could not be checked") == 1
