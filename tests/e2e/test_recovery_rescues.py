"""After a fault, a surviving rank writes the last finished step, or says why it cannot."""

import functools
import gc
import threading
import time

import pytest
import torch

from harness import run, train
from harness.gallery import is_killed
from harness.network import two_hosts
from harness.recovering import Attempts, Fault
from lightning_collguard.monitor import monitor

RESCUES = {
    "raised": (Fault("raise"), "raised", {}),
    "raised in backward on rank 0": (Fault("raise", rank=0, where="backward"), "raised", {}),
    "dead": (Fault("SIGKILL"), "dead", {"dropout": 0.0}),
    "rank 0 dead": (Fault("SIGKILL", rank=0), "dead", {"dropout": 0.0}),
    "stalled": (Fault("hang"), "stalled", {"stall_timeout": 2}),
    "frozen": (Fault("SIGSTOP"), "stalled", {"stall_timeout": 2, "dropout": 0.0}),
    "diverged": (Fault("diverge"), "diverged", {}),
    "transport": (Fault("mismatch", rank=None), "transport", {"stall_timeout": 2}),
    "accumulating": (Fault("raise", skip=1), "raised", {"accumulate": 3}),
    "two optimizers": (Fault("raise"), "raised", {"optimizers": 2}),
    "an epoch's first step": (Fault("raise", step=6), "raised", {"validates": True}),
    "in validation": (Fault("raise", step=6, where="validation"), "raised", {"validates": True}),
    "mixed precision": (Fault("raise"), "raised", {"precision": "bf16-mixed"}),
    "fsdp2 raised": (Fault("raise"), "raised", {"kind": "fsdp2"}),
    "fsdp2 stalled": (Fault("hang", rank=0, where="backward"), "stalled", {"kind": "fsdp2", "stall_timeout": 2}),
    "fsdp raised": (Fault("raise"), "raised", {"kind": "fsdp", "strategy": {"state_dict_type": "sharded"}}),
}

ON_NCCL = {
    **{
        name: RESCUES[name] for name in ("raised", "rank 0 dead", "stalled", "diverged", "fsdp2 stalled", "fsdp raised")
    },
    "fp16": (Fault("hang", skip=1), "stalled", {"precision": "16-mixed", "accumulate": 2}),
    "fsdp in one file": (Fault("hang"), "stalled", {"kind": "fsdp"}),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", RESCUES)
def test_a_fault_costs_no_finished_step(api, tmp_path, name):
    check_rescue(api, tmp_path, *RESCUES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_NCCL)
def test_a_fault_on_nccl_costs_no_finished_step(api, tmp_path, name):
    fault, kind, settings = ON_NCCL[name]
    check_rescue(
        api, tmp_path, fault, kind, {**settings, "gpu": True, "stall_timeout": 12 if kind == "stalled" else None}
    )


def check_rescue(api, folder, fault, kind, settings):
    attempts = Attempts(folder, api=api, faults=[fault], **settings)
    job = attempts.run()
    kept = job.verdict(kind, [] if fault.rank is None else [fault.rank])["kept"]
    step = fault.step * (settings.get("optimizers", 1) if api == "trainer" else 1)
    assert attempts.checkpoints() == [f"{step}-rescue"], job.gist
    assert (kept["step"], kept["steps_lost"]) == (step, 0), kept
    assert job.output.count("rescued step") == 1, job.gist
    is_lost = fault.what in ("SIGKILL", "SIGSTOP")
    resumed = attempts.goes_on_from(fault.step, buffers=not (is_lost and fault.rank == 0))
    assert ("reseeded" in resumed.output) == is_lost, resumed.gist


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("api", "own_scaler"), [("fabric", False), ("fabric", True), ("trainer", False)])
@pytest.mark.parametrize("overflows", [(0, 3), (0, 1, 2), (2, 3)], ids=str)
def test_a_step_that_the_gradient_scaler_skips_counts_as_finished(api, tmp_path, own_scaler, overflows):
    check_rescue(api, tmp_path, Fault("raise"), "raised", {"overflows": overflows, "own_scaler": own_scaler})


