"""A log with several attempts has its first and its last failure explained, and a restart is no rank clash.

``torchrun-restarted.log`` is from a real run. The other logs are made up, and their causes are model-labelled.
"""

import json

import pytest

from harness.logs import LOGS, OLD_WATCHDOG, explain, explain_files, gist

MET = "All distributed processes registered. Starting with 4 processes\n"
RAISED = "[rank2]: ValueError: bad batch\n"
NO_MEMORY = "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"
LOST = "[rank0]: RuntimeError: Connection closed by peer [192.0.2.2]:1\n"
BANNER = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"
GAVE_UP = "    raise ChildFailedError(\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
CANCELLED = "slurmstepd: error: *** JOB 7 ON node-a CANCELLED AT 2026-03-02T04:10:11 DUE TO {} ***\n"
RESTART = "collguard: attempt {0} failed: rank 1 died at step 3. Starting the command again (restart {0} of 10).\n"
WILL_RESTART = (
    "INFO:torch.distributed.elastic:[default] Worker group FAILED. 3/3 attempts left; will restart worker group\n"
)


def start(*ranks, size=4, prefix=""):
    return "".join(f"{prefix}Initializing distributed: GLOBAL_RANK: {r}, MEMBER: {r + 1}/{size}\n" for r in ranks)


def failed(rank, pid=600):
    return f"E0302 04:10:11.5 {pid} torch/api.py:869] failed (exitcode: 1) local_rank: {rank} (pid: 7) of binary: py\n"


ALL = start(0, 1, 2, 3) + MET
FORMS = {
    "as it is": str,
    "large": lambda text: text.replace("\n", "\n" + "step\n" * 30_000),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
}


def failures(found):
    """Return the number of attempts, and the number and kind of the first and of the last that failed."""
    return found["attempts"], *((each["attempt"], each["kind"]) for each in (found, found["last_failure"]) if each)


@pytest.mark.parametrize("form", [*FORMS.values(), lambda text: " ".join(text.splitlines()), json.dumps])
def test_a_real_restart_by_torchrun(form):
    found = explain(form((LOGS / "torchrun-restarted.log").read_text()))
    assert found["attempts"] == 2 and gist(found) == ("exception", [1], [0], [])
    assert gist(found["last_failure"]) == ("killed", [0], [1], [])


