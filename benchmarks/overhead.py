"""What the whole guard costs: ``python benchmarks/overhead.py cpu|memory|transformer|gpu-bound [rounds]``.

Guarded and unguarded stretches alternate, and each ratio is of neighbours.
"""

import gc
import importlib.util
import logging
import random
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial

import lightning as L
import numpy as np
import psutil
import torch
from _shared import show, spread
from _switch import Switch, TrainerSwitch
from torch.utils.data import DataLoader, IterableDataset

from harness import Rank, run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import CollGuard, ExactResume, guard
from lightning_collguard.guarding.monitor import monitor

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
            memory = psutil.Process().memory_info()  # the kernel takes file-backed pages back as it likes
            self.noted[index] = (time.perf_counter(), memory.rss - memory.shared)
        return self.layer(batch).sum()


def fit(model, callbacks, steps):
    trainer = L.Trainer(strategy=make_strategy("trainer"), callbacks=callbacks, max_steps=steps, **hardware(), **QUIET)
    trainer.fit(model, DataLoader(Endless(torch.ones(4))))
    return model.noted


class Alternating(Empty):
    """Stretches of 60 steps in pairs, whose order is drawn by lot. The first 10 steps after a switch are left out."""

    START, STRETCH = 1200, 60

    def __init__(self, callback):
        super().__init__(())
        self.callback, self.arms, self.chance, self.times = callback, [], random.Random(0), {True: [], False: []}

    def on_train_batch_end(self, outputs, batch, index):
        if index < self.START:
            return
        if index == self.START:
            self.switch = self.callback and TrainerSwitch(monitor.current(), self.trainer, self.callback)
        elif index % self.STRETCH == 0:
            self.times[self.arm].append((time.perf_counter() - self.started) / (self.STRETCH - 10))
        if index % self.STRETCH == 0:
            self.arms = self.arms or self.chance.sample([True, False], 2)
            self.arm = self.arms.pop()
            if self.switch:
                self.switch.turn(self.arm)
        elif index % self.STRETCH == 10:
            self.started = time.perf_counter()

    def on_train_end(self):
        if self.switch:
            self.switch.turn(True)


