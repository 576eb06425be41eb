"""The founding incident on NCCL: an FSDP job resumes with one rank late by three times the timeout."""

import time

import pytest
import torch

from harness import run, start, train
from harness.legal_jobs import CASES as ODD
from harness.slow_jobs import CASES as SLOW
from harness.slow_jobs import forwarded, one_slow_stream
from lightning_collguard.compat import backends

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


def notes_the_timeout(rank):
    if rank.at(1):
        rank.notes["timeout"] = backends.of_group(torch.distributed.group.WORLD)[0].get_timeout()
    if rank.strikes(4) and rank.hangs:
        time.sleep(1000)


def test_under_blocking_wait_the_timeouts_are_left_alone():
    settings = {**NCCL, "env": {**NCCL["env"], "TORCH_NCCL_BLOCKING_WAIT": "1"}, "after": notes_the_timeout}
    stuck = start(train, timeout=TIMEOUT, hangs=True, **settings)
    healthy = run(train, timeout=TIMEOUT, hangs=False, **settings).finished(quiet=True)
    assert healthy.result()["timeout"] == TIMEOUT and healthy.output.count("TORCH_NCCL_BLOCKING_WAIT removes") == 1
    assert stuck.wait().ended - stuck.marked() < TIMEOUT + 15 and all(stuck.codes), stuck.gist
