"""The table of known errors."""

from lightning_collguard.diagnosis import known_errors


def test_patterns_have_distinct_names():
    assert len({known.name for known in known_errors.PATTERNS}) == len(known_errors.PATTERNS)
