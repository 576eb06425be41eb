"""A rank that sleeps, spins, freezes, dies or raises is named, and the job ends everywhere."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

from harness import run, train
from harness.abilities import needs_gloo_recorder, needs_gloo_timeouts
from harness.gallery import is_killed, raises, sleeps
from harness.jobs import source
from lightning_collguard import fast_forward

SOON = {"stall_timeout": 3}


def spins(rank):
    if rank.strikes():
        while True: pass  # fmt: skip  # noqa: E701


def logs_in_a_loop(rank):
    if rank.strikes():
        while True: print("retrying", time.sleep(0.01))  # fmt: skip  # noqa: E701


def waits_on_a_lock(rank):
    if rank.strikes():
        threading.Semaphore(0).acquire()


def freezes(rank):
    if rank.strikes():
        os.kill(os.getpid(), signal.SIGSTOP)


def raises_into_a_barrier(rank):
    try:
        raises(rank)
    except ValueError:
        rank.strategy.barrier("clean up")
        raise


@pytest.mark.parametrize(
    ("fault", "line", "api", "guilty", "world"),
    [
        (sleeps, "time.sleep(1000)", "fabric", 1, 2),
        (sleeps, "time.sleep(1000)", "trainer", 0, 3),
        (spins, "while True", "trainer", 1, 2),
        (spins, "while True", "fabric", 0, 2),
        (logs_in_a_loop, "retrying", "fabric", 1, 2),
        (waits_on_a_lock, "acquire", "trainer", 1, 2),
        (freezes, None, "trainer", 2, 3),
        (freezes, None, "fabric", 1, 2),
        (freezes, None, "fabric", 0, 3),
        (freezes, None, "trainer", 0, 2),
    ],
)
@pytest.mark.sampled
def test_a_stalled_rank_is_named(fault, line, api, guilty, world):
    job = run(train, api=api, step=fault, guilty=[guilty], world=world, options=SOON)
    incident = job.verdict("stalled", [guilty], line, within=3 + 5)
    assert incident["written"] - job.marked() >= 2.5
    assert all(job.codes)


def test_by_default_the_job_ends_at_its_own_timeout_after_one_warning(api):
    job = run(train, api=api, step=sleeps, timeout=6, options={"warn_after": 1})
    assert job.verdict("stalled", [1], "time.sleep(1000)", within=6 + 5)["written"] - job.marked() >= 5.5
    assert [incident["fatal"] for incident in job.incidents] == [False, True]


@needs_gloo_timeouts
def test_on_stall_warn_ends_the_job_no_sooner_than_torch():
    job = run(train, step=sleeps, timeout=7, options={"stall_timeout": 1, "on_stall": "warn"})
    assert not job.incidents[0]["fatal"] and job.incidents[0]["culprits"] == [1]
    assert job.verdict("stalled", [1])["written"] - job.marked() >= 6.5


def naps_often(rank):
    if rank.rank == 1 and rank.step in (2, 4, 6):
        time.sleep(3)


def test_a_warning_is_given_once_per_place():
    job = run(train, step=naps_often, options={"warn_after": 1}).finished()
    assert [(each["kind"], each["culprits"]) for each in job.incidents] == [("stalled", [1])]


@pytest.mark.parametrize(
    ("api", "guilty", "world"), [("fabric", 1, 2), ("trainer", 2, 3), ("trainer", 0, 2), ("fabric", 0, 3)]
)
def test_a_killed_rank_is_named_beside_torchs_error(api, guilty, world):
    job = run(train, api=api, step=is_killed, guilty=[guilty], world=world)
    assert "memory" not in job.verdict("dead", [guilty], within=5)["advice"]
    assert "Traceback" in job.output


@pytest.mark.parametrize(
    ("fault", "api", "guilty", "world"),
    [
        (raises, "fabric", 1, 2),
        (raises, "trainer", 0, 3),
        (raises, "fabric", 0, 2),
        pytest.param(raises_into_a_barrier, "fabric", 2, 3, marks=needs_gloo_recorder),
        pytest.param(raises_into_a_barrier, "trainer", 0, 2, marks=needs_gloo_recorder),
    ],
)
def test_a_raising_rank_leads_with_its_traceback(fault, api, guilty, world):
    job = run(train, api=api, step=fault, guilty=[guilty], world=world)
    assert "ValueError: bad batch" in job.verdict("raised", [guilty], "bad batch", within=5)["traceback"]


class SlowWrite(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with open(f"{path}.part", "wb", buffering=0) as file:
            for _ in range(28):
                file.write(bytes(2**20))
                time.sleep(0.25)
        super().save_checkpoint(checkpoint, path)


@pytest.mark.parametrize(("guilty", "plugins"), [(1, []), (0, [SlowWrite()])])
def test_an_emergency_checkpoint_is_finished_first(guilty, plugins):
    settings = {"callbacks": [OnExceptionCheckpoint(".")], "plugins": plugins, "enable_checkpointing": True}
    job = run(train, api="trainer", step=raises, guilty=[guilty], trainer=settings)
    job.verdict("raised", [guilty], "bad batch", within=None if plugins else 5)
    assert not plugins or torch.load(job.folder / "on_exception.ckpt")["global_step"] == 4


def test_an_error_on_every_rank_is_left_to_python(api):
    job = run(train, api=api, step=raises, guilty=[0, 1])
    assert job.codes == [1, 1] and not job.incidents and not job.leftovers


class HangsInWorker(Dataset):
    def __init__(self, ranks):
        self.ranks = ranks

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index >= 20 and int(os.environ["RANK"]) in self.ranks:
            Path("mark-fault-worker").touch()
            time.sleep(2000)
        return (torch.ones(8),)


def hanging_workers(rank):
    return DataLoader(HangsInWorker(rank.guilty), batch_size=2, num_workers=2)


def test_a_hung_loader_worker_shows_its_own_line(api):
    job = run(train, api=api, data=hanging_workers, options=SOON)
    assert "loader worker" in job.verdict("stalled", [1], "time.sleep(2000)")["summary"]


def test_when_all_loaders_hang_no_rank_is_blamed():
    job = run(train, data=hanging_workers, guilty=[0, 1], options=SOON)
    job.verdict("stalled", [], "time.sleep(2000)")


class StopsAdvancing(IterableDataset):
    def __iter__(self):
        for index in range(100):
            if index == 30 and os.environ["RANK"] == "1":
                time.sleep(3000)
            yield (torch.ones(8),)


def stopping_stream(rank):
    return DataLoader(StopsAdvancing(), num_workers=rank.workers)


def forwarded(rank):
    return fast_forward(rank.loader, 90)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_replay_that_stops_advancing(workers):
    job = run(train, data=stopping_stream, start=forwarded, workers=workers, options=SOON)
    incident = job.verdict("stalled", [1], "time.sleep(3000)")
    assert incident["phase"] == "fast_forward" and incident["groups"][0]["progress"]["done"] == 30
    assert "fast_forward(" in source(incident["groups"][1])


def note_incident(incident):
    with open("called", "a") as file:
        file.write(f"{incident['kind']} {incident['culprits']}\n")
    threading.Event().wait()


def test_on_incident_is_called_once_and_may_block():
    job = run(train, step=sleeps, options={**SOON, "on_incident": note_incident}, world=3)
    job.verdict("stalled", [1])
    assert (job.folder / "called").read_text() == "stalled [1]\n"
