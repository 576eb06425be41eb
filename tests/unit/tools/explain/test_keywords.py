"""The search for keywords misses no line that a known error matches."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_collguard.diagnosis.known_errors import PATTERNS
from lightning_collguard.tools.explain.keywords import KeywordSearch, keywords_of


@pytest.mark.parametrize(
    ("pattern", "keywords"),
    [
        (r"out of memory|task \d+: Killed", ["outofmemory", ":Killed"]),
        (r"a (first one|second one) b", ["firstone", "secondone"]),
        (r"ab(long and optional)?", ["ab"]),
        (r"colou?r", ["colo"]),
        (r"ab(?!a long exception).{0,9}?c", ["ab"]),
        (r"\(x\.y\)[a|b]", ["(x.y)"]),
    ],
)
def test_the_keywords_of_a_pattern(pattern, keywords):
    assert keywords_of(pattern) == keywords


@pytest.mark.parametrize("known", PATTERNS, ids=lambda known: known.name)
def test_no_known_error_has_a_keyword_that_is_on_every_other_line(known):
    assert all(len(keyword) > 3 and keyword not in ("failed", "error") for keyword in keywords_of(known.pattern))


@settings(max_examples=200, deadline=None)
@given(
    text=st.text("ab \t\n", max_size=30),
    keywords=st.lists(st.text("ab", min_size=3, max_size=5), min_size=1, max_size=3, unique=True),
)
def test_the_search_finds_what_a_plain_one_does(text, keywords):
    expected = [
        at
        for at in range(len(text))
        for keyword in keywords
        if text[at] in "ab" and text[at:].replace(" ", "").replace("\t", "").startswith(keyword)
    ]
    assert list(KeywordSearch(keywords).offsets(text.encode())) == expected
