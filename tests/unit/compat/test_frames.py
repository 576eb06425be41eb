"""No garbage collection starts while another thread's frames are made into objects."""

import gc
import sys
import threading

import pytest

from lightning_collguard.compat.frames import current_frames


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it collects only between instructions")
def test_collection_is_off_while_frames_are_read_and_on_afterwards(monkeypatch):
    enabled, read = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: enabled.append(gc.isenabled()) or read())
    assert threading.get_ident() in current_frames()
    assert enabled == [False] and gc.isenabled()
