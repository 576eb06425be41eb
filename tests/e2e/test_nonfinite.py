"""Weights that turn NaN get a verdict, which under ``Recovery`` keeps the last good state and ends the job."""

import os
import time

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from harness import jobs, recovering
from harness.recovering import Attempts
from lightning_collguard import CollGuard
from lightning_collguard.cli import main
from lightning_collguard.guarding.probes import nonfinite


def has_a_bad_batch(run):
    loss, last = run.loss, int(os.environ["JOB_WORLD"]) - 1
    run.loss = lambda *given: loss(*given) * (torch.nan if (run.step, run.rank) == (7, last) else 1)


def the_verdict(job, fatal):
    (incident,) = job.incidents
    assert (incident["kind"], incident["fatal"]) == ("nonfinite", fatal), job.gist
    assert job.output.count("the weights are not finite since step 7;") == 1 and not job.leftovers, job.gist
    return incident


@pytest.mark.sampled
@pytest.mark.parametrize(
    "settings",
    [{}, {"world": 1}, {"kind": "fsdp2"}, pytest.param({"gpu": True}, marks=pytest.mark.gpu)],
    ids=str,
)
def test_the_job_is_ended_and_goes_on_from_the_last_good_state(api, tmp_path, settings):
    attempts = Attempts(tmp_path, api=api, **settings)
    job = attempts.run(hooks={"before": has_a_bad_batch})
    incident, last = the_verdict(job, fatal=True), len(job.codes) - 1
    assert set(job.codes) == {86} and incident["culprits"] == [1] * last, job.gist
    found = incident["nonfinite"]
    assert (found["step"], found["ranks"]) == (7, [last]) and found["tensor"].endswith("0.weight")
    assert found["batch"].startswith("batch 1 of epoch 1")
    attempts.goes_on_from(7)


def is_late_at_the_end(run):
    if (run.step, run.rank) == (12, 1):
        time.sleep(3)


def test_a_rank_stays_for_the_verdict_though_another_ends_late(tmp_path):
    job = Attempts(tmp_path, api="fabric").run(hooks={"before": has_a_bad_batch, "after": is_late_at_the_end})
    the_verdict(job, fatal=True)
    assert job.codes == [86, 86], job.gist


def lasts_a_second(run):
    has_a_bad_batch(run)
    nonfinite.LASTING, nonfinite._CHECK_EVERY, run.epochs, run.pause = 1.0, 0.2, 10**6, 0.02
    run.trainer = {"callbacks": [ModelCheckpoint("own", every_n_train_steps=2)], "enable_checkpointing": True}


@pytest.mark.parametrize("world", [1, 2])
def test_a_long_job_is_ended_once_it_has_lasted_and_is_not_restarted(tmp_path, world):
    job = jobs.under_runner(recovering.train, world=world, folder=tmp_path, hooks={"before": lasts_a_second}).wait()
    the_verdict(job, fatal=True)
    assert job.codes == [86] and "Giving up" in job.output and "Starting the" not in job.output, job.gist
    Attempts(tmp_path, world=world).goes_on_from(7)


def test_the_guard_alone_reports_it_and_lets_the_job_finish(tmp_path, capsys):
    settings = {"protected": False, "trainer": {"callbacks": [CollGuard()]}, "hooks": {"before": has_a_bad_batch}}
    job = Attempts(tmp_path, **settings).run().finished()
    assert the_verdict(job, fatal=False)["culprits"] == [1]
    assert main(["show", str(tmp_path)]) == 0 and "on rank 1, in batch 1 of epoch 1" in capsys.readouterr().out


def mends_itself(run):
    first = next(run.model.parameters()).data
    if run.step == 3:
        run.kept, first[0, 0] = [each.detach().clone() for each in run.model.parameters()], torch.nan
    elif run.step == 6:
        for parameter, kept in zip(run.model.parameters(), run.kept, strict=True):
            parameter.data.copy_(kept)
        run.owner.optimizers[0].state.clear()


@pytest.mark.parametrize(
    "settings", [{"overflows": (3, 4, 11)}, {"hooks": {"after": mends_itself}}], ids=["overflow", "mended"]
)
def test_an_overflow_or_a_job_that_mends_itself_gets_no_verdict(tmp_path, settings):
    attempts = Attempts(tmp_path, **settings)
    assert not attempts.run().finished().incidents and attempts.checkpoints()[-1] == "12-final"
