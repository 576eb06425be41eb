"""Finding and pruning checkpoints, on a disk and in an object store."""

import errno
import io
import json
import os
import pickle
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_collguard._internals.utils import locations
from lightning_collguard.recovery.checkpoints import checking, failures, sharded_format
from lightning_collguard.recovery.checkpoints.folder import Checkpoint, CheckpointFolder, Facts, SaveKind, outdated
from lightning_collguard.report.files import NewerFormatError


@pytest.fixture(params=["disk", "local://", "object store"])
def folder(request, tmp_path):
    """Its name would be a pattern to fsspec."""
    prefix = {"disk": tmp_path, "local://": f"local://{tmp_path}", "object store": f"memory://{tmp_path.name}"}
    return CheckpointFolder(locations.absolute(f"{prefix[request.param]}/run[1]"))


def write(folder, step, kind=SaveKind.PERIODIC, *, commit=True, **facts):
    checkpoint = folder.claim(step, kind, "", Facts(**facts))
    with folder.new_file(folder.partial_path("run", checkpoint.name), lambda: None) as file:
        torch.save({"step": step}, file)
    if commit:
        folder.commit("run", checkpoint, {"": file.checksum}, lambda: None)
    return checkpoint


def whole(folder):
    return [(each.step, each.kind.value) for each in folder.checkpoints() if each.is_whole]


def test_a_checkpoint_counts_only_once_it_is_committed(folder):
    write(folder, 2, gradient_orders=[[1, 0]])
    write(folder, 4, commit=False)
    assert whole(folder) == [(2, "periodic")]
    assert folder.checkpoints()[1].facts.gradient_orders == [[1, 0]]


def test_a_second_checkpoint_of_one_step_replaces_no_file(folder):
    assert [write(folder, 2).name for _ in range(2)] == [
        "step-00000002-periodic.ckpt",
        "step-00000002-periodic-v1.ckpt",
    ]
    assert folder.checkpoints()[0].name.endswith("-v1.ckpt")


def test_a_truncated_checkpoint_is_damaged(folder):
    folder.filesystem.pipe_file(folder.path(write(folder, 2).name), b"PK")
    assert "it has 2 bytes, and had" in folder.checkpoints()[0].damage and not whole(folder)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_flipped_bit_is_found_by_the_manifests_checksum_or_else_by_the_zips(folder, has_checksums):
    path = folder.path(write(folder, 2).name)
    checkpoint = replace(folder.checkpoints()[0], **{} if has_checksums else {"checksums": {}})
    assert checking.find_damage(folder, checkpoint, "", lambda: None) is None
    folder.filesystem.pipe_file(path, folder.filesystem.cat_file(path).replace(b"step", b"stem", 1))
    assert checking.find_damage(folder, checkpoint, "", lambda: None)


def test_a_folder_that_cannot_be_synced_is_no_error(tmp_path, monkeypatch):
    def fsync(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    write(folder := CheckpointFolder(str(tmp_path)), 2)
    assert whole(folder) == [(2, "periodic")]


def test_checkpoints_that_are_not_finite_or_are_passed_over_push_no_good_one_out(folder):
    for step, nonfinite in [(1, 1), (2, 1), (3, 2), (4, 2), (9, 1)]:
        write(folder, step, nonfinite=nonfinite)
    folder.prune("run", keep=1, passed_over={"step-00000009-periodic.ckpt"})
    assert [step for step, _ in whole(folder)] == [9, 4, 2]


def test_a_rescue_leaves_the_last_periodic_checkpoint(folder):
    for step, kind in [(2, SaveKind.PERIODIC), (3, SaveKind.RESCUE), (4, SaveKind.RESCUE), (5, SaveKind.RESCUE)]:
        write(folder, step, kind)
        folder.prune("run", keep=1)
    assert whole(folder) == [(5, "rescue"), (2, "periodic")]


def test_a_checkpoint_that_was_copied_in_is_used_and_never_pruned(folder):
    with folder.new_file(folder.path("step-00000001-stop.ckpt"), lambda: None) as file:
        torch.save({}, file)
    assert whole(folder) == [(1, "stop")]
    for step in (2, 4):
        write(folder, step)
        folder.prune("run", keep=1)
    assert whole(folder) == [(4, "periodic"), (1, "stop")]


def test_a_sharded_checkpoint_is_copied_there_and_back_and_no_file_is_overwritten(folder, tmp_path):
    (own := tmp_path / "own").mkdir()
    for name in ("a", "b"):
        (own / name).write_text(name)
    CheckpointFolder(str(own)).copy_missing(str(own), folder.path("copy"))
    for name in ("a", "b"):
        (own / name).unlink()
    (own / "b").write_text("newer")
    folder.copy_missing(folder.path("copy"), str(own))
    assert {path.name: path.read_text() for path in own.iterdir()} == {"a": "a", "b": "newer"}


def test_a_manifest_from_a_later_release_is_refused(tmp_path):
    folder = CheckpointFolder(str(tmp_path))
    Path(tmp_path, ".collguard", f"{write(folder, 2).name}.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(NewerFormatError):
        folder.checkpoints()


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(0, 5), st.sampled_from(SaveKind), st.booleans(), st.booleans())), st.integers(1, 3)
)
def test_pruning_keeps_the_newest_whole_checkpoint_and_all_that_are_not_its_own(drawn, keep):
    checkpoints = [
        Checkpoint(str(number), step, kind, number, is_own=is_own, exists=exists)
        for number, (step, kind, is_own, exists) in enumerate(drawn)
    ]
    checkpoints.sort(key=lambda each: each.order, reverse=True)
    pruned = outdated(checkpoints, keep)
    finished = [each for each in checkpoints if each.is_whole]
    assert all(each.is_own for each in pruned) and not [each for each in finished[:1] if each in pruned]
    if finished and finished[0].kind is SaveKind.RESCUE:
        assert all(each.kind is SaveKind.RESCUE for each in pruned if each.exists)


def test_three_failures_at_one_step_give_a_warning_until_training_gets_past_it(folder):
    for attempt, step in zip("abcc", (3, 4, 4, 4), strict=True):
        failures.record(folder, attempt, step, "batch 4")
    assert failures.warning(folder) is None
    failures.record(folder, "d", 4, "batch 4")
    failures.forget(folder, 4)
    assert "3 times in a row" in failures.warning(folder)
    failures.forget(folder, 5)
    assert failures.warning(folder) is None


@pytest.mark.parametrize(("name", "is_safe"), [("TORCH_CONTIGUOUS_FORMAT", True), ("__init__", False)])
def test_an_index_may_fetch_an_enums_member_by_its_name_and_nothing_else(name, is_safe):
    enum = b"ctorch.distributed.checkpoint.metadata\n_MEM_FORMAT_ENCODING\n"
    unpickler = sharded_format._IndexUnpickler(io.BytesIO(b"cbuiltins\ngetattr\n(%bV%b\ntR." % (enum, name.encode())))
    with nullcontext() if is_safe else pytest.raises(pickle.UnpicklingError, match="getattr"):
        assert unpickler.load().name == name
