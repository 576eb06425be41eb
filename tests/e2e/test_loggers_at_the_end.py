"""A job that the guard ends keeps what its loggers held, as it would after an exception."""

import csv
import os
import struct
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from lightning.fabric.loggers import CSVLogger as FabricCSVLogger
from lightning.fabric.loggers import TensorBoardLogger as FabricTensorBoardLogger
from lightning.pytorch import loggers
from lightning.pytorch.loggers.logger import DummyLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import run, train
from harness.twins import TIMEOUT, assert_timed_out, twins

VALUES = [1000.25 + step for step in range(20)]
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "DO_NOT_TRACK": "true",
}


def logs_and_stalls_at_step_20(rank):
    if rank.strikes(20):
        time.sleep(1000)
    if rank.step < 20 and rank.fabric:
        rank.logger.log_metrics({"value": VALUES[rank.step]}, rank.step)
    elif rank.step < 20:
        rank.model.log("value", VALUES[rank.step])


def make_wandb():
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(Path("wandb-home").resolve())
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, disable_git=True)
    return loggers.WandbLogger(offline=True, settings=settings)


def wandb_values(folder):
    """Return the values in an offline run's file: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, records, offset = path.read_bytes(), b"", 7
    while offset + 7 <= len(data):
        if (left := -offset % 2**15) and left < 7:
            offset += left
            continue
        (size,) = struct.unpack_from("<H", data, offset + 4)
        records += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
    return [value for value in VALUES if str(value).encode() in records]


def mlflow_values(folder):
    (path,) = folder.glob("mlruns/*/*/metrics/value")
    return [float(line.split()[1]) for line in path.read_text().splitlines()]


def csv_values(folder):
    lines = [line for path in folder.rglob("metrics.csv") for line in path.read_text().splitlines()]
    return [float(row["value"]) for row in csv.DictReader(lines) if row.get("value")]


def tensorboard_values(folder):
    events = EventAccumulator(str(folder / "logs" / "lightning_logs" / "version_0")).Reload()
    return [event.value for event in events.Scalars("value")] if "value" in events.Tags()["scalars"] else []


LOGGERS = {
    "wandb": (make_wandb, wandb_values),
    "mlflow": (lambda: loggers.MLFlowLogger(tracking_uri="file:./mlruns"), mlflow_values),
    "csv": (lambda: loggers.CSVLogger("logs"), csv_values),
    "tensorboard": (lambda: loggers.TensorBoardLogger("logs", max_queue=1000), tensorboard_values),
}


def train_with_logger(name, **settings):
    logger = LOGGERS[name][0]() if os.environ["RANK"] == "0" else DummyLogger()  # the others' imports take seconds
    if name in ("wandb", "mlflow"):
        _ = logger.experiment  # and so does this, which must not count against the short timeout
    trainer = {"logger": logger, "log_every_n_steps": 1}
    train("trainer", trainer=trainer, step=logs_and_stalls_at_step_20, steps=25, timeout=TIMEOUT, **settings)


def assert_kept(name, job):
    assert LOGGERS[name][1](job.folder) == VALUES, job.gist
    if name == "mlflow":
        (run_file,) = job.folder.glob("mlruns/*/*/meta.yaml")
        assert "status: 4" in run_file.read_text().splitlines(), "the run is not FAILED"


@pytest.mark.parametrize("name", LOGGERS)
@pytest.mark.sampled
def test_a_logger_keeps_its_values(name):
    if name in ("wandb", "mlflow") and not find_spec(name):  # only the ranks import it, with telemetry off
        pytest.skip(f"needs {name}")
    with twins(train_with_logger, name=name, env=OFFLINE, deadline=60) as (guarded, unguarded):
        guarded.wait().verdict("stalled", [1])
        assert_timed_out(unguarded, 0)
    assert_kept(name, unguarded)
    assert_kept(name, guarded)
    in_mlruns = [*guarded.folder.glob("mlruns/**/collguard"), *guarded.folder.glob("mlruns/**/incident-*")]
    assert all({"metrics", "artifacts", "tags"} & set(path.parts) for path in in_mlruns), "not logged through MLflow"


def test_a_logger_keeps_its_values_when_its_own_rank_is_the_stuck_one():
    job = run(train_with_logger, name="csv", guilty=[0], deadline=30)
    job.verdict("stalled", [0])
    assert_kept("csv", job)


def train_with_a_fabric_logger(name):
    logger = FabricCSVLogger("logs") if name == "csv" else FabricTensorBoardLogger("logs", max_queue=1000)
    train(options={"logger": logger}, logger=logger, step=logs_and_stalls_at_step_20, steps=25, timeout=TIMEOUT)


@pytest.mark.parametrize("name", ["csv", "tensorboard"])
def test_a_logger_given_to_a_guarded_strategy_keeps_its_values(name):
    job = run(train_with_a_fabric_logger, name=name, deadline=30)
    job.verdict("stalled", [1])
    assert_kept(name, job)


def note_event_files(rank=None):
    """Stand in for ``wandb.init(sync_tensorboard=True)``, which sees only the writers that are opened after it."""
    if os.environ["RANK"] == "0" and not Path("opened-before").exists():
        time.sleep(0.5)  # long enough for another thread to open one
        Path("opened-before").write_text(" ".join(map(str, Path().rglob("events.out.*"))))


class WandbStandIn(DummyLogger):
    @property
    def experiment(self):
        note_event_files()
        return super().experiment


def train_with_tensorboard_after_wandb(api, guarded):
    if api == "fabric":
        train(guarded=guarded, options={"logger": FabricTensorBoardLogger("logs")}, start=note_event_files)
    else:
        train("trainer", guarded=guarded, trainer={"logger": [WandbStandIn(), loggers.TensorBoardLogger("logs")]})


@pytest.mark.parametrize("api", ["fabric", "trainer"])
def test_a_guarded_strategy_opens_no_tensorboard_writer_before_wandb_starts(api):
    with twins(train_with_tensorboard_after_wandb, api=api, guarded="strategy") as jobs:
        for job in reversed(jobs):
            assert (job.wait().finished().folder / "opened-before").read_text() == ""
