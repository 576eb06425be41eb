"""Ranks and durations as text, and sets of ranks as ranges."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_collguard._internals.utils.text import duration, from_spans, name_ranks, to_spans


@given(st.sets(st.integers(0, 100)))
def test_spans_unpack_to_the_same_ranks(ranks):
    assert from_spans(to_spans(ranks)) == sorted(ranks)


def test_ranks_fold_into_ranges():
    assert to_spans(range(0, 10_000, 8)) == ((0, 9993, 8),)
    assert name_ranks([3]) == "rank 3" and name_ranks([5, 0, 1, 2]) == "ranks 0-2, 5"
    assert name_ranks(range(0, 1024, 8)) == "ranks 0, 8, 16, 24 and 124 more"


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.04, "40 ms"), (2.5, "2.5 s"), (9.96, "10 s"), (1800, "30 min"), (43_200, "12 h")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text