@pytest.mark.sampled(5)
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("where", ["backward", "updated", "after"])
def test_a_fault_in_a_skipped_step_costs_that_step_at_most(api, tmp_path, rank, where):
    fault = Fault("raise", rank, step=6 if where == "after" else 5, where=where)
    attempts = Attempts(tmp_path, api=api, overflows=(4, 5), faults=[fault])
    job = attempts.run()
    assert attempts.checkpoints() in (["5-rescue"], ["6-rescue"]), job.gist
    resumed = attempts.goes_on_from(attempts.saved_steps()[0], buffers=False)  # either rank may write
    assert "reseeded" not in resumed.output, resumed.gist


@pytest.mark.sampled(5)
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("where", ["update", "updated"])
def test_a_rank_that_dies_in_its_update_is_made_up_for_by_the_others(api, tmp_path, rank, where):
    attempts = Attempts(tmp_path, api=api, world=3, dropout=0.0, faults=[Fault("SIGKILL", rank, where=where)])
    job = attempts.run()
    job.verdict("dead", [rank])
    assert attempts.checkpoints() == ["5-rescue"], job.gist
    attempts.goes_on_from(5, buffers=rank != 0)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("where", ["update", "updated"])
def test_a_rank_that_raises_in_its_update_keeps_its_generators(api, tmp_path, rank, where):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("raise", rank, where=where)])
    job = attempts.run()
    assert attempts.checkpoints() == ["5-rescue"] and "reseeded" not in job.output, job.gist
    attempts.goes_on_from(5, buffers=rank != 0)


@pytest.mark.sampled(2)
def test_a_broken_network_costs_no_finished_step(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, dropout=0.0, faults=[Fault("pause")])
    with two_hosts() as hosts:
        job = attempts.start(hosts=hosts.place(), timeout=5)
        job.await_mark()
        hosts.partition()
        (tmp_path / "go-on").touch()
        job.wait()
    assert attempts.checkpoints() == ["4-rescue"] and all(job.codes), job.gist
    attempts.goes_on_from(4)


@pytest.mark.sampled(2)
def test_an_error_on_every_rank_is_rescued_and_raised(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("raise", rank=None)])
    job = attempts.run()
    assert all(job.codes) and "ValueError: bad batch" in job.output
    assert job.output.count("rescued step 4") == 1, job.gist
    attempts.goes_on_from(4)


def cannot_be_read_on(*ranks):
    return {"forward": functools.partial(blocks_other_threads, ranks=ranks)}


def blocks_other_threads(run, ranks):
    def block(*_):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(1000)

    if run.step == 1 and run.rank in ranks:
        run.model.register_state_dict_pre_hook(block)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("blocked", [0, 1])
def test_a_rank_that_cannot_read_its_state_still_gives_its_generators(api, tmp_path, blocked):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("hang")], stall_timeout=2)
    job = attempts.run(hooks=cannot_be_read_on(blocked))
    assert job.verdict("stalled", [1])["kept"]["steps_lost"] == 0, job.gist
    assert job.output.count("rescued step 4") == 1 and "reseeded" not in job.output, job.gist
    attempts.goes_on_from(4, buffers=blocked != 0)


@pytest.mark.sampled(2)
def test_a_rank_that_cannot_read_its_state_after_its_update_gives_its_generators_too(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("hang", where="updated")], stall_timeout=2)
    job = attempts.run(hooks=cannot_be_read_on(1))
    assert job.output.count("rescued step 5") == 1 and "reseeded" not in job.output, job.gist
    attempts.goes_on_from(5)


def test_a_job_whose_ranks_all_cannot_read_their_state_says_so(tmp_path):
    attempts = Attempts(tmp_path, faults=[Fault("hang")], stall_timeout=2, hooks=cannot_be_read_on(0, 1))
    job = attempts.run()
    job.verdict("stalled", [1])
    assert "nothing was rescued, because rank 0 could not read its state" in job.output, job.gist
    assert not attempts.checkpoints()


def blocking_the_gpu_of_rank_0(folder, what):
    """Rank 1 hangs, so rank 0's collective does too, and rank 0 does ``what`` behind it."""
    return Attempts(folder, api="fabric", gpu=True, stall_timeout=12, faults=[Fault(what, rank=0), Fault("hang")])


@pytest.mark.gpu
def test_a_rank_that_hangs_in_a_copy_from_its_gpu_says_why_it_cannot_write(tmp_path):
    attempts = blocking_the_gpu_of_rank_0(tmp_path, "diverge, and copy")
    job = attempts.run(hooks=cannot_be_read_on(1))
    assert "nothing was rescued, because rank 0 could not read its state" in job.output, job.gist
    assert not attempts.checkpoints()


