"""The guard's own failure never ends or hangs a job. It warns once, and a hang lasts no longer for it."""

import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from harness import run, start, train
from harness.abilities import needs_gloo_timeouts
from lightning_collguard.guarding.monitor import monitor


def sleeps(rank):
    if rank.strikes(6):
        time.sleep(1000)


def test_an_unwritable_report_dir_leaves_the_console(tmp_path, api):
    (tmp_path / "file").touch()
    options = {"report_dir": tmp_path / "file" / "reports", "stall_timeout": 2}
    healthy = run(train, api=api, options=options, pause=0.1).finished()
    assert healthy.output.count("cannot write reports") == 1
    stuck = run(train, api=api, options=options, step=sleeps)
    assert "rank 1 stalled at step 6; ending the job" in stuck.output and all(stuck.codes) and not stuck.leftovers


def test_a_report_dir_that_blocks_holds_nothing_up(tmp_path):
    os.mkfifo(tmp_path / "history.json")
    job = run(train, options={"report_dir": tmp_path, "stall_timeout": 2}, step=sleeps)
    assert "rank 1 stalled" in job.output and all(job.codes)


def raises(incident):
    raise OSError("no pager")


def test_on_incident_may_raise():
    job = run(train, options={"on_incident": raises, "stall_timeout": 2}, step=sleeps)
    job.verdict("stalled", [1])
    assert "on_incident raised (OSError: no pager)" in job.output


def cuts_the_channel(rank):
    """Shut the guard's connection to the store: the newest socket that leads there."""
    if rank.at(3, *rank.cut):
        import socket

        import psutil

        port = int(os.environ["MASTER_PORT"])
        ours = [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]
        socket.socket(fileno=os.dup(max(each.fd for each in ours))).shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("cut", [[1], [0], [0, 1]])
def test_a_healthy_job_outlives_its_channel(cut):
    job = run(train, after=cuts_the_channel, cut=cut, pause=0.25, steps=30, options={"stall_timeout": 2}).finished()
    assert job.output.count("lost the guard's channel") == len(cut) and not job.incidents


@pytest.mark.parametrize("cut", [[0], [1], [0, 1]])
def test_without_a_channel_a_hang_ends_at_the_unguarded_timeout(cut):
    job = run(train, after=cuts_the_channel, cut=cut, step=sleeps, timeout=5)
    (incident,) = [each for each in job.incidents if each["fatal"]]
    assert incident["kind"] == "stalled" and incident["culprits"] in ([], [1])
    assert 4.5 <= incident["written"] - job.marked() <= 5 + 5 and not job.leftovers


def writes_nonsense(rank):
    store = c10d._get_default_store()
    for key in ("heartbeat/0", "heartbeat/1", "control", "timings/1", "evidence/1"):
        store.set(f"collguard/{key}", b'{"rank": [' if rank.step % 2 else b"\x80\x04\x95")


def test_nonsense_in_the_store_does_no_harm():
    assert run(train, after=writes_nonsense, pause=0.2, steps=20).finished().result()["steps"] == 20


def loses_an_internal(rank):
    def gone(*args, **kwargs):
        raise AttributeError(rank.internal)

    if rank.internal == "_dump_fr_trace":
        vars(torch._C._distributed_c10d).pop(rank.internal, None)
    elif rank.internal == "_get_default_store":
        from lightning_collguard._internals.compat import process_groups

        process_groups.default_store = gone
    else:
        setattr(dist.ProcessGroup, rank.internal, gone)


@pytest.mark.parametrize("internal", ["_dump_fr_trace", "_get_sequence_number_for_group", "_get_default_store"])
def test_a_missing_torch_internal_costs_a_warning(internal):
    job = run(train, before=loses_an_internal, internal=internal, pause=0.1).finished()
    said = ("no flight recorder", 1) if internal == "_dump_fr_trace" else ("The job goes on.", 2)
    assert job.output.count(said[0]) == said[1] and not job.incidents


@pytest.mark.parametrize("internal", ["_dump_fr_trace", "_get_sequence_number_for_group"])
def test_a_hang_gets_its_verdict_without_a_torch_internal(internal):
    stuck = run(train, before=loses_an_internal, internal=internal, step=sleeps, timeout=4, deadline=20, pause=0.1)
    stuck.verdict("stalled", [1], "time.sleep(1000)", within=4 + 5)


def test_a_rank_that_cannot_reach_the_store_is_unguarded():
    settings = {"before": loses_an_internal, "internal": "_get_default_store", "step": sleeps, "timeout": 3}
    job = run(train, **settings, ranks=[0])
    assert "Timed out waiting 3000ms" in job.output and not job.incidents


def breaks(rank):
    """Make one of the guard's threads raise in its next round."""
    if rank.at(3):
        running = monitor.current()
        if rank.thread == "sampling":
            running._sampling._sampler = None
        else:
            running._watchdog._is_steady = None
        time.sleep(running.runtime.intervals.overdue)


@pytest.mark.parametrize(("thread", "said"), [("sampling", "now unguarded"), ("watchdog", "watchdog has failed")])
def test_a_crash_of_a_thread_gives_the_timeouts_back(thread, said):
    healthy = start(train, after=breaks, thread=thread, pause=0.1)
    job = run(train, after=breaks, thread=thread, step=sleeps, timeout=3, pause=0.3, ranks=[0])
    healthy.wait().finished()
    assert said in job.output
    assert "Timed out waiting 3000ms" in job.output or job.incidents[-1]["written"] - job.marked() < 3 + 5


def fits_again_and_hangs(rank):
    rank.hooks = {"step": sleeps}
    rank.trainer.fit_loop.max_epochs = 2
    rank.trainer.fit(rank.model)


def test_the_next_fit_after_a_crash_gets_a_new_guard():
    job = run(train, api="trainer", after=breaks, thread="sampling", steps=5, timeout=4, end=fits_again_and_hangs)
    job.verdict("stalled", [1], "time.sleep(1000)", within=4 + 5)


def blocks_sampling_then_hangs(rank):
    """The wait begins under extended timeouts, and from then on only the watchdog can see it."""
    if rank.at(0):
        monitor.current()._sampling._sampler.sample = lambda *_, **__: threading.Event().wait()
    if rank.strikes(0):
        time.sleep(1000)


@needs_gloo_timeouts
def test_the_watchdog_ends_a_wait_that_a_blocked_sampling_thread_cannot_see():
    job = run(train, step=blocks_sampling_then_hangs, timeout=3)
    incident = job.verdict("stalled", [], within=3 + 10)
    assert "sampling thread" in incident["summary"] and incident["written"] - job.marked() >= 3
