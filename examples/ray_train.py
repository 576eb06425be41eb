"""Ray Train with its Lightning strategy, guarded: ``python examples/ray_train.py``. It needs ``ray[train]``.

With ``--bug``, one worker alone calls ``ray.train.report``, which waits for all of them.
With ``--crash``, a worker dies once: the other writes the latest snapshot, and Ray starts both again.
"""

import os
import signal
import sys

import lightning as L
import ray.train
from lightning.pytorch.demos.boring_classes import BoringModel
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from ray.train.torch import TorchTrainer

from lightning_collguard import CollGuard, Recovery


class Report(L.Callback):
    def __init__(self, alone):
        self.alone = alone

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index % 10 == 9 and (trainer.is_global_zero or not self.alone):
            ray.train.report({"loss": outputs["loss"].item()})


class Crash(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 15 and trainer.global_rank == 1 and not trainer.ckpt_path:
            os.kill(os.getpid(), signal.SIGKILL)


def train(config):
    # A worker's own directory is temporary, so the checkpoints and the reports get a lasting one.
    recovery = Recovery(os.path.join(config["folder"], "checkpoints"), snapshot_every=1)  # this job is a short one
    guard = CollGuard(stall_timeout=10, report_dir=os.path.join(config["folder"], "collguard"))
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[Report(config["bug"]), recovery, guard, *([Crash()] if config["crash"] else [])],
        max_epochs=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    prepare_trainer(trainer).fit(BoringModel())


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False)
    TorchTrainer(
        train,
        train_loop_config={"bug": "--bug" in sys.argv, "crash": "--crash" in sys.argv, "folder": os.getcwd()},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=os.path.abspath("ray_results"),
            failure_config=ray.train.FailureConfig(max_failures=int("--crash" in sys.argv)),
        ),
    ).fit()
