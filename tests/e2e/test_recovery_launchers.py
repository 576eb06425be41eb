"""Stops and rescues under the launchers that people use."""

import os
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from harness.jobs import restarting, until
from harness.recovering import Attempts, Fault
from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.store import restarts
from lightning_collguard._internals.store.restarts import NCCL_ERROR_FLAG

FAULTS = [Fault("SIGKILL", rank=0, step=2), Fault("raise", step=5), Fault("SIGTERM", step=7), Fault("SIGKILL", step=10)]
SPAWN = {"launcher": "self", "strategy": {"start_method": "spawn"}}


@pytest.mark.sampled
def test_torchrun_restarts_the_job_and_no_step_is_done_twice(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=FAULTS)
    job = attempts.run(**restarting(len(FAULTS)), deadline=200)
    assert job.codes == [0] and job.result()["weights"] == attempts.unbroken()["weights"], job.gist
    resumed = [line.rpartition("/")[2] for line in job.output.splitlines() if "resuming from" in line]
    # A rank that hears of the signal only after the step's end has begun the next step, so all ranks do that one too.
    expected = [["02-rescue", "05-rescue", stop, "10-rescue"] for stop in ("08-stop", "09-stop")]
    assert [name[11:-5] for name in resumed] in expected, job.gist


def torchruns_store():
    return process_groups.base_store(process_groups.default_store())


def flags_an_error_once(run):
    """Do what NCCL's watchdog does on an error, and in the next attempt note whether that still shows."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and run.step == 4:
        torchruns_store().set(NCCL_ERROR_FLAG, bytes(4))
        restarts.clear_addresses(torchruns_store())  # ranks that are killed cannot, and gloo would dial them
        Path(f"mark-set-{run.rank}").touch()
        until(lambda: len(list(Path().glob("mark-set-*"))) == 2, 60)
    elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and torchruns_store().check([NCCL_ERROR_FLAG]):
        Path(f"mark-flagged-{run.rank}").touch()


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="with this torch, a restart needs a new store")
@pytest.mark.parametrize(
    ("api", "fault", "warns"),
    [
        ("fabric", Fault("raise"), False),
        ("trainer", Fault("SIGKILL", rank=None, where="backward"), False),
        ("fabric", Fault("SIGKILL", rank=None, where="backward"), True),  # recover() comes after the ranks have met
    ],
    ids=["the ranks end in order", "all are killed", "all are killed, and the strategy is not guarded"],
)
def test_nccls_error_flag_does_not_reach_the_next_attempt(api, tmp_path, fault, warns):
    job = Attempts(tmp_path, api=api, faults=[fault], hooks={"forward": flags_an_error_once}).run(**restarting(1))
    assert job.codes == [0] and job.marked("fault") and not job.marked("flagged"), job.gist
    assert job.output.count("an earlier attempt's NCCL error") == warns, job.gist


def idles_after_a_restart(run):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" and run.step == 6:
        time.sleep(2.5)  # torch looks for the flag only while no collective runs


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [Fault("SIGKILL"), Fault("raise")], ids=str)
def test_torchrun_restarts_a_job_on_nccl_that_torch_does_not_blame_for_the_last_error(api, tmp_path, fault):
    attempts = Attempts(tmp_path, api=api, gpu=True, faults=[fault])
    job = attempts.run(hooks={"after": idles_after_a_restart}, **restarting(1))
    assert job.codes == [0] and job.result()["weights"] == attempts.unbroken()["weights"], job.gist
    assert "dump signal" not in job.output.partition("Run the same command")[2], job.gist


def flags_an_error(run):
    if run.step == 4:
        torchruns_store().set(NCCL_ERROR_FLAG, bytes(4))
        time.sleep(20)


@pytest.mark.gpu
def test_torch_ends_a_healthy_job_that_finds_the_error_flag(tmp_path):
    attempts = Attempts(tmp_path, api="fabric", gpu=True, protected=False, hooks={"after": flags_an_error})
    job = attempts.run(env={"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "3"})
    assert all(job.codes) and "Observed flight recorder dump signal" in job.output, job.gist


def signals_the_launcher(run):
    if (run.step, run.rank) == (4, 0):
        os.kill(os.getppid(), signal.SIGTERM)
        run.pause = 0.5


@pytest.mark.sampled
@pytest.mark.parametrize("launch", [{"launcher": []}, SPAWN], ids=["torchrun", "spawn"])
def test_sigterm_to_the_launcher_alone_costs_no_step(api, tmp_path, launch):
    attempts = Attempts(tmp_path, api=api)
    job = attempts.run(hooks={"after": signals_the_launcher}, **launch)
    assert not job.leftovers and "stopping for SIGTERM" in job.output, job.gist
    (name,) = attempts.checkpoints()
    attempts.goes_on_from(int(name.removesuffix("-stop")))


@pytest.mark.sampled
@pytest.mark.parametrize("launch", [{"launcher": "self"}, SPAWN], ids=["subprocess", "spawn"])
@pytest.mark.parametrize(
    ("fault", "allowed"),
    [
        (Fault("SIGTERM"), ["5-stop", "6-stop"]),
        (Fault("SIGKILL"), ["4-rescue"]),
        (Fault("SIGKILL", rank=0), ["4-rescue"]),
        (Fault("raise"), ["4-rescue"]),
    ],
    ids=str,
)
def test_lightnings_own_launchers_leave_time_to_save(api, tmp_path, launch, fault, allowed):
    attempts = Attempts(tmp_path, api=api, faults=[fault])
    job = attempts.run(**launch)
    assert attempts.checkpoints() in [[name] for name in allowed], job.gist
    assert not job.leftovers and all(job.codes), job.gist
    assert fault.what != "SIGTERM" or job.codes == [85], job.gist
    attempts.goes_on_from(attempts.saved_steps()[0])
