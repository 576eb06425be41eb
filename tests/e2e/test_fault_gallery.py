"""Every hang gets the right verdict: its kind, its culprits and the user's line."""

import pytest
import torch
import torch.distributed as dist

from harness import run, train
from harness.abilities import GLOO_RECORDER, needs_gloo_recorder
from harness.gallery import GALLERY
from lightning_collguard._internals.compat import flight_recorder


@pytest.mark.parametrize("name", GALLERY)
def test_on_gloo(name):
    fault = GALLERY[name]
    if fault.kind in ("diverged", "transport") and not GLOO_RECORDER:
        pytest.skip("this torch has no flight recorder for gloo")
    job = run(train, deadline=40, **fault.job())
    incident = job.verdict(fault.kind, fault.culprits, fault.line, within=5 if fault.proved else 4 + 5)
    assert not fault.wrong_words(incident), job.gist


@pytest.mark.parametrize(
    "name", ["rank 0 saves alone", "metric alone, a majority", "skipped backward", "branches on a value"]
)
def test_without_the_recorder_the_guard_says_so_ends_the_job_and_blames_no_innocent(name):
    fault = GALLERY[name]
    job = run(train, **{**fault.job(), "options": {"stall_timeout": 3}}, env={flight_recorder.VARIABLE: "0"})
    (incident,) = job.incidents
    assert incident["fatal"] and set(incident["culprits"]) <= set(fault.culprits), job.gist
    assert job.output.count("flight recorder") == 1 and all(job.codes) and not job.leftovers


ANY_STRATEGY = [
    "rank 0 saves alone",
    "one of two saves alone",
    "stray all_reduce",
    "out of batches, fabric",
    "sleeper",
    "raises",
]
ON_NCCL = [(name, "ddp") for name in GALLERY] + [(name, kind) for name in ANY_STRATEGY for kind in ("fsdp", "fsdp2")]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), ON_NCCL)
def test_on_nccl(name, kind):
    fault = GALLERY[name]
    job = run(train, gpu=True, deadline=60, **{"kind": kind, **fault.job()})
    job.verdict(fault.kind, fault.culprits, fault.line)


def sizes_differ(rank):
    if rank.at(4):
        rank.mark()
        dist.all_reduce(torch.ones(1000 * (1 + rank.rank)))


@needs_gloo_recorder
def test_a_size_mismatch_that_aborts_a_process_is_explained():
    incident = run(train, after=sizes_differ).verdict("diverged", [], "dist.all_reduce")
    assert "float[1000] on rank 0; float[2000] on rank 1" in incident["summary"]


def saves(rank):
    if rank.step in (2, 4):
        rank.save(f"{rank.step}.ckpt")


def picks_its_own(rank):
    rank.checkpoint = rank.paths[rank.rank]


def loads(rank):
    if rank.checkpoint:
        rank.strategy.load_checkpoint(rank.checkpoint, {"model": rank.model, "step": 0})


@pytest.mark.parametrize("steps", [(2, 4), (4, None)])
def test_ranks_that_resumed_from_different_steps_are_reported_and_run_on(api, steps):
    first = run(train, api=api, after=saves).finished()
    paths = [step and str(first.folder / f"{step}.ckpt") for step in steps]
    hooks = {"start": loads} if api == "fabric" else {"after": stops_together}
    job = run(train, api=api, before=picks_its_own, paths=paths, pause=0.3, **hooks)
    incident = job.incidents[0]
    assert (incident["kind"], incident["fatal"]) == ("diverged", False), job.gist
    assert "from step 4" in incident["summary"] and not any(job.codes), job.gist


def stops_together(rank):
    rank.done = getattr(rank, "done", 0) + 1
    return rank.done < 5
