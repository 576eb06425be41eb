"""Periodic saves, the choice of the checkpoint to resume from, and disks that fail."""

import resource
import time
import zipfile
from datetime import timedelta

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from harness import run, train
from harness.recovering import Attempts, Fault
from lightning_collguard import recover

KILLED = Fault("SIGKILL", rank=None, step=7)
"""No rank is left to rescue anything."""


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kind": "fsdp2"},
        {"kind": "fsdp", "strategy": {"state_dict_type": "sharded"}},
        {"dirpath": "bucket://ckpts"},
        {"dirpath": "bucket://ckpts", "kind": "fsdp2"},
        {"world": 3},
    ],
    ids=str,
)
def test_a_killed_job_goes_on_from_its_last_periodic_save(api, tmp_path, settings):
    attempts = Attempts(tmp_path, api=api, faults=[KILLED], recovery={"every": 2}, **settings)
    job = attempts.run()
    assert attempts.checkpoints() == ["4-periodic", "6-periodic"], job.gist
    attempts.goes_on_from(6)
    assert attempts.checkpoints() == ["10-periodic", "12-final"]


def test_a_finished_job_trains_no_further(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, world=1)
    attempts.run().finished(quiet=True)
    again = attempts.run(faults=[Fault("raise", rank=0, step=12)]).finished(quiet=True)
    assert "resuming from ckpts/step-00000012-final.ckpt" in again.output and attempts.checkpoints() == ["12-final"]
    assert attempts.run(epochs=3).finished().result()["trained"] == list(range(13, 19))


def test_a_job_that_was_stopped_early_trains_no_further(tmp_path):
    stopper = EarlyStopping("checked", stopping_threshold=1e9)
    attempts = Attempts(tmp_path, world=1, validates=True, trainer={"callbacks": [stopper]})
    assert attempts.run().finished().result()["step"] == 6
    assert "stopped early" in attempts.run().finished().output and attempts.checkpoints() == ["6-final"]


def test_saves_by_the_clock(api, tmp_path):
    recovery = {"every": timedelta(seconds=0.3), "keep": 20}
    attempts = Attempts(tmp_path, api=api, pause=0.1, recovery=recovery)
    assert attempts.run().finished(quiet=True).result()["weights"] == attempts.unbroken()["weights"]
    assert [name for name in attempts.checkpoints() if "periodic" in name]


def test_it_lives_beside_model_checkpoint_and_prunes_only_its_own(tmp_path):
    saver = ModelCheckpoint(
        tmp_path / "ckpts", "step-{step:08d}-mine", every_n_train_steps=5, auto_insert_metric_name=False
    )
    trainer = {"callbacks": [saver], "enable_checkpointing": True}
    attempts = Attempts(tmp_path, world=1, faults=[KILLED], trainer=trainer, recovery={"every": 2, "keep": 1})
    attempts.run()
    assert attempts.checkpoints() == ["5-mine", "6-periodic"]
    attempts.goes_on_from(6)
    assert attempts.checkpoints() == ["10-mine", "12-final"]


def test_ckpt_path_counts_only_while_dirpath_is_empty(tmp_path):
    Attempts(tmp_path, world=1, dirpath="other", epochs=1).run().finished()
    given = "other/step-00000006-final.ckpt"
    attempts = Attempts(tmp_path, world=1, checkpoint=given, faults=[Fault("SIGKILL", 0, 9)], recovery={"every": 2})
    assert f"starting from ckpt_path {given}" in attempts.run().output
    assert f"and not from ckpt_path {given}" in attempts.goes_on_from(8).output


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_truncated_checkpoint_is_passed_over(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, faults=[KILLED], recovery={"every": 2})
    attempts.run()
    newest = tmp_path / "ckpts/step-00000006-periodic.ckpt"
    file = next(newest.glob("*.distcp")) if newest.is_dir() else newest
    file.write_bytes(file.read_bytes()[:500])
    assert "step-00000006-periodic.ckpt is damaged" in attempts.goes_on_from(4).output


@pytest.mark.sampled(2)
def test_a_job_that_is_killed_in_a_save_leaves_no_half_of_it(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("SIGKILL", None, 6, "save")], recovery={"every": 2})
    attempts.run()
    assert attempts.checkpoints() == ["2-periodic", "4-periodic"]
    attempts.goes_on_from(4)


def fills_the_disk(run):
    if run.step == 3:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_full_disk_is_named_and_loses_no_older_checkpoint(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, width=4096, recovery={"every": 2, "keep": 1})
    job = attempts.run(hooks={"after": fills_the_disk}, faults=[Fault("raise", step=7)])
    assert "step 4 was not saved, because" in job.output and "File too large" in job.output, job.gist
    assert "could not be written" in job.verdict("raised", [1])["kept"]["rescue"]
    assert attempts.checkpoints() == ["2-periodic"]
    attempts.goes_on_from(2)


@pytest.mark.sampled(2)
def test_an_unwritable_dirpath_is_found_before_the_first_step(api, tmp_path):
    (tmp_path / "file").touch()
    job = Attempts(tmp_path, api=api, dirpath="file/ckpts", faults=[Fault("SIGKILL", None, 0)]).run()
    assert all(job.codes) and not job.marked(), job.gist
    assert f"Recovery cannot write to dirpath {tmp_path}/file/ckpts" in job.output


@pytest.mark.sampled(2)
def test_hosts_that_share_no_disk_agree_on_the_newest_checkpoint(api, tmp_path):
    fault = Fault("SIGKILL", rank=0, step=5)
    attempts = Attempts(tmp_path, api=api, dirpath="disk-{rank}", faults=[fault], recovery={"every": 2})
    job = attempts.run()
    assert (attempts.checkpoints("disk-0")[-1], attempts.checkpoints("disk-1")) == ("4-periodic", ["5-rescue"]), (
        job.gist
    )
    assert "copying step-00000005-rescue.ckpt" in attempts.goes_on_from(5).output


def test_sharded_checkpoints_on_separate_disks_are_refused(tmp_path):
    job = Attempts(tmp_path, api="fabric", kind="fsdp2", dirpath="disk-{rank}").run()
    assert all(job.codes) and "needs a dirpath that all hosts share" in job.output, job.gist


def test_a_rescued_checkpoint_opens_without_this_package(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, world=1, faults=[Fault("raise", rank=0)])
    attempts.run()
    path = tmp_path / "ckpts/step-00000004-rescue.ckpt"
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["global_step" if api == "trainer" else "step"] == 4
    with zipfile.ZipFile(path) as archive:
        assert not [name for name in archive.namelist() if b"lightning_collguard" in archive.read(name)]
    if api == "trainer":
        assert attempts.run(protected=False, checkpoint=str(path)).finished().result()["step"] >= 12


def recovers_twice(rank):
    for folder in ("first", "second"):
        time.sleep(1.5 * (rank.rank == 0))
        optimizer = rank.fabric.setup_optimizers(torch.optim.SGD(rank.model.parameters(), lr=0.1))
        recover(rank.fabric, {"model": rank.model, "optimizer": optimizer}, folder)


def test_a_rank_that_begins_a_second_run_early_is_not_taken_to_have_exited():
    run(train, end=recovers_twice).finished(quiet=True)
