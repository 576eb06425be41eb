"""A guarded Fabric loop that resumes exactly. Run it, interrupt it, and run it again: ``python examples/fabric.py``."""

import os

import lightning as L
import torch
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from lightning_collguard import fast_forward, full_state_dict, guard, phase

if __name__ == "__main__":
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=guard(DDPStrategy()))
    fabric.launch()
    fabric.seed_everything(0)
    inputs = torch.randn(8000, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    loader = fabric.setup_dataloaders(loader)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))

    state = {"model": model, "optimizer": optimizer, "step": 0}
    saved = fabric.load("state.ckpt", state) if os.path.exists("state.ckpt") else None
    first_epoch, done = divmod(state["step"], len(loader))
    for epoch in range(first_epoch, 3):
        batches = loader
        if saved and epoch == first_epoch:
            batches = fast_forward(loader, done, epoch=epoch)
            torch.set_rng_state(saved["rng"][fabric.global_rank].clone())
        for inputs, targets in batches:
            fabric.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            if state["step"] % 400 == 0:
                fabric.save("state.ckpt", {**state, "rng": fabric.all_gather(torch.get_rng_state())})

    with phase("export"):  # every rank enters, and rank 0 does the work
        weights = full_state_dict(model)
        if fabric.is_global_zero:
            torch.save(weights, "weights.pt")
