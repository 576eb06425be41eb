"""A guarded Trainer that resumes exactly. Run it, interrupt it, and run it again: ``python examples/trainer.py``."""

import os

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_collguard import CollGuard, ExactResume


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
    saver = ModelCheckpoint("checkpoints", "latest", every_n_train_steps=200, enable_version_counter=False)
    trainer = L.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[CollGuard(), ExactResume(), saver]
    )
    latest = "checkpoints/latest.ckpt"
    trainer.fit(Regressor(), loader, ckpt_path=latest if os.path.exists(latest) else None)
