"""What the whole guard costs: ``python benchmarks/overhead.py cpu|memory|transformer``.

Guarded and unguarded stretches alternate, and each ratio is of neighbours.
"""

import gc
import importlib.util
import logging
import random
import statistics
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial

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


class Switch:
    """Turns a running guard off and on between steps: its hooks come off, and its threads sleep through their turns."""

    def __init__(self, running):
        self.on, self._guard = True, running
        for thread in (running.watch, running.watch.link):
            thread._wake.wait = self._gated(thread._wake.wait)

    def _gated(self, wait):
        def gated(timeout):
            while not (woken := wait(timeout)) and not self.on:
                pass
            return woken

        return gated

    def turn(self, on):
        if on and not self.on:
            self._guard._install()
            self._guard._follow(self._guard.leases[-1])
        elif not on:
            self._guard._while_attached.close()
        self.on = on


def transformer(seconds, on_gpu):
    """Launch-bound on a GPU. Without one, the tensors are so small that the step is likewise all dispatch."""
    torch.manual_seed(0)
    width = 256 if on_gpu else 8
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    plain = L.Fabric(strategy=make_strategy("fabric"), **hardware())
    plain.launch()
    model = plain.setup_module(torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False))
    bare = torch.optim.AdamW(model.parameters())
    batches = iter(plain.setup_dataloaders(DataLoader(Endless(torch.randn(width // 8, width)), 4)))
    unguarded = plain.setup_optimizers(bare)

    def stretch(steps, optimizer=unguarded, section=nullcontext):
        started = time.perf_counter()
        for _ in range(steps):
            batch = next(batches)
            with section():
                plain.backward(model(batch).pow(2).mean())
                optimizer.step()
            optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    def compare(name, share, on, off, block):
        """Each ratio is of all the time on over all the time off, in a block of pairs whose order is drawn by lot."""
        deadline, found = time.monotonic() + share * seconds, []
        while time.monotonic() < deadline or len(found) < 2:
            times = {on: 0.0, off: 0.0}
            for _ in range(block):
                for arm in chance.sample([on, off], 2):
                    times[arm] += arm()
            found.append(times[on] / times[off])
        ratios[name] = found
        print(name, percent(found), mean(found), flush=True)

    def switched(on):
        switch.turn(on)
        return stretch(3, guarded if on else unguarded)

    def detector(interval):
        from nvidia_resiliency_ext.attribution.straggler.straggler import Detector

        Detector.initialize(gather_on_rank0=True, profiling_interval=interval)
        try:
            section = partial(Detector.detection_section, "step", profile_cuda=True)
            return (stretch(3, section=section), stretch(30, section=section))[1]
        finally:
            Detector.shutdown()

    stretch(50)
    gc.freeze()
    step, ratios, chance = stretch(50), {}, random.Random(0)
    compare("nothing", 0.15, lambda: stretch(3), lambda: stretch(3), 50)
    fabric = L.Fabric(strategy=guard(make_strategy("fabric")), **hardware())
    fabric.launch()
    guarded = fabric.setup_optimizers(bare)
    stretch(200, guarded)  # past the guard's own start
    switch = Switch(monitor.current())
    compare("the guard", 0.6, lambda: switched(True), lambda: switched(False), 50)
    switch.turn(True)
    fabric.strategy.teardown()
    if on_gpu and importlib.util.find_spec("nvidia_resiliency_ext"):  # last, since CUPTI stays attached
        compare("nvidia-resiliency-ext", 0.12, lambda: detector(1), lambda: stretch(30), 1)
        compare("the same, every 10th step", 0.12, lambda: detector(10), lambda: stretch(30), 1)
    Rank({}, {}).publish((ratios, step, torch.cuda.get_device_name() if on_gpu else "the CPU"))


def quietly(what, **arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    globals()[what](**arguments)


def percent(ratios):
    return spread([100 * (ratio - 1) for ratio in ratios], "{:+.2f}%")


def mean(ratios):
    return f"{statistics.fmean(ratios) - 1:+.2%} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.2%}"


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
        gpu, seconds = torch.cuda.device_count() > 0, 20 * rounds
        job = run(overhead.quietly, what=mode, seconds=seconds, on_gpu=gpu, world=1, gpu=gpu, deadline=seconds + 90)
        ratios, step, device = job.finished().result()
        show(
            [
                f"{1000 * step:.1f} ms step on {device}",
                "slower by (quartiles)",
                "mean ± error",
                "blocks",
            ],
            [[name, percent(each), mean(each), len(each)] for name, each in ratios.items()],
        )