def cpu(blocks):
    def alternate(callback, blocks):
        model, callbacks = Alternating(callback), [callback] if callback else []
        fit(model, callbacks, model.START + blocks * 20 * 2 * model.STRETCH + 1)
        on, off = (np.reshape(model.times[arm], (blocks, 20)).mean(axis=1) for arm in (True, False))
        return (on / off).tolist(), float(np.median(off))

    def step_time(*callbacks):
        noted = fit(Empty((200, 700)), list(callbacks), 701)
        return noted[700][0] - noted[200][0]

    line_up()
    nothing, step = alternate(None, max(blocks // 3, 2))
    exact = [step_time(ExactResume()) / step_time() for _ in range(max(blocks // 3, 2))]
    Rank({}, {}).publish((step, alternate(CollGuard(), blocks)[0], exact, nothing))


def memory(guarded):
    line_up()
    noted = fit(Empty((10_000, 100_000)), [CollGuard()] * guarded, 100_001)
    Rank({}, {}).publish({step: rss / 2**20 for step, (_, rss) in noted.items()})


def transformer(seconds, on_gpu, gpu_bound):
    """Launch-bound, unless ``gpu_bound``. Without a GPU, the tensors are so small that the step is all dispatch."""
    torch.manual_seed(0)
    width = 1024 if gpu_bound else 256 if on_gpu else 8
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    plain = L.Fabric(strategy=make_strategy("fabric"), **hardware())
    plain.launch()
    model = plain.setup_module(torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False))
    bare = torch.optim.AdamW(model.parameters())
    loader = plain.setup_dataloaders(DataLoader(Endless(torch.randn(1 if gpu_bound else width // 8, width)), 4))
    plain_batches = iter(loader)
    unguarded = plain.setup_optimizers(bare)

    def train(steps, optimizer=unguarded, batches=plain_batches, section=nullcontext):
        for _ in range(steps):
            batch = next(batches).expand(-1, 1024, -1) if gpu_bound else next(batches)
            with section():
                plain.backward(model(batch).pow(2).mean())
                optimizer.step()
            optimizer.zero_grad()

    def by_host(steps, *arguments, **keywords):
        started = time.perf_counter()
        train(steps, *arguments, **keywords)
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    def by_device(steps, *arguments, **keywords):
        """An untimed step comes first, so that the host is as far ahead as it gets in a long run."""
        started, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        train(1, *arguments, **keywords)
        started.record()
        train(steps, *arguments, **keywords)
        ended.record()
        ended.synchronize()
        return started.elapsed_time(ended) / 1000 / steps

    stretch = by_device if gpu_bound else by_host

    def compare(name, share, on, off):
        """Pairs of stretches, in an order that is drawn by lot."""
        deadline, pairs = time.monotonic() + share * seconds, []
        while time.monotonic() < deadline or len(pairs) < 2:
            times = {arm: arm() for arm in chance.sample([on, off], 2)}
            pairs.append((times[on], times[off]))
        found[name] = pairs

    def switched(on, *arguments):
        switch.turn(on)
        return stretch(3, *arguments)

    def detector(interval):
        from nvidia_resiliency_ext.attribution.straggler.straggler import Detector

        Detector.initialize(gather_on_rank0=True, profiling_interval=interval)
        try:
            section = partial(Detector.detection_section, "step", profile_cuda=True)
            return (stretch(3, section=section), stretch(30, section=section))[1]
        finally:
            Detector.shutdown()

    stretch(20)
    gc.freeze()
    found, chance = {}, random.Random(0)
    compare("nothing", 0.1, lambda: stretch(1), lambda: stretch(1))
    fabric = L.Fabric(strategy=guard(make_strategy("fabric")), **hardware())
    fabric.launch()
    guarded = fabric.setup_optimizers(bare)
    stretch(120, guarded)  # past the guard's own start
    switch = Switch(monitor.current())
    compare("the guard", 0.9, lambda: switched(True, guarded), lambda: switched(False))
    switch.turn(True)
    fabric.strategy.teardown()
    if on_gpu and importlib.util.find_spec("nvidia_resiliency_ext"):  # last, since CUPTI stays attached
        compare("nvidia-resiliency-ext", 0.12, lambda: detector(1), lambda: stretch(30))
        compare("the same, every 10th step", 0.12, lambda: detector(10), lambda: stretch(30))
    Rank({}, {}).publish((found, torch.cuda.get_device_name() if on_gpu else "the CPU"))


def quietly(what, **arguments):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    globals()[what](**arguments)


def percent(ratios):
    return spread([100 * (ratio - 1) for ratio in ratios], "{:+.2f}%")


def slowdown(pairs, trim=0.0):
    """The mean and its standard error, less that share of the pairs at either end."""
    on, off = np.transpose(pairs)
    excess, cut = np.sort(on - off) / off.mean(), int(trim * len(on))
    kept = excess[cut : len(excess) - cut]
    error = excess.clip(kept[0], kept[-1]).std(ddof=1) * len(excess) ** 0.5 / len(kept)
    return f"{kept.mean():+.2%} ± {error:.2%}"


if __name__ == "__main__":
    import overhead

    settings = {"deadline": 3000}
    mode, rounds = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 15
    if mode == "cpu":
        rows = []
        for world in (1, 2):
            job = run(overhead.quietly, what="cpu", blocks=2 * rounds // world**2, world=world, **settings)
            step, *ratios = job.finished().result()
            rows.append([world, f"{1000 * step:.2f} ms", *map(percent, ratios)])
        show(["ranks", "unguarded step", "CollGuard", "ExactResume", "nothing"], rows)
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
        gpu, seconds = torch.cuda.device_count() > 0, 10 * rounds
        if mode == "gpu-bound" and not gpu:
            sys.exit("gpu-bound needs a CUDA device.")
        settings = {"seconds": seconds, "on_gpu": gpu, "gpu_bound": mode == "gpu-bound", "deadline": 1.5 * seconds + 90}
        job = run(overhead.quietly, what="transformer", world=1, gpu=gpu, **settings)
        found, device = job.finished().result()
        show(
            [f"{1000 * np.mean(found['nothing']):.1f} ms step on {device}", "slower by", "middle 60%", "pairs"],
            [[name, slowdown(pairs), slowdown(pairs, 0.2), len(pairs)] for name, pairs in found.items()],
        )
