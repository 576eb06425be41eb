"""The guard watches the script after and between Trainer calls, and stays out of its way."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness import run, train
from harness.abilities import needs_gloo_recorder
from harness.jobs import until, until_guard_threads_end
from harness.training import Module, hardware, make_strategy
from harness.twins import both_finish
from lightning_collguard import CollGuard, phase
from lightning_collguard._internals.protocol.messages import RankState
from lightning_collguard.guarding.monitor import monitor
from lightning_collguard.guarding.probes import evidence
from lightning_collguard.report import files


def saves_alone(rank):
    time.sleep(rank.delay)
    rank.mark()
    if rank.trainer.global_rank in rank.guilty:
        rank.trainer.save_checkpoint("last.ckpt")
    if rank.then == "test":
        rank.trainer.test(rank.model, verbose=False)
    elif rank.then == "all_reduce":
        dist.all_reduce(torch.ones(4))
    elif rank.then == "sleep":
        time.sleep(1000)


@needs_gloo_recorder
@pytest.mark.parametrize(
    ("guilty", "then", "delay", "launcher"),
    [
        (0, "exit", 0, None),
        (0, "all_reduce", 2, None),
        (0, "exit", 2, "self"),
        (0, "test", 0, None),
        (1, "exit", 2, None),
        (1, "exit", 0, None),
        (0, "exit", 0, []),
        (1, "exit", 2, []),
        (0, "sleep", 0, None),
    ],
)
@pytest.mark.sampled
def test_a_save_on_one_rank_after_fit_is_explained(guilty, then, delay, launcher):
    options = {"stall_timeout": 4} if then == "sleep" else {}
    settings = {"guilty": [guilty], "then": then, "delay": delay, "options": options}
    job = run(train, api="trainer", launcher=launcher, end=saves_alone, **settings)
    incident = job.verdict("diverged", [guilty], "save_checkpoint")
    assert "save_checkpoint" in incident["summary"], job.gist


def saves_alone_with_no_history(rank):
    evidence._with_histories = lambda found, *_, **__: found
    time.sleep(rank.rank == 0)
    saves_alone(rank)


@needs_gloo_recorder
def test_a_failed_call_is_named_by_its_error_and_not_by_where_the_rank_has_got_since():
    job = run(train, api="trainer", end=saves_alone_with_no_history, guilty=[0], then="exit", delay=0)
    assert "called trainer.save_checkpoint()" in job.verdict("diverged", [0])["summary"], job.gist


def fails_while_the_others_wait(rank):
    if rank.rank == 1:
        time.sleep(1)
        rank.mark()
        if rank.fault == "raised":
            raise ValueError("cannot export the model")
        if rank.fault == "dead":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)
    dist.barrier()


@pytest.mark.parametrize("fault", ["stalled", "raised", "dead"])
@pytest.mark.sampled
def test_a_fault_after_fit_gets_its_verdict(fault):
    job = run(train, api="trainer", end=fails_while_the_others_wait, fault=fault, options={"stall_timeout": 3})
    job.verdict(fault, [1])


def evaluates_alone(rank):
    if rank.rank == 0:
        with phase("export", total=8) as progress:
            for _ in range(8):
                time.sleep(0.4)
                progress.advance()
        for _ in DataLoader(range(8)):
            time.sleep(0.4)
    dist.barrier()


def test_work_that_advances_after_fit_is_waited_for():
    run(train, api="trainer", end=evaluates_alone, options={"stall_timeout": 2.5}).finished(quiet=True)


def deletes_the_reports_and_works_on(rank):
    if rank.rank == 0:
        (path,) = until(lambda: list(Path().rglob("stragglers.json")) and list(Path().rglob("status.json")), 20)
        time.sleep(1)
        shutil.rmtree(path.parent)
    dist.barrier()
    time.sleep(3 if rank.rank in rank.guilty else 0)


@pytest.mark.parametrize("last", [1, 0])
@pytest.mark.sampled
def test_a_script_that_goes_on_is_left_in_peace(last):
    job = run(train, api="trainer", end=deletes_the_reports_and_works_on, guilty=[last]).finished(quiet=True)
    assert not list(job.folder.rglob("status.json")) and "frame #" not in job.output, job.output


def is_killed_with_nobody_waiting(rank):
    dist.barrier()
    if rank.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(5)


def test_a_death_after_fit_does_not_end_a_rank_that_works_on():
    job = run(train, api="trainer", end=is_killed_with_nobody_waiting)
    assert job.codes == [0, -signal.SIGKILL] and not job.incidents, job.gist


def waits_until_rank_0_ends_the_run(rank):
    """A call that begins sooner shares the reports of the last. A barrier here would count as work."""
    if rank.rank == 0:
        until(lambda: monitor.instance is None or monitor.instance._run_is_over, 20)
        Path("over").touch()
    until(Path("over").exists, 20)


def fits_another_model(rank, **hooks):
    waits_until_rank_0_ends_the_run(rank)
    rank.hooks, rank.steps = hooks, 30
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [CollGuard(report_dir="second")] * any(isinstance(each, CollGuard) for each in rank.trainer.callbacks)
    trainer = L.Trainer(strategy=make_strategy("trainer"), callbacks=callbacks, max_epochs=1, **hardware(), **quiet)
    trainer.fit(Module(rank))
    trainer.test(rank.model, verbose=False)


def test_each_fit_gets_reports_of_its_own():
    job = both_finish(api="trainer", end=fits_another_model, deadline=60).finished(quiet=True)
    assert [job.report(f"{folder}/stragglers.json")["step"] for folder in ("collguard", "second")] == [10, 30]


def writes_reports_slowly(rank):
    write = files.write_json
    files.write_json = lambda *args: (time.sleep(0.6), write(*args))


def test_reports_that_are_still_being_written_stay_with_their_fit():
    job = run(train, api="trainer", before=writes_reports_slowly, end=fits_another_model).finished(quiet=True)
    assert [job.report(f"{folder}/stragglers.json")["step"] for folder in ("collguard", "second")] == [10, 30]


def rank_1_never_hears_that_a_run_is_over(rank):
    if rank.rank == 1:
        monitor.instance._sampling._on_idle = lambda: False


def ends_the_epoch_on_rank_0(rank):
    return not rank.at(5, 0)


def ends_an_epoch_early_in_another_fit(rank):
    fits_another_model(rank, after=ends_the_epoch_on_rank_0)


@needs_gloo_recorder
def test_a_verdict_counts_only_what_the_ranks_did_in_this_fit():
    job = run(train, api="trainer", start=rank_1_never_hears_that_a_run_is_over, end=ends_an_epoch_early_in_another_fit)
    incident = job.verdict("diverged", [0], "trainer.test")
    assert "Rank 0 ended epoch 0 before the last of its 30 batches" in incident["summary"], job.gist
    assert [group["batches"] for group in incident["groups"]] == [6, 6], job.gist


def fails_between_two_looks_of_the_guard(rank):
    """Rank 1 has one collective more, which fails after its guard has found the job idle, and before that acts."""
    sampling, machine = monitor.instance._sampling, monitor.instance.runtime.machine
    on_idle = sampling._on_idle
    rank.mark()
    if rank.rank == 1:
        sampling._on_idle = lambda: until(lambda: machine.state is RankState.FAILED, 20, required=False) and on_idle()
        dist.all_reduce(torch.ones(4))


@needs_gloo_recorder
def test_a_collective_that_fails_just_as_the_job_looks_idle_gets_its_verdict():
    run(train, api="trainer", world=3, end=fails_between_two_looks_of_the_guard).verdict("diverged", [1], "all_reduce")


def is_at_a_prompt(rank):
    sys.ps1 = ">>> "


def sees_the_threads_end(rank):
    until_guard_threads_end(20)


def test_at_a_prompt_the_guard_ends_with_the_trainer_call():
    run(train, api="trainer", before=is_at_a_prompt, end=sees_the_threads_end).finished(quiet=True)
