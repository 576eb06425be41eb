"""Stops and rescues under the launchers that people use."""

import os
import signal

import pytest

from harness.jobs import restarting
from harness.recovering import Attempts, Fault

FAULTS = [Fault("SIGKILL", rank=0, step=2), Fault("raise", step=5), Fault("SIGTERM", step=7), Fault("SIGKILL", step=10)]
SPAWN = {"launcher": "self", "strategy": {"start_method": "spawn"}}


@pytest.mark.sampled(2)
def test_torchrun_restarts_the_job_and_no_step_is_done_twice(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, dropout=0.0, faults=FAULTS)
    job = attempts.run(**restarting(len(FAULTS)), deadline=200)
    assert job.codes == [0] and job.result()["weights"] == attempts.unbroken()["weights"], job.gist
    resumed = [line.rpartition("/")[2] for line in job.output.splitlines() if "resuming from" in line]
    assert [name[11:-5] for name in resumed] == ["02-rescue", "05-rescue", "08-stop", "10-rescue"], job.gist


def signals_the_launcher(run):
    if (run.step, run.rank) == (4, 0):
        os.kill(os.getppid(), signal.SIGTERM)
        run.pause = 0.5


@pytest.mark.sampled(5)
@pytest.mark.parametrize("launch", [{"launcher": []}, SPAWN], ids=["torchrun", "spawn"])
def test_sigterm_to_the_launcher_alone_costs_no_step(api, tmp_path, launch):
    attempts = Attempts(tmp_path, api=api)
    job = attempts.run(hooks={"after": signals_the_launcher}, **launch)
    assert not job.leftovers and "stopping for SIGTERM" in job.output, job.gist
    (name,) = attempts.checkpoints()
    attempts.goes_on_from(int(name.removesuffix("-stop")))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("launch", [{"launcher": "self"}, SPAWN], ids=["subprocess", "spawn"])
@pytest.mark.parametrize(
    ("fault", "saved"),
    [
        (Fault("SIGTERM"), "5-stop"),
        (Fault("SIGKILL"), "4-rescue"),
        (Fault("SIGKILL", rank=0), "4-rescue"),
        (Fault("raise"), "4-rescue"),
    ],
    ids=str,
)
def test_lightnings_own_launchers_leave_time_to_save(api, tmp_path, launch, fault, saved):
    attempts = Attempts(tmp_path, api=api, dropout=0.0, faults=[fault])
    job = attempts.run(**launch)
    assert attempts.checkpoints() == [saved] and not job.leftovers and all(job.codes), job.gist
    assert fault.what != "SIGTERM" or job.codes == [85], job.gist
    attempts.goes_on_from(int(saved[0]), buffers=fault.rank != 0)
