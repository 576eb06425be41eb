"""Periodic saves, the choice of the checkpoint to resume from, and disks that fail."""

import gzip
import os
import pickle
import resource
import signal
import time
import zipfile
from datetime import timedelta
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from harness import run, train
from harness.jobs import until
from harness.recovering import Attempts, Bucket, Fault
from harness.stateful_jobs import flattened
from lightning_collguard import recover
from lightning_collguard.recovery.snapshots import host

KILLED = Fault("SIGKILL", rank=None, step=7)
"""No rank is left to rescue anything."""


@pytest.mark.sampled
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
    attempts = Attempts(tmp_path, api=api, pause=0.3, recovery=recovery)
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


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_truncated_checkpoint_is_passed_over(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, faults=[KILLED], recovery={"every": 2})
    attempts.run()
    newest = tmp_path / "ckpts/step-00000006-periodic.ckpt"
    file = next(newest.glob("*.distcp")) if newest.is_dir() else newest
    file.write_bytes(file.read_bytes()[:500])
    assert "step-00000006-periodic.ckpt is damaged" in attempts.goes_on_from(4).output


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_checkpoint_with_a_flipped_bit_is_passed_over(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, faults=[KILLED], recovery={"every": 2, "keep": 2})
    attempts.run()
    newest = tmp_path / "ckpts/step-00000006-periodic.ckpt"
    file = newest / "__1_0.distcp" if newest.is_dir() else newest
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert "does not match its checksum" in attempts.goes_on_from(4).output


@pytest.mark.sampled
def test_a_file_that_does_not_parse_gives_way_to_the_next_older(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[KILLED], recovery={"every": 2})
    attempts.run()
    (tmp_path / "ckpts/step-00000009-stop.ckpt").write_bytes(b"not a checkpoint")
    assert "step-00000009-stop.ckpt cannot be loaded" in attempts.goes_on_from(6).output


class RunsCode:
    def __reduce__(self):
        return (os.mkdir, ("unpickled",))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_file_that_others_can_write_is_not_unpickled(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, faults=[KILLED], recovery={"every": 2})
    attempts.run()
    planted = tmp_path / "ckpts/step-00000006-periodic.ckpt"
    (tmp_path / f"ckpts/.collguard/{planted.name}.json").unlink()
    if planted.is_dir():
        (planted := planted / ".metadata").write_bytes(pickle.dumps(RunsCode()))
    else:
        torch.save({"anything": RunsCode()}, planted)
    planted.chmod(0o666)
    job = attempts.run()
    assert all(job.codes) and "other users can write to it" in job.output and "weights_only=False" in job.output
    assert not (tmp_path / "unpickled").exists()


def keeps_a_generator(rank, weights_only):
    fsspec.register_implementation(Bucket.protocol, Bucket)
    state = {"model": rank.model, "generator": np.random.default_rng(0)}
    handle = recover(rank.fabric, state, "bucket://ckpts", weights_only=weights_only)
    rank.notes["draw"] = state["generator"].random()
    handle.save()


def test_objects_at_a_url_are_loaded_only_if_the_user_says_so(tmp_path):
    def attempt(weights_only):
        return run(train, world=1, folder=tmp_path, start=partial(keeps_a_generator, weights_only=weights_only))

    assert attempt(None).finished().result()["draw"] == np.random.default_rng(0).random()
    assert "it is not on a local disk" in attempt(None).output
    assert attempt(False).finished().result()["draw"] == np.random.default_rng(0).random(2)[1]


