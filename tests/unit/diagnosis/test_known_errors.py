"""These tests check the table of known errors."""

import pytest

from lightning_collguard.diagnosis import known_errors
from lightning_collguard.diagnosis.known_errors import ErrorRole


def test_patterns_have_distinct_names():
    assert len({known.name for known in known_errors.PATTERNS}) == len(known_errors.PATTERNS)


@pytest.mark.parametrize(
    ("message", "name", "role", "vague"),
    [
        ("NCCL operation timed out", "watchdog", ErrorRole.WAIT, False),
        ("Watchdog caught collective operation timeout: NCCL operation timed out", "watchdog", ErrorRole.WAIT, False),
        ("timeout - collective operation timed out", "watchdog", ErrorRole.WAIT, False),
        ("NCCL Async Error", "nccl-failed", ErrorRole.CAUSE, True),
        ("NCCL operation failed", "nccl-failed", ErrorRole.CAUSE, True),
        ("NCCL AllReduce failed: internal error", "nccl-failed", ErrorRole.CAUSE, True),
        ("NCCL Recv failed in batch operation", "nccl-failed", ErrorRole.CAUSE, True),
        ("Failed to initialize NCCL communicator: unhandled cuda error", "nccl-failed", ErrorRole.CAUSE, True),
        ("NCCL Send failed: invalid usage", "nccl-usage", ErrorRole.CAUSE, True),
        ("NCCL Async Error: unhandled system error", "nccl-system", ErrorRole.CAUSE, True),
        (
            "NCCL Async Error: remote process exited or there was a network error",
            "peer-gone",
            ErrorRole.CONSEQUENCE,
            False,
        ),
        ("NCCL AllGather failed\nNCCL Last Error: Duplicate GPU detected", "duplicate-gpu", ErrorRole.CAUSE, False),
    ],
)
def test_the_errors_of_the_nccl2_backend(message, name, role, vague):
    known = known_errors.find(f"RuntimeError: {message}")
    assert (known.name, known.role, known.vague) == (name, role, vague)


def test_a_harmless_failure_in_nccls_own_log_is_no_error():
    assert known_errors.find("node-a:1:2 [0] NCCL INFO Plugin load failed, using the internal one") is None
