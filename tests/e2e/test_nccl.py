"""The founding incident on NCCL: an FSDP job resumes with one rank late by three times the timeout."""

import time

import pytest
import torch

from harness import run, start, train
from harness.gallery import sleeps
from harness.legal_jobs import CASES as ODD
from harness.slow_jobs import CASES as SLOW
from harness.slow_jobs import forwarded, one_slow_stream
from lightning_collguard._internals.compat import backends

pytestmark = pytest.mark.gpu
TIMEOUT = 8
# The watchdog would otherwise linger for a minute after its timeout.
NCCL = {
    "gpu": True,
    "env": {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"},
    "deadline": 120,
}


def saves(rank):
    rank.save()


@pytest.mark.parametrize("kind", ["fsdp", "fsdp2"])
def test_a_late_resume_survives_and_saves_and_dies_unguarded(kind):
    settings = {"kind": kind, "data": one_slow_stream, "start": forwarded, "end": saves, "delay": 3 * TIMEOUT}
    if kind == "fsdp2":
        settings["strategy"] = {"save_distributed_checkpoint": False}
    guarded = start(train, timeout=TIMEOUT, **settings, **NCCL)
    unguarded = start(train, timeout=TIMEOUT, guarded=False, **settings, **NCCL)
    guarded.wait().finished(quiet=True)
    assert torch.load(guarded.folder / "model.ckpt")["model"]["0.weight"].shape == (16, 8)
    assert any(unguarded.wait(ranks=[0]).codes) and "Watchdog caught collective operation timeout" in unguarded.output


@pytest.mark.parametrize(
    "case", ["write, trainer", "phase on all ranks, fabric", "lone phase at epoch end, trainer", "own gather loop"]
)
def test_slow_but_healthy(case):
    api, settings = SLOW[case]
    run(train, api=api, **settings, timeout=TIMEOUT, delay=3 * TIMEOUT, **NCCL).finished(quiet=True)


@pytest.mark.parametrize(
    "case",
    [
        "barriers differ, trainer",
        "fabric.save meets a barrier",
        "sends and subgroups",
        "GIL held by rank 0",
        "caught exception",
        "rank 0 works on, trainer",
        "destroy_process_group",
        "fit, test, fit",
    ],
)
def test_odd_but_legal(case):
    settings = dict(ODD[case])
    run(train, guarded=settings.pop("guard", True), **settings, **NCCL).finished(quiet=True)


BLOCKING_WAIT = {**NCCL, "env": {**NCCL["env"], "TORCH_NCCL_BLOCKING_WAIT": "1"}, "timeout": TIMEOUT}


def hangs_before_a_barrier(rank):
    sleeps(rank)
    rank.strategy.barrier()


def notes_the_timeout(rank):
    rank.notes["timeout"] = backends.of_group(torch.distributed.group.WORLD)[0].get_timeout()


def test_under_blocking_wait_the_timeouts_are_left_alone():
    stuck = start(train, after=hangs_before_a_barrier, **BLOCKING_WAIT)
    healthy = run(train, start=notes_the_timeout, **BLOCKING_WAIT).finished(quiet=True)
    assert healthy.result()["timeout"] == TIMEOUT and healthy.output.count("TORCH_NCCL_BLOCKING_WAIT removes") == 1
    assert stuck.wait().ended - stuck.marked() < TIMEOUT + 15 and all(stuck.codes), stuck.gist


def test_under_blocking_wait_a_hang_in_ddp_has_no_timeout_until_stall_timeout_gives_it_one():
    unguarded = start(train, after=sleeps, guarded=False, **BLOCKING_WAIT)
    try:
        guarded = run(train, after=sleeps, options={"stall_timeout": 2 * TIMEOUT}, **BLOCKING_WAIT)
        assert "Rank 1 is in training step at" in guarded.verdict("stalled", [])["summary"], guarded.gist
        alive = {process.pid for process in unguarded.processes()}
        assert unguarded.marked() and alive >= {unguarded.pid(0), unguarded.pid(1)}, unguarded.gist
        assert "timeout" not in unguarded.gist.lower(), unguarded.gist
    finally:
        unguarded.kill()


def sleeps_in_the_backward_pass(rank):
    if rank.at(4):
        rank.loss.register_hook(lambda _: time.sleep(3 * TIMEOUT))


def test_under_blocking_wait_a_backward_pass_that_sleeps_is_not_taken_for_a_collective():
    run(train, step=sleeps_in_the_backward_pass, **BLOCKING_WAIT).finished(quiet=True)
