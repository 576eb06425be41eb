"""A fatal verdict needs a proof. Jobs that only look failed or deadlocked finish, as they do unguarded."""

import json
import multiprocessing
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import run, start, train
from harness.abilities import needs_gloo_recorder
from harness.programs import fit_and_fail
from harness.twins import DEADLINE, assert_ended_in_time, both_finish
from lightning_collguard import phase

LATE = 5.0
"""Longer than the guard may take over a verdict that it can prove."""
STEADY = {"pause": 0.25, "steps": 12}


def catches_an_error_from_fit(rank):
    if rank.at(3):
        try:
            fit_and_fail(1, guarded=rank.guards_the_fit, timeout=60)
        except ValueError:
            time.sleep(LATE)
        rank.fabric.barrier()


def train_around_a_fit(guarded, **settings):
    train(guarded=guarded, guards_the_fit=guarded, after=catches_an_error_from_fit, **settings)


def test_a_rank_may_catch_an_error_from_fit_and_work_on():
    both_finish(train_around_a_fit, timeout=60)


def waits_on_a_side_group(rank):
    """Block rank 0 on a side group, and rank 1 in a barrier. A second thread of rank 1 can break the cycle."""
    if rank.at(1):
        rank.side = dist.new_group(timeout=timedelta(seconds=rank.side_timeout))
    if rank.at(4):
        rank.mark()
        if rank.rank == 0:
            dist.all_reduce(torch.ones(1), group=rank.side)
        else:
            helper = threading.Timer(rank.joins_after, dist.all_reduce, [torch.ones(1)], {"group": rank.side})
            helper.daemon = True
            helper.start()
        dist.barrier()


def assert_warned_at_once(job):
    warnings = [each for each in job.incidents if each["kind"] == "diverged" and not each["fatal"]]
    assert warnings and warnings[0]["written"] - job.marked() <= LATE, job.gist
    assert "diverged" in job.output, job.gist


@needs_gloo_recorder
def test_a_cycle_that_a_second_thread_breaks_gets_only_a_warning():
    assert_warned_at_once(both_finish(after=waits_on_a_side_group, joins_after=LATE, side_timeout=60, timeout=60))


@needs_gloo_recorder
def test_a_cycle_that_the_second_thread_never_breaks_ends_at_the_timeout():
    job = start(train, after=waits_on_a_side_group, joins_after=1000, side_timeout=7, timeout=7, deadline=DEADLINE + 3)
    assert_warned_at_once(assert_ended_in_time(job, 7))
    assert all(each["written"] - job.marked() >= 6 for each in job.incidents if each["fatal"]), job.gist


ONE_LINERS = {
    "statements": "work = dist.all_reduce(x, group=side, async_op=True); time.sleep(LATE); dist.barrier(); work.wait()",
    "a comprehension": "[(time.sleep(LATE), dist.barrier(), w.wait()) "
    "for w in [dist.all_reduce(x, group=side, async_op=True)]]",
}


def starts_early_and_waits_late(rank):
    if rank.at(1):
        rank.side = dist.new_group()
    if rank.at(4, 0):
        exec(ONE_LINERS[rank.form], {**globals(), "x": torch.ones(1), "side": rank.side})
    elif rank.at(4, 1):
        dist.barrier()
        dist.all_reduce(torch.ones(1), group=rank.side)


@pytest.mark.sampled
@pytest.mark.parametrize("form", ONE_LINERS)
def test_standing_on_the_line_of_a_wait_is_not_waiting(form):
    run(train, after=starts_early_and_waits_late, form=form, timeout=60).finished()


def really_waits_on_one_line(rank):
    if rank.at(1):
        rank.side = dist.new_group()
    if rank.at(4):
        rank.mark()
        dist.barrier() if rank.rank else dist.all_reduce(torch.ones(1), group=rank.side, async_op=True).wait()


