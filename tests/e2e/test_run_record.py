"""The record of a run's attempts, from real jobs whose delays are injected and timed by the jobs themselves."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger as TrainerCSVLogger
from packaging.version import Version
from torch.utils.data import DataLoader, IterableDataset

from harness import run, train
from harness.jobs import until
from harness.recovering import Attempts, Fault
from harness.training import hardware, line_up, make_model, make_strategy
from lightning_collguard import cli, fast_forward, guard

STEP, SAVE, REPLAY, LAG, DOWNTIME = 0.06, 0.6, 2.0, 0.06, 6.0
SAVE_EVERY, HANGS_AT, STEPS = 40, 60, 130


def shown(folder, capsys):
    assert cli.main(["show", "--json", str(folder)]) == 0
    return json.loads(capsys.readouterr().out)["run"]


def outline(found):
    return [(each["first_step"], each["last_step"], each["ending"]["how"]) for each in found["attempts"]]


def note(use, seconds):
    """Add to the test's own account of the time."""
    with open("truth", "a") as file:
        file.write(f"{use} {seconds}\n")


@contextmanager
def timed(use, wanted=True):
    started = time.time()
    yield
    if wanted:
        note(use, time.time() - started)


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        with timed("saves"):
            time.sleep(SAVE)
            super().save_checkpoint(*args, **kwargs)


class SlowToReplay(IterableDataset):
    def __init__(self, replayed):
        self.replayed = replayed

    def __iter__(self):
        with timed("fast_forward", self.replayed):
            for _ in range(self.replayed):
                time.sleep(REPLAY / self.replayed)
                yield torch.ones(8)
        while True:
            yield torch.ones(8)


def hangs_and_then_lags():
    """Rank 1 hangs in the first attempt. In the second it is slow to replay, and slow in every step."""
    line_up()
    strategy = guard(make_strategy("fabric", checkpoint_io=SlowDisk()), logger=CSVLogger("logs"), stall_timeout=8)
    fabric = L.Fabric(strategy=strategy, **hardware())
    fabric.launch()
    model = make_model()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    state, rank = {"model": model, "step": 0}, fabric.global_rank
    if resumed := Path("last.ckpt").exists():
        fabric.load("last.ckpt", state)
    loader = DataLoader(SlowToReplay(state["step"] * rank))
    for batch in fast_forward(loader, state["step"]) if resumed else loader:
        if state["step"] == HANGS_AT and rank == 1 and not resumed:
            Path("mark-fault-1").touch()
            time.sleep(1000)
        with timed("redone" if state["step"] >= SAVE_EVERY and not resumed else "steps", rank == 1):
            loss = model(batch).pow(2).mean()
            time.sleep(STEP)
            with timed("stragglers", resumed and rank == 1):
                time.sleep(LAG * rank * resumed)
            fabric.backward(loss)
            optimizer.step()
        state["step"] += 1
        if state["step"] % SAVE_EVERY == 0:
            fabric.save("last.ckpt", state)
        if state["step"] == STEPS:
            break


def test_the_shares_match_the_delays_that_were_injected(tmp_path, capsys):
    first = run(hangs_and_then_lags, folder=tmp_path)
    first.verdict("stalled", [1])
    truth = {"hangs": (tmp_path / "process-0.exit").stat().st_mtime - first.marked()}
    began, failed = ((tmp_path / f"process-0.{name}").stat().st_mtime for name in ("pid", "exit"))
    time.sleep(DOWNTIME)
    assert run(hangs_and_then_lags, folder=tmp_path).codes == [0, 0]
    restarted, ended = ((tmp_path / f"process-0.{name}").stat().st_mtime for name in ("pid", "exit"))
    truth["downtime"] = restarted - failed
    for use, seconds in map(str.split, (tmp_path / "truth").read_text().splitlines()):
        truth[use] = truth.get(use, 0.0) + float(seconds)
    truth["training"] = truth.pop("steps") - truth["stragglers"]
    truth["start_up"] = ended - began - sum(truth.values())

    found = shown(tmp_path / "logs/lightning_logs/version_1", capsys)
    assert outline(found) == [(0, HANGS_AT, "stalled"), (SAVE_EVERY, STEPS, "finished")]
    assert found["attempts"][0]["ending"]["hosts"] == [socket.gethostname()]
    assert found["attempts"][0]["redone_steps"] == HANGS_AT - SAVE_EVERY
    seconds = found["seconds"]
    assert sum(seconds.values()) == pytest.approx(found["wall"], abs=0.02)
    seconds["start_up"] += seconds["other"]  # the test does not tell the script's start from its end
    assert {use: seconds[use] for use in truth} == pytest.approx(truth, abs=0.02 * (ended - began))
    assert found["checkpoint_interval"]["save_seconds"] == pytest.approx(truth["saves"] / 3, rel=0.1)


