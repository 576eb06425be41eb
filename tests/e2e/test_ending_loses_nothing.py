"""A job that the guard ends finishes its checkpoints, spares what was detached, and shows the verdict last."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.plugins import AsyncCheckpointIO

from harness import run, start, train
from harness.gallery import is_killed, raises, sleeps
from harness.jobs import until
from harness.twins import DEADLINE, TIMEOUT, twins

PARTS = 32
WRITING = 8.0
"""Seconds. Longer than a verdict and the ending that follows it."""


class SlowFile:
    """Takes ``WRITING`` seconds over ``PARTS`` megabytes."""

    def __init__(self, file):
        self.file = file
        self.flush = file.flush

    def write(self, data):
        time.sleep(len(data) / 2**20 * WRITING / PARTS)
        return self.file.write(data)


def write_slowly(path="slow.ckpt"):
    with open(path, "wb", buffering=0) as file:
        Path("writing").touch()
        torch.save([torch.full((2**18,), float(index)) for index in range(PARTS)], SlowFile(file))


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        write_slowly(path)


def saves_while_a_peer_fails(rank):
    if not rank.at(4):
        return
    if rank.writer == "AsyncCheckpointIO":
        rank.save("slow.ckpt")
    if rank.rank in rank.guilty:
        until(Path("writing").exists, 10)
        rank.mark()
        if rank.failure == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("bad batch")
    if "thread" in rank.writer:
        threading.Thread(target=write_slowly).start()
    elif rank.writer == "rank 1":
        write_slowly()


def train_and_save(writer, **settings):
    plugins = [AsyncCheckpointIO(SlowDisk())] if writer == "AsyncCheckpointIO" else []
    guilty = [0] if "rank 1" in writer else [1]
    hooks = {"after": saves_while_a_peer_fails}
    train("trainer", trainer={"plugins": plugins}, writer=writer, guilty=guilty, timeout=60, **hooks, **settings)


def assert_complete(job):
    assert any(job.codes) and not job.leftovers, f"{job.codes} {job.leftovers}\n{job.gist}"
    path = job.folder / "slow.ckpt"
    assert path.stat().st_size > PARTS * 2**20, f"the checkpoint was cut off\n{job.gist}"
    assert [part[0].item() for part in torch.load(path)] == list(range(PARTS))


@pytest.mark.parametrize("failure", ["dies", "raises"])
@pytest.mark.parametrize("writer", ["AsyncCheckpointIO", "a plain thread", "rank 1", "a thread of rank 1"])
@pytest.mark.sampled
def test_a_checkpoint_is_finished_when_a_peer_fails(writer, failure):
    with twins(train_and_save, writer=writer, failure=failure, deadline=35) as (guarded, unguarded):
        assert_complete(unguarded.wait())
        assert_complete(guarded.wait())


def starts_an_upload(rank):
    if rank.at(2):
        subprocess.Popen(["sleep", "60"])  # not detached, so it goes with the job
        # Outside the job's folder, or the harness would take it for a leftover.
        upload = subprocess.Popen(["sleep", "60"], start_new_session=True, cwd="/")
        Path(f"upload-{rank.rank}").write_text(f"{upload.pid} {psutil.Process(upload.pid).create_time()}")


def is_frozen(rank):
    if rank.strikes():
        os.kill(os.getpid(), signal.SIGSTOP)


def live_uploads(job):
    """Return the uploads that the job's ranks started, and that still run."""
    found = []
    for path in job.folder.glob("upload-*"):
        pid, created = path.read_text().split()
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(pid))
            if abs(process.create_time() - float(created)) < 1 and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.parametrize("fault", [sleeps, is_frozen])
def test_a_detached_subprocess_lives_on(fault):
    job = start(train, after=starts_an_upload, step=fault, timeout=TIMEOUT, deadline=DEADLINE)
    try:
        job.wait().verdict("stalled", [1])
        assert len(live_uploads(job)) == 2
    finally:
        for upload in live_uploads(job):
            upload.kill()


def shares_a_screen(rank):
    screen = os.open("process-0.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(screen, 1)
    os.dup2(screen, 2)


def makes_noise(rank):
    """Write to file descriptor 2 all the time, past ``sys.stderr``, as torch's C++ threads do."""

    def write():
        while True:
            os.write(2, b"noise\n")
            time.sleep(0.02)

    threading.Thread(target=write, daemon=True).start()


def assert_verdict_is_last(job):
    _, found, rest = job.output.rpartition("; ending the job")
    assert found and "noise\n" not in rest and rest.splitlines()[-1].startswith("Report:"), job.output[-3000:]


@pytest.mark.parametrize("fault", [sleeps, raises, is_killed])
def test_the_verdict_is_the_last_thing_on_the_screen(fault):
    hooks = {"before": shares_a_screen, "start": makes_noise, "step": fault}
    assert_verdict_is_last(run(train, **hooks, timeout=TIMEOUT, deadline=DEADLINE))


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [sleeps, is_killed])
def test_the_verdict_is_the_last_thing_on_the_screen_on_nccl(fault):
    settings = {"options": {"stall_timeout": 6}, "gpu": True, "deadline": 120}
    assert_verdict_is_last(run(train, before=shares_a_screen, step=fault, **settings))


@pytest.mark.parametrize(
    ("launcher", "failure"), [("self", "dies"), ([], "raises")], ids=["Lightning, dies", "torchrun, raises"]
)
def test_a_checkpoint_is_finished_under_a_launcher(launcher, failure):
    """There is no unguarded twin: both launchers end the other ranks of such a job, which cuts its checkpoint off."""
    settings = {"launcher": launcher, "deadline": 120}
    assert_complete(run(train_and_save, writer="AsyncCheckpointIO", failure=failure, **settings))


class Alerts(L.Callback):
    def on_exception(self, trainer, module, error):
        time.sleep(5)
        Path(f"alerted-{trainer.global_rank}").touch()


def adds_the_alert_after_the_guard(rank):
    rank.trainer.callbacks.append(Alerts())


def test_a_rank_that_raised_finishes_its_on_exception_hooks():
    job = run(train, api="trainer", start=adds_the_alert_after_the_guard, step=raises, guilty=[0])
    job.verdict("raised", [0])
    assert (job.folder / "alerted-0").exists()


def appends_for_ever():
    with open("metrics.bin", "ab", buffering=0) as file:
        while file.write(bytes(2**16)):
            time.sleep(0.02)


def hangs_beside_a_busy_thread(rank):
    if rank.strikes():
        threading.Thread(target=appends_for_ever, daemon=True).start()
        time.sleep(1000)


def test_a_thread_that_writes_some_other_file_does_not_keep_the_job_alive():
    run(train, after=hangs_beside_a_busy_thread, guilty=[1], options={"stall_timeout": 2}).verdict("stalled", [1])