class Gzipped(TorchCheckpointIO):
    """It writes no zip file, and writes a second file beside the first."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        with gzip.open(path, "wb") as file:
            torch.save(checkpoint, file)
        Path(f"{path}.keys").write_text(" ".join(checkpoint))

    def load_checkpoint(self, path, **_):
        with gzip.open(path) as file:
            checkpoint = torch.load(file)
        assert Path(f"{path}.keys").read_text() == " ".join(checkpoint)
        return checkpoint


@pytest.mark.sampled
def test_files_go_through_the_users_checkpoint_io(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, plugin=Gzipped, faults=[Fault("SIGKILL", 0, 5)], recovery={"every": 2})
    attempts.run(pause=0.1)
    attempts.goes_on_from(5)
    names = [f"step-000000{name}.ckpt{suffix}" for name in ("10-periodic", "12-final") for suffix in ("", ".keys")]
    assert sorted(path.name for path in (tmp_path / "ckpts").glob("step-*")) == names


class WaitsForStep9(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        until(Path("step-9").exists, 30)
        super().save_checkpoint(checkpoint, path)


def marks_step_9(run):
    if run.step == 9:
        Path("step-9").touch()


@pytest.mark.sampled
def test_training_goes_on_while_a_checkpoint_is_written(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, plugin=WaitsForStep9, faults=[Fault("SIGKILL", None, 9)])
    attempts.run(recovery={"every": 5}, hooks={"after": marks_step_9})
    assert attempts.checkpoints() == ["5-periodic"]
    attempts.goes_on_from(5)


class Outage(Exception):
    """The clients of object stores raise errors that are no ``OSError``."""


def has_an_outage_in_steps_3_to_6(run):
    def fail(*_, **__):
        raise Outage("the service is unavailable")

    run.await_writes(together=False)
    for name in ("_open", "ls"):
        setattr(Bucket, name, fail if 3 <= run.step <= 6 else getattr(Bucket.__base__, name))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_an_outage_of_the_object_store_is_a_warning(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, dirpath="bucket://ckpts", recovery={"every": 2})
    job = attempts.run(hooks={"after": has_an_outage_in_steps_3_to_6}).finished()
    assert "step 4 was not saved, because bucket://ckpts could not be written: Outage: the service" in job.output
    assert job.result()["weights"] == attempts.unbroken()["weights"] and attempts.checkpoints()[-1] == "12-final"


def has_little_memory(run):
    host.memory_for_snapshots = lambda: (1000, 4000)


@pytest.mark.sampled
@pytest.mark.parametrize("settings", [{}, {"kind": "fsdp2", "dirpath": "bucket://ckpts"}], ids=str)
def test_a_state_that_does_not_fit_in_memory_is_saved_while_training_waits(api, tmp_path, settings):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("raise", step=5)], recovery={"every": 2}, **settings)
    job = attempts.run(hooks={"before": has_little_memory})
    assert job.output.count("note: Recovery takes no snapshots") == 1, job.gist
    assert attempts.checkpoints() == ["2-periodic", "4-periodic"]
    attempts.goes_on_from(4)


def prints(run):
    print("in the save hook")


def appends_to_a_file(run):
    if run.rank == 1:
        with open("exports", "a") as file:
            file.write("in the save hook\n")


@pytest.mark.sampled
@pytest.mark.parametrize("hook", [prints, appends_to_a_file])
def test_a_save_hook_with_output_is_called_only_for_files(tmp_path, hook):
    attempts = Attempts(tmp_path, recovery={"every": 5, "keep": 9}, hooks={"save": hook})
    job = attempts.run(env={"PYTHONUNBUFFERED": ""}).finished()
    assert attempts.checkpoints() == ["2-periodic", "5-periodic", "10-periodic", "12-final"]
    calls = (job.output + "".join(map(Path.read_text, tmp_path.glob("exports")))).count("in the save hook")
    assert calls == 5 * (2 if hook is prints else 1)  # the first snapshot, and the four files
    assert job.output.count("Module.on_save_checkpoint prints or writes files") == 1, job.gist


def gets_a_signal(run):
    """Python's handler writes the signal's number to a pipe, on the thread that is in the hook."""
    if run.step == 3:
        signal.signal(signal.SIGWINCH, lambda *_: None)
        signal.raise_signal(signal.SIGWINCH)


def test_a_signal_during_a_save_hook_is_not_taken_for_its_output(tmp_path):
    attempts = Attempts(tmp_path, hooks={"save": gets_a_signal})
    job = attempts.run().finished()
    assert attempts.checkpoints() == ["12-final"] and "prints or writes" not in job.output, job.gist


def fails_before_step_3(run):
    assert run.step >= 3, "nothing to save yet"


def test_a_save_hook_that_raises_ends_no_healthy_job(tmp_path):
    attempts = Attempts(tmp_path, hooks={"save": fails_before_step_3})
    job = attempts.run().finished()
    assert job.output.count("AssertionError: nothing to save yet") == 1 and attempts.checkpoints() == ["12-final"]


def spoils_the_statistics(run):
    if run.step == 5:
        run.model[1].running_mean.fill_(torch.nan)


@pytest.mark.sampled
def test_nan_in_a_buffer_prunes_no_finite_checkpoint(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, recovery={"every": 3, "keep": 1}, hooks={"after": spoils_the_statistics})
    attempts.run().finished()
    assert attempts.checkpoints() == ["4-periodic", "12-final"]


def saves_as_usual_too(run):
    if run.step == 3:
        run.owner.save_checkpoint("ordinary.ckpt")


def test_a_snapshot_equals_the_ordinary_checkpoint(tmp_path):
    attempts = Attempts(tmp_path, faults=[Fault("SIGKILL", step=3)], hooks={"after": saves_as_usual_too})
    attempts.run()
    ours, ordinary = (torch.load(tmp_path / name) for name in ("ckpts/step-00000003-rescue.ckpt", "ordinary.ckpt"))
    assert ours.keys() == ordinary.keys()
    for key in ours.keys() - {"loops", "collguard_resume"}:  # those count the batch as completed only after its hooks
        assert dict(flattened(ours[key])) == dict(flattened(ordinary[key])), key


@pytest.mark.sampled
def test_a_job_that_is_killed_in_a_save_leaves_no_half_of_it(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("SIGKILL", None, 6, "save")], recovery={"every": 2})
    attempts.run()
    assert attempts.checkpoints() == ["2-periodic", "4-periodic"]
    attempts.goes_on_from(4)


def fills_the_disk(run):
    if run.step == 3:
        run.await_writes()
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_full_disk_is_named_and_loses_no_older_checkpoint(api, tmp_path, kind):
    attempts = Attempts(tmp_path, api=api, kind=kind, width=4096, recovery={"every": 2, "keep": 1})
    job = attempts.run(hooks={"after": fills_the_disk}, faults=[Fault("raise", step=7)])
    assert "step 4 was not saved, because" in job.output and "File too large" in job.output, job.gist
    assert "could not be written" in job.verdict("raised", [1])["kept"]["rescue"]
    assert attempts.checkpoints() == ["2-periodic"]
    attempts.goes_on_from(2)


@pytest.mark.sampled
def test_an_unwritable_dirpath_is_found_before_the_first_step(api, tmp_path):
    (tmp_path / "file").touch()
    job = Attempts(tmp_path, api=api, dirpath="file/ckpts", faults=[Fault("SIGKILL", None, 0)]).run()
    assert all(job.codes) and not job.marked(), job.gist
    assert f"Recovery cannot write to dirpath {tmp_path}/file/ckpts" in job.output


@pytest.mark.sampled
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