def saves_and_fails(rank):
    if rank.rank == 0 and rank.step == 10 and rank.fault:
        rank.mark()
    if rank.step == 10 and rank.fault == "all are killed":
        records = Path("logs").rglob
        until(lambda: any(json.loads(each.read_text())["last_step"] == 10 for each in records("attempt-*.json")), 30)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank.at(10, 0) and rank.fault == "rank 0 is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank.step == 10 and rank.fault == "all raise":
        raise ValueError("bad batch")


def evaluates(rank):
    rank.trainer.test(rank.model, verbose=False)


def fit(fault=None, **settings):
    saving = ModelCheckpoint("ckpts", "{step}", every_n_train_steps=6, save_top_k=-1)
    trainer = {"logger": TrainerCSVLogger("logs"), "callbacks": [saving], "enable_checkpointing": True}
    train("trainer", steps=6, epochs=3, trainer=trainer, step=saves_and_fails, fault=fault, **settings)


@pytest.mark.parametrize(
    ("fault", "how", "culprits"),
    [("all are killed", "killed", []), ("rank 0 is killed", "dead", [0]), ("all raise", "error", [])],
)
@pytest.mark.sampled
def test_the_record_survives_and_follows_the_run_into_a_new_version(tmp_path, capsys, fault, how, culprits):
    assert any(run(fit, fault=fault, folder=tmp_path).codes)
    assert run(fit, checkpoint="ckpts/step=6.ckpt", end=evaluates, folder=tmp_path).codes == [0, 0]
    found = shown(tmp_path, capsys)
    last = 18 if Version(L.__version__) >= Version("2.5") else 19  # without ExactResume, 2.4 repeats a batch
    assert outline(found) == [(0, 10, how), (6, last, "finished")]
    assert found["attempts"][0]["ending"]["culprits"] == culprits and found["attempts"][0]["redone_steps"] == 4
    assert outline(shown(tmp_path / "logs/lightning_logs/version_0", capsys)) == outline(found)


@pytest.mark.parametrize("fault", [Fault("SIGTERM"), Fault("SIGTERM, then slow"), Fault("raise")], ids=str)
@pytest.mark.sampled
def test_under_recovery_no_step_is_redone(api, tmp_path, capsys, fault):
    attempts = Attempts(tmp_path, api=api, faults=[fault])
    attempts.run()
    attempts.run().finished()
    found = shown(tmp_path, capsys)
    (first, stopped_at, how), second = outline(found)
    assert (first, how) == (0, "raised" if fault.what == "raise" else "stopped")
    assert second == (stopped_at, 12, "finished") and found["seconds"]["redone"] == 0
    assert found["failures"] == (fault.what == "raise")


def exits(rank):
    if rank.at(3):
        sys.exit(3)


@pytest.mark.sampled
def test_an_exit_code_is_not_taken_for_a_finished_run(api, capsys):
    ending = shown(run(train, api=api, after=exits).folder, capsys)["attempts"][0]["ending"]
    assert ending["how"] == "error" and "3" in ending["detail"]
