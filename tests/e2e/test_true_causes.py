"""A verdict gives the cause that the evidence shows, and no other."""

import ctypes
import signal

import pytest
import torch
import torch.distributed as dist

from harness import run, train
from harness.abilities import needs_gloo_recorder
from harness.hidden_calls import HIDDEN_CALLS, saves_after_fit_inside_try
from harness.reported import REPORTED

FAULTS = {**REPORTED, **HIDDEN_CALLS}
COMMONEST = [
    "synced log on rank 0 after validation",
    "extra forward with BatchNorm",
    "all_gather of different shapes",
    "async_save and a barrier on one group",
    "progress bar before an all_gather",
    "a save on rank 0 after fit, then a barrier",
    "a line search in a Trainer",
]


def check(fault):
    job = run(train, deadline=40, **fault.job())
    if fault.instead and any(each["fatal"] and each["kind"] == fault.instead.kind for each in job.incidents):
        fault = fault.instead
    incident = job.verdict(fault.kind, fault.culprits, fault.line, within=5 if fault.proved else 4 + 5)
    assert not fault.wrong_words(incident), job.gist


@needs_gloo_recorder
@pytest.mark.parametrize("name", COMMONEST)
def test_the_commonest(name):
    check(FAULTS[name])


@needs_gloo_recorder
@pytest.mark.sampled(24)
@pytest.mark.parametrize("name", [name for name in FAULTS if name not in COMMONEST])
def test_the_others(name):
    check(FAULTS[name])


@needs_gloo_recorder
def test_a_script_that_cleans_up_after_a_stray_save_is_told_of_it_and_goes_on():
    job = run(train, api="trainer", end=saves_after_fit_inside_try).finished()
    (incident,) = job.incidents
    assert incident["culprits"] == [0] and "Only rank 0 called trainer.save_checkpoint()" in incident["summary"]


def differs_harmlessly(rank):
    return {"min_epochs": rank.rank, "log_every_n_steps": 1 + rank.rank}


def test_a_set_up_that_differs_is_named_at_the_start_and_the_job_goes_on():
    job = run(train, api="trainer", configure=differs_harmlessly).finished()
    assert job.output.count("collguard: warning") == 1 and "min_epochs differs between ranks" in job.output, job.gist


def sends_too_much(rank):
    if rank.at(4):
        rank.mark()
        dist.send(torch.ones(64), 1) if rank.rank == 0 else dist.recv(torch.ones(2), 0)


@pytest.mark.sampled
@pytest.mark.parametrize("guarded", [True, False])
def test_an_abort_that_gets_no_verdict_still_happens_with_gloos_message(guarded):
    job = run(train, after=sends_too_much, guarded=guarded)
    assert job.codes[1] == -signal.SIGABRT and "gloo::EnforceNotMet" in job.output, job.gist
    if guarded:
        job.verdict("dead", [1])


def terminates(rank):
    if rank.strikes():
        ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev()


def test_any_other_end_in_cpp_is_left_as_it_is():
    job = run(train, after=terminates)
    assert job.codes[1] == -signal.SIGABRT and "terminate called" in job.output, job.gist
    job.verdict("dead", [1], within=5)
