"""After a fault, a surviving rank writes the latest snapshot, or says why it cannot."""

import os
import signal
from pathlib import Path

import pytest

from harness import run, train
from harness.abilities import GLOO_RECORDER
from harness.gallery import is_killed
from harness.jobs import until
from harness.network import two_hosts
from harness.recovering import Attempts, Fault
from lightning_collguard.recovery.saving import taking
from lightning_collguard.recovery.snapshots import buffers

FSDP = {"kind": "fsdp", "strategy": {"state_dict_type": "sharded"}}
FSDP2_IN_ONE_FILE = {"kind": "fsdp2", "strategy": {"save_distributed_checkpoint": False}}
RESCUES = {
    "raised": (Fault("raise"), "raised", {}),
    "raised in backward on rank 0": (Fault("raise", rank=0, where="backward"), "raised", {}),
    "dead": (Fault("SIGKILL"), "dead", {}),
    "rank 0 dead": (Fault("SIGKILL", rank=0), "dead", {}),
    "dead in its update": (Fault("SIGKILL", rank=2, where="update"), "dead", {"world": 3}),
    "raised between two updates": (Fault("raise", where="updated"), "raised", {"optimizers": 2}),
    "stalled": (Fault("hang"), "stalled", {"stall_timeout": 3}),
    "rank 0 frozen": (Fault("SIGSTOP", rank=0), "stalled", {"stall_timeout": 3}),
    "diverged": (Fault("diverge"), "diverged", {}),
    "transport": (Fault("mismatch", rank=None), "transport", {"stall_timeout": 3}),
    "accumulating": (Fault("raise", skip=1), "raised", {"accumulate": 3}),
    "an epoch's first step": (Fault("raise", step=6), "raised", {"validates": True}),
    "mixed precision": (Fault("raise"), "raised", {"precision": "bf16-mixed"}),
    "skipped steps": (Fault("raise"), "raised", {"overflows": (0, 1, 3)}),
    "zero": (Fault("SIGKILL"), "dead", {"zero": True}),
    "fsdp2 raised": (Fault("raise"), "raised", {"kind": "fsdp2"}),
    "fsdp2 dead": (Fault("SIGKILL", rank=0), "dead", {"kind": "fsdp2"}),
    "fsdp2 stalled": (Fault("hang", rank=0, where="backward"), "stalled", {"kind": "fsdp2", "stall_timeout": 3}),
    "fsdp2 in one file": (Fault("SIGKILL"), "dead", FSDP2_IN_ONE_FILE),
    "fsdp dead": (Fault("SIGKILL"), "dead", FSDP),
    "to a URL": (Fault("SIGKILL"), "dead", {"kind": "fsdp2", "dirpath": "bucket://ckpts"}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", RESCUES)
def test_a_fault_costs_no_step_before_the_latest_snapshot(api, tmp_path, name):
    check_rescue(api, tmp_path, *RESCUES[name])


def test_a_scaler_in_a_fabric_state_is_followed_too(tmp_path):
    check_rescue("fabric", tmp_path, Fault("raise"), "raised", {"overflows": (2, 3), "own_scaler": True})


def check_rescue(api, folder, fault, kind, settings):
    if kind == "diverged" and not GLOO_RECORDER and not settings.get("gpu"):
        pytest.skip("this torch has no flight recorder for gloo")
    attempts = Attempts(folder, api=api, faults=[fault], **settings)
    job = attempts.run()
    kept = job.verdict(kind, [] if fault.rank is None else [fault.rank])["kept"]
    step = fault.step * (settings.get("optimizers", 1) if api == "trainer" else 1)
    assert attempts.checkpoints() == [f"{step}-rescue"], job.gist
    assert kept["step"] == step and kept["steps_lost"] <= (fault.where in ("update", "updated")) * 2, kept
    assert job.output.count("rescued step") == 1, job.gist
    assert "collguard: warning" not in attempts.goes_on_from(fault.step).output


ON_NCCL = {
    "ddp": {},
    "fsdp": {"kind": "fsdp", "precision": "bf16-mixed"},
    "sharded fsdp": {**FSDP, "precision": "bf16-mixed"},
    "fsdp2": {"kind": "fsdp2"},
}
NCCL_FAULTS = {
    "raise": Fault("raise"),
    "kill": Fault("SIGKILL", rank=0),
    "hang": Fault("hang", where="backward"),
    "assert": Fault("assert", rank=None),
}


@pytest.mark.gpu
@pytest.mark.parametrize("fault", NCCL_FAULTS)
@pytest.mark.parametrize("strategy", ON_NCCL)
def test_a_fault_on_nccl_costs_no_step_before_the_latest_snapshot(api, tmp_path, strategy, fault):
    attempts = Attempts(tmp_path, api=api, gpu=True, faults=[NCCL_FAULTS[fault]], **ON_NCCL[strategy])
    job = attempts.run(stall_timeout=15 if fault == "hang" else None)
    assert attempts.checkpoints() == ["4-rescue"] and all(job.codes) and not job.leftovers, job.gist
    attempts.goes_on_from(4)


@pytest.mark.gpu
def test_a_rank_whose_gpu_driver_is_blocked_is_rescued(tmp_path):
    """Rank 1 hangs, so rank 0's collective does too, and rank 0 copies a tensor to the host behind it."""
    faults = [Fault("diverge, and copy", rank=0), Fault("hang")]
    attempts = Attempts(tmp_path, api="fabric", gpu=True, stall_timeout=15, faults=faults)
    assert "rescued step 4" in attempts.run().output
    attempts.goes_on_from(4)


@pytest.mark.sampled
def test_on_default_options_a_fault_costs_the_steps_since_the_last_snapshot(api, tmp_path):
    """There is one after the first step, and one before the step that the first epoch's end follows."""
    faults = [Fault("SIGKILL", step=3), Fault("raise", step=8)]
    attempts = Attempts(tmp_path, api=api, faults=faults, recovery={"snapshot_every": None})
    assert attempts.run().verdict("dead", [1])["kept"]["steps_lost"] == 2
    attempts.run()
    assert attempts.checkpoints() == ["1-rescue", "5-rescue"]
    attempts.goes_on_from(5)


@pytest.mark.sampled
def test_a_fault_in_a_validation_goes_back_to_before_the_last_batch(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, validates=True, faults=[Fault("raise", step=6, where="validation")])
    attempts.run()
    assert attempts.checkpoints() == ["5-rescue"]
    attempts.goes_on_from(5)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_broken_network_costs_no_finished_step(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, faults=[Fault("pause")])
    with two_hosts() as hosts:
        job = attempts.start(hosts=hosts.place(), timeout=5)
        job.await_mark()
        hosts.partition()
        (tmp_path / "go-on").touch()
        job.wait()
    assert attempts.checkpoints() == ["4-rescue"] and all(job.codes), job.gist
    attempts.goes_on_from(4)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_lost_host_costs_the_steps_since_the_last_file_and_the_job_says_so(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, faults=[Fault("SIGKILL", 0, 5)], recovery={"every": 2}, pause=0.3)
    with two_hosts() as hosts:
        job = attempts.run(hosts=hosts.place())
    assert attempts.checkpoints()[-1] == "4-periodic" and "nothing was rescued, because" in job.output, job.gist
    attempts.goes_on_from(4)


@pytest.mark.sampled
def test_an_error_on_every_rank_is_rescued_and_raised(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("raise", rank=None)])
    job = attempts.run()
    assert all(job.codes) and "ValueError: bad batch" in job.output
    assert job.output.count("rescued step 4") == 1, job.gist
    attempts.goes_on_from(4)


def dies_in_the_copy_of_step_4(run):
    """With only one buffer, as a large state has."""
    taking.SMALL_STATE = 0
    clear = buffers.Buffer.clear

    def clear_and_die(buffer):
        clear(buffer)
        if run.step == 4 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    buffers.Buffer.clear = clear_and_die


def test_half_a_snapshot_is_never_written(tmp_path):
    attempts = Attempts(tmp_path, hooks={"before": dies_in_the_copy_of_step_4}, pause=0.2)
    job = attempts.run()
    assert not attempts.checkpoints() and "no whole snapshot was in memory" in job.output, job.gist


def turns_a_weight(value):
    return {"after": {"nan": turns_nan, "inf": turns_infinite}[value]}


def turns_nan(run):
    if run.step == 3:
        next(run.model.parameters()).data[0, 0] = float("nan")


def turns_infinite(run):
    if run.step == 3:
        next(run.model.parameters()).data[0, 0] = float("inf")


@pytest.mark.sampled
@pytest.mark.parametrize("value", ["nan", "inf"])
def test_weights_that_are_not_finite_replace_no_good_snapshot(api, tmp_path, value):
    attempts = Attempts(tmp_path, api=api, recovery={"every": 4, "keep": 1})
    job = attempts.run(hooks=turns_a_weight(value), faults=[Fault("raise", step=9)])
    assert "step 8 was not saved, because the parameter" in job.output, job.gist
    assert attempts.checkpoints() == ["2-periodic"]
    attempts.goes_on_from(2)


def notes_the_buffers(run):
    if run.step == 2:
        links = [os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()]
        Path(f"buffers-{run.rank}").write_text(next(link for link in links if "memfd:collguard" in link))


def test_no_memory_stays_allocated_once_the_job_is_gone(tmp_path):
    Attempts(tmp_path, workers=1, hooks={"forward": notes_the_buffers}, faults=[Fault("SIGKILL", None, 3)]).run()
    name = (tmp_path / "buffers-0").read_text()
    assert until(lambda: not any(name in target for target in open_files_of_all_processes()), 10)


def open_files_of_all_processes():
    for path in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            yield os.readlink(path)
        except OSError:
            continue


@pytest.mark.sampled
def test_a_job_that_fails_three_times_at_one_step_is_told_so(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, world=1, faults=[Fault("raise", rank=0, times=3)])
    outputs = [attempts.run().output for _ in range(3)]
    assert ["3 times in a row" in output for output in outputs] == [False, False, True]
    assert "batch 4 of epoch 0" in outputs[-1]
    attempts.goes_on_from(4)


def saves_at_step_2(rank):
    if rank.at(2):
        rank.save()


@pytest.mark.sampled
def test_without_recovery_a_verdict_says_what_is_lost(api):
    job = run(train, api=api, after=saves_at_step_2, step=is_killed)
    kept = job.verdict("dead", [1])["kept"]
    assert (kept["checkpoint"].endswith("model.ckpt"), kept["step"], kept["steps_lost"]) == (True, 2, 2), kept
    assert "The 2 steps" in job.output and list(job.folder.rglob("*.ckpt")) == [job.folder / "model.ckpt"]
