"""A heartbeat waits for the backward pass."""

import threading

from harness.jobs import until
from lightning_collguard.stragglers import backward_gate


def test_a_beat_waits_for_the_next_backward_pass_but_not_for_ever_and_not_with_news(monkeypatch):
    backward, news = backward_gate.BackwardGate(), threading.Event()
    backward.wait(news)
    backward.open()
    monkeypatch.setattr(backward_gate, "_MAX_WAIT", 1000)
    heartbeat = threading.Thread(target=backward.wait, args=[news], daemon=True)
    heartbeat.start()
    heartbeat.join(0.2)
    assert heartbeat.is_alive()
    until(lambda: backward.open() or not heartbeat.is_alive(), 60)
    news.set()
    backward.wait(news)