@pytest.mark.gpu
def test_a_rank_that_hangs_in_loading_a_kernel_still_gives_its_generators(tmp_path):
    attempts = blocking_the_gpu_of_rank_0(tmp_path, "diverge, and load a kernel")
    job = attempts.run()
    assert job.output.count("rescued step 4") == 1 and "reseeded" not in job.output, job.gist
    attempts.goes_on_from(4, buffers=False)


def spoils_one_note(run):
    def fail_once():
        del schedule.state_dict
        raise OSError("not now")

    if run.step == 1:
        (schedule,) = (each for each in gc.get_objects() if type(each) is torch.optim.lr_scheduler.StepLR)
        schedule.state_dict = fail_once


def test_one_step_whose_state_cannot_be_noted_does_not_end_the_rescues(tmp_path):
    attempts = Attempts(
        tmp_path, api="fabric", world=1, faults=[Fault("raise", rank=0)], hooks={"forward": spoils_one_note}
    )
    job = attempts.run()
    assert "cannot note the state" in job.output and attempts.checkpoints() == ["4-rescue"], job.gist


def spoils_a_weight(run):
    if run.step == 2:
        next(run.model.parameters()).data[0, 0] = float("nan")


def moves_its_weights(run):
    if (run.step, run.rank) == (3, 1):
        next(run.model.parameters()).data.add_(1)


def drifts_until_that_is_reported(run):
    if (run.step, run.rank) == (1, 1):
        next(run.model.parameters()).data.add_(1)
    while run.step == 3 and not monitor.drift_reported():
        time.sleep(0.05)


REFUSALS = {
    "half an update": ({"faults": [Fault("raise", None, 3, "update")]}, "in the middle of an optimizer's update"),
    "one of two optimizers": (
        {"faults": [Fault("raise", None, 3, "updated")], "optimizers": 2},
        "only some of a step's optimizer updates",
    ),
    "a scheduler that is behind": ({"faults": [Fault("raise", None, 3, "updated")]}, "had yet to advance"),
    "not finite": ({"faults": [Fault("raise", step=3)], "hooks": {"forward": spoils_a_weight}}, "not finite"),
    "drifted": ({"faults": [Fault("raise", step=3)], "hooks": {"after": moves_its_weights}}, "have drifted"),
    "drifted, with one survivor": (
        {"faults": [Fault("SIGKILL", step=3)], "hooks": {"forward": drifts_until_that_is_reported}},
        "were found to have drifted",
    ),
    "a lost shard": ({"faults": [Fault("SIGKILL", step=3)], "kind": "fsdp2"}, "the shards of rank 1 are gone"),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", REFUSALS)
def test_a_state_in_doubt_is_refused_and_the_periodic_checkpoint_stays(api, tmp_path, name):
    settings, reason = REFUSALS[name]
    every = 2 * (settings.get("optimizers", 1) if api == "trainer" else 1)
    attempts = Attempts(tmp_path, api=api, recovery={"every": every, "keep": 1}, **settings)
    job = attempts.run()
    assert all(job.codes) and "nothing was rescued, because" in job.output, job.gist
    assert reason in " ".join(job.output.split()), job.gist
    assert attempts.checkpoints() == [f"{every}-periodic"]


@pytest.mark.sampled(2)
def test_a_job_that_fails_three_times_at_one_step_is_told_so(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, world=1, faults=[Fault("raise", rank=0, times=3)])
    outputs = [attempts.run().output for _ in range(3)]
    assert ["3 times in a row" in output for output in outputs] == [False, False, True]
    assert "batch 4 of epoch 0" in outputs[-1]
    attempts.goes_on_from(4)


def saves_at_step_2(rank):
    if rank.at(2):
        rank.save()


@pytest.mark.sampled(2)
def test_without_recovery_a_verdict_says_what_is_lost(api):
    job = run(train, api=api, after=saves_at_step_2, step=is_killed)
    kept = job.verdict("dead", [1])["kept"]
    assert (kept["checkpoint"].endswith("model.ckpt"), kept["step"], kept["steps_lost"]) == (True, 2, 2), kept
    assert "The 2 steps" in job.output and list(job.folder.rglob("*.ckpt")) == [job.folder / "model.ckpt"]
