"""Slow but healthy: each job outlasts its timeout guarded, dies of it unguarded, and trains the same weights."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader, IterableDataset

from harness import run, start, train
from harness.abilities import GLOO_TIMEOUTS, needs_gloo_timeouts
from lightning_collguard import fast_forward, phase
from lightning_collguard.diagnosis import errors

TIMEOUT, DELAY = 3, 10


def work(rank, each=lambda: None):
    for _ in range(40):
        time.sleep(rank.delay / 40)
        each()


class Stream(IterableDataset):
    def __init__(self, pause):
        self.pause = pause

    def __iter__(self):
        for index in range(46):
            time.sleep(self.pause if index < 40 else 0)
            yield (torch.full((8,), index / 46),)


def one_slow_stream(rank):
    return DataLoader(Stream(rank.delay / 40 if rank.rank in rank.guilty else 0))


def forwarded(rank):
    return fast_forward(rank.loader, 40)


def skipped_by_hand(rank):
    batches = iter(rank.loader)
    for _ in range(40):
        next(batches)
    rank.fabric.barrier()
    return batches


class SlowDisk(TorchCheckpointIO):
    """Moves a megabyte at a time, on rank 0 when saving and on rank 1 when loading."""

    def __init__(self, delay):
        super().__init__()
        self.delay = delay

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with open(path, "wb", buffering=0) as file:
            work(self, lambda: file.write(bytes(2**20)))
        super().save_checkpoint(checkpoint, path)

    def load_checkpoint(self, path, *args, **kwargs):
        if dist.get_rank() == 1:
            with open("/dev/zero", "rb", buffering=0) as file:
                work(self, lambda: file.read(2**20))
        return super().load_checkpoint(path, *args, **kwargs)


def use_slow_disk(rank):
    rank.strategy.checkpoint_io = SlowDisk(rank.delay)


def save_midway(rank):
    if rank.at(5):
        rank.save()


def save_then_load(rank):
    if rank.at(5):
        rank.save()
        use_slow_disk(rank)
        rank.fabric.load("model.ckpt", {"model": rank.model})


def upload_after_save(rank):
    if rank.at(5):
        rank.save()
        if rank.rank == 0:
            with open("upload", "wb", buffering=0) as file:
                work(rank, lambda: file.write(bytes(2**20)))
            os.unlink("upload")


def evaluate_on_rank_0(rank):
    with phase("evaluate", total=40) as progress:
        if rank.rank == 0:
            work(rank, progress.advance)


def all_enter_between_steps(rank):
    if rank.at(8):
        evaluate_on_rank_0(rank)


def rank_0_enters_alone(rank):
    if rank.rank == 0 and rank.step <= rank.steps:
        evaluate_on_rank_0(rank)


def rank_0_enters_after_save(rank):
    if rank.at(8):
        rank.save()
        rank_0_enters_alone(rank)


def own_gather_loop(rank):
    if rank.at(8):
        with phase("export") as progress:
            for index, parameter in enumerate(rank.model.parameters()):
                parameter.full_tensor()
                if rank.rank == 0 and index == 1:
                    work(rank, progress.advance)


def short_lived_subgroup(rank):
    if rank.at(2):
        rank.group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    if rank.at(8):
        time.sleep(rank.delay if rank.rank == 1 else 0)
        dist.all_reduce(torch.ones(1), group=rank.group)


STEADY = {"pause": 0.25}  # long enough for the timeouts to close
CASES = {
    "fast_forward": ("fabric", {"data": one_slow_stream, "start": forwarded}),
    "fast_forward, rank 0 of 3": ("fabric", {"data": one_slow_stream, "start": forwarded, "guilty": [0], "world": 3}),
    "skip loop": ("fabric", {"data": one_slow_stream, "start": skipped_by_hand}),
    "write, fabric": ("fabric", {"start": use_slow_disk, "after": save_midway}),
    "write, trainer": ("trainer", {"start": use_slow_disk, "after": save_midway, **STEADY}),
    "read": ("fabric", {"after": save_then_load}),
    "work after a save": ("trainer", {"after": upload_after_save}),
    "phase on all ranks, fabric": ("fabric", {"after": all_enter_between_steps, **STEADY}),
    "phase on all ranks, trainer": ("trainer", {"after": all_enter_between_steps, **STEADY}),
    "lone phase at start-up": ("trainer", {"start": rank_0_enters_alone}),
    "lone phase at epoch end, fabric": ("fabric", {"epoch_end": rank_0_enters_alone, "epochs": 2, **STEADY}),
    "lone phase at epoch end, trainer": ("trainer", {"epoch_end": rank_0_enters_alone, "epochs": 2, **STEADY}),
    "lone phase after a save": ("fabric", {"after": rank_0_enters_after_save, **STEADY}),
    "own gather loop": ("fabric", {"after": own_gather_loop, "kind": "fsdp2"}),
    "subgroup with a short timeout": ("fabric", {"after": short_lived_subgroup, "timeout": 60}),
}


@needs_gloo_timeouts
@pytest.mark.parametrize("case", CASES)
def test_survives_guarded_and_dies_unguarded(case):
    api, settings = CASES[case]
    settings = {"api": api, "timeout": TIMEOUT, **settings}
    reference = run(train, **{**settings, "timeout": 60, "pause": 0}, guarded=False, delay=0).finished()
    guarded = start(train, **settings, delay=DELAY)
    unguarded = start(train, **settings, guarded=False, delay=DELAY)
    guarded.wait().finished(quiet=True)
    assert any(unguarded.wait().codes) and errors.is_timeout(unguarded.output)
    assert guarded.result() == reference.result()


@needs_gloo_timeouts
def test_a_trainer_reads_its_checkpoint_slowly():
    first = run(train, api="trainer", guarded=False, end=save_at_end).finished()
    settings = {"api": "trainer", "timeout": TIMEOUT, "epochs": 2, "checkpoint": str(first.folder / "model.ckpt")}
    settings["trainer"] = {"plugins": [SlowDisk(DELAY)]}
    guarded, unguarded = start(train, **settings), start(train, **settings, guarded=False)
    assert guarded.wait().finished(quiet=True).result()["steps"] == 20
    assert any(unguarded.wait().codes)
    slowest = guarded.report("status.json")["phases"]["load_checkpoint"]["slowest"][0]
    assert slowest["rank"] == 1 and slowest["last"] >= DELAY


def save_at_end(rank):
    rank.save()


def test_equally_slow_replay_shows_progress_and_no_alarm():
    settings = {"data": one_slow_stream, "start": forwarded, "guilty": [0, 1], "delay": 6}
    job = run(train, **settings, timeout=TIMEOUT, options={"warn_after": 2, "stall_timeout": 3}).finished(quiet=True)
    assert "/40 batches" in job.output and "ETA" in job.output
    assert job.output.count("fast_forward: 40 batches replayed (rank 0 ") == 1


def lone_phase_between_steps(rank):
    if rank.at(12, 0):
        evaluate_on_rank_0(rank)


@needs_gloo_timeouts
def test_a_lone_phase_between_steps_fails_once_and_is_then_remembered():
    settings = {"after": lone_phase_between_steps, "delay": 14, "steps": 14, "timeout": TIMEOUT, **STEADY}
    first = run(train, **settings)
    assert "on all ranks" in first.verdict("stalled", [0])["advice"]
    second = run(train, **settings, folder=first.folder)
    assert second.codes == [0, 0] and len(second.incidents) == 1


def endless_phase(rank):
    if rank.at(2):
        with phase("endless") as progress:
            while rank.rank == 1:
                time.sleep(0.1)
                progress.advance()


@needs_gloo_timeouts
def test_max_wait_caps_a_wait_that_progress_extends():
    job = run(train, after=endless_phase, timeout=TIMEOUT, options={"max_wait": 5})
    assert "max_wait" in job.verdict("stalled", [1])["advice"]


def fits_again_and_is_slow(rank):
    """Rank 1 lags, so rank 0's guard lives on into the second call, where rank 0 waits beyond the timeout."""
    time.sleep(2 * rank.rank)
    rank.hooks = {"start": rank_1_enters_alone}
    rank.trainer.fit_loop.max_epochs += 1
    rank.trainer.fit(rank.model)


def rank_1_enters_alone(rank):
    if rank.rank == 1:
        with phase("tokenize") as progress:
            for _ in range(10 * DELAY):
                time.sleep(0.1)
                progress.advance()


@needs_gloo_timeouts
def test_a_slow_rank_survives_in_a_second_fit():
    job = run(train, api="trainer", timeout=TIMEOUT + 1, end=fits_again_and_is_slow).finished(quiet=True)
    assert job.result()["steps"] == 20


def test_the_guard_says_when_it_cannot_change_timeouts():
    assert ("cannot change gloo's timeouts" in run(train).finished(quiet=True).output) != GLOO_TIMEOUTS
