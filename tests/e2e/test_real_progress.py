"""Only real progress extends a wait: a busy stuck rank ends at its timeout, and slow transfers survive."""

import io
import logging
import os
import tempfile
import threading
import time
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

from harness import object_store, run, train
from harness.abilities import GLOO_RECORDER, needs_gloo_timeouts
from harness.gallery import sleeps
from harness.twins import assert_timed_out, twins

TIMEOUT = 3
SLOW = 9
"""How long slow work takes, in seconds."""
SOON = TIMEOUT + 9
"""A verdict on a stuck rank comes within this many seconds of the fault."""
STUCK = {"timeout": TIMEOUT, "deadline": SOON + 12}
MEGABYTE = 2**20


def reads(size):
    path = Path("status.bin")
    if not path.exists():
        path.write_bytes(bytes(size))
    path.read_bytes()


def writes(size):
    Path("status.bin").write_bytes(bytes(size))


def replaces():
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        file.write(bytes(MEGABYTE))
    os.replace(file.name, "status.bin")


def saves_a_tensor():
    torch.save(torch.zeros(MEGABYTE // 4), "status.pt")


LOOPS = {
    "re-reads a small file quickly": (partial(reads, 32 * 1024), 0.005),
    "re-reads a large file": (partial(reads, 32 * MEGABYTE), 0.4),
    "rewrites a small file quickly": (partial(writes, 32 * 1024), 0.005),
    "rewrites a large file": (partial(writes, 16 * MEGABYTE), 0.4),
    "rewrites through a temporary name": (replaces, 0.1),
    "rewrites with torch.save": (saves_a_tensor, 0.1),
}


def loops(rank):
    if rank.strikes():
        work, pause = LOOPS[rank.loop]
        while True:
            work()
            time.sleep(pause)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_rank_that_loops_over_one_file_ends_at_its_timeout(loop):
    run(train, after=loops, loop=loop, **STUCK).verdict("stalled", [1], within=SOON)


def repeat_on_a_thread(work):
    def repeat():
        while True:
            work()
            time.sleep(0.1)

    threading.Thread(target=repeat, daemon=True).start()


class HungDisk(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with open(path, "wb"):
            time.sleep(1000)


def logs_during_a_hung_save(rank):
    if rank.strikes():
        logger = logging.Logger("bulk")
        logger.addHandler(logging.FileHandler("train.log"))
        repeat_on_a_thread(lambda: [logger.info("metrics: %s", "0.5 " * 4096) for _ in range(20)])
    if rank.at(4):
        rank.strategy.checkpoint_io = HungDisk()
        rank.save()


def iterates_its_own_loader(rank):
    if rank.at(2):
        repeat_on_a_thread(partial(next, iter(DataLoader(range(10**6)))))


def reduces_on_its_own_group(rank):
    if rank.at(2):
        group = dist.new_group(timeout=timedelta(minutes=5))
        repeat_on_a_thread(lambda: dist.all_reduce(torch.ones(1), group=group))


BUSY_THREADS = {
    "logs during a hung save": {"api": "trainer", "after": logs_during_a_hung_save, "guilty": [0]},
    "iterates a loader": {"after": iterates_its_own_loader, "step": sleeps, "guilty": [1]},
    "runs collectives": {"after": reduces_on_its_own_group, "step": sleeps, "guilty": [1]},
}


@pytest.mark.parametrize("thread", BUSY_THREADS)
def test_a_stuck_rank_ends_at_its_timeout_while_another_thread(thread):
    if thread == "runs collectives" and not GLOO_RECORDER:
        pytest.skip("only the flight recorder shows which thread has called a collective")
    settings = BUSY_THREADS[thread]
    run(train, **settings, **STUCK).verdict("stalled", settings["guilty"], within=SOON)


def shards():
    return [Path(f"shard-{index}.bin") for index in range(3 * SLOW)]


def make_shards(rank):
    for shard in shards() if rank.rank == 1 else ():
        shard.write_bytes(os.urandom(MEGABYTE))


def goes_through_shards(rank):
    for shard in shards() if rank.rank == 1 else ():
        shard.read_bytes() if rank.reading else shard.write_bytes(os.urandom(MEGABYTE))
        time.sleep(1 / 3)  # nearly all the time, no file is open


@needs_gloo_timeouts
@pytest.mark.parametrize("reading", [False, True], ids=["writes", "reads"])
def test_a_rank_that_goes_through_many_files_survives(reading):
    hooks = {"start": goes_through_shards, **({"before": make_shards} if reading else {})}
    with twins(**hooks, reading=reading, timeout=TIMEOUT) as (guarded, unguarded):
        assert_timed_out(unguarded, 0)
        guarded.wait().finished(quiet=True)


def ballast():
    """Return a tensor that takes ``SLOW`` seconds to reach or leave the slow bucket."""
    return torch.ones(SLOW * object_store.RATE, dtype=torch.uint8)


def connects(rank):
    object_store.connect(rank.protocol, rank.port)


def uploads(rank):
    if rank.at(4):
        rank.mark()
        path = f"{rank.protocol}://{rank.bucket}/{Path.cwd().name}.ckpt"
        if rank.fabric:
            rank.fabric.save(path, {"model": rank.model, "ballast": ballast()})
        else:
            rank.model.on_save_checkpoint = lambda checkpoint: checkpoint.update(ballast=ballast())
            rank.trainer.save_checkpoint(path)


def downloads(rank):
    bucket = "slow" if rank.rank == 1 else "fast"
    assert rank.fabric.load(f"{rank.protocol}://{bucket}/model.ckpt")["ballast"].equal(ballast())


def client_of(store, protocol):
    """Return the settings of a job that uses ``store``."""
    if protocol == "s3" and not find_spec("s3fs"):
        pytest.skip("needs s3fs")
    return {"before": connects, "protocol": protocol, "port": store.server_port, "timeout": TIMEOUT, "deadline": 40}


@needs_gloo_timeouts
@pytest.mark.parametrize(("protocol", "api"), [("s3", "trainer"), ("sync", "fabric")])
def test_a_slow_save_to_an_object_store_survives(protocol, api):
    with (
        object_store.serve() as store,
        twins(api=api, after=uploads, bucket="slow", **client_of(store, protocol)) as (guarded, unguarded),
    ):
        assert_timed_out(unguarded, 1)
        guarded.wait().finished(quiet=True)
    assert torch.load(io.BytesIO(store.objects[f"{guarded.folder.name}.ckpt"]))["ballast"].equal(ballast())


@needs_gloo_timeouts
@pytest.mark.parametrize("protocol", ["s3", "sync"])
def test_a_slow_load_from_an_object_store_survives(protocol):
    torch.save({"ballast": ballast()}, checkpoint := io.BytesIO())
    with object_store.serve() as store:
        store.objects["model.ckpt"] = checkpoint.getvalue()
        with twins(start=downloads, **client_of(store, protocol)) as (guarded, unguarded):
            assert_timed_out(unguarded, 0)
            guarded.wait().finished(quiet=True)


@pytest.mark.parametrize("protocol", ["s3", "sync"])
def test_a_save_to_a_store_that_stops_reading_ends_at_its_timeout(protocol):
    with object_store.serve() as store:
        job = run(train, after=uploads, bucket="stuck", **client_of(store, protocol))
    job.verdict("stalled", [0], within=SOON + 1)


def pings_from_timers_and_hangs(rank):
    def ping():
        torch.distributed.all_reduce(torch.ones(1), group=rank.side)
        timer = threading.Timer(0.3, ping)
        timer.daemon = True
        timer.start()

    if rank.at(2):
        rank.side = torch.distributed.new_group()
        ping()
    if rank.strikes():
        time.sleep(1000)


@needs_gloo_timeouts
def test_collectives_of_threads_that_come_and_go_are_not_progress():
    run(train, after=pings_from_timers_and_hangs, **STUCK).verdict("stalled", [1], within=SOON)