@needs_gloo_recorder
def test_a_wait_that_closes_a_cycle_is_still_proved():
    job = run(train, after=really_waits_on_one_line, timeout=600)
    assert [(each["kind"], each["fatal"]) for each in job.incidents] == [("diverged", True)], job.gist


def probes_a_side_group(rank):
    if rank.at(1):
        rank.side = dist.new_group(timeout=timedelta(seconds=2))
    if rank.at(10) and rank.when == "after a save":
        rank.save()
    if rank.at(10) and rank.when == "after a phase":
        with phase("evaluate") as progress:
            progress.advance()
    if rank.at(10, 0):
        with pytest.raises(RuntimeError, match=r"Timed out|timeout caused"):
            dist.all_reduce(torch.ones(1), group=rank.side)


@pytest.mark.parametrize("when", ["between steady steps", "after a save", "after a phase"])
def test_a_rank_may_probe_a_side_group_and_catch_its_timeout(when):
    both_finish(after=probes_a_side_group, when=when, timeout=60, **STEADY)


def polls_while_a_peer_probes(rank):
    if rank.at(1):
        rank.probed, rank.polled = (dist.new_group(timeout=timedelta(seconds=each)) for each in (2, 300))
    if rank.at(4):
        rank.save()
        with suppress(RuntimeError):
            if rank.rank == 0:
                dist.all_reduce(torch.ones(1), group=rank.probed)
        work = dist.all_reduce(torch.ones(1), group=rank.polled, async_op=True)
        while not work.is_completed():
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=0.3))
        work.wait()


@needs_gloo_recorder
def test_a_wait_with_a_timeout_of_its_own_may_be_repeated():
    run(train, after=polls_while_a_peer_probes, timeout=60).finished()


def terminates_a_child_at_once(rank):
    if rank.rank == 1:
        # A child can miss a SIGTERM that comes right after the fork, so it also ends by itself.
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(0.3,))
        child.start()
        child.terminate()
        child.join()


def test_a_rank_may_terminate_a_child_that_it_has_just_forked():
    both_finish(after=terminates_a_child_at_once, pause=0.1)


def uses_both_backends(rank):
    """Reduce on the CPU and on the GPU in an order that differs by rank. Each backend has a sequence of its own."""
    if rank.at(1):
        rank.both = dist.new_group(backend="cpu:gloo,cuda:nccl")
        for device in ("cpu", rank.device):
            dist.all_reduce(torch.ones(1, device=device), group=rank.both)
    if rank.at(4):
        on_cpu, on_gpu = torch.ones(3), torch.ones(5, device=rank.device)
        calls = [
            lambda: dist.broadcast(on_cpu, 0, group=rank.both, async_op=True),
            lambda: dist.all_reduce(on_gpu, group=rank.both, async_op=True),
        ]
        first = calls[rank.rank]()
        time.sleep(LATE)
        calls[1 - rank.rank]().wait()
        first.wait()
        assert on_gpu.sum().item() == 10


@pytest.mark.gpu
def test_a_group_with_two_backends_is_not_taken_for_divergence():
    both_finish(after=uses_both_backends, timeout=60, gpu=True, deadline=120)


def exchanges_and_then_hangs(rank):
    peer = 1 - rank.rank
    sent, received = torch.ones(4, device=rank.device), torch.zeros(4, device=rank.device)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]):
        work.wait()
    torch.cuda.synchronize()
    if rank.strikes():
        time.sleep(1000)
    dist.all_reduce(received)
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_finished_batches_of_sends_are_not_taken_for_the_hang():
    job = run(train, after=exchanges_and_then_hangs, options={"stall_timeout": 6}, gpu=True, deadline=120)
    incident = job.verdict("stalled", [1], "time.sleep(1000)")
    (waiting,) = [group for group in incident["groups"] if 0 in group["ranks"]]
    assert "all_reduce" in waiting["operation"], json.dumps(waiting, indent=1)
