"""The channel of a large job, switched on for a few real ranks."""

import os
import signal
import sys

import pytest

from harness import run, train
from harness.abilities import needs_gloo_recorder
from harness.gallery import GALLERY
from lightning_collguard._internals.store import relay

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the shared slots")


def train_relayed(**settings):
    relay.MIN_RANKS = 2
    train(**settings)


@needs_gloo_recorder
@pytest.mark.parametrize("name", GALLERY)
@pytest.mark.sampled(len(GALLERY))
def test_the_verdicts_are_the_same(name):
    fault = GALLERY[name]
    run(train_relayed, deadline=40, **fault.job()).verdict(fault.kind, fault.culprits, fault.line)


def gets_a_signal(rank):
    if rank.strikes():
        os.kill(os.getpid(), rank.number)


@pytest.mark.parametrize("guilty", [0, 2])
@pytest.mark.parametrize(("number", "kind"), [(signal.SIGSTOP, "stalled"), (signal.SIGKILL, "dead")])
@pytest.mark.sampled
def test_no_rank_depends_on_another(number, kind, guilty):
    job = run(train_relayed, world=3, step=gets_a_signal, number=number, guilty=[guilty], timeout=6)
    job.verdict(kind, [guilty])


def evaluates_and_notes_its_place(rank):
    if rank.trainer:
        rank.trainer.test(rank.model, verbose=False)
    rank.publish(len(relay._memberships[rank.rank].slots))


@pytest.mark.sampled
def test_a_healthy_job_finishes_with_its_reports(api):
    job = run(train_relayed, api=api, world=3, end=evaluates_and_notes_its_place).finished(quiet=True)
    assert job.result(2) == 2 + 3, "the ranks did not share their slots"
    assert (
        job.report("attempt-*.json")["ending"]["how"] == "finished" and len(job.report("stragglers.json")["ranks"]) == 3
    )
