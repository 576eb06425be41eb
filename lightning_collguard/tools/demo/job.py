"""The job that the demo runs: a small language model on Fabric, resumed far into its data."""

from __future__ import annotations

import codecs
import contextlib
import io
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import lightning as L
import torch
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset

from lightning_collguard import fast_forward, guard

RANKS = 2
TIMEOUT = 4
"""The collective timeout, in seconds."""
SLOW_REPLAY = 3 * TIMEOUT
"""Seconds that the slow rank needs to get back to its place in the data."""
BATCHES_DONE = 300
STEPS = 40
_CONTEXT = 32
BATCH = 8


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
