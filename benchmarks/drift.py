"""Measure what the fingerprints cost: a 12-layer transformer under Fabric's DDP, on two CPU ranks.

``python benchmarks/drift.py [STEPS]``

Every figure is processor time, so a busy machine changes little. The run's is that of rank 0's training thread.
"""

import statistics
import sys
import time

import lightning as L
import torch
from _shared import show

from harness import Rank, run
from harness.training import hardware, make_strategy
from lightning_collguard import guard
from lightning_collguard._internals.protocol import codec
from lightning_collguard.drift import comparison
from lightning_collguard.drift.fingerprints import Fingerprints
from lightning_collguard.guarding.monitor import monitor


def train(steps):
    fabric = L.Fabric(strategy=guard(make_strategy("fabric")), **hardware())
    fabric.launch()
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
    probe, checks, others = monitor.current().drift, [], []
    before_update = probe.before_update

    def timed(*arguments):
        latest, started = probe.latest, time.thread_time()
        before_update(*arguments)
        seconds = time.thread_time() - started
        (others if probe.latest is latest else checks).append(seconds)

    probe.before_update = timed
    started = time.thread_time()
    for _ in range(steps):
        fabric.backward(model(torch.randn(8, 32, 64)).pow(2).mean())
        optimizer.step()
        optimizer.zero_grad()
    Rank({}, {}).publish((time.thread_time() - started, checks, others, codec.encode(probe.latest)))


def main():
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    job = run(train, steps=steps, deadline=3600).finished(quiet=True)
    total, checks, others, message = job.result()
    started = time.thread_time()
    for _ in range(100):
        assert comparison.find_drift({rank: codec.decode(Fingerprints, message) for rank in range(2)}) is None
    comparing = (time.thread_time() - started) / 100
    spent = sum(checks) + sum(others) + comparing * len(checks)
    rows = [
        ["a step", f"{total / steps * 1e3:.0f} ms"],
        ["a step with no check", f"+{statistics.median(others) * 1e6:.0f} µs"],
        ["a check", f"{statistics.median(checks) * 1e3:.1f} ms, {len(checks)} times in {steps} steps"],
        ["the leader's comparison", f"{comparing * 1e3:.2f} ms, of {len(message) / 1000:.0f} kB from each rank"],
        ["all of that", f"{spent / total:.3%} of the run's {total:.0f} s"],
    ]
    show(["what", "measured"], rows)


if __name__ == "__main__":
    import drift as importable  # the ranks find `train` by its module's name

    importable.main()
