"""A long, rough, healthy run: ``python benchmarks/soak.py [MINUTES]``.

A Trainer job and a Fabric job of 3 ranks each share the machine, on default options but for a timeout of 60 s. Ranks
sleep, spin, hold the GIL and are stopped by SIGSTOP at random, between saves, validations and phases.
"""

import ctypes
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import torch
from _shared import show
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

from harness import start
from harness.training import hardware, line_up, make_model, make_strategy
from lightning_collguard import CollGuard, ExactResume, guard, phase
from lightning_collguard._internals.compat import process_groups

WORLD, TIMEOUT = 3, 60
MEASURES = ("memory, MB", "threads", "open files", "store keys")


def rough_step(step, chance):
    rank, draw = os.environ["RANK"], chance.random()
    if draw < 0.002:
        time.sleep(chance.uniform(0.5, 6))
    elif draw < 0.003:
        ctypes.PyDLL(None).sleep(chance.randint(1, 5))  # without letting go of the GIL
    elif draw < 0.004:
        end = time.monotonic() + chance.uniform(0.5, 4)
        while time.monotonic() < end:
            pass
    if step % 330 == 0:
        with phase(f"export {step}", total=10) as progress:
            for _ in range(10 * (rank == "0")):
                time.sleep(0.2)
                progress.advance()
    if step % 20 == 10:
        process = psutil.Process()
        lasting = [thread for thread in threading.enumerate() if thread.name.startswith("collguard")]
        found = [
            process.memory_info().rss / 2**20,
            len(lasting),
            process.num_fds(),
            process_groups.default_store().num_keys(),
        ]
        with open(f"measures-{rank}", "a") as file:
            print(time.time(), step, *found, file=file)


def loader(batches):
    return DataLoader(torch.randn(WORLD * batches, 8), shuffle=True, num_workers=1)


class Rough(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.chance = make_model(), random.Random(os.environ["RANK"])

    def training_step(self, batch, index):
        rough_step(self.global_step, self.chance)
        return self.net(batch).pow(2).mean()

    def validation_step(self, batch, index):
        self.log("loss", self.net(batch).pow(2).mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def trainer(seconds):
    line_up()
    L.Trainer(
        strategy=make_strategy("trainer", timeout=TIMEOUT),
        callbacks=[CollGuard(), ExactResume(), ModelCheckpoint(every_n_train_steps=170)],
        logger=TensorBoardLogger("logs"),
        max_epochs=-1,
        max_time={"seconds": seconds},
        val_check_interval=250,
        enable_progress_bar=False,
        **hardware(),
    ).fit(Rough(), loader(500), DataLoader(torch.randn(WORLD * 20, 8)))


def fabric(seconds):
    line_up()
    job = L.Fabric(strategy=guard(make_strategy("fabric", timeout=TIMEOUT)), **hardware())
    job.launch()
    model, optimizer = job.setup(model := make_model(), torch.optim.SGD(model.parameters(), lr=0.001))
    batches, chance = job.setup_dataloaders(loader(500)), random.Random(f"fabric {job.global_rank}")
    step, end = 0, time.monotonic() + seconds
    while job.broadcast(time.monotonic() < end):
        for batch in batches:
            rough_step(step := step + 1, chance)
            job.backward(model(batch).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()
            if step % 170 == 0:
                job.save("state.ckpt", {"model": model, "step": step})
        with torch.no_grad():
            job.all_reduce(model(batch).mean())


def summarise(name, job):
    """For the rank that grew most: each measure's median over the run's second, sixth and last tenth."""
    ranks = [np.loadtxt(path) for path in Path(job.folder).glob("measures-*")]
    tenths = np.array([[np.median(part, axis=0) for part in np.array_split(rows, 10)] for rows in ranks])[:, [1, 5, 9]]
    cells = []
    for column in np.moveaxis(tenths, 2, 0)[2:]:
        cells.append(", ".join(f"{value:.4g}" for value in column[np.argmax(column[:, -1] - column[:, 0])]))
    fatal = sum(each["fatal"] for each in job.incidents)
    warnings = len(job.incidents) - fatal + job.output.count("collguard: warning")
    return [name, int(ranks[0][-1][1]), job.codes, fatal, warnings, *cells]


if __name__ == "__main__":
    import soak

    seconds = 60 * float(sys.argv[1] if len(sys.argv) > 1 else 20)
    jobs = {
        name: start(getattr(soak, name), seconds=seconds, world=WORLD, deadline=400) for name in ("trainer", "fabric")
    }
    chance, end = random.Random(0), time.monotonic() + seconds
    while time.monotonic() < end - 40:
        time.sleep(chance.uniform(5, 30))
        pid = chance.choice(list(jobs.values())).pid(chance.randrange(WORLD))
        os.kill(pid, signal.SIGSTOP)
        time.sleep(chance.uniform(0.5, 8))
        os.kill(pid, signal.SIGCONT)
    rows = [summarise(name, job.wait()) for name, job in jobs.items()]
    show(["job", "steps", "exit codes", "fatal verdicts", "warnings", *MEASURES], rows)
    for job in jobs.values():
        print(*(line for line in job.output.splitlines() if line.startswith("collguard: warning")), sep="\n")
        print(*(incident["headline"] for incident in job.incidents), sep="\n")
        job.finished()
