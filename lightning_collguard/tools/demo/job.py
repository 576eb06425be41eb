"""Train a small language model on Fabric for the demo, in jobs that resume, hang, or lose a rank."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import signal
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset

from lightning_collguard import ResumableLoader, fast_forward, guard, recover

RANKS = 2
TIMEOUT = 4
"""The collective timeout, in seconds."""
SLOW_REPLAY = 3 * TIMEOUT
"""Seconds that the slow rank needs to get back to its place in the data."""
BATCHES_DONE = 300
STEPS = 40
_CONTEXT = 32
BATCH = 8

KILLED_IN = 25
_RESULT = "result.pt"


class Text(IterableDataset[torch.Tensor]):
    """Windows of the Zen of Python. The samples that a resume replays take ``delay`` seconds in all."""

    def __init__(self, rank: int, delay: float) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            import this
        self.tokens = torch.tensor(list(codecs.decode(this.s, "rot13").encode()))
        self.rank, self.delay = rank, delay

    def __iter__(self) -> Iterator[torch.Tensor]:
        starts = torch.Generator().manual_seed(self.rank)
        for batch in range(BATCHES_DONE + STEPS):
            if batch < BATCHES_DONE:
                time.sleep(self.delay / BATCHES_DONE)
            for start in torch.randint(len(self.tokens) - _CONTEXT, (BATCH,), generator=starts).tolist():
                yield self.tokens[start : start + _CONTEXT + 1]


class LanguageModel(torch.nn.Module):
    """One transformer block over bytes. Its ``forward`` returns the loss."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(128, width)
        self.block = torch.nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.head = torch.nn.Linear(width, 128)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = torch.nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        logits = self.head(self.block(self.embed(tokens[:, :-1]), mask))
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])


def upload_metrics() -> None:
    """Stand in for a call to a server that has hung."""
    threading.Event().wait()  # a reply that never comes


def train(*, guarded: bool, stuck: bool) -> None:
    """Resume and train, on every rank. Rank 1 is slow to resume, or with ``stuck`` hangs ten steps later."""
    strategy = DDPStrategy(timeout=timedelta(seconds=TIMEOUT))
    fabric = L.Fabric(accelerator="cpu", devices=RANKS, strategy=guard(strategy) if guarded else strategy)
    fabric.launch()
    model = LanguageModel()
    network, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    text = Text(fabric.global_rank, SLOW_REPLAY if fabric.global_rank == 1 and not stuck else 0)
    loader = DataLoader(text, BATCH)

    if guarded:
        batches = fast_forward(loader, BATCHES_DONE)
    else:
        batches = iter(loader)
        for _ in range(BATCHES_DONE):
            next(batches)
        fabric.barrier()

    for step, tokens in enumerate(batches, BATCHES_DONE + 1):
        loss = network(tokens)
        if stuck and step == BATCHES_DONE + 10 and fabric.global_rank == 1:
            upload_metrics()
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step in (BATCHES_DONE + 1, BATCHES_DONE + STEPS) and not stuck:
            fabric.print(f"step {step}: loss {loss.item():.2f}", flush=True)


def train_and_lose_a_rank(*, protected: bool = True, kill: bool = False) -> None:
    """Train on every rank, and save the weights in the working directory. With ``kill``, rank 1 dies on the way."""
    fabric = L.Fabric(accelerator="cpu", devices=RANKS, strategy="ddp")
    fabric.launch()
    model = LanguageModel()
    network, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = DataLoader(Text(fabric.global_rank, delay=0), BATCH)
    state: dict[str, Any] = {"model": network, "optimizer": optimizer, "loader": loader, "step": 0}
    if protected:
        state["loader"] = ResumableLoader(loader)
        recover(fabric, state, "checkpoints", snapshot_every=1)  # by default every 10 s, and this job is over sooner

    first_step = state["step"] + 1
    for tokens in state["loader"]:
        if state["step"] == STEPS:
            break
        loss = network(tokens)
        if kill and state["step"] + 1 == KILLED_IN and fabric.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
    if fabric.is_global_zero:
        torch.save((first_step, model.state_dict()), _RESULT)


def lost_nothing(recovered: Path, unbroken: Path) -> bool:
    """Whether the job in one folder went on with the step that it died in, and ended with the other's weights."""
    (first_step, weights), (_, expected) = torch.load(recovered / _RESULT), torch.load(unbroken / _RESULT)
    return first_step == KILLED_IN and all(torch.equal(weights[name], expected[name]) for name in expected)
