"""What the whole guard costs: ``python benchmarks/overhead.py cpu|memory|gpu``.

Guarded and unguarded stretches alternate, and each ratio is of neighbours.
"""

import gc
import importlib.util
import logging
import statistics
import sys
import time
import warnings
from contextlib import nullcontext

import lightning as L
import psutil
import torch
from _shared import show, spread
from torch.utils.data import DataLoader, IterableDataset

from harness import Rank, run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import CollGuard, ExactResume, guard
from lightning_collguard.monitor import monitor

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


def gpu(seconds):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    network = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    plain = L.Fabric(strategy=make_strategy("fabric"), **hardware())
    plain.launch()
    model = plain.setup_module(network)
    bare = torch.optim.AdamW(model.parameters())
    loader = plain.setup_dataloaders(DataLoader(Endless(torch.randn(32, 256)), 4))

    def stretch(fabric, section=nullcontext, warm_up=3, steps=32):
        optimizer, batches = fabric.setup_optimizers(bare), iter(loader)
        for step in range(warm_up + steps):
            if step == warm_up:
                torch.cuda.synchronize()
                started = time.perf_counter()
            batch = next(batches)
            with section():
                fabric.backward(model(batch).pow(2).mean())
                optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    def guarded(step):
        fabric = L.Fabric(strategy=guard(make_strategy("fabric")), **hardware())
        fabric.launch()
        monitor.current().activity.timeline._steps = step
        try:
            return stretch(fabric, warm_up=35)  # past the guard's own start
        finally:
            fabric.strategy.teardown()

    def detector(interval):
        from nvidia_resiliency_ext.attribution.straggler.straggler import Detector

        Detector.initialize(gather_on_rank0=True, profiling_interval=interval)
        try:
            return stretch(plain, lambda: Detector.detection_section("step", profile_cuda=True))
        finally:
            Detector.shutdown()

    # The guard times each of a run's first 100 steps on the device, and one in eight after them.
    later = iter(range(1000, 10**6, 100))
    kinds = [("guard", lambda: guarded(next(later)), 0.55), ("guard, first 100 steps", lambda: guarded(0), 0.15)]
    kinds.append(("unguarded again", lambda: stretch(plain), 0.1))
    if importlib.util.find_spec("nvidia_resiliency_ext"):  # last, since CUPTI stays attached to the process
        kinds += [
            ("nvidia-resiliency-ext", lambda: detector(1), 0.08),
            ("the same, every 10th step", lambda: detector(10), 0.12),
        ]
    gc.freeze()
    ratios, base = {}, [stretch(plain, warm_up=50)]
    for name, measure, share in kinds:
        deadline = time.monotonic() + share * seconds
        while time.monotonic() < deadline or len(ratios.get(name, ())) < 2:
            found = measure()
            base.append(stretch(plain))
            ratios.setdefault(name, []).append(2 * found / (base[-2] + base[-1]))
        print(name, percent(ratios[name]), flush=True)
    Rank({}, {}).publish((ratios, statistics.median(base), torch.cuda.get_device_name()))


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
        ratios, step, device = (
            run(overhead.quietly, what="gpu", seconds=20 * rounds, world=1, gpu=True, **settings).finished().result()
        )
        show(
            [f"{1000 * step:.1f} ms step on {device}", "slower by (quartiles)", "stretches"],
            [[name, percent(each), len(each)] for name, each in ratios.items()],
        )
