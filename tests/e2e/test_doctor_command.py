"""``collguard doctor`` on real ranks of one host."""

import os
import runpy
import sys
import time

import pytest
import torch.distributed as dist

from harness import run
from harness.doctor import doctor, findings, report


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_every_group_of_a_mesh_is_timed(gpu):
    job = run(doctor, world=4, gpu=gpu, flags=["--mesh", "dp=2,cp=2", "--json", "--timeout=40"]).finished()
    *_, last = report(job)["steps"]
    assert report(job)["ok"] and report(job)["backend"] == ("nccl" if gpu else "gloo")
    assert [each["ranks"] for each in last["details"]] == [[0, 1], [2, 3]] and last["details"][1]["seconds"][
        "send/recv"
    ] > 0


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_are_named():
    job = run(doctor, gpu=True, env={"NCCL_HOSTID": "same"}, flags=["--json"])
    assert job.codes == [1, 1] and findings(job)[0]["check"] == "gpu"


def never_sends_in_its_subgroup(rank):
    send = dist.batch_isend_irecv
    if rank == 3:
        dist.batch_isend_irecv = lambda ops: (
            time.sleep(1000) if dist.get_process_group_ranks(ops[0].group or dist.group.WORLD) == [2, 3] else send(ops)
        )


def test_a_group_that_hangs_is_named_at_the_deadline():
    job = run(
        doctor, world=4, flags=["--mesh", "dp=2,cp=2", "--json", "--timeout=5"], sabotage=never_sends_in_its_subgroup
    )
    (found,) = findings(job)
    assert (
        job.codes == [1] * 4
        and found["ranks"] == [2, 3]
        and "cp group" in found["problem"]
        and "send/recv" in found["problem"]
    )


def rank_2_never_starts(rank):
    if rank == 2:
        os._exit(0)


def rank_0_never_starts(rank):
    if rank == 0:
        os._exit(0)


def test_ranks_that_never_start_are_named():
    assert findings(run(doctor, world=3, flags=["--json", "--timeout=2"], sabotage=rank_2_never_starts))[0][
        "ranks"
    ] == [2]
    job = run(doctor, flags=["--timeout=2"], sabotage=rank_0_never_starts, env={"LOCAL_RANK": "0"})
    assert job.codes == [0, 1] and "no answer from rank 0's store" in job.output


def as_under_srun(rank):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        del os.environ[name]
    os.environ.update(
        SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_NTASKS="2", SLURM_STEP_ID="0", SLURM_JOB_ID="7"
    )


def test_with_slurms_variables():
    assert run(doctor, sabotage=as_under_srun).finished().output.count("No fault found.") == 1


def runs_module(command):
    """Act as ``python -m *command > stdout.json`` outside any job, in a process that has already imported torch."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    os.dup2(os.open("stdout.json", os.O_WRONLY | os.O_CREAT), 1)
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__")


TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"]


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["alone", "torchrun"])
@pytest.mark.sampled
def test_alone_and_under_torchrun(launcher):
    command = [*launcher, "lightning_collguard", "doctor", "--json", "--backend=gloo"]
    job = run(runs_module, world=1, command=command, deadline=200).finished()
    assert job.report("stdout.json")["world_size"] == 2
