"""DeepSpeed's ZeRO stage 2, guarded, with an exact resume. It needs ``deepspeed`` and a GPU.

Run it, interrupt it, and run it again: ``python examples/deepspeed_zero.py``.
"""

import os
import sys

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_collguard import ExactResume


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))

    def training_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    L.seed_everything(0)
    inputs = torch.randn(1600, 16)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    saver = ModelCheckpoint("checkpoints", "latest", every_n_train_steps=60, enable_version_counter=False)
    devices = torch.cuda.device_count() or sys.exit("Lightning runs DeepSpeed only on a GPU.")
    trainer = L.Trainer(
        strategy="collguard_deepspeed_stage_2",  # the one line
        devices=devices,
        num_nodes=int(os.environ.get("WORLD_SIZE", devices)) // devices,
        max_epochs=1,
        callbacks=[ExactResume(), saver],
    )
    model, latest = Regressor(), "checkpoints/latest.ckpt"
    trainer.fit(model, loader, ckpt_path=latest if os.path.exists(latest) else None)
    if trainer.is_global_zero:
        torch.save({name: value.cpu().clone() for name, value in model.state_dict().items()}, "weights.pt")
