"""A job that meets through a ``FileStore``, which only ever grows, is guarded without filling it."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from harness import run, train
from harness.abilities import needs_gloo_recorder
from harness.gallery import saves_alone, sleeps
from harness.training import line_up
from harness.twins import DEADLINE, TIMEOUT, twins


def meets_through_a_file(rank):
    line_up()
    dist.init_process_group(
        "gloo",
        init_method=Path("store").resolve().as_uri(),
        rank=rank.rank,
        world_size=rank.world,
        timeout=timedelta(seconds=rank.group_timeout),
    )


def notes_the_size(rank):
    rank.notes.setdefault("sizes", []).append(os.path.getsize("store"))


def test_heartbeats_do_not_grow_the_store():
    with twins(before=meets_through_a_file, group_timeout=60, after=notes_the_size, steps=30, pause=0.2) as jobs:
        for job in reversed(jobs):
            sizes = job.wait().finished(quiet=True).result()["sizes"]
            assert sizes[28] == sizes[10], sizes


@pytest.mark.parametrize(
    ("fault", "timeout", "kind", "line"),
    [
        (sleeps, TIMEOUT, "stalled", "time.sleep"),
        pytest.param(saves_alone, 600, "diverged", "fabric.save", marks=needs_gloo_recorder),
    ],
    ids=["stalled", "diverged"],
)
def test_a_verdict_comes_through_the_store(fault, timeout, kind, line):
    job = run(
        train, before=meets_through_a_file, after=fault, group_timeout=timeout, timeout=timeout, deadline=DEADLINE
    )
    job.verdict(kind, [1], line)
