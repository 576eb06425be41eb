"""Comparing fingerprints, with no process group."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_collguard.diagnosis import drift, explain_drift
from lightning_collguard.protocol import codec
from lightning_collguard.protocol.fingerprints import Check, Fingerprints, Role, Series, Summary, SyncedKeys, pack
from lightning_collguard.utils.text import to_spans


def check(updates, total=1.0, role=Role.TRAINED):
    return Check(updates, step=updates, weights=pack([Summary(total, 0.5, 2.0, role)]))


def job_of(*checks_by_rank, world=None):
    members = to_spans(range(world or len(checks_by_rank)))
    sent = [Fingerprints(1, (Series("model", members, 0, ("weight",), tuple(each)),)) for each in checks_by_rank]
    return {rank: codec.decode(Fingerprints, codec.encode(each)) for rank, each in enumerate(sent)}


def test_only_checks_of_the_same_point_are_compared():
    assert drift.find_drift(job_of([check(4), check(8, 2.0)], [check(4), check(6, 3.0)])) is None
    found = drift.find_drift(job_of([check(4), check(8, 2.0)], [check(4), check(6, 3.0), check(8, 4.0)]))
    assert "at step 8. It was still equal at step 4." in explain_drift.describe_drift(found).summary


def test_nothing_is_said_until_every_member_has_sent_its_check():
    assert drift.find_drift(job_of([check(1)], [check(1, 2.0)], world=3)) is None


@pytest.mark.parametrize(
    ("totals", "culprits"),
    [([1, 2], ()), ([1, 2, 3], ()), ([1, 1, 2, 2], ()), ([2, 1, 1], (0,)), ([1, math.nan, 1], (1,))],
)
def test_culprits_differ_from_a_majority(totals, culprits):
    found = drift.find_drift(job_of(*([check(1, total)] for total in totals)))
    assert explain_drift.describe_drift(found).culprits == culprits


def test_the_allowance_for_rounding_grows_with_the_updates():
    assert drift.find_drift(job_of([check(1)], [check(1, 1.0005)])) is not None
    assert drift.find_drift(job_of([check(10**6)], [check(10**6, 1.0005)])) is None


def test_a_frozen_parameter_counts_only_if_it_has_stayed_as_it_was():
    ours = [check(1, role=Role.UNTRAINED), check(2, role=Role.UNTRAINED)]
    assert drift.find_drift(job_of(ours, [check(1, 2.0, Role.UNTRAINED), check(2, 3.0, Role.UNTRAINED)])) is None
    assert drift.find_drift(job_of(ours, [check(1, 2.0, Role.UNTRAINED), check(2, 2.0, Role.UNTRAINED)])) is not None


@given(st.binary(max_size=30), st.binary(max_size=30))
def test_malformed_weights_raise_nothing(ours, theirs):
    found = drift.find_drift(job_of([check(0), Check(1, weights=ours)], [check(0), Check(1, weights=theirs)]))
    assert found is None or len(ours) == len(theirs) == len(check(0).weights)


def keys_of(*snapshots):
    return {rank: Fingerprints(1, keys=(each,)) for rank, each in enumerate(snapshots)}


def test_keys_that_are_no_longer_recent_are_named_from_the_totals():
    ours, theirs = (SyncedKeys("900", 7, ("loss",), {"loss": 899, key: 1}) for key in ("cat", "dog"))
    assert drift.find_key_mismatch(keys_of(ours, theirs), 2).ranks_by_key == {"cat": [0], "dog": [1]}


def test_keys_of_different_reductions_are_not_compared():
    assert drift.find_key_mismatch(keys_of(SyncedKeys("1/5", 0, ("cat",)), SyncedKeys("1/6", 0, ("dog",))), 2) is None