TWO_FAILURES = {
    "torchrun without Lightning": RAISED + failed(2) + NO_MEMORY + failed(1) + GAVE_UP,
    "torchrun on two nodes": RAISED + failed(2) + LOST + failed(0, 601) + NO_MEMORY + failed(1) + failed(0, 601),
    "torchrun says so": RAISED + failed(2) + WILL_RESTART + NO_MEMORY,
    "torchrun in a loop": BANNER + RAISED + failed(2) + GAVE_UP + BANNER + NO_MEMORY,
    "the first died before it started": RAISED + failed(2) + ALL + NO_MEMORY,
    "the first had started some ranks": start(0) + RAISED + start(3, 2, 1, 0) + MET + NO_MEMORY,
    "requeued": ALL + RAISED + CANCELLED.format("JOB REQUEUE") + LOST + ALL + NO_MEMORY,
    "requeued, and died before it started": ALL + RAISED + CANCELLED.format("JOB REQUEUE") + BANNER + NO_MEMORY,
    "collguard run": ALL + RAISED + RESTART.format(1) + ALL + NO_MEMORY,
    "collguard run, died before it started": ALL + RAISED + RESTART.format(1) + NO_MEMORY,
    "collguard run on two nodes": ALL + RESTART.format(1) + start(0) + RAISED + RESTART.format(1) + NO_MEMORY,
    "each line logged twice": (start(0, 1, 2, 3) + start(0, 1, 2, 3, prefix="INFO:") + MET).join(
        ["", RAISED, NO_MEMORY]
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", TWO_FAILURES)
def test_each_way_of_restarting(name, form):
    found = explain(FORMS[form](TWO_FAILURES[name]))
    assert failures(found) == (2, (1, "exception"), (2, "gpu-memory"))
    assert (found["culprits"], found["last_failure"]["culprits"]) == ([2], [1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ALL + RAISED + ALL + NO_MEMORY + ALL + RAISED, (3, (1, "exception"), (3, "exception"))),
        (ALL + RAISED + ALL + NO_MEMORY + ALL, (3, (1, "exception"), (2, "gpu-memory"))),
        (ALL + ALL + NO_MEMORY, (2, (2, "gpu-memory"))),
        (ALL + RESTART.format(1) + ALL, (2, (1, "attempt-failed"))),
        (ALL + CANCELLED.format("PREEMPTION") + ALL + RAISED, (2, (1, "time-limit"), (2, "exception"))),
        (ALL + RAISED + failed(2) + GAVE_UP + LOST + failed(0) + GAVE_UP, (1, (1, "exception"))),
        (ALL + RAISED + failed(2) + LOST + failed(0, 601), (1, (1, "exception"))),
        (start(0) + RAISED + start(1, 3), (1, (1, "exception"))),
    ],
    ids=["the same again", "recovered", "clean first", "only our line", "pre-empted", "same pid", "two nodes", "late"],
)
def test_which_attempts_are_explained(text, expected):
    assert failures(explain(text)) == expected


def test_timeouts_of_different_attempts_are_no_divergence():
    found = explain(ALL + OLD_WATCHDOG.format(0, 7, "ALLREDUCE") + ALL + OLD_WATCHDOG.format(1, 90, "BROADCAST"))
    assert (gist(found), gist(found["last_failure"])) == (
        ("watchdog", [], [0], [1, 2, 3]),
        ("watchdog", [], [1], [0, 2, 3]),
    )


def test_a_job_that_came_back_smaller_misses_no_ranks():
    found = explain(ALL + RAISED + start(0, 1, size=2) + NO_MEMORY + LOST)
    assert gist(found["last_failure"]) == ("gpu-memory", [1], [0], [])


def test_torchruns_folders_are_attempts():
    found = explain_files({"attempt_2/2/stderr.log": RAISED, "attempt_10/1/stderr.log": NO_MEMORY})
    assert failures(found) == (11, (3, "exception"), (11, "gpu-memory"))


def test_the_logs_of_two_nodes_are_matched_by_attempt():
    found = explain_files({"a.log": (start(0, 1) + MET + LOST) * 2, "b.log": start(2, 3) * 2 + RAISED})
    assert failures(found) == (2, (1, "peer-gone"), (2, "exception")) and not found["logs_with_fewer_attempts"]


def test_a_log_that_cannot_be_matched_is_named():
    found = explain_files({"job.err": (ALL + LOST) * 2, "job.out": NO_MEMORY})
    (path,) = found["logs_with_fewer_attempts"]
    assert path.endswith("job.out") and found["last_failure"]["kind"] == "peer-gone"


TAKEN_TWICE = (LOGS / "excerpts" / "ranks-taken-twice.log").read_text()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ending", ["", CANCELLED.format("TIME LIMIT"), "waiting for clients. 2/4 clients joined.\n"])
def test_ranks_that_started_twice(ending, form):
    found = explain(FORMS[form](TAKEN_TWICE + ending))
    assert gist(found) == ("rank-clash", [0, 1], [], [2, 3]) and found["attempts"] == 1
    assert "Ranks 0-1 started more than once, and ranks 2-3 never" in found["cause"]


def test_ranks_that_started_twice_in_the_logs_of_two_hosts():
    assert gist(explain_files({"a.log": start(0, 1), "b.log": start(0, 1)})) == ("rank-clash", [0, 1], [], [2, 3])


@pytest.mark.parametrize(
    "text",
    [
        *(start(0, 1) + between + start(0, 1) for between in (MET, RAISED, failed(1), WILL_RESTART, RESTART.format(1))),
        start(0, 1) + CANCELLED.format("JOB REQUEUE") + start(0, 1),
        start(0, 1) + start(0, 1, prefix="INFO:lightning.fabric.utilities.distributed:"),
        start(2, 3) * 2,
        start(0, 1, size=2) * 2,
        start(0, 1) * 2 + MET,
        start(0, 1) * 2 + OLD_WATCHDOG.format(1, 7, "ALLREDUCE"),
        start(0, 1),
    ],
)
def test_a_restart_or_an_echo_is_no_clash(text):
    assert "rank-clash" not in json.dumps(explain(text))
