"""Turning a running guard off and on between steps, so that a machine's drift strikes both arms alike."""

from lightning_collguard._internals.compat import trainer_steps
from lightning_collguard._internals.compat.patches import mix_into
from lightning_collguard.guarding.monitor.strategy_hooks import MarksTrainerSteps


class Switch:
    """While it is off, the guard's hooks are gone and its threads sleep through their turns."""

    def __init__(self, running):
        self.on = True
        self._monitor = running
        for wake in (running.runtime.wake_sampling, running.runtime.wake_heartbeat, running._watchdog.wake):
            wake.wait = self._gated(wake.wait)

    def _gated(self, wait):
        def gated(timeout):
            while not (woken := wait(timeout)) and not self.on:
                pass
            return woken

        return gated

    def turn(self, on):
        if on and not self.on:
            self._monitor.patch_torch()
            self._monitor.follow(self._monitor.sessions[-1])
        elif not on:
            self._monitor.unpatch_torch()
        self.on = on


class TrainerSwitch(Switch):
    """The callback, the strategy's subclass and the count of steps go as well."""

    def __init__(self, running, trainer, callback):
        super().__init__(running)
        self._trainer = trainer
        self._callback = callback
        self._plain = type(trainer.strategy).__bases__[-1]

    def turn(self, on):
        trainer = self._trainer
        if on and not self.on:
            trainer.callbacks.append(self._callback)
            mix_into(trainer.strategy, MarksTrainerSteps)
            trainer_steps.after_each_batch(trainer, self._monitor.stepped, self._monitor.activity.ran_out)
        elif self.on and not on:
            trainer.callbacks.remove(self._callback)
            trainer.strategy.__class__ = self._plain
            del trainer.fit_loop.epoch_loop.batch_progress.increment_processed
        super().turn(on)
