"""What the whole guard costs: ``python benchmarks/overhead.py cpu|memory|gpu``.

Guarded and unguarded stretches alternate, and each ratio is of neighbours.
"""

import gc
import importlib.util
import logging
import os
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, nullcontext

import lightning as L
import psutil
import torch
from _shared import show, spread
from torch.utils.data import DataLoader, IterableDataset

from harness import Rank, run, start
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import CollGuard, ExactResume, guard

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Endless(IterableDataset):
    def __init__(self, sample):
        self.sample = sample

    def __iter__(self):
        while True:
            yield self.sample


class Empty(L.LightningModule):
    def __init__(self, notes):
        super().__init__()
        self.layer, self.notes, self.noted = torch.nn.Linear(4, 1), notes, {}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def training_step(self, batch, index):
        if index in self.notes:
            self.noted[index] = (time.perf_counter(), psutil.Process().memory_info().rss)
        return self.layer(batch).sum()


def fit(callbacks, notes):
    model = Empty(notes)
    trainer = L.Trainer(
        strategy=make_strategy("trainer"), callbacks=callbacks, max_steps=max(notes) + 1, **hardware(), **QUIET
    )
    trainer.fit(model, DataLoader(Endless(torch.ones(4))))
    return model.noted


def cpu(rounds):
    def step_time(callbacks):
        noted = fit(callbacks, (1000, 2000))  # past the guard's own start
        return (noted[2000][0] - noted[1000][0]) / 1000

    line_up()
    kinds = {
        "unguarded": list,
        "CollGuard": lambda: [CollGuard()],
        "ExactResume": lambda: [ExactResume()],
        "unguarded again": list,
    }
    Rank({}, {}).publish([{name: step_time(make()) for name, make in kinds.items()} for _ in range(rounds)])


def memory(guarded):
    line_up()
    Rank({}, {}).publish(
        {step: rss / 2**20 for step, (_, rss) in fit([CollGuard()] * guarded, (10_000, 100_000)).items()}
    )


def gpu(role, pipes, plan):
    """Two processes take turns on the device. Role 0 follows ``plan``; role 1 stays unguarded, and is the clock."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[role * len(cores) // 2 :][:4])
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    plain = L.Fabric(strategy=make_strategy("fabric"), **hardware())
    plain.launch()
    model = plain.setup_module(torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False))
    bare = torch.optim.AdamW(model.parameters())
    batches = iter(plain.setup_dataloaders(DataLoader(Endless(torch.randn(32, 256)), 4)))
    own, other = (os.open(pipes[index], os.O_RDWR) for index in (role, 1 - role))

    def stretch(fabric, section, steps):
        optimizer, started = fabric.setup_optimizers(bare), time.perf_counter()
        for _ in range(steps):
            batch = next(batches)
            with section():
                fabric.backward(model(batch).pow(2).mean())
                optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    @contextmanager
    def watched_by(name):
        if name == "guard":
            fabric = L.Fabric(strategy=guard(make_strategy("fabric")), **hardware())
            fabric.launch()
            stretch(fabric, nullcontext, 120)  # each of a run's first 100 steps is timed, and one in eight after them
            yield fabric, nullcontext
            fabric.strategy.teardown()
        elif name.startswith("nvidia"):
            from nvidia_resiliency_ext.attribution.straggler.straggler import Detector

            Detector.initialize(gather_on_rank0=True, profiling_interval=10 if "10th" in name else 1)
            yield plain, lambda: Detector.detection_section("step", profile_cuda=True)
            Detector.shutdown()
        else:
            yield plain, nullcontext

    stretch(plain, nullcontext, 20)
    gc.freeze()
    times = []
    if role == 1:
        os.write(other, b".")
    for name, turns in plan:
        with watched_by("" if role else name) as (fabric, section):
            for _ in range(turns):
                os.read(own, 1)
                times.append((name, stretch(fabric, section, 8)))
                os.write(other, b".")
    Rank({}, {}).publish((times, torch.cuda.get_device_name()))


def compare_on_gpu(rounds):
    plan = [("unguarded", 20), ("guard", 30)] * (rounds // 3) + [("unguarded", 20)]
    if importlib.util.find_spec("nvidia_resiliency_ext"):  # last, since CUPTI stays attached to the process
        plan += [("nvidia-resiliency-ext", 20), ("nvidia-resiliency-ext, every 10th step", 20)]
    with tempfile.TemporaryDirectory() as folder:
        pipes = [f"{folder}/{role}" for role in (0, 1)]
        for pipe in pipes:
            os.mkfifo(pipe)
        settings = {"what": "gpu", "world": 1, "gpu": True, "pipes": pipes, "plan": plan, "deadline": 3000}
        jobs = [start(overhead.quietly, role=role, **settings) for role in (0, 1)]
        (times, device), (clock, _) = (job.wait().finished().result() for job in jobs)
    ratios = {}
    for (name, seconds), (_, reference) in zip(times, clock, strict=True):
        ratios.setdefault(name, []).append(seconds / reference)
    base = statistics.median(ratios["unguarded"])
    title = f"{1000 * statistics.median(seconds for _, seconds in clock):.1f} ms step on {device}"
    show(
        [title, "slower by (quartiles)", "turns"],
        [[name, percent([r / base for r in each]), len(each)] for name, each in ratios.items()],
    )


def quietly(what, **arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    globals()[what](**arguments)


def percent(ratios):
    return spread([100 * (ratio - 1) for ratio in ratios], "{:+.2f}%")


if __name__ == "__main__":
    import overhead

    settings = {"deadline": 3000}
    mode, rounds = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 15
    if mode == "cpu":
        rows = []
        for world in (1, 2):
            found = (
                run(overhead.quietly, what="cpu", rounds=rounds // world**2, world=world, **settings)
                .finished()
                .result()
            )
            ratios = [percent([each[name] / each["unguarded"] for each in found]) for name in list(found[0])[1:]]
            rows.append([world, f"{1000 * statistics.median(each['unguarded'] for each in found):.2f} ms", *ratios])
        show(["ranks", "unguarded step", "CollGuard", "ExactResume", "unguarded again"], rows)
    elif mode == "memory":
        jobs = [
            run(overhead.quietly, what="memory", guarded=guarded, world=1, **settings).finished()
            for guarded in (False, True)
        ]
        plain, guarded = (job.result() for job in jobs)
        show(
            ["steps", "unguarded, MB", "the guard adds"],
            [[step, f"{plain[step]:.1f}", f"{guarded[step] - plain[step]:.1f}"] for step in plain],
        )
    else:
        compare_on_gpu(rounds)
