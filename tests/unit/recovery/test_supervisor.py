"""What the supervisor does at safe points and as an attempt ends, in one process."""

import os
import signal

import lightning as L
import pytest
import torch

from lightning_collguard.recovery.fabric.fabric_job import FabricJob
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.supervisor import Supervisor


class Loop:
    def __init__(self, folder, every=None, snapshot_every=None):
        fabric, self.folder = L.Fabric(accelerator="cpu", devices=1), folder
        self.job = FabricJob(fabric, {"model": fabric.setup_module(torch.nn.Linear(2, 1))})
        self.supervisor = Supervisor(self.job, Settings.parse(str(folder), every, snapshot_every, 9, None))
        self.supervisor.begin_training({})

    def train(self, steps, **point):
        for _ in range(steps):
            self.job.step += 1
            self.supervisor.at_safe_point(pause_follows=False, **point)

    def saved(self):
        self.supervisor._saver.writer.wait(30)
        self.supervisor.close()
        return sorted(path.stem.removeprefix("step-000000") for path in self.folder.glob("*.ckpt"))


@pytest.fixture
def loop(tmp_path):
    made = []
    yield lambda **settings: made.append(Loop(tmp_path, **settings)) or made[-1]
    made[-1].supervisor.close()


def test_a_save_that_falls_due_at_a_doubtful_point_waits_for_the_next(loop):
    running = loop(every=2)
    running.train(1)
    running.train(1, is_in_doubt=True)
    running.train(2)
    assert running.saved() == ["03-periodic", "04-periodic"]


def test_an_error_leaves_the_latest_snapshot_and_ctrl_c_leaves_nothing(loop):
    running = loop(snapshot_every=2)
    running.train(5)
    running.supervisor.after_error(KeyboardInterrupt())
    assert running.saved() == []
    running = loop(snapshot_every=2)
    running.train(5)
    running.supervisor.after_error(ValueError())
    assert running.saved() == ["04-rescue"]


def test_a_signal_stops_the_job_at_the_next_safe_point(loop):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    running = loop()
    running.train(3)
    os.kill(os.getpid(), signal.SIGUSR1)
    with pytest.raises(SystemExit, match="85"):
        running.train(5)
    for number, handler in handlers.items():  # a job that has stopped ignores them
        signal.signal(number, handler)
    assert running.saved() == ["04-stop"]


def test_a_job_is_cheap_to_end_only_with_a_snapshot_and_a_restart_and_not_twice_at_one_step(loop, monkeypatch):
    running = loop()
    running.train(1)
    assert not running.supervisor.rescuer.is_cheap_to_end()
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "1")
    assert running.supervisor.rescuer.is_cheap_to_end()
    running.train(2)
    running.supervisor.rescuer.rescue_after_verdict(lambda: None, "stalled")
    running.supervisor.close()
    again, cheap = loop(), []
    for _ in range(5):
        cheap.append(again.supervisor.rescuer.is_cheap_to_end())
        again.train(1)
    assert cheap == [False, True, True, False, True]
    monkeypatch.undo()
