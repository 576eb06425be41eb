"""Where a resume cannot be exact it says so once, with the cause, and does the nearest sensible thing."""

import random
import subprocess
import sys
import time

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from harness import Rank, run
from harness.data import Numbers, OwnLoader, SizedOwnLoader, Stream
from harness.resuming import Run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard.resume import serialization

pytestmark = pytest.mark.filterwarnings("ignore")


def warning(text):
    (line,) = [line for line in text.splitlines() if "not exact" in line]
    return line


def batches(run):
    return [record for record in run.seen if record[0] != "validation"]


def checkpoint(loader, folder, number=2, hooks=("batch_end",), **trainer):
    whole = Run(loader, folder, hooks, **trainer)
    return whole, *list(whole.saved.items())[number]


@pytest.mark.parametrize("loader", ["distributed, workers", "stream, persistent", "own state, sized"])
@pytest.mark.parametrize("number", [2, 5, 6, 9])
def test_a_checkpoint_made_without_the_callback(loader, number, tmp_path, capfd):
    if loader.startswith("own") and number in (5, 6):
        pytest.skip("Lightning's saved state of a finished epoch says nothing of the next")
    whole, path, at = checkpoint(loader, tmp_path, number, ("batch_end", "epoch_end"), resume=(), max_epochs=2)
    assert Run(loader, checkpoint=path, max_epochs=2).seen == whole.seen[at:]
    assert "without ExactResume" in warning(capfd.readouterr().err)


def test_another_batch_size_goes_on_from_the_same_sample(tmp_path, capfd):
    _, path, _ = checkpoint("sequential", tmp_path)
    resumed = Run(lambda: DataLoader(Numbers(), 2), checkpoint=path, max_epochs=1)
    assert [value for record in batches(resumed) for value in record[3]] == list(range(12, 22))
    assert "batch size was 4 and is now 2" in warning(capfd.readouterr().err)


@pytest.mark.parametrize("size", [30, 5])
def test_another_dataset_length(size, tmp_path, capfd):
    _, path, _ = checkpoint("sequential", tmp_path)
    resumed = Run(lambda: DataLoader(Numbers(size), 4), checkpoint=path, max_epochs=2)
    assert len(batches(resumed)) == {30: 5 + 8, 5: 2}[size]
    assert f"length was 22 and is now {size}" in warning(capfd.readouterr().err)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: DataLoader(Numbers(), 4), lambda: DataLoader(Numbers(), 4, sampler=range(21, -1, -1))),
        (lambda: DataLoader(Stream((22,)), 4), lambda: DataLoader(Stream((3, 19)), 4)),
        (lambda: DataLoader(Stream((11, 11)), 4, num_workers=2), lambda: DataLoader(Stream((3, 19)), 4, num_workers=2)),
    ],
)
def test_a_changed_order_is_caught_by_the_fingerprint(before, after, tmp_path, capfd):
    Run(after, checkpoint=checkpoint(before, tmp_path, max_epochs=1)[1], max_epochs=1)
    assert "order has changed" in warning(capfd.readouterr().err)


@pytest.mark.parametrize("loader", ["shuffled", "stream", "own state"])
def test_a_mid_accumulation_checkpoint_goes_back_to_the_last_step(loader, tmp_path, capfd):
    whole, path, at = checkpoint(loader, tmp_path, 4, ("batch_end", "accumulating"), accumulate_grad_batches=3)
    Run(loader, checkpoint=path, accumulate_grad_batches=3).continues(whole, at - 2)
    assert "between two optimizer steps" in warning(capfd.readouterr().err)


def test_augmentation_in_workers_needs_a_replay(tmp_path, capfd):
    def make():
        return DataLoader(Numbers(noise=True), 4, shuffle=True, num_workers=2)

    whole, path, at = checkpoint(make, tmp_path, max_epochs=2)
    skipped = Run(make, checkpoint=path, max_epochs=2)
    assert [list(map(int, r[3])) for r in batches(skipped)] == [list(map(int, r[3])) for r in batches(whole)[at:]]
    assert "replay=True" in warning(capfd.readouterr().err)
    Run(make, checkpoint=path, max_epochs=2, resume=[True]).continues(whole, at)
    assert "not exact" not in capfd.readouterr().err


