"""Notes on the tracebacks of known errors."""

import sys

import pytest

from lightning_collguard.report.error_notes import annotate

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")


def test_a_known_cause_gets_one_note():
    error = RuntimeError("CUDA out of memory")
    annotate(error)
    annotate(error)
    (note,) = error.__notes__
    assert note.startswith("collguard: A GPU ran out of memory.")


@pytest.mark.parametrize("message", ["bad batch", "NCCL operation timed out", "Connection closed by peer"])
def test_unknown_errors_and_symptoms_get_none(message):
    error = RuntimeError(message)
    annotate(error)
    assert not hasattr(error, "__notes__")
