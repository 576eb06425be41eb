"""A signal or a time limit costs no step: all ranks save at one safe point, and exit with code 85."""

import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, default_collate

from harness.recovering import Attempts, Fault
from lightning_collguard.recovery.run.start import Start
from lightning_collguard.recovery.stops import requeue
from lightning_collguard.recovery.stops.agreement import Agreement

STOPPED = 85


def stop(attempts, **changes):
    """Run an attempt that stops in order, and return the step that it saved."""
    job = attempts.run(**changes)
    assert job.codes == [STOPPED] * len(job.codes) and not job.leftovers, f"{job.codes}\n{job.gist}"
    assert not job.incidents and "Traceback" not in job.output and "collguard: warning" not in job.output, job.gist
    assert job.output.count("stopping for") == 1, job.gist
    return attempts.saved_steps()[-1]


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        (Fault("SIGTERM"), {}),
        (Fault("SIGUSR1", rank=0, where="backward"), {}),
        (Fault("group", rank=None), {"workers": 1}),
        (Fault("twice", where="update"), {}),
        (Fault("SIGTERM", skip=1), {"accumulate": 3}),
        (Fault("SIGTERM", where="updated"), {"optimizers": 2}),
        (Fault("SIGTERM", step=5), {"validates": True}),
        (Fault("SIGTERM", step=6, where="validation"), {"validates": True}),
        (Fault("SIGTERM", rank=0, where="save"), {"recovery": {"every": 4}}),
        (Fault("SIGTERM"), {"kind": "fsdp2"}),
        pytest.param(Fault("SIGTERM"), {"gpu": True}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_signal_costs_no_step(api, tmp_path, fault, settings):
    attempts = Attempts(tmp_path, api=api, faults=[fault], **settings)
    saved = stop(attempts) // (settings.get("optimizers", 1) if api == "trainer" else 1)
    assert saved >= fault.step + (fault.where not in ("validation", "save"))
    assert "not exact" not in attempts.goes_on_from(saved).output


def rank_0_hears_late(run):
    """Keep rank 0 out of the ranks' agreement until it has gone on from step 4."""
    arrive, take_part, has_gone_on = Agreement.arrive, Agreement._take_part, threading.Event()

    def arrive_and_tell(self, step):
        request = arrive(self, step)
        if run.step == 4:
            has_gone_on.set()
        return request

    def take_part_late(self, store):
        has_gone_on.wait(60)
        take_part(self, store)

    if os.environ["RANK"] == "0":
        Agreement.arrive, Agreement._take_part = arrive_and_tell, take_part_late


@pytest.mark.sampled
def test_if_a_rank_hears_of_the_signal_after_the_steps_end_all_ranks_do_one_more_step(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("SIGTERM", rank=1, step=3)])
    assert stop(attempts, hooks={"before": rank_0_hears_late}) == 5
    assert "not exact" not in attempts.goes_on_from(5).output


@pytest.mark.sampled
def test_a_stop_does_not_wait_until_the_gradients_are_finite_again(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, overflows=tuple(range(3, 11)), faults=[Fault("SIGTERM")], pause=0.1)
    saved = stop(attempts)
    assert 5 <= saved <= 10
    attempts.goes_on_from(saved)


def signals_itself_at_the_start(run):
    def signal_then_load(*arguments):
        os.kill(os.getpid(), signal.SIGTERM)
        return load(*arguments)

    load, Start.load_newest = Start.load_newest, signal_then_load


@pytest.mark.sampled
def test_a_signal_before_the_first_step_stops_the_job_at_once(api, tmp_path):
    job = Attempts(tmp_path, api=api, faults=[Fault("SIGKILL", None, 1)]).run(
        hooks={"before": signals_itself_at_the_start}
    )
    assert job.codes == [STOPPED] * 2 and not job.marked(), job.gist


def sets_should_stop_on_sigterm(run):
    signal.signal(signal.SIGTERM, lambda *_: setattr(run.owner, "should_stop", True))


@pytest.mark.parametrize("fault", [Fault("SIGTERM"), Fault("SIGTERM", None, 6, "validation")], ids=str)
def test_a_handler_that_sets_should_stop_does_not_finish_the_run(tmp_path, fault):
    attempts = Attempts(tmp_path, validates=True, faults=[fault], hooks={"before": sets_should_stop_on_sigterm})
    attempts.goes_on_from(stop(attempts))


def ends_a_program(batch):
    decoder = subprocess.Popen(["sleep", "600"])
    blocked = Path(f"/proc/{decoder.pid}/status").read_text().partition("SigBlk:")[2].split()[0]
    decoder.terminate()
    assert (decoder.wait(20), int(blocked, 16)) == (-signal.SIGTERM, 0)
    return default_collate(batch)


def collates_with_a_program(run):
    make = run.make_loader
    run.make_loader = lambda: DataLoader(make().dataset, 4, num_workers=1, collate_fn=ends_a_program)


def test_a_program_that_a_loader_worker_starts_can_be_terminated(tmp_path):
    Attempts(tmp_path, world=1, hooks={"before": collates_with_a_program}).run().finished(quiet=True)


def test_without_recovery_a_signal_leaves_no_checkpoint(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("SIGTERM", rank=None)], protected=False)
    assert STOPPED not in attempts.run().codes
    assert not list(tmp_path.rglob("*.ckpt"))


def requeues_slowly(run):
    requeue.after_stop = lambda *_, **__: time.sleep(2)


@pytest.mark.sampled
def test_a_step_that_outlasts_the_notice_is_given_up_for_the_one_before(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("SIGTERM, then slow")])
    assert stop(attempts, hooks={"before": requeues_slowly}) == 4
    attempts.goes_on_from(4)


@pytest.mark.sampled
def test_stop_after_ends_the_job_in_order(api, tmp_path):
    attempts = Attempts(tmp_path, api=api)
    attempts.goes_on_from(stop(attempts, pause=0.5, recovery={"stop_after": 1}))


def under_slurm(run):
    rank = os.environ["RANK"]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_JOB_NAME="train")
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_ID="4242", SLURM_NODELIST="127.0.0.1")
    os.environ["PATH"] = f"{os.getcwd()}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.sampled
@pytest.mark.parametrize("cause", ["the time limit", "SIGUSR1", "SIGTERM"])
def test_slurm_is_asked_to_requeue_unless_it_has_cancelled_the_job(api, tmp_path, cause):
    (tmp_path / "scontrol").write_text('#!/bin/sh\n[ "$1" = show ] || echo "$@" >> requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    attempts = Attempts(tmp_path, api=api, hooks={"before": under_slurm})
    if cause == "the time limit":
        saved = stop(attempts, pause=0.5, env={"SLURM_JOB_END_TIME": str(int(time.time()) + 1)})
    else:
        saved = stop(attempts, faults=[Fault(cause, rank=None)])
    requeued = [path.read_text() for path in tmp_path.glob("requeued")]
    assert requeued == ["requeue 4242\n"] * (cause != "SIGTERM") and not list(tmp_path.rglob("hpc_ckpt*"))
    attempts.goes_on_from(saved)