def with_workers(workers, *, noise=True, persistent=False, loader=DataLoader):
    return lambda: loader(Numbers(noise=noise), 4, shuffle=True, num_workers=workers, persistent_workers=persistent)


@pytest.mark.parametrize(
    ("before", "after", "number", "replay"),
    [(2, 0, 2, False), (0, 1, 6, False), (2, 1, 2, False), (2, 1, 2, True), (1, 0, 6, False)],
    ids=["to none", "from none, between epochs", "to fewer", "to fewer, replayed", "to none, between epochs"],
)
def test_augmentation_by_another_number_of_workers(before, after, number, replay, tmp_path, capfd):
    _, path, _ = checkpoint(with_workers(before), tmp_path, number, ("batch_end", "epoch_end"), max_epochs=2)
    Run(with_workers(after), checkpoint=path, max_epochs=2, resume=[replay])
    assert f"num_workers={before} and now has {after}, and it draws random numbers" in warning(capfd.readouterr().err)


@pytest.mark.parametrize(
    ("before", "after", "seeded", "stateful"), [(2, 0, False, False), (1, 2, False, True), (2, 0, True, False)]
)
def test_another_number_of_workers_is_exact_with_no_draws_or_seeded_ones(
    before, after, seeded, stateful, tmp_path, capfd
):
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader if stateful else DataLoader
    settings = {"max_epochs": 2, "seed_batches": seeded}
    whole, path, at = checkpoint(with_workers(before, noise=seeded, loader=loader), tmp_path, **settings)
    Run(with_workers(after, noise=seeded, loader=loader), checkpoint=path, **settings).continues(whole, at)
    assert "warning" not in capfd.readouterr().err


def test_new_workers_that_shuffle_before_the_first_epochs_hooks_are_named(tmp_path, capfd):
    _, path, _ = checkpoint(with_workers(0), tmp_path, max_epochs=1)
    Run(with_workers(1), checkpoint=path, max_epochs=1)
    assert "num_workers=0 and now has 1, and batch 3 is not the one" in warning(capfd.readouterr().err)


def test_workers_that_are_no_longer_persistent_shift_the_shuffle(tmp_path, capfd):
    whole, path, at = checkpoint(with_workers(1, noise=False, persistent=True), tmp_path, max_epochs=2)
    assert Run(with_workers(0, noise=False), checkpoint=path, max_epochs=2).seen != whole.seen[at:]
    assert "persistent_workers=True and now has False" in warning(capfd.readouterr().err)


def test_a_stream_with_another_number_of_workers_between_epochs(tmp_path, capfd):
    def stream(workers):
        return lambda: DataLoader(Stream((8, 8)), 4, num_workers=workers)

    whole, path, at = checkpoint(stream(2), tmp_path, 0, ("epoch_end",), max_epochs=2)
    assert Run(stream(1), checkpoint=path, max_epochs=2).seen != whole.seen[at:]
    assert "changes a stream's order" in warning(capfd.readouterr().err)


def test_an_epoch_end_hook_that_needs_the_epochs_outputs(tmp_path, capfd):
    whole, path, at = checkpoint("sequential", tmp_path, 5)
    hook = LambdaCallback(on_train_epoch_end=lambda _, module: [r for r in module.seen if len(r) > 2][-1])
    assert Run("sequential", checkpoint=path, callbacks=[hook]).seen == whole.seen[at:]
    assert "not exact" not in capfd.readouterr().err


class HoldsAnObject(OwnLoader):
    def state_dict(self):
        return {**super().state_dict(), "where": range(3)}


def test_state_that_cannot_be_packed(tmp_path):
    with pytest.raises(TypeError, match="range"):
        serialization.pack(HoldsAnObject().state_dict())
    path = checkpoint(HoldsAnObject, tmp_path)[1]
    entry = torch.load(path, weights_only=False)["collguard_resume"]
    assert "held a range" in serialization.unpack(entry["ranks"][0].numpy().tobytes())["flaws"][0]


