"""A Fabric loop that survives faults: ``collguard run python examples/fabric.py``.

Kill one of its ranks. The other saves the latest snapshot, and the job restarts from there.
``tensorboard --logdir logs`` shows the loss as one curve, and the straggler table under Text.
"""

import lightning as L
import torch
from lightning.fabric.loggers import TensorBoardLogger
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

from lightning_collguard import ResumableLoader, full_state_dict, guard, phase, recover

if __name__ == "__main__":
    logger = TensorBoardLogger("logs")
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=guard(DDPStrategy(), logger=logger), loggers=logger)
    fabric.launch()
    fabric.seed_everything(0)
    inputs = torch.randn(8000, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    loader = ResumableLoader(fabric.setup_dataloaders(loader))
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))

    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    recover(fabric, state, "checkpoints", every=400)
    for _ in range(loader.epoch, 3):
        for inputs, targets in loader:
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if state["step"] % 50 == 0:
                fabric.log("loss", loss, step=state["step"])
            state["step"] += 1

    with phase("export"):  # every rank enters, and rank 0 does the work
        weights = full_state_dict(model)
        if fabric.is_global_zero:
            torch.save(weights, "weights.pt")
