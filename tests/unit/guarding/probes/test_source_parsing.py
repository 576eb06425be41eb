"""Reading the user's source on a thread of the guard, while the user's own thread is parsing too."""

import ast
import gc
import sys
import threading
from contextlib import contextmanager

import pytest

from lightning_collguard.guarding.probes import source

SCRIPT = "for batch in loader:\n    if rank == 0:\n        barrier()\n"
AROUND_THE_BARRIER = source.Surroundings(under_rank_test=True, under_test=True, blocks=(1,))


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "train.py"
    path.write_text(SCRIPT)
    return str(path)


@contextmanager
def in_next_collection(action):
    """Run ``action`` in the middle of this thread's next garbage collection, as a finalizer would run."""
    thread, pending = threading.get_ident(), [action]

    def on_gc(phase, info):
        if pending and threading.get_ident() == thread:
            pending.pop()()

    gc.collect(0)
    gc.callbacks.append(on_gc)
    try:
        yield
    finally:
        gc.callbacks.remove(on_gc)
    assert not pending


def parse_while_another_thread_does(work):
    """Parse a long text, and let ``work`` run on another thread in the middle of it."""
    other = threading.Thread(target=work)
    try:
        with in_next_collection(lambda: (other.start(), other.join(0.2))):
            return ast.parse("x = 1\n" * 5000)
    finally:
        other.join()


def test_reading_the_source_does_not_break_a_parse_on_the_training_thread(script):
    found = []
    tree = parse_while_another_thread_does(lambda: found.append(source.surroundings(script, 3)))
    assert len(tree.body) == 5000
    assert found == [AROUND_THE_BARRIER]


@pytest.mark.skipif(not (3, 11, 5) <= sys.version_info < (3, 11, 8), reason="this Python may not have the bug")
def test_a_plain_parse_on_another_thread_does_break_it():
    with pytest.raises(SystemError, match="recursion depth mismatch"):
        parse_while_another_thread_does(lambda: ast.parse(SCRIPT))


def test_a_stuck_finalizer_does_not_keep_the_source_from_being_read(script):
    found = []
    other = threading.Thread(target=lambda: found.append(source.surroundings(script, 3)), daemon=True)
    with in_next_collection(lambda: (other.start(), other.join(60), found.append("collection over"))):
        gc.collect()
    assert found == [AROUND_THE_BARRIER, "collection over"]
