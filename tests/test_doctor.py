"""Start-up checks, the rendezvous, and ``collguard doctor`` on one host."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch.distributed as dist

from harness import run, start, train
from harness.jobs import ENV, until
from harness.training import line_up
from lightning_collguard import cli
from lightning_collguard.diagnosis import environment
from lightning_collguard.preflight import collective_checks, host_info

HEALTHY = environment.HostInfo(
    0,
    "a",
    "a",
    "nccl",
    False,
    {"torch": "2.9"},
    "",
    "eth0",
    "10.0.0.1",
    ("lo", "eth0"),
    "eth0",
    True,
    None,
    2**33,
    "gpu-0",
)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, None),
        ({"memlock": 65536}, "ulimit -l"),
        ({"memlock": 65536, "infiniband": False}, None),
        ({"shm": 64 * 2**20}, "64 MiB"),
        ({"gpu": "gpu-0"}, "share one GPU"),
        ({"settings": {"torch": "2.8"}}, "2.8 for rank 1 on b"),
        ({"settings": {"torch": "2.9", "NCCL_ALGO": "Ring"}}, "unset for rank 0"),
        ({"wanted": "ib0", "interface": "", "address": ""}, "NCCL_SOCKET_IFNAME=eth0"),
        ({"interface": "lo", "address": "127.0.0.1"}, "loopback"),
        ({"interface": "lo", "address": "127.0.0.1", "host_key": "a"}, None),
    ],
)
def test_each_check(change, said):
    other = replace(HEALTHY, **{"rank": 1, "host": "b", "host_key": "b", "gpu": "gpu-1", **change})
    found = [f"{each.problem} {each.fix}" for each in environment.check([HEALTHY, other])]
    assert len(found) == bool(said) and all(said in text for text in found)


@pytest.mark.parametrize(
    ("wanted", "picked"),
    [("", "ib0"), ("eth", "eth0"), ("=eth", ""), ("=eth1,ib0", "eth1"), ("^lo,docker,eth", "ib0"), ("^=lo", "docker0")],
)
def test_the_interface_that_nccl_would_pick(wanted, picked):
    assert (
        host_info.pick_for_nccl({name: ["x"] for name in ("lo", "docker0", "eth0", "eth1", "ib0")}, wanted)[0] == picked
    )


def sets_differently(rank):
    if rank.rank == 1:
        os.environ["NCCL_ALGO"] = "Ring"


def test_a_guarded_job_warns_once_and_goes_on(api):
    job = run(train, api=api, before=sets_differently, world=3).finished()
    assert job.output.count("collguard: warning") == 1 and "Ring for rank 1" in job.output


def test_an_absent_interface_is_named_before_the_rendezvous_fails_and_on_its_error():
    job = run(train, env={"GLOO_SOCKET_IFNAME": "eth9"}, timeout=5)
    assert (
        "GLOO_SOCKET_IFNAME=eth9 matches no interface" in job.output
        and "collguard: The network interface" in job.output
    )


def arrives_late(rank):
    open(f"ready-{rank.rank}", "w").close()
    if rank.rank in rank.guilty:
        until(lambda: os.path.exists("go"), 60)


@pytest.mark.parametrize(
    ("api", "late", "said"), [("fabric", 2, "waiting for rank 2 of 3"), ("trainer", 0, "cannot reach the store")]
)
def test_a_rendezvous_that_waits_says_for_whom(api, late, said):
    job = start(
        train, api=api, guarded="strategy", world=3, before=arrives_late, guilty=[late], options={"warn_after": 2}
    )
    until(lambda: said in job.output, 40, required=False)
    (job.folder / "go").touch()
    assert said in job.wait().finished().output


def doctor(flags=(), sabotage=None):
    line_up()
    if sabotage:
        sabotage(int(os.environ["RANK"]))
    sys.exit(cli.main(["doctor", "--timeout=8", *flags]))


def report(job):
    output = (job.folder / "process-0.log").read_text()
    return json.JSONDecoder().raw_decode(output, output.index('{\n "format"'))[0]


def findings(job):
    return [finding for step in report(job)["steps"] for finding in step["findings"] if finding["serious"]]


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


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]]
)
def test_alone_and_under_torchrun(launcher):
    command = [sys.executable, *launcher, "-m", "lightning_collguard", "doctor", "--json", "--backend=gloo"]
    done = subprocess.run(
        command, env={**os.environ, **ENV, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, timeout=200
    )
    assert done.returncode == 0 and json.loads(done.stdout)["world_size"] == 2, done.stderr.decode()


@pytest.mark.parametrize(
    "flags", [["--mesh=2xx"], ["--mesh=0"], ["--mesh=2x3", "--ranks=4"], ["--timeout=0"], ["--ranks=0"]]
)
def test_bad_arguments(flags, capsys):
    assert cli.main(["doctor", *flags]) == 2 and flags[0].partition("=")[2] in capsys.readouterr().err


def test_a_mesh_is_laid_out_as_torch_does():
    assert collective_checks.groups_of(collective_checks.parse_mesh("2x3"), 6)["dimension 0"] == [
        [0, 3],
        [1, 4],
        [2, 5],
    ]


def runs_out_of_memory(rank):
    if rank.strikes():
        raise RuntimeError("NCCL WARN Call to ibv_create_cq failed")


def test_a_known_error_is_annotated_in_a_live_job(api):
    job = run(train, api=api, step=runs_out_of_memory, guilty=[0, 1])
    assert job.output.count("collguard: NCCL could not set up InfiniBand") == 2
