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
from lightning_collguard.tools.demo.job import BATCH, RANKS, STEPS, LanguageModel, Text

KILLED_IN = 25
_RESULT = "result.pt"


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
