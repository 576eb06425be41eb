"""Whatever blocks or breaks the guard, a hung job ends at its timeout and a healthy one finishes."""

import ctypes
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.loggers import TensorBoardLogger

from harness import containers, run, start, train
from harness.abilities import GLOO_TIMEOUTS
from harness.gallery import sleeps
from harness.jobs import until
from harness.twins import DEADLINE, ENDING, TIMEOUT, assert_ended_in_time, assert_timed_out, both_finish, twins
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.monitor import monitor

MOUNT = "dead-mount"
HANG = {"timeout": TIMEOUT, "deadline": DEADLINE, "step": sleeps}
TALKATIVE = {"warn_after": 1}
"""Gives the guard something to print and to write well before the timeout."""


def block():
    time.sleep(1000)


def kill_the_mount(rank):
    """Make every call that names a path under ``MOUNT`` block, on every thread of this process."""

    def touch(path):
        if isinstance(path, str | bytes | os.PathLike) and MOUNT in os.fsdecode(path):
            block()

    def blocking(original):
        return lambda path, *args, **kwargs: touch(path) or original(path, *args, **kwargs)

    os.stat, os.lstat = blocking(os.stat), blocking(os.lstat)
    events = {"open", "os.mkdir", "os.rename", "os.remove", "os.listdir", "os.scandir"}
    sys.addaudithook(lambda event, arguments: touch(arguments[0]) if event in events else None)


def kill_the_mount_midway(rank):
    if rank.at(3):
        kill_the_mount(rank)


class PlainWriter(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        Path(path).write_bytes(b"never written")


def saves_to_a_dead_mount(rank):
    if rank.at(4):
        rank.strategy.checkpoint_io = PlainWriter()
        kill_the_mount(rank)
        rank.mark()
        rank.save(f"{MOUNT}/model.ckpt")


@pytest.mark.parametrize("api", ["fabric", "trainer"])
def test_a_save_to_a_dead_mount_ends_at_its_timeout(api):
    with twins(api=api, after=saves_to_a_dead_mount, timeout=TIMEOUT) as (guarded, unguarded):
        assert_timed_out(unguarded, 1)
        assert_ended_in_time(guarded)


def pipe_stderr(rank):
    rank.unread, writer = os.pipe()
    os.dup2(writer, 2)
    rank.filler = os.open(f"/proc/self/fd/{writer}", os.O_WRONLY | os.O_NONBLOCK)


def fill_stderr(rank):
    if rank.at(3):
        for size in (4096, 1):
            with suppress(BlockingIOError):
                while True:
                    os.write(rank.filler, bytes(size))


class BlockedHandler(logging.Handler):
    def emit(self, record):
        block()


def block_the_log_handler(rank):
    if rank.at(3):
        logging.getLogger("lightning_collguard").addHandler(BlockedHandler())


class BlockedLogger(TensorBoardLogger):
    """Blocks in every call that writes, once the fault has struck."""

    def __getattribute__(self, name):
        if name in ("experiment", "log_metrics", "save", "finalize") and any(Path().glob("mark-fault-*")):
            block()
        return super().__getattribute__(name)


REPORTS_ON_THE_MOUNT = {**TALKATIVE, "report_dir": f"{MOUNT}/reports"}
BLOCKED = {
    "stderr": {"before": pipe_stderr, "after": fill_stderr},
    "report_dir, from the start": {"before": kill_the_mount, "options": REPORTS_ON_THE_MOUNT},
    "report_dir, midway": {"after": kill_the_mount_midway, "options": REPORTS_ON_THE_MOUNT},
    "log handler": {"after": block_the_log_handler},
    "Lightning logger": {"api": "trainer", "trainer": {"logger": BlockedLogger("logs")}},
}


@pytest.mark.parametrize("output", BLOCKED)
def test_a_hang_ends_though_an_output_is_blocked(output):
    if output.startswith("report_dir") and not GLOO_TIMEOUTS:
        pytest.skip("gloo's own timeout ends the waiting rank first, as it does unguarded")
    job = assert_ended_in_time(start(train, **{"options": TALKATIVE, **HANG, **BLOCKED[output]}))
    if output.startswith("report_dir"):
        assert "; ending the job" in job.output, job.gist
    else:
        assert [(each["kind"], each["culprits"]) for each in job.incidents if each["fatal"]] == [("stalled", [1])]


def is_late(rank):
    time.sleep(2.5 if rank.at(4, 1) else 0)


@pytest.mark.parametrize("output", ["stderr", "report_dir, from the start", "log handler"])
def test_a_healthy_job_finishes_though_an_output_is_blocked(output):
    both_finish(**{"options": TALKATIVE, "step": is_late, **BLOCKED[output]})


def times_out_during_a_warning(rank):
    """Rank 1 hangs. The warning about that is still being reported when rank 0 exits with its group's own timeout."""
    if rank.at(0):
        rank.group = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
        announce = Reporter._announce

        def finish_late(*arguments):
            announce(*arguments)
            until(lambda: monitor.instance.runtime.disconnecting, DEADLINE)

        Reporter._announce = finish_late
    if rank.strikes(6):
        block()
    dist.all_reduce(torch.ones(1), group=rank.group)


def test_a_warning_from_before_an_error_does_not_pass_for_the_verdict_on_it():
    run(train, step=times_out_during_a_warning, options=TALKATIVE, deadline=DEADLINE).verdict("stalled", [1])


def refuse_the_guards_threads(rank):
    original = threading.Thread.start
    rank.refusing = True

    def start(thread):
        if rank.refusing and thread.name.startswith("collguard"):
            raise RuntimeError("can't start new thread")
        original(thread)

    threading.Thread.start = start


def sleeps_in_the_second_fit(rank):
    if rank.strikes(14):
        block()


def fits_again(rank):
    rank.refusing = rank.still_refusing
    rank.trainer.fit_loop.max_epochs += 1
    rank.trainer.fit(rank.model)


@pytest.mark.parametrize("still_refusing", [False, True], ids=["threads start again", "they never do"])
def test_a_hang_ends_at_its_timeout_after_a_fit_in_which_threads_could_not_start(still_refusing):
    hooks = {"before": refuse_the_guards_threads, "step": sleeps_in_the_second_fit, "end": fits_again}
    job = start(train, api="trainer", **{**HANG, **hooks}, still_refusing=still_refusing)
    job.wait(ranks=[0])  # with no thread of the guard's, nothing can end the sleeper
    assert job.codes[0] and TIMEOUT - 1 <= job.ended - job.marked() <= TIMEOUT + ENDING, job.gist


def is_frozen(rank):
    if rank.strikes():
        containers.freeze()


def holds_the_gil(rank):
    if rank.strikes():
        while True:  # a signal ends the sleep
            ctypes.PyDLL(None).sleep(1000)


@pytest.mark.parametrize("first", [0, 1], ids=["rank 0, with the store", "rank 1"])
@pytest.mark.parametrize("fault", [sleeps, is_frozen, holds_the_gil])
def test_a_stuck_rank_that_is_process_1_ends(fault, first):
    assert_ended_in_time(containers.start_in_one_container(first, **{**HANG, "step": fault}, guilty=[first]))


def test_ranks_that_are_each_process_1_end():
    assert all(assert_ended_in_time(containers.start_in_a_container_each(**HANG, guilty=[0])).codes)
