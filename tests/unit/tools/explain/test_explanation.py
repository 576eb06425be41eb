"""These tests check which of a log's errors is taken as the cause."""

import pytest

from harness.logs import EXPECTED, LOGS, OLD_WATCHDOG, explain, gist

SYSTEM = "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:1275, unhandled system error, NCCL version 2.14.3\n"


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (OLD_WATCHDOG.format(1, 7, "ALLREDUCE"), "watchdog"),
        (OLD_WATCHDOG.format(0, 7, "ALLREDUCE") + OLD_WATCHDOG.format(1, 7, "BROADCAST"), "diverged"),
        ("RuntimeError: Backend nccl does not support allgather_into_tensor_coalesced", "detail-debug"),
        (SYSTEM, "nccl-system"),
        (
            SYSTEM
            + (
                "a:1:2 [0] misc/socket.cc:480 NCCL WARN socketStartConnect: Connect to 172.17.0.1<5> failed : "
                "Connection refused"
            ),
            "refused",
        ),
        (SYSTEM + "a:1:2 [0] misc/ibvwrap.cc:262 NCCL WARN Call to ibv_create_cq failed", "infiniband-memory"),
        (
            "[rank3]: torch.distributed.DistBackendError: NCCL Error 5: invalid usage (run with NCCL_DEBUG=WARN)",
            "nccl-usage",
        ),
        ("`ray.train.report` has not been called by all 4 workers in the group.", "ray-report"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0\nsrun: error: a: task 3: Killed", "host-memory"),
        ("[rank: 1] Child process with PID 7 terminated with code -9. Forcefully terminating all", "killed"),
        (
            "torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cuda//0",
            "store-timeout",
        ),
        ("step 3: loss 2.1, error rate 0.2\nWARNING: retrying after ConnectionError: reset\n", "unknown"),
        ("", "unknown"),
    ],
)
@pytest.mark.parametrize("padding", [0, 300_000])
def test_errors_that_our_runs_cannot_make(text, kind, padding):
    assert explain("\n" * padding + text)["kind"] == kind


def test_an_error_that_a_rank_survived_is_not_the_cause():
    caught = (
        '[rank0]: Traceback (most recent call last):\n[rank0]:   File "a.py", line 1, in f\n[rank0]: OSError: flaky\n'
    )
    assert gist(explain(caught + "step\n" * 500 + (LOGS / "watchdog.log").read_text())) == EXPECTED["watchdog"]


def raises(rank, message, error="RuntimeError"):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in step', f"{error}: {message}"]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


TIMED_OUT, ASYNC, FAILED = "NCCL operation timed out", "NCCL Async Error", "NCCL AllReduce failed"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (raises(0, TIMED_OUT) + raises(2, TIMED_OUT), ("watchdog", [], [0, 2], [1])),
        (raises(0, TIMED_OUT) + raises(1, "bad batch", "ValueError"), ("exception", [1], [0], [])),
        (raises(0, TIMED_OUT) + raises(0, ASYNC), ("watchdog", [], [0], [])),
        (raises(0, FAILED), ("nccl-failed", [0], [], [])),
        (raises(0, ASYNC) + raises(1, FAILED) + raises(2, "CUDA out of memory"), ("gpu-memory", [2], [0, 1], [])),
        (raises(0, ASYNC) + raises(1, "bad batch", "ValueError"), ("exception", [1], [], [])),
    ],
    ids=["timeout", "timeout, cause", "timeout, vague", "vague", "vague, known cause", "vague, unknown cause"],
)
@pytest.mark.parametrize("padding", [0, 300_000])
def test_nccl2s_timeouts_are_waits_and_its_other_errors_give_way(text, expected, padding):
    assert gist(explain("\n" * padding + text)) == expected
