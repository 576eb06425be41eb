"""Reading other threads' frames starts no garbage collection, and leaves nothing for one."""

import gc
import sys
import threading
import weakref

import pytest

from lightning_collguard._internals.compat.frames import current_frames
from lightning_collguard.guarding.probes.other_threads import program_threads


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it collects only between instructions")
def test_collection_is_off_while_frames_are_read_and_on_afterwards(monkeypatch):
    enabled, read = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: enabled.append(gc.isenabled()) or read())
    assert threading.get_ident() not in current_frames()
    assert enabled == [False] and gc.isenabled()


@pytest.mark.parametrize("look", [current_frames, program_threads])
def test_a_function_that_was_looked_at_frees_its_variables_as_it_returns(look):
    class Activations:
        pass

    def step():
        activations = Activations()
        alive.append(weakref.ref(activations))
        inside.set()
        go_on.wait(10)

    alive, inside, go_on = [], threading.Event(), threading.Event()
    thread = threading.Thread(target=step)
    gc.disable()
    try:
        thread.start()
        inside.wait(10)
        assert thread.ident in look()
        go_on.set()
        thread.join()
        assert alive[0]() is None
    finally:
        gc.enable()
