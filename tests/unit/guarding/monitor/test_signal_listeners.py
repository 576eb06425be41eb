import os
import signal

import pytest

from lightning_collguard.guarding.monitor.signals import SignalListener


@pytest.mark.parametrize("closed_first", [0, 1])
def test_the_later_listener_hears_and_the_programs_handler_returns_in_either_order(closed_first):
    heard = set()

    def own(*_):
        heard.add("own")

    def send():
        heard.clear()
        os.kill(os.getpid(), signal.SIGUSR2)

    before = signal.signal(signal.SIGUSR2, own)
    listeners = [SignalListener([signal.SIGUSR2], lambda _, name=name: heard.add(name) or True) for name in (0, 1)]
    send()
    listeners[closed_first].close()
    assert heard >= {1} and "own" not in heard
    send()
    listeners[1 - closed_first].close()
    assert heard >= {1 - closed_first, "own"}
    assert signal.signal(signal.SIGUSR2, before) is own and signal.set_wakeup_fd(-1) == -1
