"""Options, as the callback and the strategy take them."""

import copy
import inspect

import lightning as L
import pytest
from lightning.pytorch.strategies import DDPStrategy

from lightning_collguard import CollGuard, guard
from lightning_collguard._internals.compat import trainer_steps
from lightning_collguard.guarding.callback import options_of
from lightning_collguard.options import Options


class Subclass(CollGuard):
    def __init__(self, **options):
        super().__init__(**options)
        self.channel = None


@pytest.mark.parametrize("cls", [CollGuard, Subclass])
def test_an_option_given_to_the_callback_wins_even_at_its_default(cls):
    strategy = guard(DDPStrategy(), stall_timeout=5, on_stall="warn", warn_after=7)
    callback = cls(stall_timeout=None, on_stall="abort")
    options = options_of(L.Trainer(accelerator="cpu", strategy=strategy, callbacks=[callback], logger=False))
    assert (options.stall_timeout, options.on_stall, options.warn_after) == (None, "abort", 7)


def test_the_callbacks_signature_shows_the_real_defaults():
    shown = {name: each.default for name, each in inspect.signature(CollGuard).parameters.items() if name != "unknown"}
    assert Options.parse(**shown) == Options() and shown["warn_after"] == 30


def test_a_copy_keeps_a_subclasss_none_attributes_and_gets_its_hooks_back():
    callback = Subclass()
    trainer_steps.mute(callback)
    copied = copy.deepcopy(callback)
    assert copied.channel is None and callable(copied.on_train_batch_end)
