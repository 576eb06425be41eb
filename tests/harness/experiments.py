"""Seeded experiments, made of Lightning's callbacks and loggers and of people's hooks, and struck by random faults.

The oracle is the same script, unbroken and without this package: :func:`differences` compares all that the two leave.
"""

import csv
import os
import pickle
import random
import sys
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import torch
import torchmetrics
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

from harness import economy, jobs
from harness.stateful_jobs import FAULTS, arm, flattened
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import CollGuard, Recovery

EPOCHS, BATCHES = 5, 4
MLFLOW_OFFLINE = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
_MEASURED = ("DeviceStatsMonitor", "train/", "validate/", "test/", "collguard", "hp_metric")
"""The keys of times and of memory."""


def _pruning():
    return C.ModelPruning(
        "l1_unstructured", amount=0.1, parameter_names=["weight"], use_lottery_ticket_hypothesis=False
    )


CALLBACKS = {
    "best": lambda: C.ModelCheckpoint(monitor="val_loss", save_last=True),
    "top two": lambda: C.ModelCheckpoint(monitor="val_acc", mode="max", save_top_k=2),
    "by steps": lambda: C.ModelCheckpoint("steps", every_n_train_steps=3),
    "weights only": lambda: C.ModelCheckpoint(
        "weights", monitor="loss_epoch", save_weights_only=True, save_on_train_epoch_end=True
    ),
    "early stop": lambda: C.EarlyStopping("loss_epoch", min_delta=0.03, patience=2, check_on_train_epoch_end=True),
    "rate monitor": C.LearningRateMonitor,
    "accumulation": lambda: C.GradientAccumulationScheduler({2: 2}),
    "timer": lambda: C.Timer(timedelta(hours=1)),
    "device": lambda: C.DeviceStatsMonitor(cpu_stats=True),
    "throughput": lambda: C.ThroughputMonitor(lambda batch: len(batch[0])),
    "tqdm": C.TQDMProgressBar,
    "summary": C.RichModelSummary,
    "lambda": lambda: C.LambdaCallback(on_train_epoch_start=lambda _, module: module.head.bias.data.mul_(0.5)),
    "spikes": lambda: C.SpikeDetection(rtol=100),
}
CHANGERS = {
    "swa": lambda: C.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2),
    "averaging": getattr(C, "WeightAveraging", C.Callback),
    "fine-tuning": lambda: C.BackboneFinetuning(2, lambda_func=lambda _: 1.5),
    "pruning": _pruning,
}
"""They take over the weights or the optimizer, so an experiment has one at most."""
LOGGERS = {
    "csv": lambda: CSVLogger("csv"),
    "fixed csv": lambda: CSVLogger("fixed", version="mine"),
    "tensorboard": lambda: TensorBoardLogger("tb"),
    "mlflow": lambda: MLFlowLogger(save_dir="mlruns") if find_spec("mlflow") else CSVLogger("no-mlflow"),
}
HABITS = ["collects", "weights its loss", "curriculum", "anneals dropout", "batch norm", "plateau", "resets its rate"]


@dataclass(frozen=True)
class Plan:
    seed: int
    world: int
    callbacks: tuple
    loggers: tuple
    habits: tuple
    trainer: dict
    workers: int
    recovery: dict
    faults: tuple
    """For each attempt but the last: the fault, its rank, its batch, and the Python calls after that has begun."""

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        callbacks = chance.sample(sorted(CALLBACKS), chance.randint(1, 4)) + chance.sample(sorted(CHANGERS), seed % 2)
        habits = chance.sample(HABITS, chance.randint(1, 3))
        habits += ["counts its steps"] if seed % 5 == 3 and "fine-tuning" not in callbacks else []
        if "swa" in callbacks:  # its last epoch logs as usual, but Lightning cannot stop in it or step a plateau
            callbacks, habits = [each for each in callbacks if each != "accumulation"], set(habits) - {"plateau"}
        if "pruning" in callbacks:  # Lightning alone cannot load the weights of a pruned model
            callbacks = [each for each in callbacks if each != "weights only"]
        world = 1 if "fine-tuning" in callbacks else chance.choice([1, 2, 2])  # DDP never reduces what was frozen
        batches = sorted(chance.sample(range(EPOCHS * BATCHES + 2), chance.randint(1, 2)))
        loggers = chance.sample(sorted(LOGGERS), chance.randint(1, 2))
        if "fine-tuning" in callbacks and "mlflow" in loggers:  # its files cannot hold both lr-Adam and lr-Adam/pg1
            callbacks = [each for each in callbacks if each != "rate monitor"]
        return cls(
            seed=seed,
            world=world,
            callbacks=tuple(callbacks),
            loggers=tuple(loggers),
            habits=tuple(sorted(habits)),
            trainer=chance.choice([{}, {}, {"val_check_interval": 2}, {"max_steps": 14}]),
            workers=chance.choice([0, 0, 0, 1]),
            recovery={"snapshot_every": chance.choice([None, 1, 3]), "every": chance.choice([None, 5])},
            faults=tuple(
                (
                    chance.choice(FAULTS[: 5 + (world > 1)]),
                    chance.randrange(world),
                    batch,
                    int(9000 * chance.random() ** 2),
                )
                for batch in batches
            ),
        )


