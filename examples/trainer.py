"""A Trainer that survives faults: ``collguard run python examples/trainer.py``.

Kill one of its ranks. The other saves the latest snapshot, and the job restarts from there.
Afterwards, ``collguard show checkpoints`` lists the attempts.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_collguard import Recovery


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))

    def training_step(self, batch, index):
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0)
    inputs = torch.randn(8000, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    recovery = Recovery("checkpoints", every=400)  # it adds CollGuard() and ExactResume()
    trainer = L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[recovery])
    trainer.fit(Regressor(), loader)
