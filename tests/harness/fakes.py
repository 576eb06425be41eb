"""A clock that a test moves by hand, and backends that only remember their timeout, for direct tests of the runtime."""

from types import SimpleNamespace

from lightning_collguard._internals.compat.backends import Backend
from lightning_collguard._internals.protocol.messages import Heartbeat
from lightning_collguard.guarding.monitor.runtime import Runtime, Sample
from lightning_collguard.guarding.timeouts import Timeouts


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def run(self, seconds, each, step=0.25):
        """Let ``seconds`` pass, and call ``each`` after every ``step``."""
        for _ in range(round(seconds / step)):
            self.now += step
            each()


class NotedBackend(Backend):
    """``unseen`` says why its operations cannot be seen."""

    def __init__(self, name, timeout, *, on_device=False, unseen=None):
        super().__init__(SimpleNamespace(group_name=name), None, "noted")
        self.timeout = timeout
        self.on_device = on_device
        self.unseen = unseen

    def why_unseen(self):
        return self.unseen

    def get_timeout(self):
        return self.timeout

    def set_timeout(self, seconds):
        self.timeout = seconds


def timeouts_of(*backends, strategy_timeout=1800.0):
    timeouts = Timeouts(lambda: {backend.key: backend for backend in backends})
    timeouts.strategy_timeout = strategy_timeout
    return timeouts


def runtime_of(rank, world_size, clock, *backends):
    """Return a rank's shared state, with a first snapshot."""
    runtime = Runtime(rank, world_size, clock, timeouts_of(*backends))
    runtime.sample = Sample(Heartbeat(rank))
    return runtime