class Points(Dataset):
    def __init__(self, count):
        self.x, self.scale = torch.linspace(-9, 9, count * 4).reshape(-1, 4).mul(count).sin(), 1.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] * self.scale, int(self.x[index, 0] > self.x[index, 2])


class Classifier(L.LightningModule):
    def __init__(self, plan, fault):
        super().__init__()
        self.save_hyperparameters({"rate": 0.05, "out_dir": f"outputs/{os.getpid()}"})
        torch.manual_seed(0)
        self.plan, self.fault = plan, fault
        norm = [nn.BatchNorm1d(8)] if "batch norm" in plan.habits else []
        self.backbone, self.head = nn.Sequential(nn.Linear(4, 8), *norm, nn.Tanh(), nn.Dropout(0.1)), nn.Linear(8, 2)
        self.train_acc, self.val_acc = (torchmetrics.Accuracy("multiclass", num_classes=2) for _ in range(2))
        self.best_acc, self.data = torchmetrics.MaxMetric(), Points(BATCHES * 4 * plan.world)

    def setup(self, stage):
        torch.manual_seed(self.global_rank)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], self.hparams.rate)
        if "counts its steps" in self.plan.habits:  # Lightning makes the loaders for this, before it loads the counters
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        if "plateau" not in self.plan.habits:
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss_epoch"}}

    def train_dataloader(self):
        return DataLoader(self.data, 4, shuffle=True, num_workers=self.plan.workers)

    def val_dataloader(self):
        return DataLoader(Points(8 * self.plan.world), 4)

    test_dataloader = val_dataloader

    def on_train_start(self):
        self.best_acc.reset()

    def on_train_epoch_start(self):
        habits, epoch = self.plan.habits, self.current_epoch
        if "collects" in habits:
            self.losses = []
        if "weights its loss" in habits:
            self.weight = 1 + 0.1 * self.global_step + torch.rand(()).item()
        if "curriculum" in habits:
            self.data.scale = 1 + epoch / 4
        if "anneals dropout" in habits and epoch == 1:
            self.backbone[-1].p = 0.3
        if "resets its rate" in habits:
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.8

    def strike(self, batch):
        if self.fault and batch >= self.fault[2]:
            (name, victim, _, calls), self.fault = self.fault, None
            if victim == self.global_rank or name.endswith("on all"):
                arm(name, calls, self.global_rank)

    def score(self, batch, metric):
        logits = self.head(self.backbone(batch[0]))
        metric(logits, batch[1])
        return nn.functional.cross_entropy(logits, batch[1])

    def training_step(self, batch, index):
        self.strike(self.current_epoch * BATCHES + index)
        loss = self.score(batch, self.train_acc) * (self.weight if "weights its loss" in self.plan.habits else 1)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("acc", self.train_acc, on_step=False, on_epoch=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        if "collects" in self.plan.habits:
            self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        if "collects" in self.plan.habits:
            self.log("spread", torch.stack(self.losses).std(unbiased=False), sync_dist=True)

    def validation_step(self, batch, index):
        self.log("val_loss", self.score(batch, self.val_acc), on_step=True, sync_dist=True)
        self.log("val_acc", self.val_acc)

    def on_validation_epoch_end(self):
        self.best_acc(self.val_acc.compute())
        self.log("best_acc", self.best_acc.compute())

    def on_train_end(self):
        if self.global_rank == 0:
            Path("export").write_text(
                repr([self.current_epoch, (self.head.weight + 0).tolist(), torch.rand(()).item()])
            )

    def test_step(self, batch, index):
        self.strike(EPOCHS * BATCHES + index)
        self.log("test_loss", self.score(batch, self.val_acc), sync_dist=True)


def train(plan, attempt):
    """``attempt`` is ``None`` for the oracle."""
    torch.set_num_threads(1)
    economy.prepare()
    os.environ.update(MLFLOW_OFFLINE)
    fault = plan.faults[attempt] if attempt is not None and attempt < len(plan.faults) else None
    module = Classifier(plan, fault)
    callbacks = [{**CALLBACKS, **CHANGERS}[name]() for name in plan.callbacks]
    if attempt is not None:
        callbacks += [
            CollGuard(stall_timeout=4 if fault and fault[0] == "hang" else None),
            Recovery("ckpts", **plan.recovery),
        ]
    strategy = make_strategy("trainer")
    line_up()
    trainer = L.Trainer(
        strategy=strategy,
        callbacks=callbacks,
        logger=[LOGGERS[name]() for name in plan.loggers],
        max_epochs=EPOCHS,
        log_every_n_steps=2,
        enable_progress_bar="tqdm" in plan.callbacks,
        enable_model_summary=False,
        **plan.trainer,
        **hardware(),
    )
    trainer.fit(module)
    metrics = {name: value for name, value in trainer.callback_metrics.items() if not name.startswith(_MEASURED)}
    # Adding 0 makes a pruned weight's -0.0 the 0.0 that it equals.
    left = {
        "metrics": metrics,
        "weights": {name: value + 0 for name, value in module.state_dict().items()},
        "at": (trainer.current_epoch, trainer.global_step),
    }
    left = dict(flattened(left))
    best = trainer.checkpoint_callback
    left["best"] = (Path(best.best_model_path).name, float(best.best_model_score or 0))
    if "spikes" not in plan.callbacks:  # with which Lightning alone can load no checkpoint
        left["test"] = trainer.test(module, ckpt_path="best", verbose=False)
    sys.setprofile(None)
    Path(f"result-{trainer.global_rank}").write_bytes(pickle.dumps(left))


def logged_values(folder):
    """Return, for each run in each logger under ``folder``, the sorted list of its keys, steps and values."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs = {}
    for path in folder.rglob("metrics.csv"):
        rows = list(csv.DictReader(path.read_text().splitlines()))
        runs[str(path.relative_to(folder))] = [(k, int(row["step"]), v) for row in rows for k, v in row.items() if v]
    for path in {each.parent for each in folder.glob("tb/**/*tfevents*")}:
        events = EventAccumulator(str(path), purge_orphaned_data=False).Reload()
        scalars = [(tag, each.step, each.value) for tag in events.Tags()["scalars"] for each in events.Scalars(tag)]
        runs[str(path.relative_to(folder))] = scalars
    for index, path in enumerate(folder.glob("mlruns/*/*/metrics")):
        files = [each for each in path.rglob("*") if each.is_file()]
        lines = [
            (str(each.relative_to(path)), line.split()) for each in files for line in each.read_text().splitlines()
        ]
        runs[f"mlflow {index}"] = [(key, int(step), value) for key, (_, value, step) in lines]
    # `step` and `epoch` come with each row, also with those of measured values.
    skipped = (*_MEASURED, "step", "epoch")
    return {name: sorted(each for each in values if not each[0].startswith(skipped)) for name, values in runs.items()}


def left_by(job, world):
    left = {f"rank {rank}{key}": value for rank in range(world) for key, value in job.result(rank).items()}
    left = {key: value for key, value in left.items() if key.startswith("rank 0") or "running_" not in key}
    for name, values in logged_values(job.folder).items():
        left.update({f"{name} {key}": [each[1:] for each in values if each[0] == key] for key, _, _ in values})
    files = [each for each in job.folder.rglob("*.ckpt") if "ckpts" not in each.parts]
    return {**left, "files": sorted(each.name for each in files), "export": (job.folder / "export").read_text()}


def differences(seed, **settings):
    """Break the experiment of ``seed``, and run it again. Return what differs, and what the attempts have said."""
    plan = Plan.draw(seed)
    settings.update(plan=plan, world=plan.world)
    expected = left_by(jobs.run(train, attempt=None, **settings).finished(), plan.world)
    said = []
    for attempt in range(len(plan.faults) + 1):
        job = jobs.run(train, attempt=attempt, **settings)
        settings["folder"] = job.folder
        said.append(job.gist)
        for incident in job.folder.rglob("incident-*.json"):
            incident.unlink()
    if any(job.codes):
        return [f"exit codes {job.codes}"], "\n".join(said[:-1]), said[-1]
    found = left_by(job, plan.world)
    differing = [key for key in sorted({*expected, *found}) if expected.get(key) != found.get(key)]
    return (
        [f"{key}: {expected.get(key)!r:.300} != {found.get(key)!r:.300}" for key in differing],
        "\n".join(said[:-1]),
        said[-1],
    )
