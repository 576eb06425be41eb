"""The demo's job that loses a rank: the same language model, looked after by ``recover``."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_collguard import ResumableLoader, recover
from lightning_collguard.demo.job import BATCH, RANKS, STEPS, LanguageModel, Text

KILLED_IN = 25
_WEIGHTS = "weights.pt"


def train(*, protected: bool = True, kill: bool = False) -> None:
    """Train on every rank, and save the weights in the working directory. With ``kill``, rank 1 dies on the way."""
    fabric = L.Fabric(accelerator="cpu", devices=RANKS, strategy="ddp")
    fabric.launch()
    model = LanguageModel()
    network, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
    loader = DataLoader(Text(fabric.global_rank, delay=0), BATCH)
    state: dict[str, Any] = {"model": network, "optimizer": optimizer, "loader": loader, "step": 0}
    if protected:
        state["loader"] = ResumableLoader(loader)
        recover(fabric, state, "checkpoints")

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
        torch.save(model.state_dict(), _WEIGHTS)


def have_same_weights(one: Path, other: Path) -> bool:
    """Whether the jobs that ran in two folders ended with equal weights."""
    first, second = torch.load(one / _WEIGHTS), torch.load(other / _WEIGHTS)
    return all(torch.equal(first[name], second[name]) for name in first)
