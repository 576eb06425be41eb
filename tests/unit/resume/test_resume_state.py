"""Format 1: every key that a released checkpoint holds is read, and the same keys are written today."""

import dataclasses
from pathlib import Path

import pytest
import torch

from lightning_collguard.resume import rng, serialization
from lightning_collguard.resume import stored as state
from lightning_collguard.resume.position import LoaderShape, LoaderState, Position
from lightning_collguard.resume.state import Counters, NextAction, ResumeState
from lightning_collguard.resume.stored import StoredStates

GOLDEN = sorted((Path(__file__).parents[2] / "fixtures" / "golden" / "format-1" / "checkpoints").glob("*.ckpt"))


def unpacked(tensor):
    return serialization.unpack(tensor.numpy().tobytes())


@pytest.fixture(scope="module")
def entries():
    assert len(GOLDEN) == 45
    return {path.name: torch.load(path, weights_only=False)["collguard_resume"] for path in GOLDEN}


@pytest.mark.parametrize("name", [path.name for path in GOLDEN])
def test_every_stored_value_is_read_and_written_back_under_its_key(name, entries):
    stored = entries[name]
    entry = StoredStates.read(stored)
    encoded = {rank: state.encode(entry.state_of(rank)) for rank in stored["ranks"]}
    written = state.make_entry(encoded, entry.world_size)
    assert {**written, "ranks": list(written["ranks"])} == {**stored, "ranks": list(stored["ranks"])}
    for rank, tensor in stored["ranks"].items():
        # Packed again, because the states hold arrays, which `==` does not compare.
        assert serialization.pack(unpacked(written["ranks"][rank])) == serialization.pack(unpacked(tensor))


def test_a_new_state_has_the_keys_of_every_released_one(entries):
    new = ResumeState(Counters(NextAction.BATCH, 0, 1, 1, 1, False), [Position()], rng.capture_global())
    written = serialization.unpack(state.encode(new))
    stages = set()
    for stored in (unpacked(tensor) for entry in entries.values() for tensor in entry["ranks"].values()):
        assert stored.keys() == written.keys()
        assert stored["counters"].keys() == written["counters"].keys()
        assert stored["draws"].keys() == written["draws"].keys()
        assert {tuple(position) for position in stored["positions"]} == {tuple(written["positions"][0])}
        stages.add(stored["counters"]["stage"])
    assert stages == state.STAGE_VALUES.keys()


@pytest.mark.parametrize(
    ("record", "keys"),
    [(ResumeState, state.STATE_KEYS), (Counters, state.COUNTER_KEYS)],
)
def test_each_field_has_one_key(record, keys):
    assert sorted(keys.values()) == sorted(field.name for field in dataclasses.fields(record))


def test_each_field_of_a_position_has_one_key():
    fields = [name for name in Position._fields if name not in ("shape", "state", "unhashed")]
    fields += [f"shape.{name}" for name in LoaderShape._fields] + [f"state.{name}" for name in LoaderState._fields]
    assert sorted([*state.POSITION_KEYS.values(), *state.DETAIL_KEYS.values()]) == sorted(fields)


def test_each_stage_has_one_stored_value():
    assert list(state.STAGE_VALUES.values()) == list(NextAction)


def test_an_unknown_key_is_ignored_and_an_unknown_stage_is_damage(entries):
    def read(stored):
        return StoredStates.read(state.make_entry({0: serialization.pack(stored)}, 1)).state_of(0)

    stored = unpacked(entries["shuffled-batch_end.ckpt"]["ranks"][0])
    assert read({**stored, "later": 1}).counters == read(stored).counters
    with pytest.raises(ValueError, match="damaged"):
        read({**stored, "counters": {**stored["counters"], "stage": "later"}})
