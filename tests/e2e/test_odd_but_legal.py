"""Code that looks wrong and is not: it finishes guarded, with no fatal verdict and the same weights."""

import pytest

from harness import start, train
from harness.legal_jobs import CASES


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(4)
def test_finishes_as_it_does_unguarded(case):
    settings = dict(CASES[case])
    how = settings.pop("guard", True)
    guarded, unguarded = (
        start(train, **settings, guarded=how, full_exit="end" in settings),
        start(train, **{**settings, "twice": False}, guarded=False),
    )
    guarded.wait().finished(quiet=case != "os._exit(0)")
    assert guarded.result() == unguarded.wait().finished().result()