class HoldsMuch(SizedOwnLoader):
    """Its state does not compress, or compresses to nearly nothing."""

    def __init__(self, size, compressible=False):
        super().__init__()
        self.buffer = bytes(size) if compressible else random.Random(0).randbytes(size)

    def state_dict(self):
        return {**super().state_dict(), "buffer": self.buffer}


@pytest.mark.parametrize("size", [70_000, 120_000], ids=["with the rest of the rank's state", "by itself"])
def test_state_over_the_limit_is_left_out_of_the_save(size, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_BYTES", 100_000)
    whole, path, at = checkpoint(lambda: HoldsMuch(size), tmp_path, max_epochs=1)
    Run(lambda: HoldsMuch(size), checkpoint=path, max_epochs=1).continues(whole, at)
    assert "larger than the limit" in warning(capfd.readouterr().err)


def test_stored_loader_state_over_the_limit_does_not_end_the_resume(tmp_path, capfd, monkeypatch):
    whole, path, at = checkpoint(lambda: HoldsMuch(120_000, compressible=True), tmp_path, max_epochs=1)
    monkeypatch.setattr(serialization, "MAX_BYTES", 100_000)
    Run(SizedOwnLoader, checkpoint=path, max_epochs=1).continues(whole, at)
    assert "larger than the limit" in warning(capfd.readouterr().err)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ({"format": 99}, "upgrade"),
        ({"ranks": {0: torch.zeros(9, dtype=torch.uint8)}}, "damaged"),
        ({"ranks": 3}, "damaged"),
    ],
)
def test_state_that_cannot_be_read(damage, said, tmp_path, capfd):
    whole, path, at = checkpoint("sequential", tmp_path)
    content = torch.load(path)
    content["collguard_resume"].update(damage)
    torch.save(content, path)
    assert Run("sequential", checkpoint=path).seen == whole.seen[at:]
    assert said in warning(capfd.readouterr().err)


def test_the_checkpoint_loads_with_weights_only_and_without_this_package(tmp_path):
    path = checkpoint("batch sampler", tmp_path)[1]
    check = (
        f"import sys, torch; torch.load({str(path)!r}, weights_only=True); "
        "assert 'lightning_collguard' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)
    assert Run("batch sampler", checkpoint=path, resume=()).trainer.current_epoch == 3


def in_order():
    return DataLoader(Numbers(48), 2, sampler=torch.utils.data.DistributedSampler(Numbers(48), shuffle=False))


def fits(path=None, hooks=(), lone=False):
    def saves_alone(trainer, *_):
        if trainer.global_rank == 0 and trainer.global_step == 3 and lone:
            started = time.monotonic()
            torch.save(trainer._checkpoint_connector.dump_checkpoint(), "lone.ckpt")
            assert time.monotonic() - started < 8

    line_up()
    settings = {"strategy": make_strategy("trainer", timeout=8), "max_epochs": 1, **hardware()}
    fitted = Run(
        in_order, ".", hooks, checkpoint=path, callbacks=[LambdaCallback(on_train_batch_end=saves_alone)], **settings
    )
    Rank({}, {}).publish([value for record in batches(fitted) for value in record[3]])


def test_another_world_size_goes_on_from_the_same_sample():
    first = run(fits, hooks=["batch_end"]).finished(quiet=True)
    second = run(fits, path=first.folder / "5-batch_end-6.ckpt", world=3).finished()
    assert sorted(value for rank in range(3) for value in second.result(rank)) == list(range(24, 48))
    assert "world size of 2" in warning(second.output)


def test_a_save_by_one_rank_completes_and_is_marked():
    first = run(fits, lone=True).finished()
    assert torch.load(first.folder / "lone.ckpt")["collguard_resume"]["exact"] is False
    second = run(fits, path=first.folder / "lone.ckpt").finished()
    assert [second.result(rank) for rank in (0, 1)] == [first.result(rank)[6:] for rank in (0, 1)]
    assert "rank 1 took no part" in warning(second.output)
