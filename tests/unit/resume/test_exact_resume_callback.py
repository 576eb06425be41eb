"""``ExactResume`` as an object: its arguments, and its copies."""

import copy
import pickle

import lightning as L
import pytest

from lightning_collguard import ExactResume

pytestmark = pytest.mark.filterwarnings("ignore")


class WithOwnAttributes(ExactResume):
    def __init__(self):
        super().__init__(replay=True)
        self.best = None
        self.on_after_backward = None


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda callback: pickle.loads(pickle.dumps(callback))])
def test_a_copy_keeps_a_subclasses_none_attributes_and_nothing_of_a_run(duplicate, running):
    callback = WithOwnAttributes()
    if running:
        callback.setup(L.Trainer(callbacks=[callback], accelerator="cpu", logger=False), None, "fit")
        assert callback.on_train_batch_end is None
    copied = duplicate(callback)
    assert copied.best is None and copied.on_after_backward is None
    assert callable(copied.on_train_batch_end)
    assert copied.__getstate__() == WithOwnAttributes().__getstate__()


def test_replay_must_be_a_bool():
    with pytest.raises(TypeError, match="'yes'"):
        ExactResume(replay="yes")
