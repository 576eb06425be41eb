"""A guarded job's warnings about its set-up and its rendezvous, and its notes on known errors."""

import os

import pytest

from harness import run, start, train
from harness.jobs import until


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


def runs_out_of_memory(rank):
    if rank.strikes():
        raise RuntimeError("NCCL WARN Call to ibv_create_cq failed")


def test_a_known_error_is_annotated_in_a_live_job(api):
    job = run(train, api=api, step=runs_out_of_memory, guilty=[0, 1])
    assert job.output.count("collguard: NCCL could not set up InfiniBand") == 2
