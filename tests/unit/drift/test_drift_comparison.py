"""Comparing fingerprints, with no process group."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.utils.text import to_spans
from lightning_collguard.drift import comparison, explain_drift
from lightning_collguard.drift.fingerprints import (
    Check,
    Fingerprints,
    Moment,
    Series,
    Summary,
    SyncedKeys,
    UpdateRole,
    pack,
)


def weights(total, role=UpdateRole.TRAINED):
    return pack([Summary(total, 0.5, 2.0, role)])


def check(updates, total=1.0, role=UpdateRole.TRAINED, samples=None, **fields):
    """``samples`` gives the total at each earlier moment. By default the weights have held still since the update."""
    totals = dict.fromkeys(Moment, total) if samples is None else samples
    packed = {moment: b"" if each is total else weights(each, role) for moment, each in totals.items()}
    return Check(updates, step=updates, weights=weights(total, role), samples=packed, **fields)


def job_of(*checks_by_rank, world=None):
    members = to_spans(range(world or len(checks_by_rank)))
    sent = [Fingerprints(1, (Series("model", members, 0, ("weight",), tuple(each)),)) for each in checks_by_rank]
    return {rank: codec.decode(Fingerprints, codec.encode(each)) for rank, each in enumerate(sent)}


def test_only_checks_of_the_same_point_are_compared():
    assert comparison.find_drift(job_of([check(4), check(8, 2.0)], [check(4), check(6, 3.0)])) is None
    found = comparison.find_drift(job_of([check(4), check(8, 2.0)], [check(4), check(6, 3.0), check(8, 4.0)]))
    assert "at step 8. It was still equal at step 4." in explain_drift.describe_drift(found).summary


def test_nothing_is_said_until_every_member_has_sent_its_check():
    assert comparison.find_drift(job_of([check(1)], [check(1, 2.0)], world=3)) is None


@pytest.mark.parametrize(
    ("totals", "culprits"),
    [([1, 2], ()), ([1, 2, 3], ()), ([1, 1, 2, 2], ()), ([2, 1, 1], (0,)), ([1, math.nan, 1], (1,))],
)
def test_culprits_differ_from_a_majority(totals, culprits):
    found = comparison.find_drift(job_of(*([check(1, total)] for total in totals)))
    assert explain_drift.describe_drift(found).culprits == culprits


def test_the_allowance_for_rounding_grows_with_the_updates():
    assert comparison.find_drift(job_of([check(1)], [check(1, 1.0005)])) is not None
    assert comparison.find_drift(job_of([check(10**6)], [check(10**6, 1.0005)])) is None


def test_a_frozen_parameter_counts_only_if_it_has_stayed_as_it_was():
    ours = [check(1, role=UpdateRole.UNTRAINED), check(2, role=UpdateRole.UNTRAINED)]
    assert (
        comparison.find_drift(job_of(ours, [check(1, 2.0, UpdateRole.UNTRAINED), check(2, 3.0, UpdateRole.UNTRAINED)]))
        is None
    )
    assert (
        comparison.find_drift(job_of(ours, [check(1, 2.0, UpdateRole.UNTRAINED), check(2, 2.0, UpdateRole.UNTRAINED)]))
        is not None
    )


AFTER, BETWEEN = Moment


@pytest.mark.parametrize(
    ("samples", "is_drift"),
    [
        ({AFTER: 1.0, BETWEEN: 3.0}, False),
        ({AFTER: 3.0, BETWEEN: 1.0}, False),
        ({AFTER: 3.0}, False),
        ({}, False),
        ({AFTER: 3.0, BETWEEN: 3.0}, True),
        ({AFTER: 2.0}, True),
    ],
    ids=["equal after the update", "equal between batches", "moves unseen", "no samples", "never equal", "holds still"],
)
def test_a_difference_is_drift_only_if_it_lasts_from_one_update_to_the_next(samples, is_drift):
    assert (comparison.find_drift(job_of([check(1)], [check(1, 2.0, samples=samples)])) is not None) == is_drift


@pytest.mark.parametrize(("earlier", "is_drift"), [(None, True), ({AFTER: 1.0, BETWEEN: 3.0}, False), ({}, False)])
def test_an_epochs_last_check_stands_alone_only_where_weights_have_held_still(earlier, is_drift):
    ranks = ([check(1, samples=earlier), check(2, total, samples={}, at_epoch_end=True)] for total in (1.0, 2.0))
    assert (comparison.find_drift(job_of(*ranks)) is not None) == is_drift


def test_noise_at_the_first_update_is_not_taken_for_different_initial_weights():
    noisy = ([check(0, total, samples={}), check(1, total, samples=dict.fromkeys(Moment, -total))] for total in (1, 2))
    still = ([check(0, total, samples={}), check(1, total)] for total in (1, 2))
    assert [comparison.find_drift(job_of(*ranks)).from_the_start for ranks in (noisy, still)] == [False, True]


@given(st.binary(max_size=30), st.binary(max_size=30))
def test_malformed_weights_raise_nothing(ours, theirs):
    ranks = ([check(0), Check(1, weights=each, samples={AFTER: ours, BETWEEN: b""})] for each in (ours, theirs))
    found = comparison.find_drift(job_of(*ranks))
    assert found is None or len(ours) == len(theirs) == len(check(0).weights)


def keys_of(*snapshots):
    return {rank: Fingerprints(1, keys=(each,)) for rank, each in enumerate(snapshots)}


def test_keys_that_are_no_longer_recent_are_named_from_the_totals():
    ours, theirs = (SyncedKeys("900", 7, ("loss",), {"loss": 899, key: 1}) for key in ("cat", "dog"))
    assert comparison.find_key_mismatch(keys_of(ours, theirs), 2).ranks_by_key == {"cat": [0], "dog": [1]}


def test_keys_of_different_reductions_are_not_compared():
    assert (
        comparison.find_key_mismatch(keys_of(SyncedKeys("1/5", 0, ("cat",)), SyncedKeys("1/6", 0, ("dog",))), 2) is None
    )
